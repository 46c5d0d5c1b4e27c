"""Builds one GPU function, and has TVM write it in CUDA or WGSL."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tvm
from tvm import tirx

from . import Tir, call, integer, type_of
from .builder import FunctionBuilder

_MOST = 2**31 - 1
_SOURCE_ONLY = "TVM_COMPILE_FORCE_FALLBACK"


def pointer(name: str, scalar: str) -> Tir:
    return tirx.Var(name, tvm.ir.PointerType(tvm.ir.PrimType(scalar), "global"))


class DeviceBuilder(FunctionBuilder):
    def __init__(self, name: str) -> None:
        super().__init__(name, 0)

    def _hidden(self, value: Tir) -> Tir:
        """Inside a call with no name, which the source shows as brackets."""
        return self._variable(call(type_of(value), "", value))

    @contextmanager
    def grid(self, threads: int) -> Iterator[tuple[Tir, Tir]]:
        """The numbers of the block, and of the thread in it."""
        block, thread = tirx.Var("block", "int32"), tirx.Var("thread", "int32")
        # TVM wants an extent for the blocks, but writes nothing that depends on it.
        with self._axis(block, "blockIdx.x", _MOST), self._axis(thread, "threadIdx.x", threads):
            yield block, thread

    def _axis(self, variable: Tir, tag: str, count: int) -> Any:
        start, extent = integer(0, "int32"), integer(count, "int32")
        axis = tirx.IterVar(tvm.ir.Range(start, extent), variable, tirx.IterVar.ThreadIndex, tag)
        return self.nested(lambda body: tirx.AttrStmt(axis, "thread_extent", extent, body))

    def barrier(self) -> None:
        self.evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))

    def global_array(self, data: Tir, scalar: str) -> Tir:
        """The elements at a `pointer` that is one of the parameters."""
        shape = (integer(_MOST, "int32"),)
        array = tirx.decl_buffer(shape, scalar, "array", data=data, layout=None)
        self._declarations.append(tirx.DeclBuffer(array, data=data))
        return array

    def wgsl(self, parameters: Sequence[Tir]) -> str:
        return str(self._build(parameters, kind="webgpu").inspect_source(""))

    def cuda(self, parameters: Sequence[Tir]) -> str:
        """Without TVM's preamble, whose headers are slow to compile."""
        with _source_only():
            text = str(self._build(parameters, kind="cuda", arch="sm_80").inspect_source("cuda"))
        return text[text.rindex('extern "C" __global__') :]

    def _build(self, parameters: Sequence[Tir], **options: str) -> Any:
        target = tvm.target.Target(options)
        function = tirx.PrimFunc(list(parameters), self._body()).with_attr(
            {
                "global_symbol": self.name,
                "calling_conv": int(tvm.ir.CallingConv.DEVICE_KERNEL_LAUNCH),
                "target": target,
                "tirx.noalias": True,
                "tirx.kernel_launch_params": ["blockIdx.x", "threadIdx.x"],
            }
        )
        build = tvm.get_global_func(f"target.build.{options['kind']}")
        return build(tvm.IRModule({self.name: function}), target)


@contextmanager
def _source_only() -> Iterator[None]:
    """Where there is a driver, TVM would otherwise compile the source itself, with fast maths."""
    before = os.environ.get(_SOURCE_ONLY)
    os.environ[_SOURCE_ONLY] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_SOURCE_ONLY]
        else:
            os.environ[_SOURCE_ONLY] = before
