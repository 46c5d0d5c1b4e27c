"""Markdown tables that can be printed a row at a time."""

from collections.abc import Iterable, Sequence

FIRST_WIDTH, WIDTH = 32, 12


def row(cells: Iterable[str]) -> str:
    first, *rest = cells
    return (
        "| " + " | ".join([first.ljust(FIRST_WIDTH), *(cell.rjust(WIDTH) for cell in rest)]) + " |"
    )


def header(titles: Sequence[str]) -> str:
    rule = ["-" * FIRST_WIDTH, *("-" * (max(WIDTH, len(title)) - 1) + ":" for title in titles[1:])]
    return f"\n{row(titles)}\n{row(rule)}"


def figure(value: float | None, scale: float = 1.0) -> str:
    """Three significant digits, or a dash for what was not measured."""
    if value is None:
        return "-"
    value *= scale
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"
