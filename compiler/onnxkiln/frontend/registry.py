"""The table of operators. A converter's signature is its schema.

Inputs are positional, with None for one that is left out. Attributes are keywords in snake case:
text is `str`, a list is a tuple, a tensor is a constant `Value` and a graph is a `Subgraph`.
A keyword called `node` receives the `Site`. Several results are returned as a tuple.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from inspect import Parameter, signature
from typing import Any, TypeAlias, TypeVar

from onnxkiln_passes.ir import ops
from onnxkiln_passes.ir.builder import current
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Shape
from onnxkiln_passes.ir.term import free_symbols

from .reading.tensors import Strings

# An input with this annotation arrives as its integers, flattened. Each is a number where it is
# known, and otherwise a symbolic size.
Static: TypeAlias = Shape

# Outside ONNX's own domains, annotations are all that tells an attribute's type.
_TYPES: dict[str, type | tuple[type, ...]] = {"int": int, "float": (int, float), "str": str}
_TYPES |= dict.fromkeys(("Sequence[int]", "Sequence[float]", "Sequence[str]"), tuple)

_F = TypeVar("_F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Site:
    """What a converter may need to know of its node, beyond inputs and attributes."""

    name: str
    op_type: str
    opset: int
    outputs: Sequence[str]
    strings: Strings

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and bool(self.outputs[output])


@dataclass(frozen=True)
class Converter:
    domain: str
    op_type: str
    since: int
    function: Callable[..., Any]

    @cached_property
    def _parameters(self) -> tuple[list[Parameter], dict[str, Parameter], set[object]]:
        """The inputs, the attributes, and every kind of parameter that the function has."""
        every = signature(self.function).parameters.values()
        named = [p for p in every if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        return (
            named,
            {p.name: p for p in every if p.kind is p.KEYWORD_ONLY},
            {p.kind for p in every},
        )

    def __call__(
        self, inputs: Sequence[Any], attributes: Mapping[str, Any], site: Site
    ) -> tuple[Any, ...]:
        named, keywords, kinds = self._parameters
        arguments = [*inputs, *[None] * (len(named) - len(inputs))]
        if Parameter.VAR_POSITIONAL not in kinds:
            extra = [x for x in arguments[len(named) :] if x is not None]
            require(not extra, f"it takes at most {len(named)} inputs")
            del arguments[len(named) :]
        for k, parameter in enumerate(named):
            arguments[k] = _argument(parameter, arguments[k])
        given = {**attributes, **({"node": site} if "node" in keywords else {})}
        if Parameter.VAR_KEYWORD not in kinds:
            for name in given:
                require(name in keywords, f"it has no attribute {name!r}")
        for name, parameter in keywords.items():
            missing = parameter.default is parameter.empty and name not in given
            require(not missing, f"attribute {name!r} is missing")
            wanted = str(parameter.annotation).removesuffix(" | None")
            fits = name not in given or isinstance(given[name], _TYPES.get(wanted, object))
            require(fits, f"attribute {name!r} must be of type {wanted}")
        results = self.function(*arguments, **given)
        return results if type(results) is tuple else (results,)


def _argument(parameter: Parameter, value: Any) -> Any:
    wanted = str(parameter.annotation).removesuffix(" | None")
    if value is None:
        optional = parameter.default is not parameter.empty or wanted != str(parameter.annotation)
        require(optional, f"input {parameter.name!r} is missing")
        return None if parameter.default is parameter.empty else parameter.default
    if wanted in ("Value", "Static"):
        require(isinstance(value, Value), f"input {parameter.name!r} must be a tensor")
    return ops.to_sizes(_counted(value)) if wanted == "Static" else value


def _counted(x: Value) -> Value:
    """Exporters pick one number with `v[i:i+1]`, whose length only a run can confirm."""
    inputs = free_symbols(tuple(param.shape for param in current().function.body.params))
    if isinstance(x.count, int) or not inputs.isdisjoint(free_symbols(x.count)):
        return x
    return ops.require_shape(x, [1] * x.rank, "the number of values, which must be fixed,")


_TABLE: dict[tuple[str, str], list[Converter]] = {}


def converts(*op_types: str, since: int = 1, domain: str = "") -> Callable[[_F], _F]:
    """Register a converter, from opset `since` until a later one takes over."""

    def register(function: _F) -> _F:
        for op_type in op_types:
            versions = _TABLE.setdefault((domain, op_type), [])
            versions.append(Converter(domain, op_type, since, function))
            versions.sort(key=lambda converter: converter.since)
        return function

    return register


def find_converter(domain: str, op_type: str, opset: int) -> Converter | None:
    versions = _TABLE.get((domain, op_type), ())
    return next((c for c in reversed(versions) if c.since <= opset), None)


def all_converters() -> Iterator[Converter]:
    for _, versions in sorted(_TABLE.items()):
        yield from versions
