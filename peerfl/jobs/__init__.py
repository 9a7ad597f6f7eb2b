"""The kinds of job. Each says how a node gets its model and data, and how it is exported."""

from pkgutil import resolve_name

from peerfl.config import Config
from peerfl.config.jobs import FORMS
from peerfl.data.files.schema import Schema
from peerfl.jobs.base import Job
from peerfl.jobs.files import FileJob

__all__ = ["Job", "exported_kind", "make_job"]


def make_job(config: Config) -> Job:
    form = config.form
    name = form.pretrained_job if config.pretrained else form.job
    kind: type[Job] = resolve_name(str(name))
    return kind(config)


def exported_kind(schema: Schema) -> type[FileJob]:
    """The kind of job that an exported schema came from."""
    names = (name for form in FORMS for name in (form.job, form.pretrained_job) if name)
    kinds = map(resolve_name, names)
    return next(kind for kind in kinds if issubclass(kind, FileJob) and kind.reads(schema))
