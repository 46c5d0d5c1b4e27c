"""Element types."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]
Kind: TypeAlias = Literal["bool", "int", "uint", "float", "half", "opaque"]

BY_NAME: dict[str, DType] = {}


@dataclass(frozen=True, eq=False)
class DType:
    """Arithmetic on a `half` type is done in float32. An `opaque` one is only moved or bitcast."""

    name: str  # As NumPy or ml_dtypes call it.
    short: str  # As the IR's text form calls it.
    kind: Kind
    storage: np.dtype[Any]

    @property
    def itemsize(self) -> int:
        return self.storage.itemsize

    @property
    def is_float(self) -> bool:
        return self.kind in ("float", "half")

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value."""
        if self.is_integer:
            return int(np.iinfo(self.storage).min), int(np.iinfo(self.storage).max)
        return (0, 1) if self.kind == "bool" else (-np.inf, np.inf)

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (self.name,)

    def __repr__(self) -> str:
        return self.short


def named(name: str) -> DType:
    return BY_NAME[name]


def _define(name: str, short: str, kind: Kind, storage: DTypeLike | None = None) -> DType:
    BY_NAME[name] = DType(name, short, kind, np.dtype(storage or name))
    return BY_NAME[name]


def opaque(name: str, storage: DTypeLike = "uint8") -> DType:
    """A type such as float8 or int4, held as the bits that ml_dtypes gives it."""
    return BY_NAME.get(name) or _define(name, name, "opaque", storage)


BOOL = _define("bool", "bool", "bool")
I8, I16, I32, I64 = (_define(f"int{n}", f"i{n}", "int") for n in (8, 16, 32, 64))
U8, U16, U32, U64 = (_define(f"uint{n}", f"u{n}", "uint") for n in (8, 16, 32, 64))
F32, F64 = (_define(f"float{n}", f"f{n}", "float") for n in (32, 64))
F16 = _define("float16", "f16", "half")
BF16 = _define("bfloat16", "bf16", "half", "uint16")
STRING = opaque("string", "int64")  # A handle into the run's table of distinct strings.
