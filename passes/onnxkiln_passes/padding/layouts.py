"""Where a tensor's axes hold the batch and the positions, and which ops keep tokens apart."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..analysis.regroup import exact_quotient
from ..ir import composites as c
from ..ir import irregular, quantization, sizes
from ..ir import primitives as p
from ..ir.graph import Node, Value
from ..ir.kinds import POINTWISE
from ..ir.sizes import Shape, Size
from ..patterns import reshaped, transposed

Role = Literal["text", "position", "feature"]

_BY_ELEMENT = (*POINTWISE, p.broadcast, quantization.quantize, quantization.dequantize)
_ALONG_AXES = (
    *(c.layer_norm, c.rms_norm, c.softmax, c.log_softmax),
    *(p.reduce, p.concat, irregular.cumulate),
)


class Factor(NamedTuple):
    role: Role
    size: Size


Axis = tuple[Factor, ...]  # Outermost first. None has size one.


def features(size: Size) -> Axis:
    return () if size == 1 else (Factor("feature", size),)


def has_tokens(axis: Axis) -> bool:
    return any(factor.role != "feature" for factor in axis)


def _joined(factors: Iterable[Factor]) -> Axis:
    """With neighbouring features as one."""
    joined: list[Factor] = []
    for factor in factors:
        if joined and factor.role == joined[-1].role == "feature":
            factor = Factor("feature", joined.pop().size * factor.size)
        joined.append(factor)
    return tuple(joined)


@dataclass(frozen=True)
class Layout:
    axes: tuple[Axis, ...]

    @property
    def roles(self) -> set[Role]:
        return {factor.role for axis in self.axes for factor in axis} - {"feature"}

    def _factor_sizes(self, texts: Size, positions: Size) -> list[list[Size]]:
        new = {"text": texts, "position": positions}
        return [[new.get(f.role, f.size) for f in axis] for axis in self.axes]

    def shape(self, texts: Size, positions: Size) -> Shape:
        """That of such a tensor for another count of texts and of positions."""
        return tuple(map(sizes.product, self._factor_sizes(texts, positions)))

    def like(self, shape: Shape) -> Layout | None:
        """Of a tensor that differs only in its features, or that broadcasts."""
        own = ((),) * (len(shape) - len(self.axes)) + self.axes
        axes = []
        for axis, size in zip(own[len(own) - len(shape) :], shape):
            whole = has_tokens(axis) and size != 1
            if whole and size != sizes.product(factor.size for factor in axis):
                return None
            axes.append(axis if whole else features(size))
        return Layout(tuple(axes))

    def reshaped(self, shape: Shape) -> Layout | None:
        left = list(_joined(factor for axis in self.axes for factor in axis))
        axes: list[Axis] = []
        for size in reversed(shape):
            axis: list[Factor] = []
            while size != 1:
                if not left or size == 0 or (factor := left.pop()).size == 0:
                    return None
                if (rest := exact_quotient(size, factor.size)) is None:
                    outer = exact_quotient(factor.size, size)
                    if outer is None or factor.role != "feature":
                        return None
                    left.append(Factor("feature", outer))
                    factor, rest = Factor("feature", size), 1
                axis.insert(0, factor)
                size = rest
            axes.insert(0, tuple(axis))
        return None if left else Layout(tuple(axes))

    def relabelled(self, shape: Shape) -> Layout | None:
        axes = []
        for axis, size in zip(self.axes, shape):
            if not has_tokens(axis):
                axis = features(size)
            elif len(axis) == 1 and size != 1:
                axis = (Factor(axis[0].role, size),)
            elif size != sizes.product(factor.size for factor in axis):
                return None
            axes.append(axis)
        return Layout(tuple(axes))

    def _tokens_first(self, texts: Size, positions: Size) -> tuple[Shape, list[int]]:
        """A shape with an axis for each factor, and the order that puts its tokens first."""
        roles = [factor.role for axis in self.axes for factor in axis]
        order = sorted(range(len(roles)), key=lambda k: _ORDER.index(roles[k]))
        return tuple(n for axis in self._factor_sizes(texts, positions) for n in axis), order

    def split(self, x: Value, texts: Size, positions: Size) -> Value:
        """`x` as [texts, positions, *features]. An axis that it lacks has size one."""
        factors, order = self._tokens_first(texts, positions)
        x = transposed(reshaped(relabelled(x, self.shape(texts, positions)), factors), order)
        roles = self.roles
        lead = (texts if "text" in roles else 1, positions if "position" in roles else 1)
        return reshaped(x, (*lead, *x.shape[len(roles) :]))

    def join(self, x: Value, texts: Size, positions: Size) -> Value:
        """The inverse of `split`."""
        factors, order = self._tokens_first(texts, positions)
        x = transposed(reshaped(x, p.take(factors, order)), p.inverse(order))
        return reshaped(x, self.shape(texts, positions))


_ORDER = ("text", "position", "feature")


def relabelled(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else p.relabel(x, shape=shape)


def _across(node: Node, layout: Layout, shape: Shape, *, forward: bool) -> Layout | None:
    if node.op is p.transpose:
        perm = node.attrs["perm"]
        return Layout(p.take(layout.axes, perm if forward else p.inverse(perm)))
    if node.op is p.reshape:
        return layout.reshaped(shape)
    return layout.relabelled(shape) if node.op is p.relabel else layout.like(shape)


def touched_axes(node: Node) -> Iterable[int] | None:
    """The axes of its result along which a node moves or mixes elements, if that is known."""
    attrs = node.attrs
    if node.op in (*_BY_ELEMENT, p.transpose, p.reshape, p.relabel):
        return ()
    if node.op in _ALONG_AXES:
        return tuple(attrs.get("axes", [attrs.get("axis")]))
    if node.op is p.slice:
        cuts = zip(attrs["starts"], attrs["steps"], attrs["shape"], node.operands[0].shape)
        return [axis for axis, (*cut, whole) in enumerate(cuts) if cut != [0, 1, whole]]
    if node.op is p.pad:
        return [axis for axis, pair in enumerate(attrs["pads"]) if pair != (0, 0)]
    return [-1] if node.op is p.matmul else None


def operand_layouts(node: Node, result: Layout) -> list[Layout] | None:
    """Those of the operands, if each token of the result depends on no other token of theirs."""
    touched = touched_axes(node)
    if touched is None or any(has_tokens(result.axes[axis]) for axis in touched):
        return None
    if node.op is p.matmul:
        a, b = node.operands
        matrices = result.like((*b.shape[:-2], 1, 1))
        if matrices is None or matrices.roles:
            return None
        found = [result.like(a.shape), Layout(tuple(map(features, b.shape)))]
    else:
        found = [_across(node, result, x.shape, forward=False) for x in node.operands]
    layouts = [layout for layout in found if layout]
    return layouts if len(layouts) == len(found) else None


def lookup_layouts(node: Node, result: Layout) -> list[Layout] | None:
    """As `operand_layouts`, for a gather in which each token has its own row of a table."""
    (table, *indices), start = node.operands, node.attrs["axis"]
    picks = Layout(result.axes[start : start + max(index.rank for index in indices)])
    found = [Layout(tuple(map(features, table.shape))), *(picks.like(i.shape) for i in indices)]
    layouts = [layout for layout in found if layout]
    return layouts if picks.roles == result.roles and len(layouts) == len(found) else None


def result_layout(node: Node, operand: Layout) -> Layout | None:
    """What the result's must be, if `operand_layouts` is to give `operand`."""
    if touched_axes(node) is None:
        return None
    return _across(node, operand, node.result.shape, forward=True)
