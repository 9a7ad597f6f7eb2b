import base64
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from click.testing import CliRunner

import peerfl
from peerfl.cli import main
from peerfl.config import Config
from peerfl.errors import PeerflError
from peerfl.report import write_comparison, write_report
from peerfl.report.groups import group
from peerfl.report.history import MAX_POINTS, History
from peerfl.results.failures import record_failure
from peerfl.results.folder import RUN_LOCK, NodeFolder, prepare
from peerfl.results.outcome import Outcome
from peerfl.results.record import make_record

MARKUP = "<script>alert(1)$^$"


class Page(HTMLParser):
    """A page's text, its table rows, and the text inside each chart."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.rows, self.charts, self.links = set(), "", [], {}, []
        self._in_cell = False
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        values = dict(attributes)
        self.tags.add(tag)
        self.links += [values[key] for key in ("src", "href") if key in values]
        if tag == "img":
            image = base64.b64decode(values["src"].partition(",")[2]).decode()
            self.charts[values["alt"]] = re.findall(r">([^<]+)</text>", image)
        elif tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self._in_cell:
            self.rows[-1][-1] += data


def make_run(out, records, finished=(), **options):
    prepare(Config(out=out, **options), records)
    (out / RUN_LOCK).touch()  # as the commands that start all the nodes leave it
    for rank, rounds in records.items():
        folder = NodeFolder(out, rank)
        folder.rounds.write_text("".join(json.dumps(record) + "\n" for record in rounds))
        if rank in finished:
            folder.model.touch()
    return out


def played(round, neighbours, reason="passed", **facts):
    entry = {"distance": 1.0, "threshold": 2.0, "verdict": "accepted", "reason": reason}
    heard = {str(j): entry for j in neighbours}
    traffic = {"bytes_received": 10, "bytes_full": 20, "seconds": {"train": 0.5}}
    return make_record(round, neighbours=heard, mixed=list(neighbours), **traffic, **facts)


def outcome(accuracy, **options):
    summary = {"status": "complete", "honest_accuracy": accuracy}
    return Outcome("run", Config(**options), summary, {"train": 1.0, "mix": 0.002})


def report(*arguments):
    return CliRunner().invoke(main, ["report", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(scope="module")
def attacked(tmp_path_factory):
    options = {"nodes": 4, "rounds": 2, "model": "mlp", "max_samples": 64, "byzantine": 0.25}
    out = tmp_path_factory.mktemp("report") / "run"
    return peerfl.simulate(attack="backdoor", attack_scale=1000, out=out, threads=1, **options)


@pytest.mark.slow
def test_a_run_is_reported_in_one_page_without_torch(attacked):
    code = (
        "import sys, pathlib; from peerfl.report import write_report;"
        "write_report(pathlib.Path(sys.argv[1])); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, attacked.out], check=True)
    page = Page(attacked.out / "report.html")
    assert len(page.links) == 6
    assert all(link.startswith("data:") for link in page.links)
    assert f"{attacked.summary['honest_accuracy']:.1%}" in page.text
    assert "attack success rate" in page.charts["Accuracy by round"]
    assert "attacker" in page.charts["The network"]
    assert "attacker mixed in" not in page.charts["The network"]
    assert "full exchange" in page.charts["Bytes received"]
    assert {"train", "sketch", "mix"} <= set(page.charts["Time per phase"])
    # Three honest nodes met two honest neighbours and one attacker, twice.
    assert ["accepted", "passed", "12", "0"] in page.rows
    assert ["rejected", "sketch too far", "0", "6"] in page.rows


def test_the_history_agrees_with_the_summary(attacked):
    summary = attacked.summary
    series = History(attacked.out, summary["byzantine_nodes"]).series
    done, mean, worst, _ = series["accuracy"].band()[:, -1]
    assert (done, worst) == (2, summary["worst_honest_accuracy"])
    assert mean == pytest.approx(summary["honest_accuracy"])
    assert series["bytes_received"].cumulative()[1, -1] == summary["bytes_received"]


def test_a_damaged_regression_run_is_reported_as_it_is(tmp_path):
    records = {
        0: [played(0, [1], MARKUP, loss=2.0), played(1, [1], loss=1.25)],
        1: [make_record(0, skipped=True), played(1, [0], loss=0.75)],
        2: [],
    }
    out = make_run(tmp_path / MARKUP, records, finished=[0, 1], nodes=5, rounds=2)
    record_failure(NodeFolder(out, 2), PeerflError(MARKUP))
    page = Page(write_report(out))
    assert "script" not in page.tags
    assert f"Node 2: {MARKUP}" in page.text
    assert "the 3 of 5 nodes" in page.text
    assert "did not finish: 2." in page.text
    assert "skipped rounds: 1." in page.text
    assert "Loss by round" in page.charts
    assert "Accuracy by round" not in page.charts
    assert ["2", "honest", "lost", "0", "0", "–", "–", "–"] in page.rows


def test_a_damaged_cause_of_failure_does_not_cost_the_report(tmp_path):
    out = make_run(tmp_path, {0: [], 1: []}, nodes=2)
    NodeFolder(out, 1).error.write_text('{"mess')
    assert "Node 1: it failed, and error.json is too damaged" in Page(write_report(out)).text


def test_a_run_with_no_records_has_no_figures(tmp_path):
    page = Page(write_report(make_run(tmp_path, {0: [], 1: []}, nodes=2)))
    assert "failed" in page.text
    assert not page.charts
    assert "Honest accuracy–" in page.text


@pytest.mark.slow
def test_a_wide_and_long_run_gives_a_small_page(tmp_path):
    records = {i: [played(0, set(range(300)) - {i}, accuracy=0.5)] for i in range(1, 300)}
    records[0] = [played(t, [1], accuracy=t / 3000) for t in range(3000)]
    out = make_run(tmp_path, records, nodes=300, rounds=3000)
    assert write_report(out).stat().st_size < 1_000_000
    done = History(out, ()).series["accuracy"].band()[0]
    assert (len(done), done[0], done[-1]) == (MAX_POINTS, 1, 3000)


def test_a_comparison_spreads_over_seeds_and_starts_from_no_attack(tmp_path):
    threat = {"attack": "gaussian", "byzantine": 0.25}
    runs = [
        outcome(0.9, rule="fedavg"),
        outcome(0.1, rule="fedavg", seed=1, **threat),
        outcome(0.3, rule="fedavg", seed=2, **threat),
        outcome(0.8, rule="mine.py:Mine", **threat),
        Outcome("broken", Config(rule="fedavg", **threat), error=MARKUP),
    ]
    page = Page(write_comparison(tmp_path / "page.html", runs, MARKUP))
    assert "script" not in page.tags
    assert {"0%", "25%", "fedavg", "mine.py:Mine"} <= set(page.charts["gaussian: test error rate"])
    assert ["gaussian", "80.0%", "20.0%"] in page.rows
    assert ["gaussian", "25.0%", "fedavg", "2", "80.0% ± 14.1%"] in [row[:5] for row in page.rows]
    assert ["broken", "failed", MARKUP] in page.rows


def test_an_ablation_is_drawn_against_its_setting(tmp_path):
    runs = [outcome(0.8, sketch_size=k) for k in (100, 5000)]
    page = Page(write_comparison(tmp_path / "page.html", runs, "ablation"))
    assert {"sketch_size", "100", "5000"} <= set(page.charts["no attack: test error rate"])


def test_runs_with_different_settings_are_never_pooled():
    runs = [outcome(0.5, data_dir="/a/data"), outcome(0.5, data_dir="/b/data", seed=1)]
    assert [each.setting for each in group(runs)] == ["/a/data", "/b/data"]


@pytest.mark.parametrize(
    ("given", "settings"), [({}, ["", ""]), ({"outer_momentum": 0.9}, ["0.0", "0.9"])]
)
def test_a_rules_own_defaults_do_not_part_it_from_the_other_rules(given, settings):
    runs = [outcome(0.5), outcome(0.5, rule="peerguard", **given)]
    stored = [replace(run, config=Config(**run.config.model_dump())) for run in runs]
    for outcomes in (runs, stored):
        assert [each.setting for each in group(outcomes)] == settings


def test_a_rules_own_defaults_are_not_listed_as_shared(tmp_path):
    runs = [outcome(0.5), outcome(0.5, rule="peerguard")]
    page = Page(write_comparison(tmp_path / "page.html", runs, "rules"))
    assert "sketch_size" in page.text.replace("-", "_")
    assert "momentum" in page.text and not re.search("outer.momentum", page.text)


def test_the_command_rewrites_each_run_and_compares_them(attacked, tmp_path):
    other = make_run(tmp_path / "other", {0: [played(0, [], accuracy=0.5)]}, [0], nodes=1, rounds=1)
    copy = shutil.copytree(attacked.out, tmp_path / "copy")
    (copy / "summary.json").write_text("stale")
    assert report(copy, other, "--out", tmp_path / "both.html").exit_code == 0
    assert json.loads((copy / "summary.json").read_text()) == attacked.summary
    assert (other / "report.html").exists()
    assert ["no attack", "50.0%"] in Page(tmp_path / "both.html").rows


def test_a_folder_with_no_run_is_refused(tmp_path):
    result = report(tmp_path)
    assert result.exit_code == 2
    assert "holds no run" in result.output
