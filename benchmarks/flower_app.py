"""Flower's server and clients. They run in Flower's own environment, one on each host.

`start_server` and `start_client` are deprecated, but they are Flower's fastest deployment: a client
keeps its model and one gRPC stream, where a SuperNode polls and starts a process for each message.
"""

import json
import socket
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.client import NumPyClient, start_client
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg

from peerfl.config import Config
from peerfl.jobs import make_job
from peerfl.learning.evaluation import evaluate
from peerfl.learning.learner import Learner
from peerfl.learning.replica import make_replica

Weights = list[np.ndarray]


def make_learner(config: Config, rank: int) -> Learner:
    """peerfl's own training loop, so that the first weights, batches and steps are the same."""
    job = make_job(config)
    replica = make_replica(config, job.model(rank), config.device)
    learner = Learner(config, rank, replica, job.shards([rank])[0])
    learner.hold_out()  # as peerfl's judge does, which decides the batches
    return learner


@torch.no_grad()
def load(learner: Learner, weights: Weights) -> None:
    for parameter, array in zip(learner.module.parameters(), weights, strict=True):
        parameter.copy_(torch.from_numpy(array))


class Site(NumPyClient):
    def __init__(self, learner: Learner) -> None:
        self.learner = learner

    def fit(self, parameters: Weights, config: dict[str, Any]) -> tuple[Weights, int, dict]:
        learner = self.learner
        if parameters:
            load(learner, parameters)
        begun = time.perf_counter()
        learner.train(config["round"])
        if learner.config.device == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - begun
        weights = [each.detach().cpu().numpy() for each in learner.module.parameters()]
        return weights, len(learner.train_data), {"train": seconds}


def serve(config: Config, address: str, folder: Path) -> None:
    """Writes what each round took to rounds.json."""
    learner = make_learner(config, 0)
    rounds: list[dict[str, Any]] = []

    def note_training(results: list[tuple[int, dict[str, float]]]) -> dict[str, float]:
        rounds.append({"train": [metrics["train"] for _, metrics in results]})
        return {}

    def measure(done: int, weights: Weights, _: object) -> None:
        if done:
            begun = time.time()
            load(learner, weights)
            accuracy, now = evaluate(learner, done - 1)["accuracy"], time.time()
            rounds[done - 1] |= {"accuracy": accuracy, "evaluate": now - begun, "ended": now}

    strategy = FedAvg(
        min_fit_clients=config.nodes,
        min_available_clients=config.nodes,
        accept_failures=False,
        fraction_evaluate=0.0,  # which would send every client the model a second time
        evaluate_fn=measure,
        # The clients start with the same weights, as peerfl's sites do, so none need be sent.
        initial_parameters=ndarrays_to_parameters([]),
        on_fit_config_fn=lambda number: {"round": number - 1},
        fit_metrics_aggregation_fn=note_training,
    )
    certificate, key = ((folder / name).read_bytes() for name in ("server.pem", "server.key"))
    start_server(
        server_address=address,
        config=ServerConfig(num_rounds=config.rounds),
        strategy=strategy,
        certificates=(certificate, certificate, key),
    )
    (folder / "rounds.json").write_text(json.dumps(rounds))


def join(config: Config, address: str, folder: Path, rank: int) -> None:
    site = Site(make_learner(config, rank)).to_client()
    _await_server(address)
    certificate = (folder / "server.pem").read_bytes()
    start_client(server_address=address, client=site, root_certificates=certificate, insecure=False)


def _await_server(address: str) -> None:
    """A client that calls too early fails, or backs off for longer than it need."""
    host, _, port = address.rpartition(":")
    while True:
        with socket.socket() as probe:
            if not probe.connect_ex((host, int(port))):
                return
        time.sleep(0.05)


def main(folder: Path, address: str, host: int) -> None:
    torch.set_num_threads(1)
    config = Config(**json.loads((folder / "options.json").read_text()))
    if host == config.nodes:
        serve(config, address, folder)
    else:
        join(config, address, folder, host)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
