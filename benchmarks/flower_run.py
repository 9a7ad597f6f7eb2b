"""Gives Flower an environment of its own, and runs the job in it."""

import datetime
import ipaddress
import json
import os
import site
import subprocess
import sys
import sysconfig
import time
import venv
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from benchmarks.commands import PORT, Options, scratch
from benchmarks.flower_job import SITES
from peerfl.network import keys
from scripts.namespaces import Hosts

VERSION = "1.42.0"
QUIET = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
SERVER = SITES  # its host
PATIENCE = 900  # seconds
ROOT = Path(__file__).parent.parent


def environment() -> Path:
    """Its Python. Flower's own packages come first, and torch and transformers are ours."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "peerfl-benchmarks" / f"flower-{VERSION}-{sys.implementation.cache_tag}"
    python = folder / "bin/python"
    ours = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)})) / "ours.pth"
    if not ours.exists():  # it is written last, so an install that was cut short starts again
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        install = [str(python), "-m", "pip", "install", "--quiet", f"flwr=={VERSION}"]
        subprocess.run(install, check=True, stdout=sys.stderr)
    ours.write_text("\n".join(site.getsitepackages()))
    return python


def run_flower(python: Path, options: Options, hosts: Hosts) -> list[dict[str, Any]]:
    """What the server noted of each round."""
    address = hosts.address(SERVER)
    with scratch() as folder, ExitStack() as stack:
        (folder / "options.json").write_text(json.dumps({**options, "nodes": SITES}))
        _certify(address, folder)
        variables = os.environ | QUIET | {"FLWR_HOME": str(folder), "PYTHONPATH": str(ROOT)}
        app = [str(python), "-m", "benchmarks.flower_app", str(folder), f"{address}:{PORT}"]
        log = folder / "log.txt"
        output, processes = stack.enter_context(log.open("a")), []
        for host in range(SITES + 1):
            command = hosts.command(host, [*app, str(host)])
            process = subprocess.Popen(command, stdout=output, stderr=output, env=variables)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        # The others would wait for ever for one that has failed.
        deadline = time.monotonic() + PATIENCE
        while processes[SERVER].poll() != 0:
            if any(each.poll() for each in processes) or time.monotonic() > deadline:
                raise RuntimeError(f"Flower failed:\n{log.read_text()}")
            time.sleep(0.5)
        rounds = json.loads((folder / "rounds.json").read_text())
    sizes = [len(each["train"]) for each in rounds]
    assert sizes == [SITES] * options["rounds"], "a client failed, so Flower did less than asked"
    return rounds


def _certify(address: str, folder: Path) -> None:
    """Flower's clients look for the server's address in its certificate."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=server")
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(keys.VALID_FROM)
        .not_valid_after(datetime.datetime.now(datetime.UTC) + keys.LIFETIME)
        .add_extension(names, critical=False)
        .sign(key, hashes.SHA256())
    )
    (folder / "server.pem").write_bytes(certificate.public_bytes(keys.PEM))
    (folder / "server.key").write_bytes(keys.key_pem(key))
