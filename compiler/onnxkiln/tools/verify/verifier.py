"""Compares one model with the reference, and explains a difference."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from onnx import TensorProto

from onnxkiln import driver
from onnxkiln.difference import relative_error
from onnxkiln.feeds.files import write_npz
from onnxkiln.options import CompileOptions
from onnxkiln.precision.groups import NOMINAL_ERRORS
from onnxkiln.tools.verify.blame import guilty_stage
from onnxkiln.tools.verify.parts import Whole
from onnxkiln.tools.verify.reference import Reference
from onnxkiln.tools.verify.search import Comparison, Search
from onnxkiln.tools.verify.subgraphs import look_inside
from onnxkiln_runtime import InferenceSession, SessionOptions
from onnxkiln_runtime.errors import Fail

FLOAT32_TOLERANCE, HALF_TOLERANCE, QUANTISED_TOLERANCE = 1e-4, 1e-2, 1e-1
_PRODUCTS_OF_ERROR, _MOST_ACCEPTED = 20, 0.5  # A model has the error of this many products.
_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_QUANTISING = ("QuantizeLinear", "DynamicQuantize", "QLinear", "QGemm", "QAttention")


@dataclass(frozen=True)
class Divergence:
    node: str
    op_type: str
    tensor: str
    inside: Sequence[str]  # The branches and turns of loops around the node, the outermost first.
    stage: str | None  # "frontend", a pass, or "code generation". None if it is not known.
    error: float  # Of the small model.
    model: Path
    inputs: Path
    nodes: int  # In the small model.


def _accepted_error(keywords: Mapping[str, Any]) -> float:
    """What the options have asked to trade for speed."""
    if form := keywords.get("precision"):
        return min(_PRODUCTS_OF_ERROR * NOMINAL_ERRORS.get(form, 0), _MOST_ACCEPTED)
    return float(keywords.get("max_error", 0))


class Verifier:
    def __init__(
        self,
        model: Path,
        keywords: Mapping[str, Any],
        threads: int,
        tolerance: float | None,
        scratch: Path,
    ) -> None:
        self._model, self._threads, self._scratch = model, threads, scratch
        self._keywords = keywords
        # Parts already have the fixed sizes, and their own outputs.
        # A budget was met on these inputs, so a larger difference is there in float32 too.
        dropped = ("shapes", "dims", "keep", "dump_ir", "max_error", "inputs")
        self._part_keywords = {key: value for key, value in keywords.items() if key not in dropped}
        self.session = self._compile(model, keywords)
        if tolerance is None:
            tolerance = self._usual_tolerance() + _accepted_error(keywords)
        self.tolerance = tolerance

    def errors(self, feeds: dict[str, Any]) -> dict[str, float]:
        """The relative error of each output."""
        names = [port.name for port in self.session.manifest.outputs]
        actual, model = self.session.run(None, feeds), self._model
        if self._keywords.get("keep"):
            model = self._scratch / "kept.onnx"
            feeds = self._whole.save_part(model, names, feeds)
        return dict(zip(names, map(relative_error, actual, Reference(model).run(feeds))))

    def explain(
        self, wrong: str, feeds: dict[str, Any], folder: Path, progress: Callable[[str], None]
    ) -> Divergence | None:
        """Writes a small model that shows the fault. None if no node makes the output `wrong`."""
        if wrong not in self._whole.makers:
            return None
        search, inside = Search(self._whole, feeds, self._compare, self._scratch / "part.onnx"), []
        progress("Finding the node")
        tensor = search.first_wrong_tensor(wrong)
        while found := look_inside(search, search.whole.makers[tensor]):
            search, tensor = found.search, found.search.first_wrong_tensor(found.wrong)
            inside.append(found.place)
        progress("Shrinking the model")
        whole, values = search.whole, search.smallest_values(tensor)
        model, inputs = folder / "model.onnx", folder / "inputs.npz"
        needed = whole.save_part(search.scratch, [tensor], values)
        expected = Reference(search.scratch).run(needed)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            whole.save_part(model, [tensor], values, expected)
        except OSError as error:
            raise Fail(f"Cannot write {model}: {error.strerror}") from error
        write_npz(inputs, needed)
        progress("Finding the pass")
        session = self._compile(model, self._part_keywords)
        error_left = relative_error(session.run(None, needed), expected)
        stage = None
        if error_left > self.tolerance:
            are_wrong = lambda outputs: relative_error(outputs, expected) > self.tolerance
            options = CompileOptions(**self._part_keywords)
            stage = guilty_stage(model, options, session.manifest, needed, are_wrong)
        node, count = whole.makers[tensor], len(whole.needed_for([tensor], values))
        return Divergence(
            node.name, node.op_type, tensor, inside, stage, error_left, model, inputs, count
        )

    @cached_property
    def _whole(self) -> Whole:
        return Whole.read(self._model, CompileOptions(**self._keywords))

    def _compare(self, part: Path) -> Comparison:
        reference, session = Reference(part), self._compile(part, self._part_keywords)

        def compare(feeds: dict[str, Any]) -> tuple[list[Any], list[int]]:
            expected = reference.run(feeds)
            errors = map(relative_error, session.run(None, feeds), expected)
            return expected, [place for place, error in enumerate(errors) if error > self.tolerance]

        return compare

    def _compile(self, model: Path, keywords: Mapping[str, Any]) -> InferenceSession:
        """Not through the cache of artifacts, which the many trials would fill."""
        options = SessionOptions()
        options.intra_op_num_threads = self._threads
        return InferenceSession(
            driver.compile(model, self._scratch / "trial.kiln", **keywords).path, options
        )

    def _usual_tolerance(self) -> float:
        """Each rounding to a narrow type can amplify an earlier, harmless difference."""
        nodes, graph = list(self._whole.graph.walk()), self._whole.proto.graph
        if any(node.op_type.startswith(_QUANTISING) for node in nodes):
            return QUANTISED_TOLERANCE
        types = {tensor.data_type for tensor in graph.initializer}
        types |= {info.type.tensor_type.elem_type for info in graph.input}
        types |= {node.attributes["to"].value for node in nodes if node.op_type == "Cast"}
        return FLOAT32_TOLERANCE if types.isdisjoint(_HALVES) else HALF_TOLERANCE
