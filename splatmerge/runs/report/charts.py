"""Small SVG charts. Every merge draws them, and importing matplotlib would add a second to each."""

import math
from collections.abc import Callable, Sequence
from html import escape

WIDTH, HEIGHT = 460, 220
LEFT, RIGHT, TOP, BOTTOM = 68, 18, 10, 36  # room for the axes' labels
MAX_TICKS = 6
MAX_DOTS = 60  # more would hide the line
BARS_WIDTH, BARS_HEIGHT = 200, 32

Points = Sequence[tuple[float, float]]  # steps and values
Scale = Callable[[float], float]  # from one of those to its place in the picture


def ticks(low: float, high: float) -> list[float]:
    """Evenly spaced round numbers, two or more, that enclose `low` and `high`."""
    span = max(high - low, 1e-3 * max(abs(low), abs(high))) or 1.0
    power = 10.0 ** math.floor(math.log10(span / (MAX_TICKS - 1)))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if span / (power * factor) <= MAX_TICKS - 1)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _label(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.5g}"


def line_chart(title: str, points: Sequence[tuple[float, float | None]]) -> str:
    """A figure of (step, value) points; empty if none has a value."""
    known = [(step, value) for step, value in points if value is not None]

    def marks(x: Scale, y: Scale) -> list[str]:
        parts = [f'<polyline points="{_path(known, x, y)}"/>']
        for step, value in known if len(known) <= MAX_DOTS else ():
            tip = f"<title>step {step}: {_label(value)}</title>"
            parts.append(f'<circle cx="{x(step)}" cy="{y(value)}" r="3">{tip}</circle>')
        return parts

    return _chart(title, known, marks)


def lines_chart(title: str, lines: Sequence[Points], colours: Sequence[str]) -> str:
    """A figure of many thin lines, each in its colour; empty if there is none."""

    def marks(x: Scale, y: Scale) -> list[str]:
        return [
            f'<polyline style="stroke:{colour};stroke-width:1;opacity:0.6" points="{_path(line, x, y)}"/>'
            for line, colour in zip(lines, colours, strict=True)
        ]

    return _chart(title, [point for line in lines for point in line], marks)


def _path(points: Points, x: Scale, y: Scale) -> str:
    return " ".join(f"{x(step)},{y(value)}" for step, value in points)


def _chart(title: str, known: Points, marks: Callable[[Scale, Scale], list[str]]) -> str:
    """Axes that enclose the `known` points, and the `marks` that are drawn for their two scales."""
    if not known:
        return ""
    across, up = (ticks(min(values), max(values)) for values in zip(*known, strict=True))

    def x(step: float) -> float:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * (step - across[0]) / (across[-1] - across[0]), 1)

    def y(value: float) -> float:
        return round(TOP + (HEIGHT - TOP - BOTTOM) * (up[-1] - value) / (up[-1] - up[0]), 1)

    parts = [f'<text x="{(WIDTH + LEFT - RIGHT) / 2}" y="{HEIGHT - 3}" class="across">step</text>']
    for value in up:
        parts.append(f'<line x1="{LEFT}" x2="{WIDTH - RIGHT}" y1="{y(value)}" y2="{y(value)}"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y(value) + 4:.1f}" class="up">{_label(value)}</text>')
    for step in across:
        parts.append(f'<text x="{x(step)}" y="{HEIGHT - BOTTOM + 16}" class="across">{_label(step)}</text>')
    parts += marks(x, y)
    svg = (
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    )
    return f"<figure><figcaption>{escape(title)}</figcaption>{svg}</figure>"


def histogram(counts: Sequence[int]) -> str:
    """Bars for equal bins over [0,1]."""
    width, tallest, bars = BARS_WIDTH / len(counts), max(*counts, 1), []
    for index, count in enumerate(counts):
        height = max(1.0, BARS_HEIGHT * count / tallest) if count else 0
        tip = f"<title>{index / len(counts):.2f} to {(index + 1) / len(counts):.2f}: {count:,}</title>"
        bars.append(
            f'<rect x="{index * width:.1f}" y="{BARS_HEIGHT - height:.1f}" width="{width - 1:.1f}" '
            f'height="{height:.1f}">{tip}</rect>'
        )
    return f'<svg class="bars" viewBox="0 0 {BARS_WIDTH} {BARS_HEIGHT}" role="img">{"".join(bars)}</svg>'
