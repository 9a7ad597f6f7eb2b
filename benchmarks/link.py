"""A model's passage over an established loopback link, against a raw socket."""

from functools import partial

import torch

from benchmarks.feed import open_feed
from benchmarks.neighbours import paper_model
from benchmarks.results import GB, MB, Result, Row, Setup
from benchmarks.timing import median_seconds
from peerfl.network.step import Step


def measure(setup: Setup) -> Result:
    torch.set_num_threads(1)
    model, rank = setup.pick("baseline", "tiny"), 1
    buffer = torch.empty_like(paper_model(model).vector)
    step = Step("model", {}, [rank], len(buffer), buffer.dtype, lambda *_: None)
    with open_feed() as feed:
        ours, raw = (
            partial(feed.send_and_receive, model, step),
            partial(feed.pull_raw, model, rank, buffer),
        )
        seconds = median_seconds({"peerfl": ours, "raw": raw}, setup.pick(51, 3))
    share = seconds["raw"] / seconds["peerfl"]
    row = Row(
        f"a {buffer.nbytes / MB:.0f} MB model over a loopback link",
        f"{buffer.nbytes / seconds['peerfl'] / GB:.1f} GB/s: {share:.0%} of a raw socket's rate",
    )
    return Result([row], {"seconds": seconds, "bytes": buffer.nbytes})
