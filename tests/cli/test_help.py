import re

import pytest
from click.testing import CliRunner

from peerfl.cli import VERBS, main
from peerfl.config import Config, settings


def help_of(*verb):
    result = CliRunner().invoke(main, [*verb, "--help"], terminal_width=60)
    assert result.exit_code == 0
    return result.output


def test_the_list_of_commands_has_whole_sentences_in_a_narrow_terminal():
    listed = " ".join(help_of().split("Commands:")[1].split())
    for verb in VERBS:
        first_paragraph = " ".join(help_of(verb).split("\n\n")[1].split())
        assert f"{verb} {first_paragraph}" in listed


@pytest.mark.parametrize("verb", ["run", "simulate", "node", "check", "sweep"])
def test_a_sites_options_come_first_and_every_setting_is_listed_once(verb):
    flags = re.findall(r"^  (--[a-z-]+)", help_of(verb).split("Common options:")[1], re.MULTILINE)
    assert {"--dataset", "--target", "--schema", "--members", "--key", "--out"} <= set(flags[:12])
    assert all(flags.count(settings.flag(key)) == 1 for key in Config.model_fields)
