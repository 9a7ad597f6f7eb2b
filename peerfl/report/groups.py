"""Sorts runs into groups that differ only in their seed."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, NamedTuple, TypeVar

from peerfl.config import Config, settings
from peerfl.config.jobs import rule_defaults
from peerfl.report.page import short
from peerfl.results.outcome import Outcome

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
PEACE, UNKNOWN = "no attack", "none staged"
DEFENCE_PHASES = ("sketch", "screen", "verify", "mix")
# These have a place of their own in every chart and table.
PLACED = {"seed", "run_id", "rule", "attack", "attack_scale", "omniscient", "byzantine"}


class Spread(NamedTuple):
    mean: float
    deviation: float | None
    low: float
    high: float


def spread(values: Iterable[float | None]) -> Spread | None:
    """Of what was measured."""
    if not (measured := [value for value in values if value is not None]):
        return None
    deviation = stdev(measured) if len(measured) > 1 else None
    return Spread(fmean(measured), deviation, min(measured), max(measured))


def measures(outcome: Outcome) -> dict[str, Any]:
    summary, seconds = outcome.summary, outcome.seconds
    full = summary.get("bytes_full")
    return summary | {
        "error_rate": outcome.error_rate,
        "traffic": summary["bytes_received"] / full if full else None,
        "defence": sum(seconds.get(phase, 0) for phase in DEFENCE_PHASES) if seconds else None,
        "training": seconds.get("train"),
    }


@dataclass(frozen=True)
class Group:
    setting: str  # the values of whatever else differs between the groups
    threat: str
    share: float
    rule: str
    runs: list[Outcome]

    def spread(self, measure: str) -> Spread | None:
        return spread(measures(run).get(measure) for run in self.runs)


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """In order of first appearance, which is the order of the grid."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def varied(outcomes: list[Outcome]) -> list[str]:
    hidden = PLACED | settings.TRANSIENT
    configs = [run.config for run in outcomes]
    of_rules = {key for each in configs for key in rule_defaults(each)}
    hidden |= {key for key in of_rules if all(_comes_with_rule(each, key) for each in configs)}
    keys = (key for key in Config.model_fields if key not in hidden)
    return [key for key in keys if len({getattr(each, key) for each in configs}) > 1]


def _comes_with_rule(config: Config, key: str) -> bool:
    default = rule_defaults(config).get(key, Config.model_fields[key].default)
    return bool(getattr(config, key) == default)


def group(outcomes: list[Outcome], known: bool = True) -> list[Group]:
    keys = varied(outcomes)
    word = _wording(outcomes, ["rule", "attack", *keys])

    def place(run: Outcome) -> tuple[str, str, float, str]:
        config = run.config
        setting = ", ".join(word(config, key) for key in keys)
        threat = word(config, "attack") if config.attack != "none" else PEACE if known else UNKNOWN
        threat += f" ×{config.attack_scale:g}" if config.attack_scale else ""
        threat += ", omniscient" if config.omniscient else ""
        return setting, threat, config.byzantine, word(config, "rule")

    return [Group(*key, runs) for key, runs in group_by(outcomes, place).items()]


def _wording(outcomes: list[Outcome], keys: list[str]) -> Callable[[Config, str], str]:
    """Paths lose their folders, unless only the folders tell them apart."""
    values = {key: {getattr(run.config, key) for run in outcomes} for key in keys}
    clear = {key for key in keys if len(set(map(short, values[key]))) == len(values[key])}
    return lambda config, key: (short if key in clear else str)(getattr(config, key))
