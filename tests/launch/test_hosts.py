"""Several hosts, as network namespaces. Skipped without the privilege to make them."""

import os
import shlex
import shutil
import sys
from unittest.mock import patch

import pytest
import yaml

from peerfl.cli import main
from scripts.namespaces import Hosts, available
from tests.support.harness import ROOT, TASK, fault, flags, records, summary, until

pytestmark = pytest.mark.skipif(not available(), reason="cannot make network namespaces")
ENVIRONMENT = {
    "PEERFL_SECRET": "members only",
    "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
}


def with_names(folder, names, command):
    """Runs a command that sees its own /etc/hosts. `ip netns exec` keeps mounts private."""
    file = folder / f"hosts-{os.urandom(4).hex()}"
    file.write_text("127.0.0.1 localhost\n" + "".join(f"{a} {n}\n" for n, a in names.items()))
    return ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', file, *command]


def host(bench, hosts, i, names=None):
    """For `bench.fork`."""
    return bench.host(hosts.command(i, with_names(bench.folder, names or {}, [])))


def succeed(processes):
    for process in processes:
        output = process.communicate(timeout=300)[0]
        assert process.returncode == 0, output


def all_succeed(bench):
    assert set(bench.finish().values()) == {0}, [bench.log(rank) for rank in bench.nodes]


def test_three_hosts_under_torchrun_each_with_its_own_disk(bench):
    with Hosts(3) as hosts:
        processes = []
        for i in (2, 0, 1):
            (bench.folder / str(i)).mkdir()
            # As on Debian, the first host takes its own name for 127.0.1.1.
            names = {"first": "127.0.1.1" if i == 0 else hosts.address(0)}
            script = [ROOT / "launch/hosts.sh", "first", 3, i, 1, *flags(**TASK, rounds=3)]
            command = hosts.command(i, with_names(bench.folder, names, script))
            processes.append(bench.popen(command, ENVIRONMENT, cwd=bench.folder / str(i)))
        succeed(processes)
    outs = [out for i in range(3) for out in (bench.folder / str(i) / "runs").iterdir()]
    assert len({out.name for out in outs}) == 1
    for rank, out in enumerate(outs):
        assert summary(out)["nodes_seen"] == [rank]
        assert [len(record["mixed"]) for record in records(out, rank)] == [2, 2, 2]


def test_a_partition_heals(bench):
    bench.schedule(fault(0, 2, "request", "cut"), *(fault(j, 9, "train", "back") for j in (1, 2)))
    peers = bench.folder / "peers.txt"
    with Hosts(3) as hosts:
        peers.write_text("".join(f"{hosts.address(i)}:29400\n" for i in range(3)))
        node = ["node", *flags(**TASK, rounds=13, timeout=3, peers=peers, out=bench.out)]
        for i in range(3):
            bench.fork(i, [*node, f"--rank={i}"], ENVIRONMENT, host=host(bench, hosts, i))
        until((bench.folder / "fired-0").exists)
        hosts.partition(0)
        (bench.folder / "cut").touch()
        until(lambda: bench.fired() and "all links are down" in bench.log(0))
        assert len(bench.records(0)) <= 3  # it waits, and spends no round alone
        hosts.heal()
        until(lambda: len(bench.records(0)) >= 9)
        (bench.folder / "back").touch()
        all_succeed(bench)
    mixed = [record["mixed"] for record in bench.records(1)]
    assert (mixed[1], mixed[5], mixed[-1]) == ([0, 2], [2], [0, 2])
    assert all(2 in each for each in mixed)
    assert summary(bench.out)["status"] == "complete"


