"""The host steps that run patterns on RE2. It searches UTF-8, in which a restart costs nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...errors import Unsupported
from ..ports import Array
from .string_steps import token_rows

try:
    import re2
except ImportError as error:
    raise Unsupported(
        "The model's patterns need the google-re2 package. "
        "Install it, or onnxkiln-runtime's extra of the name re2."
    ) from error

PatternError = re2.error


def compile_pattern(pattern: str, *, longest: bool = False) -> Any:
    options = re2.Options()
    options.longest_match, options.never_capture, options.log_errors = longest, True, False
    return re2.compile(pattern, options)


def re2_match(x: Array, *, pattern: str) -> list[Array]:
    match = compile_pattern(pattern).fullmatch
    return [np.array([match(text.encode()) is not None for text in x.flat], bool).reshape(x.shape)]


def _after_character(text: bytes, position: int) -> int:
    position += 1
    while position < len(text) and text[position] & 0xC0 == 0x80:
        position += 1
    return position


def _matches(pattern: Any, text: bytes, shortest: int) -> Iterator[bytes]:
    """A match that is too short may hold the start of a longer one."""
    position = 0
    while position < len(text) and (match := pattern.search(text, position)):
        start, position = match.span()
        if len(text[start:position].decode()) >= shortest:
            yield text[start:position]
        else:
            position = _after_character(text, start)


def _between(separator: Any, text: bytes) -> Iterator[bytes]:
    """An empty separator swallows the character after it, as in ONNX Runtime."""
    position = 0
    while position < len(text) and (gap := separator.search(text, position)):
        start, end = gap.span()
        yield text[position:start]
        position = end if end > start else _after_character(text, start)
    yield text[position:]


def re2_tokenize(
    x: Array, *, token: str, separators: list[str], shortest: int, mark: bool, fill: str
) -> list[Array]:
    word, *gaps = (compile_pattern(pattern, longest=True) for pattern in (token, *separators))

    def tokens(text: str) -> list[str]:
        found = list(_matches(word, text.encode(), shortest)) if token else [text.encode()]
        for gap in gaps:
            found = [part for piece in found for part in _between(gap, piece)]
        return [piece.decode() for piece in found]

    return [token_rows(x, map(tokens, x.flat), shortest, mark, fill)]


STEPS: dict[str, Callable[..., list[Array]]] = {
    "re2_match": re2_match,
    "re2_tokenize": re2_tokenize,
}
