"""The state of a run, for a terminal or a pipe."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from peerfl.status import words
from peerfl.status.state import NodeState, RunState

COLOURS = {"running": "green", "finished": "green", "failed": "red", "yes": "green", "no": "red"}
UNWRAPPED = 10_000  # columns, so that a pipe gets one line for each neighbour


def show(run: RunState) -> None:
    """Prints the run's state, all as `Text`, in which a user's brackets are not markup."""
    console = Console()
    if not console.is_terminal:
        console.width = UNWRAPPED
    console.print(Text(words.title(run), "bold"))
    for node in run.nodes:
        if words.is_detailed(run):
            console.print()
        state = Text(node.state, COLOURS.get(node.state, "yellow"))
        facts = Text(" · ".join(words.facts(run, node)))
        console.print(Text(" · ").join([Text(words.label(node), "bold"), state, facts]))
        for note in words.notes(node):
            console.print(Text(note, "red"))
        if words.is_detailed(run) and node.neighbours:
            _show_neighbours(console, node)
    if not words.is_detailed(run):
        console.print(words.TOO_MANY)


def _show_neighbours(console: Console, node: NodeState) -> None:
    """Prints them as a table if one fits, or else as a few lines for each."""
    rows, table = words.rows(node), Table(box=None, pad_edge=False)
    for column in words.COLUMNS:
        table.add_column(column, justify="right" if column in words.NUMERIC else "left")
    for row in rows:
        table.add_row(*(_cell(row, column) for column in words.COLUMNS))
    unlimited = console.options.update_width(UNWRAPPED)
    if console.measure(table, options=unlimited).maximum <= console.width:
        console.print(table)
        return
    for row in rows:
        console.print(Text.assemble("  ", (row["neighbour"], "bold")))
        console.print(Text.assemble("    reachable: ", _cell(row, "reachable"), f" ({row['why']})"))
        for columns in (("last verdict",), words.NUMERIC[:4], ("sent", "received", "pace")):
            console.print(Text("    " + ", ".join(f"{each}: {row[each]}" for each in columns)))


def _cell(row: dict[str, str], column: str) -> Text:
    return Text(row[column], COLOURS.get(row[column], "") if column == "reachable" else "")