def test_the_compose_files_own_commands_train_and_leave_a_report(bench):
    def expand(words):
        return bench.run(["sh", "-c", f"printf '%s\\n' {words}"]).splitlines()

    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    nodes = {name: each for name, each in services.items() if name.startswith("node")}
    shutil.copytree(ROOT / "launch/compose", bench.folder / "launch/compose")
    with Hosts(len(nodes)) as hosts:
        names = {name: hosts.address(i) for i, name in enumerate(nodes)}
        for i, service in enumerate(nodes.values()):
            line = service["command"].replace("/runs/", shlex.quote(f"{bench.out}/"))
            program, *arguments = expand(f"{line} --rounds 2 --max-samples 300")
            assert program == "peerfl"
            environment = {k: expand(f'"{v}"')[0] for k, v in service["environment"].items()}
            bench.fork(i, arguments, environment, host=host(bench, hosts, i, names))
        all_succeed(bench)
    result = summary(bench.out / "demo")
    assert (len(result["nodes_seen"]), len(result["byzantine_nodes"])) == (6, 2)
    assert (result["honest_accepted_rate"], result["byzantine_accepted_rate"]) == (1, 0)
    assert (bench.out / "demo" / "report.html").exists()


def test_the_kernel_counts_half_the_bytes_and_the_records_agree(bench):
    counted = {}
    for rule in ("sketchguard", "balance"):
        out = bench.folder / rule
        threat = {"attack": "gaussian", "byzantine": 0.5}
        bench.plan(6, rounds=3, max_samples=32, dataset="demo", model="tiny", **threat)
        with Hosts(1) as hosts:
            bench.start(rule=rule, out=out, host=host(bench, hosts, 0))
            all_succeed(bench)
            statistic = ["cat", "/sys/class/net/lo/statistics/tx_bytes"]
            counted[rule] = int(bench.run(hosts.command(0, statistic)))
        everything = [record for rank in range(6) for record in records(out, rank)]
        for key in ("bytes_sent", "bytes_received"):
            assert 0.9 * counted[rule] < sum(record[key] for record in everything) <= counted[rule]
    assert counted["sketchguard"] <= 0.55 * counted["balance"]


def test_hosts_meet_through_an_ipv6_master_whatever_their_counts_of_restarts(bench):
    node = ["node", *flags(**TASK, rounds=1, timeout=120, out=bench.out)]
    world = ENVIRONMENT | {"MASTER_ADDR": "fd77::1", "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
    with Hosts(2) as hosts:
        for i in range(2):
            address = ["ip", "address", "add", f"fd77::{i + 1}/64", "dev", "eth0", "nodad"]
            if bench.popen(hosts.command(i, address)).wait():
                pytest.skip("no IPv6 here")
            place = {"RANK": str(i), "TORCHELASTIC_RESTART_COUNT": str(i)}
            bench.fork(i, node, world | place, host=host(bench, hosts, i))
        all_succeed(bench)
    assert [bench.records(rank)[0]["mixed"] for rank in range(2)] == [[1], [0]]


def _with_a_brief_setup(arguments):
    """gloo waits five times as long for a connection that never comes."""
    with patch("peerfl.network.gloo.link.SETUP_SECONDS", 1.0):
        main(arguments)


def test_a_firewall_before_a_plain_links_ports_fails_both_nodes_by_name(bench):
    peers = bench.folder / "peers.txt"
    node = ["node", *flags(**TASK, peers=peers, timeout=9, insecure=True)]
    with Hosts(2) as hosts:
        peers.write_text("".join(f"{hosts.address(i)}:29400\n" for i in range(2)))
        for i in range(2):
            ports = ["ipproto", "tcp", "sport", "32768-65534", "dport", "32768-65534"]
            if bench.popen(hosts.command(i, ["ip", "rule", "add", *ports, "blackhole"])).wait():
                pytest.skip("this kernel cannot route by port")
            place = host(bench, hosts, i)
            bench.fork(i, [*node, f"--rank={i}"], ENVIRONMENT, _with_a_brief_setup, place)
        assert bench.finish() == {0: 1, 1: 1}
    for i in range(2):
        assert "reached none of its neighbours: gloo cannot reach" in bench.log(i)
