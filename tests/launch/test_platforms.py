"""What cannot be run here, against stand-ins: Slurm, Compose, GPUs, macOS and a busy machine."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from torch import nn

from peerfl import Config, InputError
from peerfl.launch import joining
from peerfl.network.addresses import Endpoint
from peerfl.node import machine
from peerfl.support import environment
from tests.support.harness import ROOT

STAND_INS = {
    "scontrol": "echo first",
    "srun": 'while [ "$1" != bash ]; do shift; done; SLURM_NODEID=0 exec "$@"',
    "torchrun": 'printf "%s\\n" "$@"',
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "out"),
    [([], "runs/slurm-77"), (["--out", "my run"], "my run"), (["run.yaml"], "{}/named")],
)
def test_a_requeued_slurm_job_resumes_its_own_folder(tmp_path, arguments, out):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "launch").symlink_to(ROOT / "launch")
    (tmp_path / "run.yaml").write_text("out: named\n")
    path = f"{tmp_path}:{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    job = {"SLURM_JOB_ID": "77", "SLURM_NNODES": "1", "SLURM_JOB_NODELIST": "first", "PATH": path}
    command, out = ["bash", "launch/slurm.sbatch", *arguments], out.format(tmp_path)

    def submit(restarts):
        variables = os.environ | job | {"SLURM_RESTART_COUNT": str(restarts)}
        return subprocess.check_output(command, cwd=tmp_path, env=variables, text=True).splitlines()

    assert submit(1)[-2:] == ["--out", out]  # requeued before it had begun
    (tmp_path / out).mkdir(parents=True)
    (tmp_path / out / "config.yaml").touch()
    assert submit(0)[-2:] == ["--out", out]
    assert submit(1)[-3:] == ["--out", out, "--resume"]
    assert "\n#SBATCH --no-kill\n" in (ROOT / "launch/slurm.sbatch").read_text()


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")
def test_compose_mounts_the_config_and_keeps_locks_on_a_volume():
    text = subprocess.check_output(["docker-compose", "config", "--format=json"], cwd=ROOT)
    services = json.loads(text)["services"]
    collect = services.pop("collect")
    assert collect["depends_on"].keys() == services.keys()
    for service in services.values():
        mounts = {each["target"]: each["type"] for each in service["volumes"]}
        assert mounts == {"/runs": "volume", "/opt/peerfl/launch/compose": "bind"}


def test_listed_nodes_on_one_host_share_its_gpus_and_cores(monkeypatch):
    chosen, threads = [], []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(machine, "cores", lambda: 12)
    addresses = [(host, 29400 + rank) for rank, host in enumerate("abaa")]
    for rank in range(4):
        config = Config(nodes=4, device="cuda", peers="peers.txt", rank=rank)
        endpoint = Endpoint(rank, None, addresses, None, b"")
        machine.claim(config, *joining.share_of_host(config, endpoint))
    assert ([device.index for device in chosen], threads) == ([0, 0, 1, 0], [4, 12, 4, 4])


def test_gloo_on_macos_is_refused_with_the_way_out(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(InputError, match=r"macOS.*--members"):
        joining.check_real(Config())


@pytest.mark.parametrize(
    ("loads", "quota", "threads"),
    [
        ([3, 0, 5, 1], "max 100000", 4),
        ([100, 0, 100, 1], "max 100000", 2),
        ([100] * 4, "max 100000", 1),
        ([0] * 4, "150000 100000", 2),
    ],
)
def test_a_simulation_takes_only_idle_cores(monkeypatch, tmp_path, loads, quota, threads):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(environment, "CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(environment, "_allowed", lambda: [0, 1, 2, 3])
    monkeypatch.setattr("psutil.cpu_percent", lambda *_, **__: [*loads, 0, 0])
    assert machine.simulation_threads(nn.Linear(1000, 1000, device="meta")) == threads
    assert machine.simulation_threads(nn.Linear(100, 100)) is None
