"""Places a program's steps in rows and columns, with data flowing downwards."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

MOST_COLUMNS = 4


def place(after: Mapping[int, Sequence[int]]) -> dict[int, tuple[int, int]]:
    """The row and column of each step, given the earlier steps that it reads, in program order."""
    sources = {step: [s for s in reads if s in after and s < step] for step, reads in after.items()}
    places: dict[int, tuple[int, int]] = {}
    taken: dict[int, set[int]] = defaultdict(set)
    row = 0
    for step, reads in sources.items():
        # Never above the step before, so that reading down the page follows the run.
        row = max([row, *(places[source][0] + 1 for source in reads)])
        row += len(taken[row]) == MOST_COLUMNS
        wanted = min((places[s][1] for s in reads if places[s][0] == row - 1), default=0)
        column = min(set(range(MOST_COLUMNS)) - taken[row], key=lambda c: (abs(c - wanted), c))
        taken[row].add(column)
        places[step] = row, column
    return places
