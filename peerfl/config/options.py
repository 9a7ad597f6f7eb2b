"""Every setting, in the groups of `--help`. Each field is a flag, a YAML key and a keyword.

A new field's default must mean what earlier releases did, since stored runs lack its key.
"""

import warnings
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

MAX_NODES = 4096
# The setting `schema` takes the name of a deprecated method of pydantic's.
warnings.filterwarnings("ignore", 'Field name "schema" in "Data" shadows')


def option(default: Any, text: str, **limits: Any) -> Any:
    return Field(default, description=text, **limits)


class Run(BaseModel):
    nodes: int = option(8, "Number of nodes.", ge=1, le=MAX_NODES)
    rounds: int = option(10, "Rounds of training and exchange.", ge=1, le=10**9)
    settle: int = option(0, "Further rounds that only mix, to end near one model.", ge=0, le=10**6)
    horizon: int | None = option(None, "Rounds over which radius and schedule decay.", ge=1)
    seed: int = option(0, "Source of all shared randomness.", ge=0)
    topology: str = option("full", "full, ring, er:P, regular:K, or a graph file.")


class Data(BaseModel):
    dataset: str = option("demo", "A .csv, .tsv, .parquet, .jsonl or .txt file.")
    data_dir: Path | None = option(None, "Folder with the dataset's raw files.")
    partition: str | None = option(None, "natural (where the data has users), iid, dirichlet:B.")
    max_samples: int | None = option(None, "Most training samples that a node holds.", ge=1)
    test_data: Path | None = option(None, "Held-out rows; by default a fifth of a node's own.")
    target: str | None = option(None, "The column to predict.", min_length=1)
    text: str | None = option(None, "The column that a Hugging Face model reads.", min_length=1)
    classes: str | None = option(None, "The labels, as A,B,C, where a site may lack some.")
    max_length: int | None = option(None, "Most tokens in an example; 256 by default.", ge=2)
    schema: Path | None = option(None, "From `peerfl schema`.")  # type: ignore[assignment]

    collate: str | None = option(None, "FILE.py:NAME, which makes a batch of a list of examples.")


class Training(BaseModel):
    model: str | None = option(None, "hf://NAME; by default the dataset's own model.")
    lora: int | None = option(None, "Train only LoRA adapters of this rank.", ge=1, le=1024)
    init: Literal["shared", "independent"] = option("shared", "Whether nodes start alike.")
    local_epochs: int = option(1, "Passes over a node's data in a round.", ge=1)
    local_steps: int | None = option(None, "Steps in a round, in place of epochs.", ge=1, le=10**9)
    round_seconds: float | None = option(None, "A round's training, in place of epochs.", gt=0)
    batch_size: int = option(32, "Samples in a step; 16 for hf://.", ge=1, le=10**12)
    optimizer: str = option("sgd", "adamw for files and hf://.")
    lr: float = option(0.03, "Learning rate; lower for files and hf://.", gt=0)
    momentum: float = option(0.9, "Momentum of sgd.", ge=0, lt=1)
    weight_decay: float = option(5e-4, "Weight decay; 0.01 for files and hf://.", ge=0)
    keep_optimizer: bool = option(False, "Keep the optimizer's state from round to round.")
    schedule: Literal["constant", "linear", "cosine"] = option("constant", "Of the learning rate.")
    clip_grad: float | None = option(None, "The greatest norm of a gradient.", gt=0)
    personal: tuple[str, ...] = option((), "Tensors whose names match stay local; may be repeated.")
    loss: str = option("auto", "auto is cross-entropy for integer targets, else mse.")
    metrics: str | None = option(
        None, "FILE.py:NAME, from (outputs, targets) to a dict of numbers."
    )
    eval_every: int = option(1, "Rounds between evaluations; the last always counts.", ge=1)
    threads: int | None = option(None, "A node's threads; its share of cores.", ge=1, le=1024)
    device: Literal["cpu", "cuda"] = option("cpu", "Where a node computes.")


