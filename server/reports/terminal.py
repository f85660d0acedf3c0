"""Tables for the terminal. Names are shown as they are, never read as markup or control codes."""

import io
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def plain(value: object) -> Text:
    text = f"{value:,}" if type(value) is int else str(value)
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in text))


def show(value: object) -> None:
    Console(highlight=False).print(plain(value), soft_wrap=True)


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A header that starts with '>' is for a column of numbers."""
    if (table := _table(headers, rows)).rows:
        console = Console()
        (console if console.is_terminal else Console(width=240)).print(table)


def as_text(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    Console(file=(text := io.StringIO()), width=240, color_system=None).print(_table(headers, rows))
    return "".join(f"{line.rstrip()}\n" for line in text.getvalue().splitlines() if line.strip())


def _table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for header in headers:
        table.add_column(header.lstrip(">"), justify="right" if header.startswith(">") else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    return table
