"""What the sites understood of their tables."""

from typing import NamedTuple

from peerfl.results.folder import NodeFolder
from peerfl.results.tables import ColumnNote, FileNotes, notes_of


class Understood(NamedTuple):
    columns: list[ColumnNote]  # which come from the schema, and so are the same at all sites
    files: list[tuple[int, str, FileNotes]]  # the rank, and the file's use


def understood(folders: list[NodeFolder]) -> Understood | None:
    sites = {each.rank: notes for each in folders if (notes := notes_of(each))}
    files = [
        (rank, use, file)
        for rank, notes in sites.items()
        for use, file in (("dataset", notes.training), ("test data", notes.test))
        if file
    ]
    return Understood(sites[min(sites)].columns, files) if sites else None
