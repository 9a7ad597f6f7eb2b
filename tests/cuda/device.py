"""The GPU of these tests: a real one if torch sees one, and else a stand-in."""

from contextlib import contextmanager

import pytest
import torch

from tests.cuda.stand_in import stand_in

REAL = torch.cuda.is_available()
real_only = pytest.mark.skipif(not REAL, reason="adds nothing on a stand-in GPU")


def needs_gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} real GPUs")


@contextmanager
def gpu():
    """Within this, "cuda" can be used."""
    if not REAL:
        with stand_in():
            yield
        return
    # cuDNN would round float32 to 10 bits, and hide a fault as large as that.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends.cudnn, "allow_tf32", False)
        yield
