"""Seeded inputs that a model accepts: where it refuses the guessed sizes, its error leads on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, TypeVar

from onnxkiln.feeds.generate import SAMPLE_RATE, generate_feeds, guess_sizes, shape_of
from onnxkiln_runtime.errors import InvalidArgument, RuntimeException
from onnxkiln_runtime.format.manifest import Port

MOST_TRIES = 100
MOST_NEW_ELEMENTS = 1 << 22
USUAL_SIZES = (1, 512, SAMPLE_RATE)

_T = TypeVar("_T")


def fit_feeds(
    ports: Sequence[Port], given: Mapping[str, int], run: Callable[[dict[str, Any]], _T]
) -> tuple[dict[str, Any], _T]:
    """The first inputs that `run` takes, and what it gives. If none, the error of the first.

    One size changes at a time, and never one of the `given`. A change that leads to another error
    has made progress, and the search goes on from there.
    """

    def elements(sizes: Mapping[str, int]) -> int:
        return sum(prod(shape_of(port, sizes)) for port in ports if not port.default)

    waiting = [guess_sizes(ports) | dict(given)]
    most = elements(waiting[0]) + MOST_NEW_ELEMENTS
    errors: dict[object, Exception] = {}
    for _ in range(MOST_TRIES):
        feeds = generate_feeds(ports, sizes := waiting.pop())
        try:
            return feeds, run(feeds)
        except (InvalidArgument, RuntimeException) as error:
            cause, first, second = getattr(error, "check", None) or (str(error), 0, 0)
            if errors.setdefault(cause, error) is error:
                free = {name: size for name, size in sizes.items() if name not in given}
                changes = dict.fromkeys(_changes(free, first, second))
                trials = (sizes | {name: size} for name, size in reversed(changes))
                waiting += [trial for trial in trials if trial != sizes and elements(trial) <= most]
        if not waiting:
            break
    raise next(iter(errors.values()))


def _changes(sizes: Mapping[str, int], first: int, second: int) -> Iterator[tuple[str, int]]:
    """New sizes that might reconcile the two numbers of a failed check, the likeliest first."""
    pairs = sorted([(first, second), (second, first)], reverse=True) if first * second > 0 else []
    for found, wanted in pairs:
        yield from ((name, abs(wanted)) for name, size in sizes.items() if size == found)
    for found, wanted in pairs:
        for name, size in sorted(sizes.items(), key=lambda item: -item[1]):
            if size > 1 and size * wanted % found == 0:
                yield name, size * wanted // found
    for usual in USUAL_SIZES:
        yield from ((name, usual) for name, size in sizes.items() if size > 1)
