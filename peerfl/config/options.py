"""Every setting, in the groups of `--help`. Each field is a flag, a YAML key and a keyword.

Stored runs lack a new setting, so `migrations.py` must say what they meant by it.
"""

import warnings
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from peerfl.config.reading import Reading
from peerfl.config.scopes import (
    ATTACK,
    CODE,
    HANDSHAKE,
    LIST,
    LOCAL,
    PATH,
    SCRIPT,
    SHARED,
    TRANSIENT,
    Scope,
    option,
)

MAX_NODES = 4096
# The setting `schema` takes the name of a deprecated method of pydantic's.
warnings.filterwarnings("ignore", 'Field name "schema" in "Data" shadows')


class Run(BaseModel):
    nodes: int = option(8, "Number of nodes.", HANDSHAKE, SHARED, ge=1, le=MAX_NODES)
    rounds: int = option(10, "Rounds of training and exchange.", HANDSHAKE, SHARED, ge=1, le=10**9)
    settle: int | Literal["auto"] = option(
        0,
        "Further rounds that only mix. auto, the default under peerguard, ends with one model.",
        HANDSHAKE,
        SHARED,
    )
    horizon: int | None = option(
        None, "Rounds over which radius and schedule decay.", HANDSHAKE, ge=1
    )
    seed: int = option(0, "Source of all shared randomness.", HANDSHAKE, SHARED, ge=0)
    topology: str = option("full", "full, ring, er:P, regular:K, or a graph file.", SHARED)


class Data(BaseModel):
    dataset: str = option(
        "demo",
        "A .csv, .tsv, .xlsx, .parquet, .json, .jsonl or .txt file, or a folder of pictures.",
        CODE,
    )
    data_dir: Path | None = option(None, "Folder with the dataset's raw files.", LOCAL, PATH)
    partition: str | None = option(None, "natural (where the data has users), iid, dirichlet:B.")
    max_samples: int | None = option(None, "Most training samples that a node holds.", ge=1)
    test_data: Path | None = option(
        None, "Held-out rows or pictures; by default a fifth of a node's own.", PATH
    )
    stratify: bool = option(False, "Hold out each class alike; on for a file or a folder.")
    target: str | None = option(None, "The column to predict.", min_length=1)
    text: str | None = option(None, "The column that a Hugging Face model reads.", min_length=1)
    classes: str | None = option(None, "The labels, as A,B,C, where a site may lack some.", LIST)
    max_length: int | None = option(
        None, "Most tokens in an example; 256, or 1,024 in a conversation.", ge=2
    )
    # LOCAL, since a resume compares its content instead.
    schema: Path | None = option(
        None, "The columns and scaling that sites share, from `peerfl schema`.", LOCAL, PATH
    )  # type: ignore[assignment]
    collate: str | None = option(
        None, "FILE.py:NAME, which makes a batch of a list of examples.", CODE
    )


