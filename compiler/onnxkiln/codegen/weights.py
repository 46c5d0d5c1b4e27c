"""Lays constants out in the artifact. Each is computed only as it is written."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping

import numpy as np

from onnxkiln_passes.ir.dtypes import Array
from onnxkiln_passes.ir.evaluate import evaluate, static
from onnxkiln_passes.ir.expr import Buffer, Formula
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.op import buffers, compose, literal

from .encodings import folded_factors
from .plan import ALIGNMENT, KernelPlan, byte_size


class Weights:
    def __init__(self) -> None:
        self.size = 0
        self._offsets: dict[Hashable, int] = {}
        self._makers: list[tuple[int, Callable[[], Array]]] = []
        self._viewed: list[Value] = []  # Kept, because keys hold their addresses.

    def _add(self, key: Hashable, nbytes: int, make: Callable[[], Array]) -> int:
        if key not in self._offsets:
            self._offsets[key] = self.size
            self._makers.append((nbytes, make))
            self.size += nbytes + -nbytes % ALIGNMENT
        return self._offsets[key]

    def array(self, key: Hashable, array: Array) -> int:
        """The offset of an array. Equal keys share one copy."""
        return self._add(key, array.nbytes, lambda: array)

    def constant(self, value: Value) -> int:
        assert value.data is not None
        return self.array(value, value.data)

    def packed(self, plan: KernelPlan, buffer: Buffer, arguments: Mapping[Value, Value]) -> int:
        """`arguments` gives the model's value for each parameter of the plan's kernel."""
        packed = plan.packed[buffer]
        block, leaves, _ = packed.recipe
        sources = [arguments[leaf] for leaf in leaves]
        key = packed.key(sources)

        def make() -> Array:
            names = buffers(sources)
            formulas = compose(block, dict(zip(block.params, map(Formula.of, names))))
            arrays = {name: x.data for name, x in zip(names, sources) if x.data is not None}
            (result,) = block.results
            formula = formulas.get(result) or literal(result)
            whole = evaluate(formula, arrays)
            factors = [folded_factors(formula, arrays)] if packed.factored else []
            return packed.arrange(
                whole.T if packed.transposed else whole, *packed.options, *factors
            )

        self._viewed += sources
        if packed.ragged and key not in self._offsets:
            return self.array(key, make())
        return self._add(key, static([byte_size(buffer)])[0], make)

    def chunks(self) -> Iterator[Array | bytes]:
        for nbytes, make in self._makers:
            array = np.ascontiguousarray(make())
            assert array.nbytes == nbytes
            yield array
            yield bytes(-nbytes % ALIGNMENT)
