"""Reports go to stdout, and progress to stderr."""

import json
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from ..settings import printable


def print_json(report: object) -> None:
    print(json.dumps(report, indent=1, default=str))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a title and a table. Cells are plain text, and None leaves one empty."""
    table = Table(*header, box=box.SIMPLE_HEAD, show_header=any(header), pad_edge=False)
    for row in rows:
        table.add_row(*("" if cell is None else printable(str(cell)) for cell in row))
    print(printable(title))
    Console(width=320, markup=False, emoji=False, highlight=False).print(table)


def progress() -> Progress:
    """Make a progress bar on stderr, which a terminal clears when it is done."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    # What is printed meanwhile goes above the bar, unless it is on its way to a file.
    console = Console(stderr=True)
    return Progress(
        *columns, console=console, transient=console.is_terminal, redirect_stdout=sys.stdout.isatty()
    )
