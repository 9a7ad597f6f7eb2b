"""The kinds of job. Each says how a node gets its model and data, and how the result ships."""

from peerfl.config import Config
from peerfl.data.files.schema import Schema
from peerfl.jobs.base import Job
from peerfl.jobs.built_in import BuiltInJob
from peerfl.jobs.files import FileJob
from peerfl.jobs.own_data import OwnDataJob, PretrainedOwnDataJob
from peerfl.jobs.table import TableJob
from peerfl.jobs.text import TextJob

__all__ = ["Job", "exported_kind", "make_job"]

# The first that accepts the settings gets the job.
KINDS: tuple[type[Job], ...] = (
    TextJob,
    TableJob,
    PretrainedOwnDataJob,
    OwnDataJob,
    BuiltInJob,
)


def make_job(config: Config) -> Job:
    return next(kind for kind in KINDS if kind.accepts(config))(config)


def exported_kind(schema: Schema) -> type[FileJob]:
    """The kind of job that an exported schema came from."""
    return next(kind for kind in KINDS if issubclass(kind, FileJob) and kind.reads(schema))
