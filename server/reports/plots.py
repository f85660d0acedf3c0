"""Line charts as inline SVG. The page's style sheet gives them their colours."""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

_WIDTH, _HEIGHT = 520, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 68, 496, 14, 254


class Point(NamedTuple):
    x: float
    y: float
    label: str  # Shown on hover.
    hollow: bool = False


class Series(NamedTuple):
    name: str
    points: Sequence[Point]
    colour: int = 0


def line_chart(
    series: Sequence[Series],
    x_title: str,
    y_title: str,
    *,
    logarithmic: bool = False,
    y_max: float = 0,
    rule: tuple[float, str] | None = None,
) -> str:
    """The axes start at 0, unless y is `logarithmic`. `rule` is a labelled horizontal line."""
    series = [line for line in series if line.points]
    points = [point for line in series for point in line.points]
    if not points:
        return ""
    heights = [point.y for point in points] + ([rule[0]] if rule else [])
    x_ticks = _even_ticks(max(point.x for point in points))
    y_ticks = _log_ticks(min(heights), max(heights)) if logarithmic else _even_ticks(y_max or max(heights))
    scale = math.log if logarithmic else float

    def x_of(x: float) -> float:
        return round(_LEFT + x / x_ticks[-1] * (_RIGHT - _LEFT), 1)

    def y_of(y: float) -> float:
        share = (scale(y) - scale(y_ticks[0])) / (scale(y_ticks[-1]) - scale(y_ticks[0]))
        return round(_BOTTOM - share * (_BOTTOM - _TOP), 1)

    parts = [_text((_LEFT + _RIGHT) / 2, _HEIGHT - 6, x_title)]
    parts.append(f'<g transform="rotate(-90)">{_text(-(_TOP + _BOTTOM) / 2, 12, y_title)}</g>')
    parts += [_text(x_of(tick), _BOTTOM + 18, f"{tick:,.10g}") for tick in x_ticks]
    for tick in y_ticks:
        parts.append(f'<path class="grid" d="M{_LEFT} {y_of(tick)}H{_RIGHT}"/>')
        parts.append(_text(_LEFT - 7, y_of(tick) + 4, f"{tick:,.10g}", "end"))
    if rule:
        parts.append(f'<path class="rule" d="M{_LEFT} {y_of(rule[0])}H{_RIGHT}"/>')
        parts.append(_text(_LEFT + 6, y_of(rule[0]) - 5, rule[1], "start"))
    for line in series:
        ordered = sorted(line.points)
        parts.append(f'<g class="series c{line.colour}">')
        parts.append(f'<polyline points="{" ".join(f"{x_of(p.x)},{y_of(p.y)}" for p in ordered)}"/>')
        for point in ordered:
            parts.append(
                f'<circle class="{"hollow" if point.hollow else ""}" cx="{x_of(point.x)}" cy="{y_of(point.y)}" '
                f'r="{4 if len(ordered) < 40 else 2}"><title>{escape(point.label)}</title></circle>'
            )
        parts.append("</g>")
    keys = "".join(f'<span class="c{line.colour}"><i></i>{escape(line.name)}</span>' for line in series if line.name)
    label = escape(f"{y_title} against {x_title}")
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{label}">{"".join(parts)}</svg>'
    return f'<div class="keys">{keys}</div>{svg}'


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def _even_ticks(most: float) -> list[float]:
    most = most or 1
    unit = 10.0 ** math.floor(math.log10(most / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor * 6 >= most)
    return [step * index for index in range(math.ceil(most / step) + 1)]


def _log_ticks(least: float, most: float) -> list[float]:
    factors = (1, 2, 5) if most / least < 1000 else (1,)
    ticks = [factor * 10.0**power for power in range(-12, 13) for factor in factors]
    first = max(index for index, tick in enumerate(ticks) if tick <= least)
    return ticks[first : min(index for index, tick in enumerate(ticks) if tick > most) + 1]
