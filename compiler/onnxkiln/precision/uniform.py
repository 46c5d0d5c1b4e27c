"""One form everywhere."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxkiln.codegen.backends import Backend
from onnxkiln.codegen.forms import Form
from onnxkiln.codegen.plan import KernelPlan
from onnxkiln_passes.ir import ops
from onnxkiln_passes.ir.builder import building
from onnxkiln_passes.ir.dtypes import F32
from onnxkiln_passes.ir.graph import Block, Function, Type, Value
from onnxkiln_runtime.errors import InvalidArgument, Unsupported

from .sites import Planner, Site

_SIDE = 256
# A kernel that lacks a form takes the first of these that it has. None is much less accurate.
_SUBSTITUTES = {
    Form.INT8_WEIGHTS: (Form.FLOAT16_WEIGHTS,),
    Form.INT4_WEIGHTS: (Form.INT8_WEIGHTS, Form.FLOAT16_WEIGHTS),
    Form.INT16: (Form.FLOAT16_WEIGHTS,),
    Form.INT8: (Form.INT16, Form.INT8_WEIGHTS, Form.FLOAT16_WEIGHTS),
    Form.BFLOAT16: (Form.FLOAT16_WEIGHTS,),
    Form.FLOAT16: (Form.TF32, Form.FLOAT16_WEIGHTS),
}


def named_form(name: str, backend: Backend) -> Form:
    if name not in list(Form):
        raise InvalidArgument(f"unknown precision {name!r}: use {', '.join(Form)}")
    if not _has_form(backend, Form(name)):
        offered = ", ".join(form for form in Form if _has_form(backend, form))
        raise Unsupported(f"This target has no {name} kernels. It has {offered}.")
    return Form(name)


def _has_form(backend: Backend, form: Form) -> bool:
    """Whether a plain dense layer can take it."""
    function = Function(Block([x := Value(Type(F32, (_SIDE, _SIDE)))]))
    weights = np.sin(np.arange(_SIDE**2, dtype=np.float32)).reshape(_SIDE, _SIDE)
    with building(function):
        function.body.use([ops.matmul(x, ops.constant(weights, F32))])
    planner = Planner(backend)
    return all(planner.plan(site, form) for site in planner.sites(function))


def everywhere(form: Form, sites: Sequence[Site], planner: Planner) -> dict[Site, Form]:
    return {site: nearest_plan(form, site, planner).form for site in sites}


def nearest_plan(form: Form, site: Site, planner: Planner) -> KernelPlan:
    plans = (planner.plan(site, each) for each in (form, *_SUBSTITUTES.get(form, ())))
    return next(filter(None, plans), site.plan)
