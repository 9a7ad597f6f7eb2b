"""The report of nodes that were started one by one says only what their sites can know."""

import shutil

import pytest

from tests.report.test_report import Page
from tests.support.folders import NAMES, Site, link, meeting
from tests.support.tables import command

pytestmark = pytest.mark.slow


def site(folder, rank, **options):
    """Only beta measures an AUC, and gamma has no accuracy in its first round."""
    site, others = Site(folder / NAMES[rank], rank, settle=0, **options), {0, 1, 2} - {rank}
    if "members" in options:
        site.links({j: link(NAMES[j]) for j in others})
    for round in range(2):
        accuracy = None if (rank, round) == (2, 0) else 0.2 * (rank + 1)
        metrics = {"auc": 0.875} if rank == 1 else {}
        site.record({j: meeting() for j in others}, accuracy=accuracy, metrics=metrics)
    site.folder.model.touch()
    return site


def everything(page):
    return " ".join([page.text, *(word for each in page.charts.values() for word in each)]).lower()


def report(out):
    command("report", out)
    return Page(out / "report.html")


def test_a_members_report_names_the_sites_and_calls_none_honest(tmp_path):
    page = report(site(tmp_path, 0, members=tmp_path / "members.yaml").out)
    assert "honest" not in everything(page) and "attackers" not in everything(page)
    assert set(NAMES[:3]) <= set(page.charts["The network"]) & set(page.charts["Who accepted whom"])
    assert "Accuracy20.0%1 of 3 sites (alpha)" in page.text
    assert page.rows[-1][:2] == ["alpha (node 0)", "finished"]


def test_a_merged_report_says_how_many_sites_each_mean_covers(tmp_path):
    outs = [site(tmp_path, rank, members=tmp_path / "members.yaml").out for rank in range(3)]
    command("report", *outs, "--merge", "--to", tmp_path / "all")
    page = Page(tmp_path / "all/report.html")
    assert "honest" not in everything(page)
    assert "Accuracy40.0%mean of 3 of 3 sites; worst 20.0%" in page.text
    assert "The mean of 3 of 3 sites, in some rounds of only 2," in page.text
    assert "auc0.8751 of 3 sites (beta)" in page.text
    assert "From 1 of 3 sites (beta)." in page.text


def test_a_sites_own_attack_settings_say_nothing_of_the_others(tmp_path):
    lying = {"attack": "gaussian", "byzantine": 0.34}
    (liar,) = Site(tmp_path / "any", **lying).config.attackers
    words = everything(report(site(tmp_path, (liar + 1) % 3, **lying).out))
    assert "honest" not in words and "attackers" not in words and "against gaussian" not in words


def test_nodes_of_a_peer_list_are_not_called_honest_even_in_one_folder(bench):
    bench.plan(2, rounds=1)
    bench.start()
    assert set(bench.finish().values()) == {0}
    copy = shutil.copytree(bench.out, bench.folder / "copy")
    command("report", bench.out, copy, "--out", bench.folder / "both.html")
    page = Page(bench.out / "report.html")
    assert "mean of 2 of 2 sites" in page.text
    for words in (everything(page), everything(Page(bench.folder / "both.html"))):
        assert "honest" not in words and "no attack" not in words
