"""The settings that cannot go together."""

from typing import TYPE_CHECKING

from peerfl.config.jobs import Conflicts, job_conflicts
from peerfl.config.privacy import privacy_conflicts
from peerfl.config.triggers import trigger_conflicts

if TYPE_CHECKING:
    from peerfl.config.model import Config


def first_conflict(config: "Config") -> str | None:
    kinds = (job_conflicts, _run_conflicts, trigger_conflicts, privacy_conflicts)
    return next((text for kind in kinds for text, holds in kind(config).items() if holds), None)


def _run_conflicts(config: "Config") -> Conflicts:
    coding = "--compress" if config.compress else "--wire-bits"
    slicing = "--pull-budget" if config.pull_budget else coding
    one_process = {
        "--epsilon": config.epsilon,
        "--anti-backdoor": config.anti_backdoor,
        "--compare-alone": config.compare_alone,
        "--backend nccl": config.backend == "nccl",
    }
    return {
        f"--attack {config.attack} needs attackers, but --byzantine {config.byzantine:g} of "
        f"{config.nodes} nodes rounds down to none": (
            config.attack != "none" and not config.attackers
        ),
        f"--byzantine {config.byzantine:g} needs an --attack": (
            config.attack == "none" and config.byzantine > 0
        ),
        "--attack echo needs --omniscient, in a simulation": (
            config.attack == "echo" and not config.omniscient
        ),
        "choose one of --local-epochs, --local-steps and --round-seconds": (
            (config.local_epochs > 1) + bool(config.local_steps) + bool(config.round_seconds) > 1
        ),
        "--radius travel measures from a shared start, which --init independent lacks": (
            config.radius == "travel" and config.init == "independent"
        ),
        f"{coding} and --wire-dtype float16 are two ways to write a number; choose one": (
            config.bits is not None and config.wire_dtype != "float32"
        ),
        f"--verify sketch needs whole, exact models, which {slicing} does not pull": (
            config.verify == "sketch" and bool(config.budget or config.bits)
        ),
        f"--fallback nearest mixes a model from beyond the radius, which {slicing} rules out": (
            config.fallback == "nearest" and bool(config.budget or config.bits)
        ),
        "--backend nccl needs --device cuda": config.backend == "nccl" and config.device != "cuda",
        "--backend nccl cannot restart a node or use --peers": (
            config.backend == "nccl" and (config.restarts > 0 or config.peers is not None)
        ),
        **{
            f"{option} runs in one process, so it cannot go with --processes": config.processes > 1
            for option, is_given in one_process.items()
            if is_given
        },
        "--resume needs the --out of the run to continue": config.resume and config.out is None,
        "--peers and --rank go together": (
            (config.peers is None) != (config.rank is None) and not config.members
        ),
        "--key and --listen need --members": (
            bool(config.key or config.listen) and not config.members
        ),
        "--members has keys and addresses of its own, so --peers, --secret-file, --insecure "
        "and --backend nccl do not apply": bool(config.members)
        and bool(config.peers or config.secret_file or config.insecure or config.backend == "nccl"),
        f"--rank {config.rank} is not among {config.nodes} nodes": (
            (config.rank or 0) >= config.nodes
        ),
    }
