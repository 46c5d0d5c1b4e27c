"""Replaces attention by its body, whose matmuls the plainest schedules can take one by one."""

from __future__ import annotations

from typing import Any

from ..ir import composites
from ..ir.graph import Function, Value
from ..rewrite import rewrite, rule


@rule(composites.attention)
def _spell_out(*operands: Value, **attrs: Any) -> Value:
    return composites.attention.body(*operands, **attrs)


def inline_attention(function: Function) -> None:
    rewrite(function, [_spell_out])
