"""Takes a table's cells out of messages that are stored, since folders and reports are shared."""

import re

_QUOTED = r"""(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
# A message about a cell starts with its row and column, and quotes the cell before anything else.
_CELL = re.compile(rf"""(, row \d+, column {_QUOTED}: [^'"\n]*){_QUOTED}""")
# In a file without a header, the names of the columns are cells too.
_NAMES = re.compile(rf"(unknown column {_QUOTED}); (?:choose from|did you mean) .*")
_NAME = re.compile(rf"( columns named ){_QUOTED}")


def without_cells(text: str) -> str:
    return _NAME.sub(r"\1'…'", _NAMES.sub(r"\1", _CELL.sub(r"\1'…'", text)))
