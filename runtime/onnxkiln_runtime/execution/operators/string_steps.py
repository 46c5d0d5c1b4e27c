"""The host steps of string operators. Each takes and gives arrays, with strings as objects."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ...errors import InvalidArgument
from ..ports import Array
from .murmur import hash_strings

CASE_CHANGES: dict[str, Callable[[str], str]] = {
    "NONE": str,
    "LOWER": str.lower,
    "UPPER": str.upper,
}


def _like(x: Array, items: Iterable[Any], dtype: Any = object) -> Array:
    return np.array(list(items), dtype).reshape(x.shape)


def _padded(x: Array, rows: Sequence[list[str]], fill: str) -> Array:
    """A list for each element of `x`, along a new last axis."""
    width = max(map(len, rows), default=0)
    return np.array([row + [fill] * (width - len(row)) for row in rows], object).reshape(
        *x.shape, width
    )


def token_rows(x: Array, rows: Iterable[list[str]], shortest: int, mark: bool, fill: str) -> Array:
    kept = [[token for token in row if len(token) >= shortest] for row in rows]
    if mark and any(kept):
        kept = [["\x02", *row, "\x03"] for row in kept]
    return _padded(x, kept, fill)


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """For patterns so plain that Python's `re`, which is quicker to call, reads them like RE2."""
    return re.compile(pattern, re.ASCII)


def concatenate(a: Array, b: Array) -> list[Array]:
    return [np.asarray(a + b, object)]


def full_match(x: Array, *, pattern: str) -> list[Array]:
    match = compile_pattern(pattern).fullmatch
    return [_like(x, (match(text) is not None for text in x.flat), bool)]


def split(x: Array, *, delimiter: str, limit: int) -> list[Array]:
    rows: list[list[str]] = [
        text.split(delimiter or None, limit) if text else [] for text in x.flat
    ]
    return [_padded(x, rows, ""), _like(x, map(len, rows), np.int64)]


def normalize(x: Array, *, case: str, stop_words: list[str], case_sensitive: bool) -> list[Array]:
    fold = str if case_sensitive else str.lower
    stops = set(map(fold, stop_words))
    kept = [CASE_CHANGES[case](text) for text in x.flat if fold(text) not in stops] or [""]
    return [np.array(kept, object).reshape(*x.shape[:-1], -1)]


def tokenize(
    x: Array, *, token: str, separators: list[str], shortest: int, mark: bool, fill: str
) -> list[Array]:
    def between(text: str, separator: str) -> list[str]:
        edges = [edge for gap in compile_pattern(separator).finditer(text) for edge in gap.span()]
        return [text[start:end] for start, end in zip([0, *edges[1::2]], [*edges[::2], None])]

    def tokens(text: str) -> list[str]:
        found = [match[0] for match in compile_pattern(token).finditer(text)] if token else [text]
        for separator in separators:
            found = [part for piece in found for part in between(piece, separator)]
        return found

    return [token_rows(x, map(tokens, x.flat), shortest, mark, fill)]


def rank_strings(x: Array) -> list[Array]:
    """Integers in the order of the strings, which is that of their UTF-8 bytes."""
    ranks = {text: rank for rank, text in enumerate(sorted(set(x.flat)))}
    return [_like(x, map(ranks.get, x.flat), np.int64)]


def format_numbers(x: Array) -> list[Array]:
    def spell(number: float) -> str:
        if isinstance(number, int):
            return str(int(number))
        return f"{number:.8g}".replace("nan", "NaN").replace("inf", "INF")

    return [_like(x, map(spell, x.ravel().tolist()))]


def parse_numbers(x: Array, *, dtype: str) -> list[Array]:
    def parse(text: str) -> float:
        try:
            if dtype == "float64":
                return float(text)
            whole = int(text) if text.strip().lstrip("+-").isdigit() else int(float(text))
        except (ValueError, OverflowError) as error:
            raise InvalidArgument(f"{text!r} is not a number of the type asked for") from error
        return whole % 2**64

    return [_like(x, map(parse, x.flat), dtype)]


STEPS: dict[str, Callable[..., Sequence[Array]]] = {
    step.__name__: step
    for step in (
        concatenate,
        full_match,
        split,
        normalize,
        tokenize,
        rank_strings,
        hash_strings,
        format_numbers,
        parse_numbers,
    )
}
