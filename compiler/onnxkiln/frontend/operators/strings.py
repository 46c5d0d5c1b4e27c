"""Operators that read the characters of strings, which the runtime does in host steps."""

from __future__ import annotations

import re
from collections.abc import Sequence

from onnxkiln_passes.ir import control, ops
from onnxkiln_passes.ir.dtypes import BOOL, I64, STRING
from onnxkiln_passes.ir.errors import IRError, require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_runtime.execution.operators.string_steps import CASE_CHANGES

from ..registry import converts

# One ASCII character or class, perhaps repeated, such as scikit-learn's [a-zA-Z0-9_]+.
_PLAIN_CHARACTER = r"(?:[\w ,;:!/]|\\[dw])"
_PLAIN_RANGE = r"(?:a-z|A-Z|0-9)"
_PLAIN_PATTERN = re.compile(
    rf"(?:{_PLAIN_CHARACTER}|\[(?:{_PLAIN_RANGE}|{_PLAIN_CHARACTER})+\])\+?", re.ASCII
)
_ANY_CHARACTER = "(?s)."


def _need_re2(*patterns: str) -> bool:
    """Refuses a pattern that RE2 rejects."""
    intricate = [pattern for pattern in patterns if not _PLAIN_PATTERN.fullmatch(pattern)]
    for pattern in intricate:
        from onnxkiln_runtime.execution.operators.re2_steps import PatternError, compile_pattern

        try:
            compile_pattern(pattern)
        except PatternError as error:
            cause = error.args[0].decode(errors="replace")
            raise IRError(f"RE2 rejects the pattern {pattern!r}: {cause}") from error
    return bool(intricate)


@converts("StringConcat", since=20)
def string_concat(a: Value, b: Value) -> Value:
    a, b = ops.align(a, b)
    return control.host("concatenate", [a, b], [(STRING, ops.expand(a, b.shape).shape)], {})[0]


@converts("RegexFullMatch", since=20)
def regex_full_match(x: Value, *, pattern: str) -> Value:
    step = "re2_match" if _need_re2(pattern) else "full_match"
    return control.host(step, [x], [(BOOL, x.shape)], {"pattern": pattern})[0]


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
    require(mincharnum > 0, "mincharnum must be positive")
    if tokenexp == "." or tuple(separators) == ("",):
        step, tokenexp, separators = "tokenize", _ANY_CHARACTER, ()
    else:
        step = "re2_tokenize" if _need_re2(*(separators or [tokenexp])) else "tokenize"
    config = {
        "token": tokenexp,
        "separators": separators,
        "shortest": mincharnum,
        "mark": bool(mark),
        "fill": pad_value,
    }
    return control.host(step, [x], [(STRING, (*x.shape, None))], config)[0]
