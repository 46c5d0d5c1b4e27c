"""What a record is about: a kernel's anchor, with its sizes and types, but nothing fused into it.

Records outlive releases, so a problem is spelt here and not by the IR's printer.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from onnxkiln.codegen.emit.typical_sizes import guess
from onnxkiln.codegen.kernel import Kernel
from onnxkiln_passes.ir import primitives, sizes
from onnxkiln_passes.ir.graph import Node, Value
from onnxkiln_passes.ir.kinds import is_anchor
from onnxkiln_passes.ir.op import Irregular
from onnxkiln_passes.ir.sizes import Poly, Shape, Size


class Problem(NamedTuple):
    name: str  # Such as `matmul(f32[?, 40], constant f32[40, 56]) -> f32`.
    size: Size  # The elements that it reads and writes, apart from constants.


def problem_of(kernel: Kernel) -> Problem:
    """A cheaper form makes another problem, so its records apply to no other compile."""
    name, size = float32_problem(kernel)
    return Problem(f"{name} in {kernel.form}" if kernel.form.label else name, size)


def float32_problem(kernel: Kernel) -> Problem:
    """A scatter or a sort counts as an anchor. With none at all, the results are the problem."""
    nodes = [n for n in kernel.body.nodes if is_anchor(n) or isinstance(n.op, Irregular)]
    if not nodes:
        results = kernel.body.results
        types = _listed(f"{x.dtype}{_spelt(x.shape)}" for x in results)
        return Problem(f"elementwise -> {types}", sizes.total(x.count for x in results))
    operands = [x for node in nodes for x in node.operands if not kernel.is_constant(x)]
    results = tuple(x for node in nodes for x in node.results)
    name = "; ".join(_describe_anchor(kernel, node) for node in nodes)
    return Problem(name, sizes.total(x.count for x in (*operands, *results)))


def _describe_anchor(kernel: Kernel, node: Node) -> str:
    """A product's precision is among its types and attributes, so it makes another problem."""
    operands = [
        _describe_operand(kernel, x, shape) for x, shape in zip(node.operands, _shapes(node))
    ]
    # A float, such as an epsilon or a scale, changes no loop.
    attributes = [
        f"{key}={_spelt(attr)}"
        for key, attr in sorted(node.attrs.items())
        if not isinstance(attr, float | None)
    ]
    types = _listed(str(x.dtype) for x in node.results)
    return f"{node.op.name}({_listed([*operands, *attributes])}) -> {types}"


def _shapes(node: Node) -> list[Shape]:
    shapes = [x.shape for x in node.operands]
    if node.op is primitives.matmul and len(shapes[1]) == 2:
        *rows, depth = shapes[0]  # However they are split, these are the rows of one matrix.
        shapes[0] = (sizes.product(rows), depth)
    return shapes


def _describe_operand(kernel: Kernel, x: Value, shape: Shape) -> str:
    description = f"{x.dtype}{_spelt(shape)}"
    if not kernel.is_constant(x):
        return description
    stored = max(_stored_arrays(x), key=lambda array: guess(array.count), default=x)
    narrow = "" if stored.dtype is x.dtype else f" stored as {stored.count} {stored.dtype}"
    return f"constant {description}{narrow}"


def _stored_arrays(constant: Value) -> Iterator[Value]:
    """Narrow weights are widened inside the kernel."""
    pending, seen = [constant], {constant}
    for x in pending:
        if x.producer is None:
            yield x
        else:
            pending += [operand for operand in x.producer.operands if operand not in seen]
            seen.update(x.producer.operands)


def _spelt(part: object) -> str:
    """A size that only a run knows is `?`."""
    if isinstance(part, tuple):
        return f"[{_listed(map(_spelt, part))}]"
    return "?" if isinstance(part, Poly) else str(part)


def _listed(parts: Iterable[str]) -> str:
    return ", ".join(parts)
