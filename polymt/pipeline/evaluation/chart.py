"""Curves by step, as SVG that a page can hold. A plotting library would be larger than all the rest of a report."""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

_COLOURS = ("#2563be", "#c83c1e", "#1b8a5a", "#8a4fbf", "#b8860b", "#008b9e", "#c2418c", "#5b6472")
_LEFT, _RIGHT, _TOP, _BOTTOM, _WIDTH, _LINE = 52, 322, 10, 170, 340, 16


class Series(NamedTuple):
    name: str
    points: Sequence[tuple[float, float]]
    has_dots: bool = False


def ticks(low: float, high: float) -> list[float]:
    """Three to six round numbers that enclose both."""
    span = high - low or abs(high) or 1
    unit = 10 ** math.floor(math.log10(span / 4))
    step = next(unit * factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= 4)
    first = math.floor(low / step)
    return [round(count * step, 12) for count in range(first, max(math.ceil(high / step), first + 2) + 1)]


def _label(number: float) -> str:
    return f"{number / 1000:g}k" if abs(number) >= 10_000 else f"{number:g}"


def line_chart(curves: Sequence[Series], quantity: str) -> str:
    steps, values = zip(*(point for series in curves for point in series.points), strict=True)
    across, up = ticks(0, max(*steps, 4)), ticks(min(values), max(values))

    def x(step: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * step / across[-1]:.1f}"

    def y(value: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * (value - up[0]) / (up[-1] - up[0]):.1f}"

    parts = []
    for value in up:
        parts.append(f'<path d="M{_LEFT} {y(value)}H{_RIGHT}" stroke="#d8dce3"/>')
        parts.append(f'<text x="{_LEFT - 5}" y="{y(value)}" dy="4" text-anchor="end">{_label(value)}</text>')
    parts += [
        f'<text x="{x(step)}" y="{_BOTTOM + _LINE}" text-anchor="middle">{_label(step)}</text>' for step in across
    ]
    parts.append(f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_BOTTOM + 2 * _LINE}" text-anchor="middle">step</text>')
    turned = f"translate(12 {(_TOP + _BOTTOM) / 2}) rotate(-90)"
    parts.append(f'<text transform="{turned}" text-anchor="middle">{escape(quantity)}</text>')
    for number, (series, colour) in enumerate(zip(curves, _COLOURS, strict=False)):
        line = " ".join(f"{x(step)},{y(value)}" for step, value in series.points)
        parts.append(f'<polyline fill="none" stroke="{colour}" stroke-width="1.5" points="{line}"/>')
        if series.has_dots:
            parts += [
                f'<circle r="3" fill="{colour}" cx="{x(step)}" cy="{y(value)}"/>' for step, value in series.points
            ]
        parts.append(f'<text x="4" y="{_BOTTOM + (3 + number) * _LINE}" fill="{colour}">{escape(series.name)}</text>')
    width = max(_WIDTH, *(7 * len(series.name) for series in curves))
    height = _BOTTOM + (3 + len(curves)) * _LINE
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-size="12" '
        f'font-family="sans-serif" role="img" aria-label="{escape(quantity)} by step"'
        f' style="background:#fff">{"".join(parts)}</svg>'
    )
