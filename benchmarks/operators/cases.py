"""One-node models. Inputs have a free first axis; weights and shapes are constants."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

OPSET, IR_VERSION = 23, 11


class Fed(NamedTuple):
    """An operand that arrives at run time."""

    array: NDArray[Any]


def weights(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def normal(*shape: int) -> Fed:
    return Fed(weights(*shape))


def positive(*shape: int) -> Fed:
    return Fed(np.abs(weights(*shape)) + 0.5)


def integers(limit: int, *shape: int, dtype: Any = np.int64) -> Fed:
    return Fed(np.random.default_rng(0).integers(0, limit, shape, dtype))


def ints(*values: int) -> NDArray[np.int64]:
    return np.array(values, np.int64)


def floats(*values: float) -> NDArray[np.float32]:
    return np.array(values, np.float32)


class Case:
    def __init__(self, op_type: str, *operands: Any, results: int = 1, **attributes: Any) -> None:
        names = ["" if operand is None else f"x{i}" for i, operand in enumerate(operands)]
        self.outputs = [f"y{i}" for i in range(results)]
        self.node = helper.make_node(op_type, names, self.outputs, **attributes)
        named = [(name, operand) for name, operand in zip(names, operands) if name]
        self.feeds = {name: operand.array for name, operand in named if isinstance(operand, Fed)}
        self.constants = {name: operand for name, operand in named if name not in self.feeds}

    def model(self) -> ModelProto:
        inputs = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(array.dtype),
                [f"n{len(array)}", *array.shape[1:]],
            )
            for name, array in self.feeds.items()
        ]
        outputs = [ValueInfoProto(name=name) for name in self.outputs]
        constants = [numpy_helper.from_array(np.asarray(v), k) for k, v in self.constants.items()]
        graph = helper.make_graph([self.node], "operator", inputs, outputs, constants)
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)


class Size(NamedTuple):
    """Matrices are [rows, width], and images are [1, channels, side, side]."""

    rows: int
    width: int
    channels: int
    side: int

    @property
    def matrix(self) -> Fed:
        return normal(self.rows, self.width)

    @property
    def points(self) -> Fed:
        return normal(self.rows * self.width // 3, 3)

    @property
    def image(self) -> Fed:
        return normal(1, self.channels, self.side, self.side)

    @property
    def heads(self) -> Fed:
        return normal(1, self.channels // 8, self.rows // 2, 64)

    @property
    def channel_weights(self) -> NDArray[np.float32]:
        return positive(self.channels).array


SIZES = {"small": Size(14, 72, 16, 14), "large": Size(1000, 1000, 72, 112)}


def unary(op_type: str, **attributes: Any) -> Callable[[Size], Case]:
    return lambda s: Case(op_type, s.matrix, **attributes)


def on_image(op_type: str, *constants: Any, **attributes: Any) -> Callable[[Size], Case]:
    return lambda s: Case(op_type, s.image, *constants, **attributes)


def reduction(op_type: str, axis: int) -> Callable[[Size], Case]:
    return lambda s: Case(op_type, s.matrix, ints(axis))


def conv(size: int, groups: int = 1, **attributes: Any) -> Callable[[Size], Case]:
    """`groups=0` is depthwise."""

    def make(s: Size) -> Case:
        count = groups or s.channels
        kernel = weights(s.channels, s.channels // count, size, size)
        pads = [size // 2] * 4
        return Case(
            "Conv", s.image, kernel, s.channel_weights, group=count, pads=pads, **attributes
        )

    return make


def recurrent(op_type: str, gates: int) -> Callable[[Size], Case]:
    def make(s: Size) -> Case:
        hidden = 4 * s.channels
        kernels = [weights(1, gates * hidden, width) / 20 for width in (s.channels, hidden)]
        return Case(op_type, normal(s.side, 1, s.channels), *kernels, hidden_size=hidden)

    return make


def octets(s: Size) -> Fed:
    return integers(128, s.rows, s.width, dtype=np.uint8)


QUANTISATION = np.float32(0.05), np.uint8(128)
ACTIVATIONS = "Relu LeakyRelu Sigmoid Tanh Erf Gelu Exp Softplus HardSwish Elu Sin Abs Floor"
CASES: dict[str, Callable[[Size], Case]] = {
    **{name: unary(name) for name in ACTIVATIONS.split()},
    "Log": lambda s: Case("Log", positive(s.rows, s.width)),
    "Sqrt": lambda s: Case("Sqrt", positive(s.rows, s.width)),
    "Pow": lambda s: Case("Pow", positive(s.rows, s.width), np.float32(1.7)),
    "Clip": lambda s: Case("Clip", s.matrix, np.float32(0), np.float32(1)),
    "Add": lambda s: Case("Add", s.matrix, s.matrix),
    "Add-int64": lambda s: Case("Add", *[integers(1000, s.rows, s.width)] * 2),
    "Mul-row": lambda s: Case("Mul", s.matrix, weights(s.width)),
    "Div-column": lambda s: Case("Div", s.matrix, positive(s.rows, 1)),
    "Mul-short": lambda s: Case("Mul", s.points, weights(3)),
    "Add-uint8": lambda s: Case("Add", octets(s), octets(s)),
    "And": lambda s: Case("And", *[Fed(s.matrix.array > 0)] * 2),
    "Greater": lambda s: Case("Greater", s.matrix, weights(s.width)),
    "Where": lambda s: Case("Where", Fed(s.matrix.array > 0), s.matrix, np.float32(0)),
    "Cast-float16": unary("Cast", to=TensorProto.FLOAT16),
    "Cast-int64": unary("Cast", to=TensorProto.INT64),
    "ReduceSum-rows": reduction("ReduceSum", 0),
    "ReduceSum-last": reduction("ReduceSum", 1),
    "ReduceSum-all": lambda s: Case("ReduceSum", positive(s.rows, s.width)),
    "ReduceSum-short": lambda s: Case("ReduceSum", s.points, ints(1)),
    "ReduceMax-rows": reduction("ReduceMax", 0),
    "ReduceMax": reduction("ReduceMax", 1),
    "ReduceL2": reduction("ReduceL2", 1),
    "ReduceMean-channels": on_image("ReduceMean", ints(1)),
    "ArgMax": unary("ArgMax", axis=1),
    "ArgMax-channels": on_image("ArgMax", axis=1),
    "CumSum": lambda s: Case("CumSum", s.matrix, np.int64(1)),
    "TopK": lambda s: Case("TopK", s.matrix, ints(10), results=2),
    "TopK-all": lambda s: Case("TopK", s.matrix, ints(s.width), results=2),
    "TopK-one-row": lambda s: Case("TopK", normal(1, 50 * s.width), ints(50), results=2),
    "NonZero": lambda s: Case("NonZero", Fed(s.matrix.array > 1)),
    "Softmax": unary("Softmax"),
    "Softmax-channels": on_image("Softmax", axis=1),
    "Softmax-short": lambda s: Case("Softmax", normal(s.rows * s.width // 10, 10)),
    "LogSoftmax": unary("LogSoftmax"),
    "LayerNormalization": lambda s: Case("LayerNormalization", s.matrix, *[weights(s.width)] * 2),
    "RMSNormalization": lambda s: Case("RMSNormalization", s.matrix, weights(s.width)),
    "BatchNormalization": lambda s: Case("BatchNormalization", s.image, *[s.channel_weights] * 4),
    "InstanceNormalization": lambda s: Case(
        "InstanceNormalization", s.image, *[s.channel_weights] * 2
    ),
    "GroupNormalization": lambda s: Case(
        "GroupNormalization", s.image, *[s.channel_weights] * 2, num_groups=8
    ),
    "Transpose": unary("Transpose"),
    "Transpose-to-nhwc": on_image("Transpose", perm=[0, 2, 3, 1]),
    "Transpose-short": lambda s: Case("Transpose", s.points),
    "Transpose-uint8": lambda s: Case("Transpose", octets(s)),
    "Transpose-heads": lambda s: Case("Transpose", s.heads, perm=[0, 2, 1, 3]),
    "Concat-channels": lambda s: Case("Concat", s.image, s.image, axis=1),
    "Concat-last": lambda s: Case("Concat", s.matrix, s.matrix, axis=1),
    "Concat-short": lambda s: Case("Concat", s.points, s.points, axis=1),
    "Split": unary("Split", axis=1, num_outputs=2, results=2),
    "Slice-strided": on_image("Slice", ints(1, 1), ints(-1, -1), ints(2, 3), ints(2, 2)),
    "Pad": on_image("Pad", ints(0, 0, 2, 2, 0, 0, 2, 2)),
    "Pad-reflect": on_image("Pad", ints(0, 0, 2, 2, 0, 0, 2, 2), mode="reflect"),
    "Tile": lambda s: Case("Tile", s.matrix, ints(2, 2)),
    "Expand": lambda s: Case("Expand", normal(s.rows, 1), ints(1, s.width)),
    "Trilu": unary("Trilu"),
    "DepthToSpace": on_image("DepthToSpace", blocksize=2, mode="CRD"),
    "Gather-rows": lambda s: Case("Gather", weights(5000, s.width), integers(5000, s.rows)),
    "Gather-last": lambda s: Case("Gather", s.matrix, integers(s.width, s.width // 2), axis=1),
    "GatherElements": lambda s: Case(
        "GatherElements", s.matrix, integers(s.width, s.rows, s.width), axis=1
    ),
    "ScatterND": lambda s: Case(
        "ScatterND", s.matrix, Fed(np.arange(0, s.rows, 2)[:, None]), normal(s.rows // 2, s.width)
    ),
    "Resize-nearest": on_image("Resize", None, floats(1, 1, 2, 2)),
    "Resize-linear": on_image("Resize", None, floats(1, 1, 1.5, 1.5), mode="linear"),
    "Resize-cubic": on_image("Resize", None, floats(1, 1, 1.5, 1.5), mode="cubic"),
    "GridSample": lambda s: Case("GridSample", s.image, Fed(weights(1, s.side, s.side, 2) / 2)),
    "MaxPool": on_image("MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    "AveragePool": on_image("AveragePool", kernel_shape=[2, 2], strides=[2, 2]),
    "GlobalAveragePool": on_image("GlobalAveragePool"),
    "MatMul": lambda s: Case("MatMul", s.matrix, weights(s.width, s.width)),
    "MatMul-vector": lambda s: Case("MatMul", normal(1, s.width), weights(s.width, 4 * s.width)),
    "MatMul-both-fed": lambda s: Case("MatMul", s.matrix, normal(s.width, s.width // 2)),
    "MatMul-batched": lambda s: Case("MatMul", s.heads, Fed(s.heads.array.swapaxes(2, 3).copy())),
    "Gemm": lambda s: Case("Gemm", s.matrix, weights(50, s.width), weights(50), transB=1),
    "Einsum": lambda s: Case("Einsum", s.heads, s.heads, equation="bhid,bhjd->bhij"),
    "Attention": lambda s: Case("Attention", s.heads, s.heads, s.heads, is_causal=1),
    "Conv-1x1": conv(1),
    "Conv-3x3": conv(3),
    "Conv-5x5": conv(5),
    "Conv-strided": conv(3, strides=[2, 2]),
    "Conv-dilated": conv(3, dilations=[2, 2]),
    "Conv-grouped": conv(3, groups=4),
    "Conv-depthwise": conv(3, groups=0),
    "Conv-depthwise-7x7": conv(7, groups=0),
    "Conv-1d": lambda s: Case(
        "Conv", normal(1, s.channels, s.side**2), weights(s.channels, s.channels, 7)
    ),
    "Conv-3d": lambda s: Case(
        "Conv", normal(1, 8, 8, s.side, s.side), weights(s.channels // 2, 8, 3, 3, 3)
    ),
    "ConvTranspose": lambda s: Case(
        "ConvTranspose", s.image, weights(s.channels, s.channels // 2, 4, 4), strides=[2, 2]
    ),
    "LSTM": recurrent("LSTM", 4),
    "GRU": recurrent("GRU", 3),
    "QuantizeLinear": lambda s: Case("QuantizeLinear", s.matrix, *QUANTISATION),
    "DequantizeLinear": lambda s: Case("DequantizeLinear", octets(s), *QUANTISATION),
    "DynamicQuantizeLinear": unary("DynamicQuantizeLinear", results=3),
    "MatMulInteger": lambda s: Case(
        "MatMulInteger", octets(s), integers(128, s.width, s.width, dtype=np.int8).array
    ),
}