class Training(BaseModel):
    model: str | None = option(None, "hf://NAME; by default the dataset's own model.", CODE)
    lora: int | None = option(None, "Train only LoRA adapters of this rank.", ge=1, le=1024)
    init: Literal["shared", "independent"] = option(
        "shared", "Whether nodes start alike.", HANDSHAKE, SHARED, SCRIPT
    )
    local_epochs: int = option(1, "Passes over a node's data in a round.", ge=1)
    local_steps: int | None = option(None, "Steps in a round, in place of epochs.", ge=1, le=10**9)
    round_seconds: float | None = option(
        None, "Seconds of work in a round, in place of epochs.", gt=0
    )
    batch_size: int = option(32, "Samples in a batch; 16 for hf://.", ge=1, le=10**12)
    gradient_accumulation: int = option(1, "Batches in a step.", ge=1, le=10**6)
    gradient_checkpointing: bool = option(
        False, "Save memory by computing a Hugging Face model's activations twice.", LOCAL
    )
    precision: Literal["fp32", "bf16"] = option(
        "fp32", "bf16 computes and keeps frozen weights in 16 bits.", HANDSHAKE
    )
    optimizer: str = option("sgd", "The optimizer; adamw for files and hf://.", CODE)
    lr: float = option(0.03, "Learning rate; lower for files and hf://.", gt=0)
    momentum: float = option(0.9, "Momentum of sgd.", ge=0, lt=1)
    weight_decay: float = option(5e-4, "Weight decay; 0.01 for files and hf://.", ge=0)
    keep_optimizer: bool = option(False, "Keep the optimizer's state from round to round.")
    schedule: Literal["constant", "linear", "cosine"] = option(
        "constant", "How the learning rate decays."
    )
    warmup: float = option(0.0, "Share of the rounds over which the rate rises from 0.", ge=0, lt=1)
    logit_adjustment: bool = option(
        False, "Train for equal classes, whatever a site's shares; on where they are known to be."
    )
    clip_grad: float | None = option(None, "The greatest norm of a gradient.", gt=0)
    personal: tuple[str, ...] = option(
        (), "Tensors whose names match stay local; may be repeated.", LIST, SCRIPT
    )
    loss: str = option("auto", "auto is cross-entropy for integer targets, else mse.", CODE)
    metrics: str | None = option(
        None, "FILE.py:NAME, from (outputs, targets) to a dict of numbers.", CODE
    )
    eval_every: int = option(1, "Rounds between evaluations; the last always counts.", ge=1)
    eval_batch_size: int | None = option(
        None,
        "Samples at once in evaluating and judging; --batch-size, or 128 for built-in models.",
        LOCAL,
        ge=1,
        le=10**12,
    )
    compare_alone: bool | None = option(
        None,
        "Afterwards train alone, to see if joining helped; on for your data if under a minute.",
        LOCAL,
    )
    threads: int | None = option(
        None, "A process's threads; its share of cores.", LOCAL, SCRIPT, ge=1, le=1024
    )
    device: Literal["cpu", "cuda"] = option("cpu", "Where a node computes.", LOCAL, SCRIPT)
    processes: int = option(1, "A node's processes, one for each GPU.", LOCAL, ge=1, le=1024)
    shard: bool = option(False, "Divide the model among them, by FSDP2 in place of DDP.", LOCAL)


class Privacy(BaseModel):
    epsilon: float | None = option(
        None, "This site's budget of differential privacy, for the whole run.", ge=0.1, le=50
    )
    delta: float | None = option(
        None, "The δ of that budget; 1e-5, or less for over 10,000 rows.", ge=1e-10, le=0.01
    )
    privacy_unit: str | None = option(
        None, "The column whose value one person's rows share.", min_length=1
    )


class Defence(BaseModel):
    rule: str = option(
        "sketchguard",
        "The defence; peerguard on your own data and with --members.",
        HANDSHAKE,
        SHARED,
        CODE,
    )
    radius: Literal["auto", "norm", "travel"] = option(
        "auto",
        "norm is the paper's; travel caps it, as auto does for all but the built-in models.",
        HANDSHAKE,
    )
    weigh: Literal["equal", "samples"] = option(
        "equal", "How nodes count in the mix.", HANDSHAKE, SHARED
    )
    gamma: float = option(
        2.0, "Radius of acceptance, in norms of our own model.", HANDSHAKE, SHARED, gt=0
    )
    kappa: float = option(1.0, "How fast the radius shrinks.", HANDSHAKE, SHARED, ge=0)
    alpha: float = option(0.5, "Weight of our own model in the mix.", HANDSHAKE, SHARED, ge=0, le=1)
    outer_momentum: float = option(
        0.0, "Momentum on a round's whole move; on for peerguard on built-in models.", ge=0, lt=1
    )
    sketch_size: int = option(1000, "Numbers in a sketch, k.", HANDSHAKE, SHARED, ge=1, le=10**7)
    hash_seed: int = option(42, "Seed of the sketch's tables.", HANDSHAKE, SHARED, ge=0)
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
        HANDSHAKE,
        gt=0,
        le=MAX_NODES,
    )
    wire_bits: int | None = option(
        None, "Send only so many low bits of a number.", HANDSHAKE, ge=2, le=8
    )
    max_pulls: int | None = option(None, "Most models that a node pulls in a round.", ge=1)
    wire_dtype: Literal["float32", "float16"] = option(
        "float32", "Precision of sent models.", HANDSHAKE, SHARED
    )
    reciprocal: bool = option(False, "Serve only neighbours that passed our own screen.")


