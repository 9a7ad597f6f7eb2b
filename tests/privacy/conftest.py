import numpy as np
import pytest

from peerfl.data.files.schema import Schema
from peerfl.privacy import noise
from tests.support.tables import CITIES, patients, write_csv

SCHEMA = Schema(
    target={"name": "risk", "kind": "class", "classes": ["high", "low", "mild"]},
    columns=[
        {"name": "age", "kind": "number", "mean": 50, "std": 20},
        {"name": "city", "kind": "category", "categories": list(CITIES), "buckets": 1},
    ],
)


@pytest.fixture
def repeatable(monkeypatch):
    """Puts one seeded stream in the place of the system's entropy."""
    rng = np.random.default_rng(0)
    monkeypatch.setattr(noise, "fresh_generator", lambda: rng)


@pytest.fixture
def job(tmp_path):
    SCHEMA.save(tmp_path / "public.json")
    table = write_csv(tmp_path / "t.csv", patients(900))
    files = {"dataset": str(table), "schema": tmp_path / "public.json"}
    return files | {"epsilon": 3, "nodes": 2, "rounds": 3, "settle": 1, "threads": 1}
