"""Serves the steps that generated code hands back to Python, such as string operators."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from ctypes import c_int64
from typing import Any

from ..errors import InvalidArgument, OnnxKilnError, RuntimeException
from ..format.element_types import STRING, native_type
from ..format.manifest import Manifest
from ..system.addresses import view
from .failures import describe
from .native import Library
from .ports import StringTable, as_native

Function = Callable[..., Any]


def find_functions(
    manifest: Manifest, custom: Mapping[str, Function], seed: int | None
) -> dict[int, Function]:
    """The function of each host step, by the step's index."""
    names = {index: step.host["name"] for index, step in enumerate(manifest.steps) if step.host}
    functions: dict[int, Function] = {}
    for index in [index for index, name in names.items() if name == "random_key"]:
        from .operators.random_keys import RandomKeys

        # Its own, so the order of steps does not matter.
        functions[index] = RandomKeys(index, seed)
        del names[index]
    known = dict(custom)
    if any("::" not in name for name in names.values()):
        from .operators.string_steps import STEPS

        known |= STEPS
    if any(name.startswith("re2_") and "::" not in name for name in names.values()):
        from .operators import re2_steps

        known |= re2_steps.STEPS
    if missing := sorted(set(names.values()) - known.keys()):
        raise InvalidArgument(
            f"The model calls operators that are not registered: {', '.join(missing)}. "
            "Register custom operators on the SessionOptions."
        )
    return functions | {index: known[name] for index, name in names.items()}


class HostSteps:
    """The callback of one context. Steps with no function are transfers to or from `device`."""

    def __init__(
        self,
        manifest: Manifest,
        functions: Mapping[int, Function],
        device: Callable[[int, int], None] | None,
        library: Library,
        context: int,
    ) -> None:
        self._steps, self._functions, self._device = manifest.steps, functions, device
        self._library, self._context = library, context
        self.table = StringTable(())

    def __call__(self, index: int, arguments: int) -> None:
        step = self._steps[index]
        if not step.host:
            assert self._device
            self._device(index, arguments)
            return
        try:
            self._run(self._functions[index], step.host, arguments)
        except OnnxKilnError as error:
            raise type(error)(f"In {describe(step)}: {error}") from error
        except Exception as error:
            raise RuntimeException(f"In {describe(step)}: {error!r}") from error

    def allocate(self, size: int) -> int:
        """Memory in the run's arena, which generated code frees."""
        address = self._library.call("alloc", self._context, size)
        if not address:
            raise RuntimeException(f"cannot allocate {size} bytes")
        return address

    def _run(self, function: Function, host: Mapping[str, Any], arguments: int) -> None:
        count = sum(1 + rank for _, rank in (*host["operands"], *host["results"]))
        words, at = (c_int64 * count).from_address(arguments), 0
        operands = []
        for dtype, rank in host["operands"]:
            operand = view(words[at], native_type(dtype), words[at + 1 : at + 1 + rank])
            # The function may keep or change its operands, and the arena's memory is only lent.
            operands.append(self.table.strings(operand) if dtype == STRING else operand.copy())
            at += 1 + rank
        results = _as_results(function(*operands, **host["config"]), len(host["results"]))
        for number, (result, (dtype, rank)) in enumerate(zip(results, host["results"])):
            array = as_native(f"result {number}", result, dtype, rank, self.table)
            words[at : at + 1 + rank] = [self.allocate(array.nbytes), *array.shape]
            view(words[at], array.dtype, array.shape)[...] = array
            at += 1 + rank


def _as_results(returned: Any, count: int) -> Sequence[Any]:
    results = returned if isinstance(returned, list | tuple) else [returned]
    if len(results) < count:
        raise RuntimeException(f"expected {count} results, but got {len(results)}")
    return results
