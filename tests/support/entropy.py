"""Real nodes whose secret is the seed, so that their draws can be compared with a simulation's."""

from unittest.mock import patch

from tests.support.harness import _command_line


def _with_seed_0_as_the_secret(*settings):
    with patch("peerfl.config.model.secrets") as secrets:
        secrets.randbits.return_value = 0
        with patch("peerfl.defense.base.Context.phase", return_value=0):
            _command_line(*settings)


def draw_as_a_simulation(monkeypatch):
    monkeypatch.setattr("tests.support.harness._command_line", _with_seed_0_as_the_secret)
