"""Tune one matmul and one convolution, and give TVM's MetaSchedule ten times as long on each.

MetaSchedule has its default search, may repack the weights, and is credited with the best time
that it measured itself. Our time is a whole `run` from Python. Both have warm caches.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import tvm
from tvm import te, topi
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule

import onnxkiln
from benchmarks.markdown import Table, figure
from onnxkiln.codegen.target import find_target
from onnxkiln.tools.measure.compare import OURS, interleave
from onnxkiln.tools.measure.engine import Engine
from onnxkiln_runtime.system import cpu

HANDICAP = 10
LATE = "the time is over"


class Workload(NamedTuple):
    x: tuple[int, ...]
    nodes: str  # From `x` and `w` to `y`.
    w: tuple[int, ...]
    compute: Callable[[Any, Any], Any]


WORKLOADS = {
    "matmul": Workload((128, 768), "y = MatMul(x, w)", (768, 3072), topi.matmul),
    # Channels come last for both.
    "conv": Workload(
        (1, 28, 28, 128),
        """planes = Transpose<perm=[0, 3, 1, 2]>(x)
           filters = Transpose<perm=[3, 2, 0, 1]>(w)
           sums = Conv<pads=[1, 1, 1, 1]>(planes, filters)
           y = Transpose<perm=[0, 2, 3, 1]>(sums)""",
        (3, 3, 128, 128),
        lambda x, w: topi.nn.conv2d_nhwc(x, w, stride=1, padding=1, dilation=1),
    ),
}


def ours(workload: Workload, folder: Path, seconds: float, trials: int | None) -> tuple[float, int]:
    rng, result = np.random.default_rng(0), ", ".join("?" * len(workload.x))
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 18]>
        workload (float{list(workload.x)} x) => (float[{result}] y) {{ {workload.nodes} }}""")
    weights = rng.standard_normal(workload.w, np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    feeds, records = {"x": rng.standard_normal(workload.x, np.float32)}, folder / "ours.jsonl"
    tuned = onnxkiln.tune(model, records, inputs=feeds, seconds=seconds, trials=trials)
    with Engine(OURS, cpu.usable_cores()) as engine:
        engine.open(onnxkiln.compile(model, folder / "ours.kiln", records=records).path, feeds)
        return interleave([engine], 1)[OURS].median, tuned.trials


def build(module: Any, target: Any, _: object) -> Any:
    """As MetaSchedule's own, which would spend half a minute of each round on an import."""
    from tvm import build
    from tvm.s_tir.transform import RemoveWeightLayoutRewriteBlock

    return build(RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(module), target=target)


def theirs(
    workload: Workload, folder: Path, seconds: float, trials: int | None
) -> tuple[float, int]:
    x, w = te.placeholder(workload.x, name="x"), te.placeholder(workload.w, name="w")
    function = te.create_prim_func([x, w, workload.compute(x, w)])
    cores = cpu.usable_cores()
    os.environ["TVM_NUM_THREADS"] = str(cores)
    target = tvm.target.Target({"kind": "llvm", "mcpu": find_target(None).cpu, "num-cores": cores})
    import_module("tvm.s_tir.tensor_intrin")  # Slow, and so kept out of its time.
    deadline = time.monotonic() + seconds

    @derived_object
    class StopWhenLate(meta_schedule.measure_callback.PyMeasureCallback):
        def apply(self, *_: object) -> None:
            if time.monotonic() > deadline:
                raise RuntimeError(LATE)

    database = meta_schedule.database.JSONDatabase(work_dir=str(folder))
    try:
        meta_schedule.tune_tir(
            function.with_attr("layout_free_buffers", [1]),
            target,
            str(folder),
            max_trials_global=trials or 1 << 30,
            num_trials_per_iter=min(trials or 64, 64),
            builder=meta_schedule.builder.LocalBuilder(max_workers=cores, f_build=build),
            database=database,
            measure_callbacks=[*meta_schedule.MeasureCallback.create("default"), StopWhenLate()],
            num_tuning_cores=cores,
            seed=0,
        )
    except RuntimeError as error:  # TVM keeps an error's text, but not its type.
        if LATE not in str(error):
            raise
    times = [np.mean([float(s) for s in r.run_secs]) for r in database.get_all_tuning_records()]
    return float(min(times)), len(times)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tuning.metaschedule", None, __doc__)
    parser.add_argument("--only", choices=WORKLOADS)
    parser.add_argument("--seconds", type=float, default=60, help="ours, for each kernel")
    parser.add_argument("--trials", type=int, help="the most for either tuner")
    args = parser.parse_args()
    table = Table("Kernel", "Ours ms", "Trials", "MetaSchedule ms", "Trials", "Ratio")
    lines = [f"{cpu.model_name()}, {cpu.usable_cores()} threads", table.header]
    for name in [args.only] if args.only else WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            workload = WORKLOADS[name]
            own, count = ours(workload, Path(folder), args.seconds, args.trials)
            other, tried = theirs(workload, Path(folder), HANDICAP * args.seconds, args.trials)
        cells = figure(own, 1e3), str(count), figure(other, 1e3), str(tried), f"{other / own:.2f}"
        lines.append(table.row([name, *cells]))
    print("\n".join(lines))  # After all of MetaSchedule's own tables.


if __name__ == "__main__":
    main()
