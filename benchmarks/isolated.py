"""Runs a benchmark in a fresh process, so that it inherits no threads, memory or imports."""

import multiprocessing
import platform
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from importlib import import_module
from importlib.metadata import version
from typing import Any

import psutil

from benchmarks.results import GB, Result, Setup

_SPAWN = multiprocessing.get_context("spawn")


def measure(name: str, setup: Setup) -> dict[str, Any]:
    with ProcessPoolExecutor(1, _SPAWN) as pool:
        result = pool.submit(_measure, name, setup).result()
    memory = psutil.virtual_memory().total / GB
    machine = f"{platform.machine()}, {psutil.cpu_count()} cores, {memory:.0f} GB"
    return asdict(result) | {"machine": f"{machine}, torch {version('torch')}"}


def has_gpu() -> bool:
    with ProcessPoolExecutor(1, _SPAWN) as pool:
        return pool.submit(_has_gpu).result()


def _measure(name: str, setup: Setup) -> Result:
    return import_module(f"benchmarks.{name}").measure(setup)


def _has_gpu() -> bool:
    return import_module("torch").cuda.is_available()
