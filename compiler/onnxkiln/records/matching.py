"""Finds the choices in a records file that apply to a compile."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby, pairwise

from onnxkiln.codegen.host.steps import Variant, Variants
from onnxkiln.codegen.kernel import Kernel
from onnxkiln.codegen.objects import digest
from onnxkiln.codegen.plan import Plan
from onnxkiln.options import CompileOptions
from onnxkiln_passes.ir.graph import Block, Function, Node
from onnxkiln_passes.ir.kinds import is_kernel

from .file import Hardware, Setting, device_name, read_records

Planner = Callable[[Node, Setting], Plan | None]  # None for a kernel that the target leaves out.


@dataclass(frozen=True)
class Matches:
    matched: int  # Kernels that the records have a choice for.
    tuned: int  # Those among them that differ from the default.
    stale: int  # Choices whose knobs the schedule no longer offers.
    foreign: int  # Choices for other hardware.
    unused: int  # Choices for kernels that this model does not have.
    unreadable: int  # Lines.


def kernel_nodes(block: Block) -> Iterator[Node]:
    for node in block.nodes:
        if is_kernel(node):
            yield node
        else:
            for region in node.regions:
                yield from kernel_nodes(region)


def offers(plan: Plan | None, knobs: Setting) -> bool:
    """Whether a plan that was made with `knobs` took them all."""
    return plan is not None and all(
        name in plan.knobs and plan.knobs[name][0] == value for name, value in knobs.items()
    )


def variants(by_size: Mapping[int, Setting]) -> list[Variant]:
    """Each setting serves the sizes that are nearer to its own, by ratio, than to another's."""
    measured = sorted(by_size)
    limits = [math.isqrt(low * high) + 1 for low, high in pairwise(measured)]
    ranges = [Variant(least, by_size[size]) for least, size in zip([0, *limits], measured)]
    return [next(alike) for _, alike in groupby(ranges, lambda variant: variant.knobs)]


def match(
    path: str | os.PathLike[str],
    function: Function,
    options: CompileOptions,
    architecture: str,
    plan: Planner,
) -> tuple[Variants, Matches]:
    records = read_records(path)
    # Naming a CPU or a GPU architecture asks for code for some other machine.
    name = None if options.cpu or options.gpu_arch else device_name(options.target)

    def is_ours(hardware: Hardware) -> bool:
        same = (hardware.target, hardware.architecture) == (options.target, architecture)
        return same and name in (None, hardware.name)

    latest: dict[str, dict[int, Setting]] = defaultdict(dict)
    for choice in (c for c in records.choices if is_ours(c.hardware)):
        if options.target != "cpu":  # A GPU has one setting for all sizes.
            latest[choice.kernel].clear()
        latest[choice.kernel][choice.size] = choice.knobs
    foreign = {(c.kernel, c.hardware, c.size) for c in records.choices if not is_ours(c.hardware)}

    found, stale = {}, 0
    for node in kernel_nodes(function.body):
        text = Kernel(node).text
        chosen = latest.pop(digest(text), {})
        usable = {n: knobs for n, knobs in chosen.items() if offers(plan(node, knobs), knobs)}
        stale += len(chosen) - len(usable)
        if usable:
            found[text] = variants(usable)
    return found, Matches(
        matched=len(found),
        tuned=sum(any(variant.knobs for variant in each) for each in found.values()),
        stale=stale,
        foreign=len(foreign),
        unused=sum(map(len, latest.values())),
        unreadable=records.unreadable,
    )
