"""These tests run only where torch sees a GPU. The same work on the CPU is their reference."""

import pytest
import torch


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    # cuDNN would round float32 to 10 bits, and hide a fault as large as that.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
