"""The kinds of job. Each says how a node gets its model and data, and how it is exported."""

from pkgutil import resolve_name

from peerfl.config import Config
from peerfl.jobs.base import Job

__all__ = ["Job", "make_job"]


def make_job(config: Config) -> Job:
    form = config.form
    name = form.pretrained_job if config.pretrained else form.job
    kind: type[Job] = resolve_name(str(name))
    return kind(config).for_its_data()
