"""The parts of a report as one HTML page that needs no scripts and no network."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib import resources
from string import Template


def document(
    title: str,
    facts: str,
    verdict: str,
    tiles: Mapping[str, str],
    notes: Iterable[str],
    charts: Iterable[tuple[str, ...]],
    tables: str,
) -> str:
    """Fills in page.html. Each chart is (title, HTML, caption, text to show if it is empty), and `tables` is HTML."""
    items = "".join(f"<li>{escape(line)}</li>" for line in notes)
    return Template(resources.files(__package__).joinpath("page.html").read_text("utf-8")).substitute(
        title=escape(title),
        facts=escape(facts),
        verdict=escape(verdict),
        tiles="".join(f"<div><b>{value}</b>{name}</div>" for name, value in tiles.items()),
        notes=f'<ul class="notes">{items}</ul>' if items else "",
        charts="".join(
            f"<figure><h2>{name}</h2>{chart}<figcaption>{caption if chart else empty}</figcaption></figure>"
            for name, chart, caption, empty in charts
        ),
        tables=tables,
    )


def table_figure(title: str, rows: str, caption: str = "") -> str:
    table = f'<div class="scroll"><table>{rows}</table></div>'
    return f'<figure class="wide"><h2>{title}</h2>{table}<figcaption>{caption}</figcaption></figure>'


def table_rows(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def row(tag: str, cells: Sequence[object]) -> str:
        texts = (f"{cell:,}" if type(cell) is int else str(cell) for cell in cells)
        return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts) + "</tr>"

    return row("th", [header.lstrip(">") for header in headers]) + "".join(row("td", cells) for cells in rows)
