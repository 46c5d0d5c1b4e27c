"""Schedules: each turns the kernels that it claims into a plan. None changes what they mean."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ..kernel import Kernel
from ..plan import Plan
from ..target import Target
from .attention import attention
from .depthwise import depthwise
from .expand_depthwise import expand_depthwise
from .gated import gated
from .gemm import conv, matmul
from .grouped import grouped
from .irregular import irregular
from .loops import loops
from .recurrence import recurrence
from .trees import trees
from .wide_concat import wide_concat
from .winograd import winograd

# In order of preference. A schedule returns whether it claims the kernel.
SCHEDULES: tuple[Callable[[Plan], bool], ...] = (
    irregular,
    wide_concat,
    recurrence,
    trees,
    attention,
    expand_depthwise,
    gated,
    grouped,
    matmul,
    depthwise,
    winograd,
    conv,
    loops,
)


def make_plan(kernel: Kernel, target: Target, knobs: Mapping[str, object]) -> Plan:
    plan = Plan(kernel, target, knobs)
    plan.schedule = next(schedule for schedule in SCHEDULES if schedule(plan)).__name__
    return plan
