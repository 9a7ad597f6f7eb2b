"""Decodes pictures of any mode into upright 8-bit RGB, in worker threads."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError

from peerfl.errors import InputError
from peerfl.support import heartbeat
from peerfl.support.pictures import FORMATS

MAX_PIXELS = 80_000_000  # 320 MB in each worker
MAX_ASPECT = 200  # a processor scales the short side up to its size, and the long one with it
TOO_LARGE = f"has over {MAX_PIXELS // 10**6} million pixels, which is the limit; scale it down"
WHITE = {"I": 65535, "F": 1}  # in the modes with more than 8 bits
FEWEST_WORKERS, MOST_WORKERS = 2, 8
QUEUED = 256  # pictures, so that a long list is never all in the queue
Result = TypeVar("Result")

# Pillow warns as it opens a picture that is then refused here.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def in_workers(function: Callable[[Path], Result], paths: Iterable[Path]) -> Iterator[Result]:
    """The results in the paths' order. Threads suffice, since Pillow releases the GIL."""
    paths, workers = iter(paths), min(max(torch.get_num_threads(), FEWEST_WORKERS), MOST_WORKERS)
    with ThreadPoolExecutor(workers) as pool:
        while some := list(islice(paths, QUEUED)):
            for result in pool.map(function, some):
                heartbeat.beat()
                yield result


def read_picture(path: Path, draft: bool = False) -> Image.Image:
    """A `draft` of a JPEG is smaller and quicker, and still reads all of the file."""
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            raise refusal(path, "is gone, or is a link to no file")
        # Given a path, Pillow would map a raw TIFF into memory, and garble one that is turned.
        with path.open("rb") as file, Image.open(file, formats=list(FORMATS)) as picture:
            _check_size(path, *picture.size)
            if draft:
                picture.draft(None, (1, 1))
            picture.load()
            ImageOps.exif_transpose(picture, in_place=True)
            return _in_rgb(_in_8_bits(path, picture))
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise refusal(path, TOO_LARGE) from None
    except UnidentifiedImageError:
        raise refusal(path, "is broken, or in no known format; replace or remove it") from None
    except Exception as error:  # a decoder may raise anything at a damaged file
        reason = getattr(error, "strerror", None) or error
        raise refusal(path, f"cannot be read ({reason}); replace or remove it") from None


def refusal(path: Path, fault: str) -> InputError:
    """In the words by which `without_cells` keeps the name out of stored messages."""
    return InputError(f"the picture {str(path)!r} {fault}")


def _check_size(path: Path, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise refusal(path, TOO_LARGE)
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise refusal(path, f"is over {MAX_ASPECT} times as long as it is wide; crop it")


def _in_8_bits(path: Path, picture: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which leaves a 16-bit picture nearly all white."""
    if not (white := WHITE.get(picture.mode.partition(";")[0])):
        return picture
    values = np.asarray(picture, np.float32)
    if not 0 <= values.min() <= values.max() <= white:
        raise refusal(path, f"has values outside 0 to {white:,}; save it with 8 or 16 bits")
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))


def _in_rgb(picture: Image.Image) -> Image.Image:
    """Transparency is dropped, as `pipeline` drops it, unless that would leave a blank."""
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    layer = picture.convert("RGBA")
    opaque = layer.convert("RGB")
    if not opaque.getcolors(maxcolors=1):
        return opaque
    is_light = np.mean(opaque.getpixel((0, 0)) or 0) > 127
    opaque.paste("black" if is_light else "white", mask=ImageOps.invert(layer.getchannel("A")))
    return opaque
