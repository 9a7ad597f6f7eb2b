"""The script that turns a sweep's results into the tables of docs/results.md."""

from scripts import robustness_table

RESULTS = """\
status,rule,nnm,nodes,byzantine,partition,topology,attack,attack_scale,seed,honest_accuracy
complete,oracle,False,20,0.3,iid,ring,gaussian,,0,0.80
complete,local,False,20,0.3,iid,ring,gaussian,,0,0.50
complete,median,True,20,0.3,iid,ring,reverse,0.15,0,0.40
complete,median,True,20,0.3,iid,ring,reverse,0.99,0,0.70
complete,median,True,20,0.3,iid,ring,reverse,0.15,1,0.66
complete,median,True,20,0.3,iid,ring,gaussian,,0,0.74
complete,median,True,20,0.3,iid,ring,gaussian,,1,0.60
failed,median,True,20,0.3,iid,ring,alie,,0,
complete,local,False,1,0.0,iid,full,none,,0,0.85
complete,local,False,1,0.0,iid,full,none,,0,0.87
"""


def test_each_seeds_worst_run_counts(tmp_path, capsys):
    (tmp_path / "results.csv").write_text(RESULTS)
    robustness_table.main(tmp_path / "results.csv")
    header, _, row, _, pooled = capsys.readouterr().out.splitlines()
    assert header == "| rule | setting | `gaussian` | `reverse` | worst | `oracle` | `local` |"
    assert (
        row == "| `median --nnm` | 30%, iid, ring | 67.0 | 53.0 (0.15) | **50.0** | 80.0 | 50.0 |"
    )
    assert pooled == "On the pooled data, the best of 2 runs reaches 87.0."
