"""The one check of a rule's capabilities against the settings."""

from peerfl.config import Config
from peerfl.config.settings import flag
from peerfl.defense import safety
from peerfl.defense.base import Rule
from peerfl.defense.rules.krum import Krum, SketchKrum
from peerfl.defense.rules.peerguard import PeerGuard
from peerfl.defense.rules.radius import Balance, SketchGuard
from peerfl.errors import InputError
from peerfl.topology import Topology

# Settings that only some rules honour, each with the values that ask nothing of a rule.
OPTIONAL: dict[str, tuple[object, ...]] = {
    "radius": ("auto", "norm"),
    "weigh": ("equal",),
    "anti_backdoor": (False,),
    "nnm": (False,),
}
WHOLE_MODEL_HOOKS = ("verify", "add", "mix")
# These rules take shares, and so does any other with the same whole-model hooks as one of them.
TAKE_SHARES = (Rule, Balance, SketchGuard, PeerGuard)


def check(rule: Rule, config: Config, has_judge: bool = True) -> None:
    if rule.needs_judge and not has_judge:
        raise InputError(f"{config.rule_option} needs score=, a model's loss on local data")
    if config.epsilon and rule.needs_judge and not rule.holds_out_data:
        raise InputError(
            f"{config.rule_option} scores models on the training rows, which --epsilon does not "
            "account for; use peerguard"
        )
    for key, harmless in OPTIONAL.items():
        if (value := getattr(config, key)) not in harmless and key not in rule.honours:
            option = flag(key) if value is True else f"{flag(key)} {value}"
            raise InputError(f"{config.rule_option} cannot honour {option}; choose one that can")
    safety.check(config, rule.assumes_attackers)
    if config.reciprocal and isinstance(rule, SketchKrum):
        raise InputError(
            f"--rule {config.rule} cannot honour --reciprocal: it passes one neighbour only, "
            "which then hardly ever serves us"
        )
    if config.max_pulls == 1 and type(rule) is Krum:
        raise InputError(
            f"--rule {config.rule} cannot honour --max-pulls 1: of two models it always keeps ours"
        )
    require_enough_models(rule, config)
    if config.budget:
        _require_shares(rule, config)
    if config.bits and not rule.uses_sketches:
        option = "--wire-bits" if config.wire_bits else "the --wire-bits of --compress"
        raise InputError(f"--rule {config.rule} swaps no sketches, which {option} needs")


def require_enough_models(rule: Rule, config: Config, topology: Topology | None = None) -> None:
    """Refuses a node that would never mix.

    Under --members, `topology` lacks the edges of the revoked, and between those with no address.
    """
    if not (config.max_pulls or config.expects_real_attackers):
        return
    for degree in safety.degrees(config, topology):
        pulls = degree if rule.chooses_on_sketches else min(degree, config.max_pulls or degree)
        fewest = rule.fewest_models(degree)
        if not rule.is_enough(pulls, degree):
            limit = f"--max-pulls {pulls}" if pulls < degree else f"a degree of {degree}"
            raise InputError(
                f"{config.rule_option} needs {fewest} models a round to withstand "
                f"{config.attackers_among(degree)} attacker(s), which {limit} does not give; "
                "raise that, or use a rule that judges each model by itself, such as peerguard"
            )


def _require_shares(rule: Rule, config: Config) -> None:
    for kind in TAKE_SHARES:
        if all(getattr(type(rule), hook) is getattr(kind, hook) for hook in WHOLE_MODEL_HOOKS):
            return
    option = "--pull-budget" if config.pull_budget else "the --pull-budget of --compress"
    advice = "; use --wire-bits alone" if rule.uses_sketches else ""
    raise InputError(
        f"--rule {config.rule} needs whole models, so it cannot honour {option}{advice}"
    )


def caps_radius(rule: Rule, config: Config) -> bool:
    return "radius" in rule.honours and config.radius_kind == "travel"


def reads_reports(rule: Rule, config: Config) -> bool:
    """Whether the nodes report their training stats to each other, in a step of its own."""
    return (rule.reads_effort and caps_radius(rule, config)) or config.weigh == "samples"
