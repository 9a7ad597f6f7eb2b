"""From a dataset's name and folder to its samples."""

from pathlib import Path

import numpy as np

from peerfl.config.datasets import DATASETS
from peerfl.data import cache
from peerfl.data.corpus import SIDES, Corpus, Source, Split
from peerfl.data.readers import idx, leaf, sentiment_csv
from peerfl.errors import InputError

DEMO_FOLDER = Path(__file__).parent / "demo"

_IDX = "the four IDX files, named like train-images-idx3-ubyte.gz, from"
_LEAF = (
    "train/*.json and test/*.json, which data/{}/preprocess.sh writes "
    "in https://github.com/TalwalkarLab/leaf"
)
EXPECTED = {
    "mnist": f"{_IDX} https://github.com/cvdfoundation/mnist",
    "fashion-mnist": f"{_IDX} https://github.com/zalandoresearch/fashion-mnist",
    "emnist": "the four IDX files of one split, named like "
    "emnist-byclass-train-images-idx3-ubyte.gz, "
    "from https://www.nist.gov/itl/products-and-services/emnist-dataset",
    "femnist": _LEAF.format("femnist"),
    "celeba": "raw/img_align_celeba/, " + _LEAF.format("celeba"),
    "sent140": "the Sentiment140 training CSV, or " + _LEAF.format("sent140"),
}


def load_corpus(dataset: str, data_dir: Path | None) -> Corpus:
    if dataset == "demo":
        if data_dir is not None:
            raise InputError(f"the demo dataset is bundled; name the --dataset in {data_dir}")
        return Corpus(*map(_demo_split, SIDES))
    expected = EXPECTED.get(dataset) or EXPECTED["emnist"].replace("emnist-byclass", dataset)
    if data_dir is None:
        raise InputError(f"{dataset} needs --data-dir, a folder with {expected}")
    data_dir = data_dir.expanduser()
    try:
        if not data_dir.exists():
            raise InputError(f"{data_dir} does not exist; {dataset} needs a folder with {expected}")
        if source := _find(dataset, data_dir):
            return cache.load(dataset, source)
    except OSError as error:
        raise InputError(f"cannot read {data_dir}: {error}") from error
    raise InputError(f"found no {dataset} data in {data_dir}; expected a folder with {expected}")


def _find(dataset: str, data_dir: Path) -> Source | None:
    if dataset == "sent140":
        return leaf.find(dataset, data_dir) or sentiment_csv.find(data_dir)
    reader = leaf if DATASETS[dataset].has_users else idx
    return reader.find(dataset, data_dir)


def _demo_split(side: str) -> Split:
    images = idx.read_array(DEMO_FOLDER / f"{side}-images-idx3-ubyte.gz", (28, 28))
    labels = idx.read_array(DEMO_FOLDER / f"{side}-labels-idx1-ubyte.gz", ())
    return Split(images[:, None], labels.astype(np.int64), users=np.empty(0, np.int32))
