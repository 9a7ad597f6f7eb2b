"""Many runs from one grid of settings. Only the workers import torch."""

from peerfl.sweep.grid import read_grid
from peerfl.sweep.runner import run_sweep

__all__ = ["read_grid", "run_sweep"]
