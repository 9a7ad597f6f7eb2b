"""The guide and the Compose profile for sites, each run as it is written, in network namespaces."""

import os
import re
import shutil
import sys

import pytest
import yaml

from scripts.namespaces import Hosts, available
from tests.launch.test_hosts import ENVIRONMENT, with_names
from tests.support.harness import PATIENCE, ROOT, records, summary
from tests.support.tables import read_csv

pytestmark = pytest.mark.skipif(not available(), reason="cannot make network namespaces")
SITES, PORT = ("alpha", "beta", "gamma"), 29400
DIRECT = {"PATH": ENVIRONMENT["PATH"], "no_proxy": ",".join([*SITES, "example.org"])}
LISTEN = f"import socket; s = socket.create_server(('', {PORT})); print(flush=True); input()"
DIAL = f"import socket, sys; socket.create_connection((sys.argv[1], {PORT}), timeout=1)"


def outputs(processes):
    printed = {name: each.communicate(timeout=4 * PATIENCE)[0] for name, each in processes.items()}
    assert not any(each.returncode for each in processes.values()), "\n".join(printed.values())
    return printed


def is_reachable(bench, hosts, host):
    listening = hosts.command(host, [sys.executable, "-c", LISTEN])
    with bench.popen(listening, stdin=-1) as listener:
        assert listener.stdout.readline() == "\n"
        dialling = hosts.command(0, [sys.executable, "-c", DIAL, hosts.address(host)])
        with bench.popen(dialling) as caller:
            caller.communicate()
        listener.communicate("\n")
    return caller.returncode == 0


def send_what_the_guide_says_to(block, homes):
    alpha, *others = homes.values()
    if "peerfl keygen" in block:
        for sender, home in homes.items():
            for other in set(homes.values()) - {home}:
                shutil.copy(home / f"keys/{sender}.pem", other / "keys")
    elif "peerfl schema" in block:
        for home in others:
            shutil.copy(alpha / "schema.json", home)
    elif "peerfl status" in block:
        weights = shutil.ignore_patterns("*.safetensors")
        for home in others:
            shutil.copytree(home / "runs", alpha / "runs", ignore=weights, dirs_exist_ok=True)


def test_the_guide_takes_three_sites_to_an_exported_model(bench):
    guide = (ROOT / "docs/deployment.md").read_text().split("\n## ")[1]
    homes, printed = {site: bench.folder / site for site in SITES}, {}
    for home in homes.values():
        shutil.copytree(ROOT / "examples", home / "examples")
    with Hosts(3) as hosts:
        hosts.only_dial_out(2, PORT)
        assert is_reachable(bench, hosts, 1) and not is_reachable(bench, hosts, 2)
        names = {f"{site}.example.org": hosts.address(i) for i, site in enumerate(SITES[:2])}

        def start(site, block):
            shell = with_names(bench.folder, names, ["bash", "-ec", block])
            command = hosts.command(SITES.index(site), shell)
            return bench.popen(command, DIRECT | {"SITE": site}, cwd=homes[site])

        for kind, block in re.findall(r"^```(\w+)\n(.*?)^```", guide, re.DOTALL | re.MULTILINE):
            last_word = block.splitlines()[0].split()[-1]
            if kind == "yaml":
                for home in homes.values():
                    (home / last_word).write_text(block)
            elif kind == "sh":
                sites = SITES if last_word == "site" else [last_word]
                printed = outputs({site: start(site, block) for site in sites})
                print(*printed.values(), sep="\n")
                send_what_the_guide_says_to(block, homes)
            else:
                assert set(block.splitlines()) <= set(printed["alpha"].splitlines())

    merged = homes["alpha"] / "runs/all"
    assert yaml.safe_load((merged / "config.yaml").read_text())["rule"] == "peerguard"
    assert (summary(merged)["status"], summary(merged)["nodes_seen"]) == ("complete", [0, 1, 2])
    assert [model["nodes"] for model in summary(merged)["models"]] == [[0, 1, 2]]
    for rank in range(3):
        rounds = records(merged, rank)
        verdicts = [entry["verdict"] for each in rounds for entry in each["neighbours"].values()]
        assert len(verdicts) == 2 * 16 and "absent" not in verdicts
        assert {j for each in rounds for j in each["mixed"]} == {0, 1, 2} - {rank}
    truth, answers = (read_csv(homes["gamma"] / name) for name in ("new.csv", "predictions.csv"))
    right = [a["risk"] == b["prediction"] for a, b in zip(truth, answers, strict=True)]
    assert sum(right) > 0.8 * len(right)  # the commonest class has under a half


def test_the_compose_profile_gives_each_site_a_key_and_merges_their_reports(bench):
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    shutil.copytree(ROOT / "launch/compose", bench.folder / "launch/compose")
    members = bench.folder / "launch/compose/sites/members.yaml"

    def mounted(name, text):
        """With a folder here in place of each volume that this service has, and of no other."""
        for source, target, *_ in (volume.split(":") for volume in services[name]["volumes"]):
            (bench.folder / source).mkdir(exist_ok=True)
            text = text.replace(f" {target}/", f" {bench.folder / source}/")
        assert not re.search(r" /(keys|certificates|runs|collected)/", text)
        return text

    with Hosts(3) as hosts:
        hosts.only_dial_out(2, PORT)
        names = {site: hosts.address(i) for i, site in enumerate(SITES)}

        def start(name, host=0, more=""):
            command = services[name]["command"]
            script = command + more if isinstance(command, str) else command[-1]
            shell = ["sh", "-ec", mounted(name, script.replace("$$", "$"))]
            command = hosts.command(host, with_names(bench.folder, names, shell))
            return bench.popen(command, DIRECT | services[name].get("environment", {}))

        outputs({name: start(name) for name in services["alpha"]["depends_on"]})
        members.write_text(mounted("alpha", members.read_text()))
        short = " --rounds 2 --max-samples 100 --eval-every 2"
        outputs({site: start(site, SITES.index(site), short) for site in SITES})
        outputs({"sites": start("sites")})
    for site in SITES:
        assert sorted(os.listdir(bench.folder / f"{site}-key")) == [f"{site}.key", f"{site}.pem"]
    assert sorted(os.listdir(bench.folder / "certificates")) == [f"{site}.pem" for site in SITES]
    result = summary(bench.folder / "compose-runs/sites/all")
    assert (result["status"], result["nodes_seen"]) == ("complete", [0, 1, 2])
    assert result["honest_accepted_rate"] > 0
