"""Tells whether some steps of training learnt nothing or wrecked the model, and what to change."""

import math

import numpy as np

from peerfl.learning.learner import Learner
from peerfl.learning.outputs import Binary, Classes
from peerfl.node.defaults import fine_tuning_defaults
from peerfl.node.fit import Fit

SKILLED = 0.04  # a model with this much skill has learnt, whatever its loss has done since
SOLVED = 0.1  # a loss that needs no fall
# A loss near zero changes many times over by chance, so a classifier's must also rise by nats.
RISE, RISE_IN_NATS, RISE_OF_ERRORS = 1.25, 0.5, 2.0
FLAT, FLATTENING = 0.01, 10  # collapsed outputs have this spread, after shrinking by this factor
LEAST_CHANGE = 0.05  # of the loss, if the pace held for the whole run
SHORTEST_RUN = 300  # steps; a run too short to learn is no fault of the learning rate
FEWEST_STEPS, FEWEST_SAMPLES = 20, 320  # before which a loss that goes up and down means nothing
SGD_RATE, ADAM_RATE = 0.01, 0.001  # usual for training from scratch
HARSH_SGD_RATE = 0.03  # on pretrained weights, a first round may look well and the next undo it


def diagnose(
    learner: Learner, before: Fit, after: Fit, run_steps: float, warming_up: bool = False
) -> str | None:
    """A warning, given the fit before and after `learner.steps` of the run's `run_steps`."""
    if fault := _fault(learner, before, after, run_steps, warming_up):
        return fault
    config, advice = learner.config, advise(learner, lower=True)
    is_harsh = config.optimizer == "sgd" and config.lr >= HARSH_SGD_RATE
    if is_harsh and fine_tuning_defaults(config, learner.module):
        return f"sgd at --lr {config.lr:g} is too high for fine-tuning; try {advice}"
    return None


def _fault(
    learner: Learner, before: Fit, after: Fit, run_steps: float, warming_up: bool
) -> str | None:
    steps, config = learner.steps, learner.config
    if not (steps and math.isfinite(before.loss)) or (after.skill or 0) >= SKILLED:
        return None
    took = f"{steps} step{'s' * (steps > 1)}"
    change = f"{took} took the loss from {before.loss:.3g} to {after.loss:.3g}"
    lower, higher = advise(learner, lower=True), advise(learner, lower=False)
    if not math.isfinite(after.loss) or after.loss > _highest_loss(learner, before):
        return f"training wrecks the model: {change}; try {lower}"
    if _has_collapsed(before, after):
        return f"training wrecks the model: after {took} it answers all inputs alike; try {lower}"
    if warming_up or after.loss < SOLVED:
        return None
    least = LEAST_CHANGE * abs(before.loss) * steps / max(run_steps, SHORTEST_RUN, steps)
    if np.abs(after.batch_losses - before.batch_losses).mean() < least:
        return f"training hardly changes the model: {change}; try {higher}"
    had_time = steps >= FEWEST_STEPS and steps * config.step_size >= FEWEST_SAMPLES
    # Noisy labels leave the loss little room to fall, so then a trace of skill will do.
    fall_needed = least if (after.skill or 0) < SKILLED / 4 else 0
    if had_time and after.skill is not None and before.loss - after.loss < fall_needed:
        return (
            f"training has not learnt: {change}, no better than a constant guess. If the inputs "
            f"do predict the target, try {lower}"
        )
    return None


def _highest_loss(learner: Learner, before: Fit) -> float:
    """Above which a loss has risen beyond chance. That of unknown outputs has no scale."""
    if isinstance(learner.task.output_type, Classes | Binary):
        return max(RISE * before.loss, before.loss + RISE_IN_NATS)
    return math.inf if before.skill is None else RISE_OF_ERRORS * abs(before.loss)


def _has_collapsed(before: Fit, after: Fit) -> bool:
    if before.spread is None or after.spread is None:
        return False
    return after.spread < min(FLAT, before.spread / FLATTENING)


def advise(learner: Learner, lower: bool) -> str:
    """Flags that move the rate tenfold, or as far as the usual one."""
    config = learner.config
    is_sgd = config.optimizer == "sgd"
    tuning = fine_tuning_defaults(config.model_copy(update={"optimizer": "adamw"}), learner.module)
    if tuning and is_sgd:
        return f"--optimizer adamw --lr {tuning['lr']:g}, as it holds pretrained weights"
    usual = tuning.get("lr", SGD_RATE if is_sgd else ADAM_RATE)
    rate = min(config.lr / 10, usual) if lower else max(config.lr * 10, usual)
    flags = f"--lr {np.format_float_positional(rate, precision=2, fractional=False, trim='-')}"
    if lower and is_sgd and "model" in config.own_code:  # only transformers marks what it loads
        return f"{flags}, or --optimizer adamw --lr 0.0001 if it holds pretrained weights"
    return flags
