"""Draws speed against error as an SVG chart, with a panel for each model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from benchmarks.chart import document, text

OURS, PEERS, INT8 = "onnxkiln", "ONNX Runtime and OpenVINO, float32", "ONNX Runtime, dynamic int8"
COLOURS = {OURS: "#2b8a3e", PEERS: "#1c64b8", INT8: "#d9480f"}
COLUMNS, PANEL_WIDTH, PANEL_HEIGHT, MARGIN, TOP = 3, 200, 140, 48, 104
DECADES = 6  # Below an error of 1. A smaller error is drawn at the left edge.


class Point(NamedTuple):
    series: str
    label: str
    error: float
    seconds: float


def speeds(points: Sequence[Point]) -> list[float]:
    peer = min(point.seconds for point in points if point.series == PEERS)
    return [peer / point.seconds for point in points]


def dot(x: float, y: float, series: str) -> str:
    return f'<circle cx="{x:.0f}" cy="{y:.0f}" r="4" fill="{COLOURS[series]}"/>'


def panel(name: str, points: Sequence[Point], left: int, top: int, most: int) -> Iterator[str]:
    def across(error: float) -> float:
        decade = math.log10(min(max(error, 10**-DECADES), 1))
        return left + PANEL_WIDTH * (1 + decade / DECADES)

    def down(speed: float) -> float:
        return top + PANEL_HEIGHT * (1 - speed / most)

    yield text(left, top - 8, name, 'font-weight="bold"')
    for speed in range(0, most + 1, 1 + most // 6):
        yield f'<path d="M{left} {down(speed):.0f}h{PANEL_WIDTH}" stroke="#e4e6eb"/>'
        yield text(left - 8, down(speed) + 4, f"{speed}x", 'text-anchor="end"')
    for decade in range(2, DECADES + 1, 2):
        x = across(10**-decade)
        yield f'<path d="M{x:.0f} {top}v{PANEL_HEIGHT}" stroke="#e4e6eb"/>'
        yield text(x, down(0) + 16, f"1e-{decade}", 'text-anchor="middle"')
    places = [(across(p.error), down(speed), p.series) for p, speed in zip(points, speeds(points))]
    line = " ".join(f"{x:.0f},{y:.0f}" for x, y, series in sorted(places) if series == OURS)
    yield f'<polyline points="{line}" fill="none" stroke="{COLOURS[OURS]}"/>'
    yield from (dot(*place) for place in places)


def draw(curves: Mapping[str, Sequence[Point]], setup: str) -> str:
    most = math.ceil(max(speed for points in curves.values() for speed in speeds(points)))
    title = "Speed over the faster float32 peer, against relative error"
    parts = [
        text(16, 26, title, 'font-size="16" font-weight="bold"'),
        text(16, 45, setup, 'fill="#5b6475"'),
    ]
    for x, series in zip((20, 120, 380), COLOURS):
        parts += [dot(x, 63, series), text(x + 10, 67, series)]
    for number, (name, points) in enumerate(curves.items()):
        row, column = divmod(number, COLUMNS)
        left, top = MARGIN + column * (PANEL_WIDTH + MARGIN), TOP + row * (PANEL_HEIGHT + 56)
        parts += panel(name, points, left, top, most)
    return document(parts, top + PANEL_HEIGHT + 32)
