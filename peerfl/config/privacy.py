"""The defaults under `--epsilon`, and the settings that would let rows out past its accounting."""

from typing import Any

from peerfl.config.jobs import BUILT_IN, IMAGES, Conflicts, JobOptions

# Why each of these cannot go with it.
UNACCOUNTED = {
    "round_seconds": "its number of steps depends on the rows",
    "anti_backdoor": "its search for triggers reads the rows",
    "logit_adjustment": "it trains with the site's class shares",
    "metrics": "its figures would be exact",
    "compare_alone": "its figures would be exact",
    "stratify": "one row could then move others across the split",
}


def privacy_defaults(config: JobOptions) -> dict[str, Any]:
    """Large batches keep the noise small beside the clipped gradients."""
    if not config.epsilon:
        return {}
    common: dict[str, Any] = {"batch_size": 128, "clip_grad": 1.0, "outer_momentum": 0.0}
    common |= dict.fromkeys(("stratify", "logit_adjustment", "compare_alone"), False)
    if config.optimizer == "sgd":
        return common | {"lr": 0.2}
    return common | ({"lr": 3e-3, "eval_batch_size": 32} if config.pretrained else {"lr": 0.01})


def privacy_conflicts(config: JobOptions) -> Conflicts:
    if not config.epsilon:
        given = config.delta or config.privacy_unit
        return {"--delta and --privacy-unit need --epsilon": bool(given)}
    files, hub = config.reads_files, config.pretrained is not None
    return {
        **{
            f"--epsilon cannot account for --{key.replace('_', '-')}: {why}": bool(
                getattr(config, key)
            )
            for key, why in UNACCOUNTED.items()
        },
        "--epsilon needs a --clip-grad": not config.clip_grad,
        "--epsilon needs --lora for a pretrained model": hub and not config.lora,
        "--epsilon cannot account for --max-samples: one row could push another out": (
            bool(config.max_samples) and config.form is not BUILT_IN
        ),
        f"--epsilon cannot account for --partition {config.partition}; give each node a file "
        "or a folder": (config.form.is_path and config.partition not in (None, "iid")),
        "--epsilon takes nothing from the rows, so it needs a --schema that is public: write one, "
        "or run `peerfl schema` on public or made-up rows": files and not (hub or config.schema),
        "--epsilon takes nothing from the rows, so it needs --classes or a public --schema": (
            files and hub and bool(config.target) and not (config.classes or config.schema)
        ),
        "--epsilon takes nothing from the pictures, not even their subfolders' names, so it needs "
        "--classes": config.form is IMAGES and not config.classes,
    }