class Defence(BaseModel):
    rule: str = option("sketchguard", "The defence; peerguard with --members.")
    radius: Literal["auto", "norm", "travel"] = option(
        "auto", "norm is the paper's; travel caps it, as auto does for all but the built-in models."
    )
    weigh: Literal["equal", "samples"] = option("equal", "How nodes count in the mix.")
    gamma: float = option(2.0, "Radius of acceptance, in norms of our own model.", gt=0)
    kappa: float = option(1.0, "How fast the radius shrinks.", ge=0)
    alpha: float = option(0.5, "Weight of our own model in the mix.", ge=0, le=1)
    sketch_size: int = option(1000, "Numbers in a sketch, k.", ge=1, le=10**7)
    hash_seed: int = option(42, "Seed of the sketch's tables.", ge=0)
    verify: Literal["full", "sketch"] = option("full", "Check true distance, or only re-sketch.")
    fallback: Literal["keep", "nearest"] = option("keep", "What to do when nobody passes.")
    anti_backdoor: bool = option(False, "Search the neighbours' models for backdoor triggers.")
    assumed_byzantine: float | None = option(
        None, "Share of attackers that krum and the like expect; a node needs it.", ge=0, lt=1
    )
    nnm: bool = option(False, "First replace each model by the mean of its n − f nearest.")


class Traffic(BaseModel):
    compress: bool = option(False, "The recommended --pull-budget and --wire-bits.")
    pull_budget: float | None = option(
        None,
        "Models' worth to pull in a round, as a share from each neighbour.",
        gt=0,
        le=MAX_NODES,
    )
    wire_bits: int | None = option(None, "Send only so many low bits of a number.", ge=2, le=8)
    max_pulls: int | None = option(None, "Most models that a node pulls in a round.", ge=1)
    wire_dtype: Literal["float32", "float16"] = option("float32", "Precision of sent models.")
    reciprocal: bool = option(False, "Serve only neighbours that passed our own screen.")


class Attacks(BaseModel):
    attack: str = option("none", "What the attackers do.")
    byzantine: float = option(0.0, "Attackers' share, rounded down to whole nodes.", ge=0, lt=1)
    attack_scale: float | None = option(None, "Strength; each attack has its own default.", gt=0)
    trigger: Literal["patch", "blend", "split"] = option("patch", "The backdoor's trigger.")
    trigger_place: str | None = option(
        None, "The patch's place: bottom-right if unset, another corner, centre, or ROW,COLUMN."
    )
    backdoor_target: int | None = option(None, "Number of the class that it aims at.", ge=0)
    omniscient: bool = option(False, "Show attackers this round's honest models (simulate only).")


class Network(BaseModel):
    backend: Literal["gloo", "nccl"] = option("gloo", "What carries the tensors.")
    timeout: float = option(30.0, "Seconds to wait for a silent neighbour.", gt=0, le=10**6)
    max_wait: float = option(600.0, "Seconds to wait for a live, slow one.", gt=0, le=10**6)
    restarts: int = option(0, "Times that a dead node is restarted.", ge=0)
    peers: Path | None = option(None, "File with every node's host:port, in rank order.")
    rank: int | None = option(None, "Which line of --peers this node is, from 0.", ge=0)
    run_id: str | None = option(None, "A name that all nodes of the run share.", max_length=100)
    secret_file: Path | None = option(None, "File with the members' secret; or set PEERFL_SECRET.")
    insecure: bool = option(False, "Need no secret, and send in the clear between hosts.")
    members: Path | None = option(None, "The members file, for gRPC with mutual TLS.")
    key: Path | None = option(None, "This site's private key, from `peerfl keygen`.")
    listen: str | None = option(None, "HOST:PORT to bind, if not our address in --members.")
    min_rate: float = option(50.0, "With --members: kB/s below which a link is given up.", gt=0)


class Output(BaseModel):
    out: Path | None = option(None, "Folder for the results; by default a new one under runs/.")
    resume: bool = option(False, "Continue the run in --out.")
    checkpoint_every: int = option(1, "Rounds between checkpoints; 0 for none.", ge=0)
    tensorboard: bool = option(False, "Also write metrics for TensorBoard.")


GROUPS = (Run, Data, Training, Defence, Traffic, Attacks, Network, Output)
