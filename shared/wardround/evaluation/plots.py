"""ROC and calibration plots, as SVG that needs no style sheet or script: a file of its own, or part of a page."""

import itertools
from collections.abc import Mapping, Sequence
from html import escape

import numpy as np

from wardround.evaluation.calibration import Calibration
from wardround.evaluation.roc import ScoreCounts

_SIDE, _LEFT, _TOP, _WIDTH, _LEGEND_TOP, _LINE = 300, 56, 34, 380, 392, 18
_LONGEST_NAME = 52
# Okabe and Ito's colours. Each line has its own dashes too, for print and for readers who see no colour.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("none", "7 3", "2 3", "9 3 2 3", "4 4")
_INK, _GRID, _CHANCE = "#1b2733", "#dbe2e8", "#7d8b98"

Points = np.ndarray | Sequence[tuple[float, float]]


def roc_plot(
    title: str, curves: Mapping[str, ScoreCounts], marks: Mapping[str, tuple[float, float]] | None = None
) -> str:
    """A curve for each name that has one, with its AUC. `marks` are operating points: (sensitivity, specificity)."""
    lines = []
    for name, counts in curves.items():
        auc = counts.auc
        if auc:
            lines.append((f"{_short(name, _LONGEST_NAME - 10)}: AUC {auc.value:.2f}", counts.roc))
    rings = {name: (1 - specificity, sensitivity) for name, (sensitivity, specificity) in (marks or {}).items()}
    return _plot(title, "1 \N{MINUS SIGN} specificity", "Sensitivity", lines, rings, has_dots=False)


def calibration_plot(title: str, curves: Mapping[str, Calibration]) -> str:
    lines = [(name, np.column_stack([each.predicted, each.observed])) for name, each in curves.items()]
    return _plot(title, "Probability given", "Share that was true", lines, {}, has_dots=True)


def _plot(
    title: str,
    across: str,
    upwards: str,
    lines: Sequence[tuple[str, np.ndarray]],
    rings: Mapping[str, tuple[float, float]],
    has_dots: bool,
) -> str:
    """A unit square with its diagonal, and a legend under it."""
    parts = [_text(_LEFT, 20, _short(title, 40), 'font-weight="600"'), *_axes(across, upwards)]
    rows = itertools.count(_LEGEND_TOP, _LINE)
    styles = zip(itertools.cycle(_COLOURS), itertools.cycle(_DASHES))
    for (name, points), (colour, dashes), row in zip(lines, styles, rows, strict=False):
        stroke = f'stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"'
        parts.append(_line(_placed(points), stroke))
        parts += [_circle(x, y, 3, colour, colour) for x, y in _placed(points) if has_dots]
        parts += [_line([(20, row - 4), (48, row - 4)], stroke), _text(_LEFT, row, _short(name))]
    for number, (name, point) in enumerate(rings.items(), start=1):
        row = next(rows)
        for x, y in (*_placed([point]), (34, row - 4)):
            parts += [_circle(x, y, 7, "#fff", _INK), _text(x, y + 4, str(number), 'text-anchor="middle"')]
        parts.append(_text(_LEFT, row, _short(name)))
    height = next(rows)
    summary = escape(_short("; ".join([title, *(name for name, _ in lines), *rings]), 2000))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" height="{height}" '
        f'role="img" aria-label="{summary}" font-family="sans-serif" font-size="12" fill="{_INK}">'
        f'<rect width="100%" height="100%" fill="#fff"/>{"".join(parts)}</svg>'
    )


def _axes(across: str, upwards: str) -> list[str]:
    bottom, middle = _TOP + _SIDE, 'text-anchor="middle"'
    parts = []
    for tick in np.linspace(0, 1, 6):
        x, y = _placed([(tick, tick)])[0]
        parts.append(_line([(x, _TOP), (x, bottom)], f'stroke="{_GRID}"'))
        parts.append(_line([(_LEFT, y), (_LEFT + _SIDE, y)], f'stroke="{_GRID}"'))
        parts.append(_text(x, bottom + 16, f"{tick:.0%}", middle))
        parts.append(_text(_LEFT - 6, y + 4, f"{tick:.0%}", 'text-anchor="end"'))
    parts.append(_line(_placed([(0, 0), (1, 1)]), f'stroke="{_CHANCE}" stroke-dasharray="1 3"'))
    parts.append(_text(_LEFT + _SIDE / 2, bottom + 34, across, middle))
    parts.append(_text(-(_TOP + _SIDE / 2), 14, upwards, f'{middle} transform="rotate(-90)"'))
    return parts


def _placed(points: Points) -> list[tuple[float, float]]:
    """Shares as pixels. Neighbours on the same half pixel are one, so a million cases make no larger a file."""
    pixels = np.round(2 * (np.asarray(points) * (_SIDE, -_SIDE) + (_LEFT, _TOP + _SIDE))) / 2
    return [point for point, _ in itertools.groupby(map(tuple, pixels.tolist()))]


def _line(points: Points, stroke: str) -> str:
    path = " ".join(f"{x:g},{y:g}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke-linejoin="round" {stroke}/>'


def _circle(x: float, y: float, radius: int, fill: str, stroke: str) -> str:
    return f'<circle cx="{x:g}" cy="{y:g}" r="{radius}" fill="{fill}" stroke="{stroke}"/>'


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {attributes}>{escape(text)}</text>'


def _short(text: str, letters: int = _LONGEST_NAME) -> str:
    """One line that fits, without the control characters that XML forbids."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= letters else text[: letters - 1] + "\N{HORIZONTAL ELLIPSIS}"
