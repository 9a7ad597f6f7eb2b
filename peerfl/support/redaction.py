"""Takes cells and pictures' names out of stored messages, since folders and reports are shared."""

import re

_QUOTED = r"""(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
# A message about a cell starts with its row and column, and quotes the cell before anything else.
_CELL = re.compile(rf"""(, row \d+, column {_QUOTED}: [^'"\n]*){_QUOTED}""")
# In a file without a header, the names of the columns are cells too.
_NAMES = re.compile(rf"(unknown column {_QUOTED}); (?:choose from|did you mean) .*")
_NAME = re.compile(rf"( columns named ){_QUOTED}")
PICTURE = re.compile(rf"the (picture|folder of pictures) {_QUOTED}")


def without_cells(text: str) -> str:
    text = PICTURE.sub(r"a \1, which `peerfl check` names,", text)
    return _NAME.sub(r"\1'…'", _NAMES.sub(r"\1", _CELL.sub(r"\1'…'", text)))