class Attacks(BaseModel):
    attack: str = option("none", "What the attackers do.", SHARED, CODE, ATTACK)
    byzantine: float = option(
        0.0, "Attackers' share, rounded down to whole nodes.", SHARED, ATTACK, ge=0, lt=1
    )
    attack_scale: float | None = option(
        None, "Strength; each attack has its own default.", ATTACK, gt=0
    )
    trigger: Literal["patch", "blend", "split"] = option("patch", "The backdoor's trigger.")
    trigger_place: str | None = option(
        None, "The patch's place: bottom-right if unset, another corner, centre, or ROW,COLUMN."
    )
    backdoor_target: int | None = option(None, "Number of the class that it aims at.", ge=0)
    omniscient: bool = option(
        False, "Show attackers this round's honest models (simulate only).", ATTACK
    )


class Network(BaseModel):
    backend: Literal["gloo", "nccl"] = option("gloo", "What carries the tensors.", LOCAL)
    timeout: float = option(30.0, "Seconds to wait for a silent neighbour.", LOCAL, gt=0, le=10**6)
    max_wait: float = option(
        600.0, "Seconds to wait for a slow one, or through an outage.", LOCAL, gt=0, le=10**6
    )
    restarts: int = option(0, "Times that a dead node is restarted.", LOCAL, ge=0)
    peers: Path | None = option(
        None, "File with every node's host:port, in rank order.", TRANSIENT, PATH
    )
    rank: int | None = option(None, "Which line of --peers this node is, from 0.", TRANSIENT, ge=0)
    run_id: str | None = option(
        None, "A name that all nodes of the run share.", HANDSHAKE, SHARED, LOCAL, max_length=100
    )
    secret_file: Path | None = option(
        None, "File with the members' secret; or set PEERFL_SECRET.", TRANSIENT, PATH
    )
    insecure: bool = option(
        False, "Need no secret, and send in the clear between hosts.", TRANSIENT
    )
    members: Path | None = option(None, "The members file, for gRPC with mutual TLS.", LOCAL, PATH)
    key: Path | None = option(
        None, "This site's private key, from `peerfl keygen`.", TRANSIENT, PATH
    )
    listen: str | None = option(
        None, "HOST:PORT to bind, if not our address in --members.", TRANSIENT
    )
    min_rate: float = option(
        50.0, "With --members: kB/s below which a link is given up.", LOCAL, gt=0
    )


class Output(BaseModel):
    out: Path | None = option(
        None, "Folder for the results; by default a new one under runs/.", TRANSIENT, PATH
    )
    resume: bool = option(False, "Continue or extend the run in --out.", TRANSIENT)
    checkpoint_every: int = option(1, "Rounds between checkpoints; 0 for none.", LOCAL, ge=0)
    tensorboard: bool = option(False, "Also write metrics for TensorBoard.", LOCAL)


GROUPS = (Run, Data, Reading, Training, Privacy, Defence, Traffic, Attacks, Network, Output)


# pydantic orders fields from the last base to the first.
class Options(Output, Network, Attacks, Traffic, Defence, Privacy, Training, Reading, Data, Run):
    """All the settings, before `Config` checks them against each other."""


def in_scope(*scopes: Scope) -> tuple[str, ...]:
    """The settings that declare any of these scopes, in the order of their declaration."""
    fields = Options.model_fields.items()
    return tuple(key for key, field in fields if any(each in field.metadata for each in scopes))
