"""A model's folder: `model.onnx` and one `CASE.npz` for each set of inputs."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

Feeds = dict[str, Array]

Cases = dict[str, Feeds]

# Writes the model to the given path (ROOT/<staging folder>/model.onnx), returns its inputs.
Builder = Callable[[Path], Cases]


def reference(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def varied(feeds: Feeds) -> Feeds:
    """Other inputs of the same kind: the first is mirrored."""
    key, value = next(iter(feeds.items()))
    return {**feeds, key: np.flip(value, -1).copy() if value.shape[-1] > 1 else value + 1}


def check(path: Path, cases: Cases) -> None:
    """Require finite outputs that change when the model's first input does."""
    runner = reference(path)

    def run(feeds: Feeds) -> list[Array]:
        outputs = runner.run(None, feeds)
        return [out for out in outputs if isinstance(out, np.ndarray) and out.dtype.kind == "f"]

    for name, feeds in cases.items():
        outputs = run(feeds)
        if not all(np.isfinite(out).all() for out in outputs):
            raise ValueError(f"{name}: an output is not finite")
        before, after = outputs[0], run(varied(feeds))[0]
        if before.shape == after.shape and np.abs(before - after).max() <= 1e-3 * before.std():
            raise ValueError(f"{name}: the output does not depend on {next(iter(feeds))}")


def ensure(name: str, builder: Builder, root: Path) -> Path:
    """Build a model unless it exists. Its folder appears only once complete and checked."""
    target = root / name
    if not target.exists():
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{name}-", dir=root) as folder:
            path = Path(folder, "model.onnx")
            cases = builder(path)
            check(path, cases)
            for case, feeds in cases.items():
                np.savez(path.with_name(f"{case}.npz"), allow_pickle=False, **feeds)
            path.parent.chmod(0o755)
            path.parent.rename(target)
    return target / "model.onnx"
