"""The cost model: what a kernel takes in each form, at the sizes and calls of the samples."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from onnxkiln.codegen.emit.typical_sizes import guess
from onnxkiln.codegen.plan import THREADS, KernelPlan
from onnxkiln.codegen.weights import Weights
from onnxkiln_passes.ir.sizes import Size
from onnxkiln_passes.ir.term import substitute

from .probes import Calls
from .sites import Site, multiplies

# What one core reads in a cycle, by the most bytes that are read between two uses of one.
_READ_RATES = ((1 << 20, 32), (16 << 20, 16), (math.inf, 6))
_CALL_CYCLES = 500
_SIZE_WEIGHT = 0.2  # Halving the weights' bytes is worth as much as a tenth of the time.
_USUAL_THREADS = 2  # Not this machine's, on which the choice must not depend.


def _at(size: Size, plan: KernelPlan, values: Sequence[int]) -> int:
    known = dict(zip(plan.kernel.symbols, values)) | dict.fromkeys(THREADS.free, _USUAL_THREADS)
    return guess(substitute(size, known))


def flops(site: Site, calls: Calls | None) -> int:
    """In float32. With no calls to go by, those of one call at usual sizes."""
    counts: Mapping[tuple[int, ...], int] = calls.of(site) if calls else {(): 1}
    amount = site.plan.work().flops
    return sum(count * _at(amount, site.plan, values) for values, count in counts.items())


def _total_bytes(plans: Iterable[tuple[Site, KernelPlan]]) -> int:
    """Of their weights in an artifact. Nothing is packed to find it."""
    weights = Weights()
    for site, plan in plans:
        arguments = dict(zip(plan.kernel.body.params, site.kernel.arguments))
        unpacked = [x for x in plan.inputs() if x in plan.kernel.constants]
        for buffer, packed in plan.packed.items():
            if packed.ragged:
                unpacked += packed.recipe[1]
            else:
                weights.packed(plan, buffer, arguments)
        for x in unpacked:
            weights.constant(arguments[x])
    return weights.size


class CostModel:
    def __init__(self, sites: Sequence[Site], calls: Calls, samples: int) -> None:
        self._calls = calls
        counts = {site: calls.of(site).total() for site in sites if multiplies(site.node)}
        # A loop's weights can stay in a cache that the whole model's do not fit.
        self._looped = {site for site, count in counts.items() if count > samples}
        self._looped_rate = _read_rate(site for site in counts if site in self._looped)
        self._rate = _read_rate(site for site, count in counts.items() if count)
        self.cycles = sum(self._cycles(site, site.plan) for site in sites)  # Of all the samples.
        self._bytes = _total_bytes((site, site.plan) for site in sites)

    def cost(self, plans: Mapping[Site, KernelPlan]) -> float:
        """As a share of the float32 model's time, with a little for the file's size."""
        cycles = sum(self._cycles(site, plan) for site, plan in plans.items())
        size = _total_bytes(plans.items()) / max(self._bytes, 1)
        return cycles / max(self.cycles, 1) + _SIZE_WEIGHT * size

    def _cycles(self, site: Site, plan: KernelPlan) -> float:
        if not multiplies(site.node):  # A run reads only a few rows of a table.
            plan, reading = site.plan, 0.0
        else:
            rate = self._looped_rate if site in self._looped else self._rate
            reading = _total_bytes([(site, plan)]) / rate
        computing = plan.work().cycles
        # Prefetching hides most of the shorter time behind the longer.
        return sum(
            count * (_CALL_CYCLES + math.hypot(_at(computing, plan, values), reading))
            for values, count in self._calls.of(site).items()
        )


def _read_rate(sites: Iterable[Site]) -> int:
    total = _total_bytes((site, site.plan) for site in sites)
    return next(rate for most, rate in _READ_RATES if total <= most)
