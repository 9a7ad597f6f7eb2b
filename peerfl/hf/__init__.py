"""The exchange inside `transformers.Trainer`."""

from peerfl.support.extras import require

require("peerfl.hf", "hf", "transformers", "accelerate")
from peerfl.hf.callback import PeerCallback  # noqa: E402
from peerfl.hf.process import own_process  # noqa: E402

__all__ = ["PeerCallback", "own_process"]
