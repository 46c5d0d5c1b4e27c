"""Markdown tables that can be printed a row at a time."""

from collections.abc import Sequence

FIRST_WIDTH, LEAST_WIDTH = 28, 6


class Table:
    def __init__(self, *titles: str) -> None:
        self._widths = [FIRST_WIDTH, *(max(LEAST_WIDTH, len(title)) for title in titles[1:])]
        rule = ["-" * FIRST_WIDTH, *(":".rjust(width, "-") for width in self._widths[1:])]
        self.header = f"\n{self.row(titles)}\n{self.row(rule)}"

    def row(self, cells: Sequence[str]) -> str:
        rest = (cell.rjust(width) for cell, width in zip(cells[1:], self._widths[1:]))
        return f"| {' | '.join([cells[0].ljust(FIRST_WIDTH), *rest])} |"


def figure(value: float | None, scale: float = 1.0) -> str:
    """Three significant digits, or a dash for what was not measured."""
    if value is None:
        return "-"
    value *= scale
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"
