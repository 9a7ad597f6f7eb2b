from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from peerfl.cli.options import configured
from peerfl.errors import InputError, PeerflError

if TYPE_CHECKING:
    from peerfl.check.neighbours import Survey
    from peerfl.config import Config


@click.option(
    "--wait",
    type=click.IntRange(0),
    default=0,
    metavar="SECONDS",
    help="With --members: keep trying, and answer the other sites' checks, for up to this long.",
)
@configured
def check(config_file: Path | None, wait: int, **options: Any) -> None:
    """Try a set-up and a few steps of training, and estimate what it needs.

    With --members, also try each neighbour, and say which step fails.
    """
    from rich.filesize import decimal

    from peerfl.config import settings
    from peerfl.launch import joining

    gather = joining.gather if joining.is_listed(config_file, options) else settings.gather
    config = gather(config_file, options)
    if wait and not config.members:
        raise InputError("--wait needs --members, the neighbours to wait for")
    from peerfl.check import traffic
    from peerfl.check.estimate import estimate
    from peerfl.check.training import try_training
    from peerfl.config.jobs import for_rank
    from peerfl.defense.backdoor.guard import limitations
    from peerfl.jobs import make_job
    from peerfl.learning.triggered import TriggeredModel
    from peerfl.node.defaults import with_model_defaults
    from peerfl.node.machine import check_device
    from peerfl.node.preflight import preflight
    from peerfl.node.warnings import setup_warnings

    check_device(config, 1)
    # A model that is to be sharded may not fit on one GPU.
    config = with_model_defaults(config.replace(device="cpu") if config.shard else config)
    learner = preflight(job := make_job(config))
    ranks = range(config.nodes) if config.rank is None else [config.rank]
    here = (r for r in ranks if r == learner.rank or for_rank(config.dataset, r).exists())
    for line in job.describe(list(here), in_full=True):
        click.echo(line)
    needs, parameters = estimate(config, learner), len(learner.replica.parameters)
    train, test = len(learner.train_data), len(learner.test_data)
    click.echo(
        f"Model:   {parameters:,} trainable parameters, {decimal(needs.message)} on the wire"
    )
    click.echo(f"Data:    node {learner.rank} has {train:,} training and {test:,} test samples")
    click.echo(f"Graph:   {config.nodes} nodes, mean degree {needs.degree:.1f}")
    click.echo(f"Memory:  about {decimal(needs.memory)} a node, besides torch itself and the data")
    click.echo("Traffic: " + "\n         ".join(traffic.describe(config, learner.replica)))
    if config.epsilon:
        from peerfl.node.private import describe_plan

        click.echo(f"Privacy: {describe_plan(learner)}")
    unguarded = list(limitations(TriggeredModel.of(learner))) if config.anti_backdoor else ()
    for warning in (*setup_warnings(config, parameters), *unguarded):
        click.echo(f"Warning: {warning}")
    click.echo("One batch passed through the model.")
    rank, shard = learner.rank, (learner.train_data, learner.test_data)
    del learner  # the trial and the handshake each make a model of their own
    if not config.epsilon:  # whose noisy steps need the run's ledger
        steps, before, after, fault = try_training(job, rank, shard)
        click.echo(
            f"Training: --optimizer {config.optimizer} --lr {config.lr:g} took the loss from "
            f"{before:.3g} to {after:.3g} by step {steps}"
        )
        if fault:
            click.echo(f"Warning: {fault}")
    if config.members:
        del job, shard
        _try_neighbours(config, wait)


def _try_neighbours(config: "Config", wait: int) -> None:
    from peerfl.check.neighbours import UNSETTLED, Survey

    with closing(Survey(config)) as survey:
        listening, failed = _listen(survey), {}
        for a, b in survey.member_list.missing_edges():
            click.echo(f"Warning: neither {a} nor {b} has an address, so they have no edge")
        for entry, (step, why) in survey.run(wait):
            if step == "ok":
                click.echo(f"{entry}: ok: {why}")
            elif step == "waiting" and not wait:
                click.echo(f"{entry}: not tried: {why}; --wait gives it time to")
            else:
                failed[str(entry)] = step
                click.echo(f"{entry}: failed ({step}): {why}")
        if listening and not survey.port_is_proven:
            click.echo("No neighbour has called, so the way to our own port is untested.")
    if not set(failed.values()) <= set(UNSETTLED):
        raise InputError(f"no link could be made to {', '.join(failed)}")
    if failed:
        hint = "; a site answers only while it runs `peerfl node`, or `peerfl check` with --wait"
        may_be_down = {"port", "waiting"} & set(failed.values())
        raise PeerflError(f"no answer from {', '.join(failed)}{hint if may_be_down else ''}")


def _listen(survey: "Survey") -> bool:
    from peerfl.network.addresses import format_address

    own = survey.member_list.own
    if not survey.address:
        click.echo(f"We are {own}, and only dial out.")
        return False
    try:
        survey.listen()
    except InputError as error:
        if "in use" not in str(error):
            raise
        click.echo(
            f"Warning: {format_address(survey.address)} is in use; does our node run already?"
        )
        return False
    click.echo(f"We are {own}, and listen on {format_address(survey.address)}.")
    return True
