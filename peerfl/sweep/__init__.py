"""Many runs from one grid of settings. Only the workers import torch."""

from peerfl.sweep.grid import Cell, Grid, read_grid
from peerfl.sweep.runner import run_sweep

__all__ = ["Cell", "Grid", "read_grid", "run_sweep"]
