"""Training and judging on all of a site's processes. The first divides each batch among them.

So the batches are those of a node with one process, whatever the number of processes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from peerfl.config import Config
from peerfl.data.samples import Batch
from peerfl.learning.calling import map_tensors
from peerfl.learning.evaluation import mean_loss
from peerfl.learning.learner import Learner, Step
from peerfl.learning.task import Task
from peerfl.parallel.replica import SiteReplica

FEWEST = 2  # examples in a part, since BatchNorm cannot train on one


def _rows(*values: Any) -> int | None:
    """Their number of examples, if they are all tensors with one row for each."""
    leaves = tree_leaves([dict(each) if isinstance(each, dict) else each for each in values])
    counts = {
        len(each) if isinstance(each, Tensor) and each.dim() else None
        for each in leaves
        if each is not None
    }
    return counts.pop() if len(counts) == 1 else None


def _is_mean(config: Config) -> bool:
    """Whether the parts' losses give the whole batch's. One of the user's own need not."""
    return "loss" not in config.own_code


def divide(batch: Batch, processes: int) -> list[Batch]:
    """A part for as many processes as can have one. Some batches cannot be divided."""
    parts = max(1, min(processes, (_rows(*batch) or 0) // FEWEST))

    def part(number: int) -> Batch:
        inputs, targets = (map_tensors(lambda t: t.tensor_split(parts)[number], e) for e in batch)
        return inputs, targets

    return list(map(part, range(parts))) if parts > 1 else [batch]


class SiteTask(Task):
    """Runs the model in eval mode, with no gradient."""

    def __init__(self, replica: SiteReplica, first: Batch) -> None:
        own, self._replica, self._divides = replica.part.task, replica, False
        self.config, self.output_type = own.config, own.output_type
        self.reports_perplexity, self.has_token_rows = own.reports_perplexity, own.has_token_rows
        outputs = self.run(*first)[0]  # which the parts must give in a form that can be joined
        can_join = isinstance(outputs, Tensor) and _rows(outputs, *first) is not None
        self._divides = (outputs is None or can_join) and _is_mean(self.config)

    def _everywhere(self, method: str, batch: Batch, argument: Any) -> list[tuple[Batch, Any]]:
        """Each part with its result. A process without a part repeats the first, as FSDP2 needs."""
        site = self._replica.site
        parts = divide(batch, site.size if self._divides else 1)
        self._replica.flush()
        filled = parts + parts[:1] * (site.size - len(parts))
        results = site.each(method, [(each, argument) for each in filled])
        return [(p, map_tensors(Tensor.cpu, r)) for p, r in zip(parts, results, strict=False)]

    def outputs(self, inputs: Any) -> Any:
        return _joined([r[0] for _, r in self._everywhere("run", (inputs, None), "outputs")])

    def run(self, inputs: Any, targets: Any) -> tuple[Any, Tensor]:
        done, losses = self._everywhere("run", (inputs, targets), "loss"), []
        for part, (outputs, loss) in done:
            terms = self.output_type.terms(outputs, part[1])
            losses.append((float(loss), (_rows(*part) or 1) if terms is None else terms))
        return _joined([outputs for _, (outputs, _) in done]), torch.tensor(mean_loss(losses))

    def as_classes(self, inputs: Any, targets: Tensor, tokens: Tensor) -> list[Tensor]:
        results = (result for _, result in self._everywhere("classes", (inputs, targets), tokens))
        return [torch.cat(each) for each in zip(*results, strict=True)]


def _joined(outputs: list[Any]) -> Any:
    return torch.cat(outputs) if outputs[1:] and outputs[0] is not None else outputs[0]


class SiteOptimizer:
    """Stands for those of all the processes. Its state is that of one on the whole model."""

    def __init__(self, replica: SiteReplica) -> None:
        self._all: Callable[..., list[Any]] = replica.site.all
        self._part = replica.part
        self._all("new_optimizer")

    @property
    def param_groups(self) -> Any:
        return self._part.optimizer.param_groups

    def state_dict(self) -> Any:
        return self._all("optimizer_state")[0]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._all("load_optimizer", state | {"state": {}})
        for done, (number, entries) in enumerate(state["state"].items(), 1):
            self._all("load_state_of", number, entries, done == len(state["state"]))


class SiteLearner(Learner):
    replica: SiteReplica

    def _make_task(self, first: Batch) -> Task:
        settings = self.config.model_dump(mode="json")
        self.replica.site.all("make_task", settings, first, len(self.train_data))
        return SiteTask(self.replica, first)

    def _new_optimizer(self) -> Any:
        return SiteOptimizer(self.replica)

    def _step(self, optimizer: Any, batches: Step) -> None:
        site, adjustment = self.replica.site, self._adjustment
        passes: list[list[Any]] = [[] for _ in range(site.size)]
        for batch, examples in batches:
            parts = divide(batch, site.size if _is_mean(self.config) else 1)
            counts = adjustment.count(batch[1]).clone() if adjustment else None
            for index, own in enumerate(passes):
                part, is_filler = parts[index % len(parts)], index >= len(parts)
                own.append((part, 0 if is_filler else _rows(*part) or examples, counts))
        rates = [group["lr"] for group in getattr(optimizer, "param_groups", ())]
        self.replica.flush()
        self.replica.is_trained = True
        site.each("step", [(own, rates, [self.rank, self.steps]) for own in passes])
