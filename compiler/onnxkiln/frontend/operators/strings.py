"""Operators that read the characters of strings, which the runtime does in host steps."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence

from onnxkiln_passes.ir import control, ops
from onnxkiln_passes.ir.dtypes import BOOL, I64, STRING
from onnxkiln_passes.ir.errors import IRError, require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_runtime.string_steps import CASE_CHANGES, compile_pattern

from ..registry import converts


def _checked(pattern: str) -> str:
    """Refuses now what Python's `re` rejects or warns of, such as \\p{L} and [[:alpha:]]."""
    try:
        with warnings.catch_warnings(action="error"):
            compile_pattern(pattern)
    except (re.error, FutureWarning) as error:
        raise IRError(f"the pattern {pattern!r} is not supported: {error}") from error
    return pattern


@converts("StringConcat", since=20)
def string_concat(a: Value, b: Value) -> Value:
    a, b = ops.align(a, b)
    return control.host("concatenate", [a, b], [(STRING, ops.expand(a, b.shape).shape)], {})[0]


@converts("RegexFullMatch", since=20)
def regex_full_match(x: Value, *, pattern: str) -> Value:
    return control.host("full_match", [x], [(BOOL, x.shape)], {"pattern": _checked(pattern)})[0]


@converts("StringSplit", since=20)
def string_split(x: Value, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Value, ...]:
    results = [(STRING, (*x.shape, None)), (I64, x.shape)]
    return control.host("split", [x], results, {"delimiter": delimiter, "limit": maxsplit})


@converts("StringNormalizer", since=10)
def string_normalizer(
    x: Value,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Value:
    """Case follows Unicode's default rules, in every locale."""
    require(case_change_action in CASE_CHANGES, "unknown case_change_action")
    x = ops.require_shape(x, (1, x.shape[1]) if x.rank == 2 else [x.count], "the input's size")
    config = {
        "case": case_change_action,
        "stop_words": stopwords,
        "case_sensitive": bool(is_case_sensitive),
    }
    return control.host("normalize", [x], [(STRING, (*x.shape[:-1], None))], config)[0]


@converts("Tokenizer", domain="com.microsoft")
def tokenizer(
    x: Value,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Value:
    require(bool(separators) != bool(tokenexp), "give either separators or tokenexp")
    config = {
        "token": _checked(tokenexp),
        "separators": list(map(_checked, separators)),
        "shortest": mincharnum,
        "mark": bool(mark),
        "fill": pad_value,
    }
    return control.host("tokenize", [x], [(STRING, (*x.shape, None))], config)[0]
