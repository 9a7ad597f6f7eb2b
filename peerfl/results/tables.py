"""What a node understood of its table, kept for the report and the export. It quotes no cell."""

from pydantic import BaseModel, ValidationError

from peerfl.config.migrations import FORMAT
from peerfl.results.folder import NodeFolder
from peerfl.support.files import write_atomically

FILE = "table.json"


class ColumnNote(BaseModel):
    name: str
    kind: str  # as in a schema, or target or text
    reason: str | None = None  # for ignoring it


class Warned(BaseModel):
    column: str
    kind: str
    text: str


class FileNotes(BaseModel):
    rows: int
    left_out: dict[str, int]  # rows, by the reason
    disagreements: list[Warned]  # with the schema


class TableNotes(BaseModel):
    format: int = FORMAT
    columns: list[ColumnNote]
    training: FileNotes
    test: FileNotes | None = None  # of --test-data

    def keep(self, folder: NodeFolder) -> None:
        write_atomically(
            folder.path / FILE, self.model_dump_json(indent=2, exclude_none=True) + "\n"
        )


def notes_of(folder: NodeFolder) -> TableNotes | None:
    try:
        return TableNotes.model_validate_json((folder.path / FILE).read_bytes())
    except (OSError, ValidationError):
        return None
