"""The script that turns a sweep's results into the tables of docs/results.md."""

from scripts import robustness_table

RESULTS = """\
model,compress,status,rule,nnm,nodes,byzantine,partition,topology,attack,attack_scale,seed,honest_accuracy
mlp,False,complete,oracle,False,20,0.3,iid,ring,gaussian,,0,0.80
mlp,False,complete,local,False,20,0.3,iid,ring,gaussian,,0,0.50
mlp,False,complete,median,True,20,0.3,iid,ring,reverse,0.15,0,0.40
mlp,False,complete,median,True,20,0.3,iid,ring,reverse,0.99,0,0.70
mlp,False,complete,median,True,20,0.3,iid,ring,reverse,0.15,1,0.66
mlp,False,complete,median,True,20,0.3,iid,ring,gaussian,,0,0.74
mlp,False,complete,median,True,20,0.3,iid,ring,gaussian,,1,0.60
mlp,True,complete,median,True,20,0.3,iid,ring,gaussian,,0,0.30
tiny,False,complete,median,True,20,0.3,iid,ring,gaussian,,0,0.20
mlp,False,failed,median,True,20,0.3,iid,ring,alie,,0,
mlp,False,complete,local,False,1,0.0,iid,full,none,,0,0.85
mlp,False,complete,local,False,1,0.0,iid,full,none,,0,0.87
"""


def test_each_seeds_worst_run_counts(tmp_path, capsys):
    (tmp_path / "results.csv").write_text(RESULTS)
    robustness_table.main(tmp_path / "results.csv")
    header, _, row, compressed, tiny, _, pooled = capsys.readouterr().out.splitlines()
    assert header == "| rule | setting | `gaussian` | `reverse` | worst | `oracle` | `local` |"
    assert (
        row
        == "| `median --nnm` | mlp, 30%, iid, ring | 67.0 | 53.0 (0.15) | **50.0** | 80.0 | 50.0 |"
    )
    assert compressed.startswith("| `median --nnm --compress` | mlp, 30%, iid, ring | 30.0 |  |")
    assert tiny == "| `median --nnm` | tiny, 30%, iid, ring | 20.0 |  | **20.0** |  |  |"
    assert pooled == "On the pooled data, the best of 2 runs reaches 87.0."
