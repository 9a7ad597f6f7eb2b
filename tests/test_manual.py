"""The manual's commands, programs, flags and links.

tests/launch/test_deployed_sites.py runs the guide for three sites.
"""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from peerfl.cli import VERBS, main
from peerfl.config import Config, settings
from peerfl.sweep import read_grid
from scripts import reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# A block with one of these needs a download, other machines, or minutes.
NOT_SHORT = re.compile(r"hf://|--data-dir|--members|--peers|--serve|launch/|^# at ")
OTHER_PROGRAMS_FLAGS = {"--attach-dependencies", "--master-port"}


def over(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def blocks(page, language):
    return [text for kind, text in BLOCK.findall(page.read_text()) if kind == language]


def prose(page):
    return BLOCK.sub("", page.read_text())


def lines(block):
    return [shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines()]


def calls(block):
    """The arguments of each `peerfl` command."""
    return [words[1:] for words in lines(block) if words[:1] == ["peerfl"]]


def short_blocks(page):
    return [each for each in blocks(page, "sh") if calls(each) and not NOT_SHORT.search(each)]


def command(verb):
    return main.get_command(click.Context(main), verb)


@pytest.fixture
def checkout(page, tmp_path, monkeypatch):
    """Works beside the repository's examples, and the files that the page says to save."""
    for folder in ("examples", "launch", "topologies"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for block in blocks(page, "yaml") + blocks(page, "python"):
        if name := re.match(r"# (\S+)\n", block):
            (tmp_path / name[1]).write_text(block)
    monkeypatch.chdir(tmp_path)


@over([page for page in PAGES if any(map(calls, blocks(page, "sh")))])
def test_every_command_parses_and_has_valid_settings(page, checkout):
    for verb, *arguments in (call for block in blocks(page, "sh") for call in calls(block)):
        given = command(verb).make_context(verb, arguments).params
        options = {key: given[key] for key in given.keys() & Config.model_fields.keys()}
        if verb == "sweep":
            assert read_grid(given["grid_file"], **options | {"seed": "0"}).cells
        elif "config_file" in given:
            settings.gather(given["config_file"], options | {"resume": None})


def shrunk(verb, *arguments):
    """With four nodes, a step a round, and few rounds. `run` becomes its simulation."""
    if verb not in ("run", "simulate", "sweep"):
        return [verb, *arguments]
    less = ["--local-steps", "1", "--eval-every", "100", "--threads", "1"]
    if "--nodes" not in arguments:
        less += ["--nodes", "4"]
    if not {"--rounds", "--resume"} & set(arguments):
        less += ["--rounds", "2"]
    if verb == "sweep":
        one_run = "--rule peerguard --attack reverse --attack-scale 0.15 --seed 0 --jobs 1"
        return [verb, *arguments, *less, *one_run.split()]
    return ["simulate", *arguments, *less]


@pytest.mark.slow
@over([page for page in PAGES if short_blocks(page)])
def test_the_short_commands_run_in_the_order_of_their_page(page, checkout):
    for words in (line for block in short_blocks(page) for line in lines(block)):
        if words[0] == "python":
            _, *arguments, redirect, file = words
            assert redirect == ">"
            Path(file).write_bytes(subprocess.check_output([sys.executable, *arguments]))
        else:
            assert words[0] == "peerfl"
            result = CliRunner().invoke(main, shrunk(*words[1:]))
            assert result.exit_code == 0, f"{shlex.join(words)}\n{result.output}"


@pytest.mark.slow
@over([ROOT / "docs/python.md"])
def test_the_whole_programs_run(page, checkout, capsys):
    for program in blocks(page, "python"):
        if program.startswith("import"):
            exec(program, {})
    printed = capsys.readouterr().out
    assert "torch.Size([1000])" in printed
    assert list(Path("runs").glob("*/summary.json"))


@over(PAGES)
def test_every_flag_in_the_text_exists(page):
    options = (option for verb in VERBS for option in command(verb).params)
    flags = {name for option in options for name in option.opts + option.secondary_opts}
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", prose(page))) <= flags | OTHER_PROGRAMS_FLAGS


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@over([*PAGES, ROOT / "CHANGELOG.md"])
def test_every_link_leads_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_code_names_only_pages_that_exist():
    for folder in ("peerfl", "benchmarks", "examples", "launch", "scripts"):
        for file in (ROOT / folder).rglob("*"):
            if file.suffix in (".py", ".yaml", ".sh"):
                for name in re.findall(r"docs/[\w-]+\.md", file.read_text()):
                    assert (ROOT / name).exists(), f"{file} names {name}"


def test_the_reference_is_up_to_date():
    page = reference.PAGE.read_text()
    assert reference.updated(page) == page, "run `python -m scripts.reference`"
    assert all(f"- `{settings.flag(key)}" in page for key in Config.model_fields)
