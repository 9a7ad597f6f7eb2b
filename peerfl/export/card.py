"""An export's model card, in the Markdown that the Hugging Face hub shows."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from peerfl.config import Config, script, settings
from peerfl.config.inputs import locate
from peerfl.config.model import CODE
from peerfl.results import privacy
from peerfl.results.audit import Audit
from peerfl.results.evaluation import LABELS, describe_figure, evaluation_of, flaws
from peerfl.results.folder import NodeFolder
from peerfl.results.record import scores
from peerfl.support.text import printable

FILE = "README.md"
MAY_BE_PATHS = (*settings.PATHS, *CODE, "topology")
# A merged folder has the first site's settings, so only the node's own ledger speaks of privacy.
BUDGET = {"epsilon", "delta"}


def model_card(config: Config, audit: Audit, verdict: dict[str, Any]) -> str:
    """`verdict` is what `vet` gave for the audited node."""
    node, values = audit.folder, _settings(config)
    header: dict[str, Any] = {"tags": ["peerfl", "federated-learning"]}
    if config.pretrained and not locate(config.model):
        header["base_model"] = str(config.pretrained).partition("@")[0]
    facts = [
        f"{'Base model' if config.pretrained else 'Model'}: {_code(values['model'])}",
        f"Taken from node {node.rank} after {node.model_rounds} rounds",
        f"Status of the run: {verdict['status']}",
    ]
    spent = _spent(audit, verdict)
    facts.append(f"Differential privacy of this node's rows: {spent}. Each site chooses its own")
    if "flaw" in verdict:  # whose words may hold local paths
        facts.append("Exported with `--force`, despite a flaw that `peerfl.json` names")
    sections = {
        "# Model card": facts,
        "## Sites that signed": list(_signers(audit)),
        "## Figures": list(_figures(config, node)) or ["None were measured"],
        "## Settings": [f"{key}: {_code(value)}" for key, value in values.items()],
    }
    parts = [f"---\n{yaml.safe_dump(header)}---\n"]
    for title, items in sections.items():
        parts.append(f"{title}\n\n" + "".join(f"- {item}\n" for item in items))
    return "\n".join(parts)


def _spent(audit: Audit, verdict: dict[str, Any]) -> str:
    if "epsilon" not in verdict:
        has_ledger = privacy.FILE in audit.absent or (audit.folder.path / privacy.FILE).exists()
        return f"not known, as `{privacy.FILE}` is missing or damaged" if has_ledger else "none"
    spent = f"ε = {verdict['epsilon']:.4g} at δ = {verdict['delta']:.2g}"
    is_open = audit.is_signed and not audit.is_sealed
    return f"{spent}, by a ledger that no seal covers" if is_open else spent


def _code(value: object) -> str:
    """A code span, in which no text is taken for markup."""
    text = printable(str(value))
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"{fence}{text}{fence}"


def _settings(config: Config) -> dict[str, Any]:
    """Those that define the experiment. Of a path only the last name is kept."""
    left_out = settings.OPERATIONAL | script.unknown_settings(config) | BUDGET
    values = config.model_dump(mode="json", exclude=left_out, exclude_none=True)
    values["model"] = config.model_name
    for key in values.keys() & MAY_BE_PATHS:
        if place := locate(values[key]):
            values[key] = place.path.name + place.symbol
    return {key: value for key, value in values.items() if value != []}


def _signers(audit: Audit) -> Iterator[str]:
    if audit.faults:
        yield "None can be named: the run's folder failed its audit"
    elif not audit.signers:
        yield "None: " + ("no site signed this model" if audit.is_signed else "the run is unsigned")
    else:
        yield f"Digest of the node's `model.safetensors` that they signed: `{audit.model}`"
        for site in audit.signers:
            yield f"{_code(site.name)} (node {site.rank}), certificate `{site.fingerprint}`"


def _figures(config: Config, node: NodeFolder) -> Iterator[str]:
    if found := evaluation_of(node, config):
        yield f"On this node's {found.test_rows:,} test rows"
        for name, value in found.figures.items():
            baseline = describe_figure(name, found.baseline[name])
            yield f"{LABELS[name]}: {describe_figure(name, value)} (baseline {baseline})"
        yield from (f"Caution: {_code(flaw)}" for flaw in flaws(found))
        return
    last: dict[str, float] = {}
    when = ""
    for record in node.model_records():
        numbers = scores(record) | record.get("metrics", {})
        if measured := {name: value for name, value in numbers.items() if value is not None}:
            moment = "before" if record.get("measured_before_mixing") else "after"
            last, when = measured, f"{moment} the mix of round {record['round']}"
    if last:
        yield f"As this node measured them {when}"
        yield from (f"{_code(name)}: {value:.4g}" for name, value in last.items())
