import pytest

from tests.support.harness import Bench, blank_charts

# These leave a report after most of their runs, and look at no chart in it.
UNDRAWN = ("attacks", "cuda", "data", "defense", "export", "launch", "network", "results")


@pytest.fixture
def charts():
    """Has the charts drawn, in a folder of `UNDRAWN`."""


@pytest.fixture(autouse=True)
def _undrawn(request):
    folder = request.path.relative_to(request.config.rootpath / "tests").parts[0]
    if folder in UNDRAWN and "charts" not in request.fixturenames:
        with blank_charts():
            yield True
    else:
        yield False


@pytest.fixture
def bench(tmp_path, _undrawn):
    bench = Bench(tmp_path)
    if _undrawn:
        bench.environment["BLANK_CHARTS"] = "1"
    yield bench
    bench.clean_up()


def pytest_collection_modifyitems(items):
    for item in items:
        if "bench" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
