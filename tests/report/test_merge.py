import pytest

from tests.report.test_report import Page
from tests.support.folders import NAMES, Site, link, meeting
from tests.support.harness import summary
from tests.support.tables import command


def finished(folder, rank, among=3, rounds_done=2, **options):
    site = Site(folder / NAMES[rank], rank, **options)
    others = [j for j in range(among) if j != rank]
    site.links({j: link(NAMES[j]) for j in others})
    for _ in range(rounds_done):
        site.record({j: meeting() for j in others}, accuracy=0.1 * (rank + 1))
    return site


def merge(folder, *sites, status=0):
    outs = [site.out for site in sites]
    output = command("report", *outs, "--merge", "--to", folder / "all", status=status)
    assert (folder / "all").exists() == (status == 0) and not list(folder.glob(".peerfl-*"))
    return output


@pytest.mark.slow
def test_the_sites_folders_make_one_run_with_a_latecomer_and_a_leaver(tmp_path):
    alpha = finished(tmp_path, 0, among=4)
    alpha.folder.model.write_bytes(b"weights")
    (alpha.folder.path / "notes.txt").touch()
    beta = finished(tmp_path, 1, lr=0.5)  # it has sent no model
    gamma = finished(tmp_path, 2, rounds_done=1)
    gamma.folder.left.touch()
    delta = finished(tmp_path, 3, among=4, nodes=4)
    delta.links({}, name="<i>δ")
    before = sorted(tmp_path.rglob("*"))

    assert "--lr is 0.03" in merge(tmp_path, alpha, beta, gamma, delta, alpha)
    out = tmp_path / "all"
    assert [each for each in sorted(tmp_path.rglob("*")) if not each.is_relative_to(out)] == before
    result, page = summary(out), Page(out / "report.html")
    assert result["status"] == "complete" and result["left_nodes"] == [2]
    assert result["honest_accuracy"] == pytest.approx((0.1 + 0.2 + 0.4) / 3)
    assert result["bytes_received"] == 70
    assert [(row[0], row[1]) for row in page.rows[-4:]] == [
        *(("alpha (node 0)", "finished"), ("beta (node 1)", "finished")),
        *(("gamma (node 2)", "left"), ("<i>δ (node 3)", "finished")),
    ]
    assert "4 nodes" in page.text and "--lr is 0.03" in page.text and "i" not in page.tags
    assert (out / "node-0/model.safetensors").read_bytes() == b"weights"
    assert not list(out.rglob("notes.txt"))
    assert "not an empty folder" in command("report", alpha.out, "--merge", "--to", out, status=2)


@pytest.mark.slow
def test_a_site_that_attacked_by_its_own_settings_is_not_counted_as_honest(tmp_path):
    lying = {"attack": "gaussian", "byzantine": 0.34}
    (liar,) = Site(tmp_path / "any", **lying).config.attackers
    sites = [finished(tmp_path, rank, **(lying if rank == liar else {})) for rank in range(3)]
    merge(tmp_path, *sites)
    result = summary(tmp_path / "all")
    assert result["byzantine_nodes"] == [liar] and result["byzantine_accepted_rate"] == 1


@pytest.mark.slow
def test_suspects_are_shown_if_any_site_searched_for_backdoors(tmp_path):
    alpha, beta = finished(tmp_path, 0), finished(tmp_path, 1, rounds_done=1, anti_backdoor=True)
    beta.record({0: meeting("rejected", "suspected", suspicion=2.0, **{"class": 7})})
    merge(tmp_path, alpha, beta)
    assert "class 7 (1)" in (tmp_path / "all" / "report.html").read_text()


def test_what_does_not_belong_together_is_refused(tmp_path):
    alpha, beta = finished(tmp_path, 0), finished(tmp_path, 1)

    def refusal(other):
        return merge(tmp_path, alpha, other, status=2)

    assert "--to go together" in command("report", alpha.out, "--merge", status=2)
    assert "are both node 0" in refusal(finished(tmp_path / "again", 0))
    assert "not of one run: --seed is 0" in refusal(finished(tmp_path, 2, seed=1))
    with beta.running():
        assert "still going" in refusal(beta)
    beta.folder.model.symlink_to(alpha.folder.links)
    assert "model.safetensors is not a plain file" in refusal(beta)
    beta.record({10**9: meeting()})
    assert f"{beta.folder.rounds}:3: not a record" in refusal(beta)
    (beta.out / "schema.json").write_text("{}")
    assert "schemas differ" in refusal(beta)
