"""Nodes that share a folder, and do not all start or end at once."""

from contextlib import ExitStack

import pytest

from peerfl.config import Config, settings
from peerfl.errors import InputError
from peerfl.results.entry import enter, store_resumed_settings
from peerfl.results.folder import NodeFolder


def finish(folder):
    folder.model.touch()
    (folder.path / "checkpoint-2.safetensors").touch()


def test_an_extension_may_begin_while_another_node_is_still_ending_the_run(tmp_path):
    config = Config(nodes=2, rounds=2, out=tmp_path)
    longer = config.replace(rounds=3, resume=True)
    quick, slow = (NodeFolder(tmp_path, rank) for rank in range(2))
    with ExitStack() as ending:
        ending.enter_context(enter(config, slow))
        with enter(config, quick):
            finish(quick)
        with enter(longer, quick):
            with pytest.raises(InputError, match="has --rounds 2, not 3"):
                store_resumed_settings(longer, quick)  # the other's folder is still in use
            finish(slow)
            ending.close()
            store_resumed_settings(longer, quick)
    assert settings.load(tmp_path).rounds == 3


def test_an_extension_that_is_refused_once_linked_changes_nothing(bench):
    def files():
        return {path: path.read_bytes() for path in bench.out.rglob("*.*")}

    bench.plan(3, rounds=2, settle=2)
    bench.start()
    assert set(bench.finish().values()) == {0}
    before = files()
    with NodeFolder(bench.out, 2).claim(True):  # as while it trains alone, to compare
        bench.start(0, 1, rounds=4, resume=True, timeout=5)
        assert bench.finish() == {0: 2, 1: 2, 2: 0}
    assert files() == before
