"""Reports go to stdout, and progress to stderr."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn
from rich.table import Table


def print_json(report: Any) -> None:
    print(json.dumps(report, indent=1, default=str))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*header, box=box.SIMPLE_HEAD, show_header=any(header), pad_edge=False)
    for row in rows:
        table.add_row(*("" if cell is None else str(cell) for cell in row))
    print(title)
    Console(width=240, markup=False, highlight=False).print(table)


def progress() -> Progress:
    console = Console(stderr=True)
    return Progress(*Progress.get_default_columns()[:3], TimeElapsedColumn(), console=console, transient=True)


def tile_text(tile: Sequence[int] | None) -> str:
    return "" if tile is None else "{}x{}x{} w{} s{}".format(*tile)
