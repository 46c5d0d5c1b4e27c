"""Random single-operator models. Each draw gives a node, its inputs and an opset."""

from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

DRAWS = {}
LIMITS = np.iinfo(np.int64)


@dataclass
class Draw:
    op_type: str
    inputs: list
    attributes: dict = field(default_factory=dict)
    opset: int = 21
    outputs: int = 1
    data: int = 1  # The inputs after this many may be constants.

    def model(self, rng):
        """With each size fixed or free, and the other inputs constant or fed. Also the feeds."""
        names = ["" if x is None else f"x{k}" for k, x in enumerate(self.inputs)]
        free, constant = rng.random() < 0.7, rng.random() < 0.7
        ports, weights, feeds = [], [], {}
        for k, (name, x) in enumerate(zip(names, self.inputs)):
            if x is None:
                continue
            x = np.asarray(x)
            if k >= self.data and constant:
                weights.append(numpy_helper.from_array(x, name))
                continue
            shape = [None if free and k == 0 and rng.random() < 0.7 else n for n in x.shape]
            code = helper.np_dtype_to_tensor_dtype(x.dtype)
            ports.append(helper.make_tensor_value_info(name, code, shape))
            feeds[name] = x
        outputs = [f"y{k}" for k in range(self.outputs)]
        node = helper.make_node(self.op_type, names, outputs, **self.attributes)
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph([node], "g", ports, results, weights)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def draws(function):
    DRAWS[function.__name__.rstrip("_")] = function
    return function


def floats(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def ints(rng, low, high, count=None):
    return rng.integers(low, high + 1, count).tolist()


def one_of(rng, *choices):
    return choices[rng.integers(len(choices))]


def tensor(rng, rank=None, least=1):
    return floats(rng, *ints(rng, least, 5, ints(rng, 1, 4) if rank is None else rank))


def some_axes(rng, rank):
    axes = rng.permutation(rank)[: ints(rng, 1, rank)]
    return axes - rank * rng.integers(0, 2, len(axes))


@draws
def slice_(rng):
    x = tensor(rng, least=0)
    axes = some_axes(rng, x.ndim)
    steps = [one_of(rng, 1, 1, 2, 3, -1, -2) for _ in axes]
    starts = [one_of(rng, *range(-7, 8), LIMITS.min, LIMITS.max) for _ in axes]
    ends = [one_of(rng, *range(-7, 8), *[LIMITS.max if s > 0 else LIMITS.min] * 4) for s in steps]
    return Draw("Slice", [x, starts, ends, axes, steps])


@draws
def pad(rng):
    x, mode = tensor(rng, least=4), one_of(rng, "constant", "edge", "reflect", "wrap")
    axes = some_axes(rng, x.ndim)
    pads = ints(rng, -1 if mode in ("constant", "edge") else 0, 3, 2 * len(axes))
    return Draw("Pad", [x, pads, np.float32(1.5), axes], {"mode": mode})


@draws
def reshape(rng):
    x = tensor(rng)
    shape = [x.shape[0], *rng.permutation(x.shape[1:]).tolist(), 1]
    shape[0] *= ints(rng, 0, 1)
    shape[ints(rng, 0, x.ndim)] = -1
    return Draw("Reshape", [x, shape])


@draws
def squeeze(rng):
    x = floats(rng, *ints(rng, 1, 2, 3), 1)
    ones = np.flatnonzero(np.array(x.shape) == 1)
    return Draw("Squeeze", one_of(rng, [x], [x, rng.permutation(ones)[: ints(rng, 1, 3)]]))


@draws
def unsqueeze(rng):
    x, count = tensor(rng, least=0), ints(rng, 1, 2)
    return Draw(
        "Unsqueeze", [x, rng.permutation(x.ndim + count)[:count] - one_of(rng, 0, x.ndim + count)]
    )


@draws
def expand_and_tile(rng):
    x = floats(rng, *ints(rng, 1, 2, 3))
    if rng.random() < 0.5:
        return Draw("Tile", [x, ints(rng, 0, 3, 3)])
    return Draw("Expand", [x, [2, *(one_of(rng, 1, 3 if n == 1 else n) for n in x.shape)]])


@draws
def reduce(rng):
    x = tensor(rng)
    name = one_of(rng, "Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSumExp", "SumSquare")
    x = one_of(rng, x, x.astype(np.float64), (x * 3).astype(np.int32)) if name != "LogSumExp" else x
    return Draw(f"Reduce{name}", [x, some_axes(rng, x.ndim)], {"keepdims": ints(rng, 0, 1)})


@draws
def search(rng):
    x = np.round(tensor(rng) * 2)
    axis, flag = ints(rng, -x.ndim, x.ndim - 1), ints(rng, 0, 1)
    return one_of(
        rng,
        Draw("ArgMax", [x], {"axis": axis, "select_last_index": flag}),
        Draw("ArgMin", [x], {"axis": axis, "keepdims": flag}),
        Draw(
            "TopK", [x, [ints(rng, 1, x.shape[axis])]], {"axis": axis, "largest": flag}, outputs=2
        ),
        Draw("Unique", [x + 0], {"sorted": flag}, outputs=4),
        Draw("Unique", [np.sign(x) + 0], {"sorted": flag, "axis": axis}, outputs=4),
        Draw("NonZero", [x]),
        Draw("Compress", [x, rng.random(x.shape[axis]) < 0.5], {"axis": axis}),
        Draw("CumSum", [x, axis], {"exclusive": flag, "reverse": ints(rng, 0, 1)}),
        Draw("Hardmax", [x], {"axis": axis}, opset=one_of(rng, 11, 13)),
        Draw("LogSoftmax", [x], {"axis": axis}, opset=one_of(rng, 11, 13)),
    )


def _geometry(rng, rank, dilate=True):
    kernel = ints(rng, 1, 3, rank)
    attributes = {"kernel_shape": kernel, "strides": ints(rng, 1, 3, rank)}
    if rng.random() < 0.3:
        return attributes | {"auto_pad": one_of(rng, "SAME_UPPER", "SAME_LOWER", "VALID")}
    pads = [ints(rng, 0, k - 1) for k in kernel * 2]
    return attributes | {"pads": pads, "dilations": ints(rng, 1, 1 + dilate, rank)}


@draws
def conv(rng):
    rank, group, depth, filters = ints(rng, 1, 3, 4)
    attributes = _geometry(rng, rank) | {"group": group}
    x = floats(rng, 2, group * depth, *ints(rng, 5, 8, rank))
    w = floats(rng, group * filters, depth, *attributes["kernel_shape"])
    return Draw("Conv", [x, w, one_of(rng, None, floats(rng, len(w)))], attributes)


@draws
def conv_transpose(rng):
    rank, group, depth, filters = ints(rng, 1, 2), *ints(rng, 1, 3, 3)
    attributes = _geometry(rng, rank) | {"group": group}
    if "pads" in attributes:
        attributes["output_padding"] = [ints(rng, 0, s - 1) for s in attributes["strides"]]
    else:  # Where a stride exceeds the kernel, ONNX Runtime's result is not input * stride long.
        attributes["kernel_shape"] = [s + ints(rng, 0, 2) for s in attributes["strides"]]
    x = floats(rng, 2, group * depth, *ints(rng, 3, 6, rank))
    w = floats(rng, group * depth, filters, *attributes["kernel_shape"])
    return Draw("ConvTranspose", [x, w, floats(rng, group * filters)], attributes)


@draws
def pool(rng):
    rank, flag = ints(rng, 1, 3), ints(rng, 0, 1)
    attributes, x = _geometry(rng, rank), floats(rng, 2, 3, *ints(rng, 5, 8, rank))
    if "pads" in attributes:
        attributes["ceil_mode"] = ints(rng, 0, 1)
    else:  # ONNX Runtime would pad by a negative amount.
        attributes["strides"] = list(map(min, attributes["strides"], attributes["kernel_shape"]))
    return one_of(
        rng,
        Draw("MaxPool", [x], attributes),
        Draw("MaxPool", [x], attributes | {"storage_order": flag}, outputs=2),
        Draw("AveragePool", [x], attributes | {"count_include_pad": flag}),
        Draw("LpPool", [x], attributes | {"p": 2 + flag}),
    )


@draws
def resize(rng):
    x, mode = floats(rng, 2, 2, *ints(rng, 4, 7, 2)), one_of(rng, "nearest", "linear", "cubic")
    transformations = ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": one_of(rng, *transformations, "half_pixel_symmetric"),
        "nearest_mode": one_of(rng, "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
        "exclude_outside": int(mode == "cubic" and rng.random() < 0.5),
        "antialias": int(mode != "nearest" and rng.random() < 0.3),
    }
    if rng.random() < 0.5:
        return Draw("Resize", [x, None, None, [2, 2, *ints(rng, 2, 14, 2)]], attributes)
    scales = [one_of(rng, 0.5, 0.7, 1, 1.5, 1.9, 2, 3) for _ in range(2)]
    return Draw("Resize", [x, None, np.float32([1, 1, *scales])], attributes)


@draws
def upsample(rng):
    op_type, opset, least = one_of(rng, ("Upsample", 9, 1), ("Resize", 10, 0.6))
    scales = np.float32([1, 1, one_of(rng, least, least, 1.5, 2), one_of(rng, least, 2, 2.5, 3)])
    x, mode = floats(rng, 2, 2, *ints(rng, 4, 7, 2)), one_of(rng, "nearest", "nearest", "linear")
    return Draw(op_type, [x, scales], {"mode": mode}, opset)


@draws
def recurrent(rng):
    name, gates, states = one_of(rng, ("RNN", 1, 1), ("GRU", 3, 1), ("LSTM", 4, 2))
    steps, batch, depth, hidden = ints(rng, 1, 4, 4)
    direction, ways = one_of(rng, ("forward", 1), ("reverse", 1), ("bidirectional", 2))
    attributes = {"direction": direction, "hidden_size": hidden}
    if name != "RNN":
        attributes["linear_before_reset" if name == "GRU" else "input_forget"] = ints(rng, 0, 1)
    if rng.random() < 0.3:
        attributes["clip"] = 0.8
    optional = [
        floats(rng, ways, 2 * gates * hidden),
        np.int32(ints(rng, 1, steps, batch)),
        *(floats(rng, ways, batch, hidden) for _ in range(states)),
        *[floats(rng, ways, 3 * hidden)] * (name == "LSTM"),
    ]
    weights = [floats(rng, ways, gates * hidden, size) for size in (depth, hidden)]
    inputs = [floats(rng, steps, batch, depth), *weights, *(one_of(rng, x, None) for x in optional)]
    return Draw(name, inputs, attributes, outputs=1 + states)


@draws
def einsum(rng):
    equation = one_of(
        rng, "ij,jk", "bij,bjk->bki", "iij->ji", "...ij,j->...i", "ab,bc,cd->da", "i,j->ij",
        "bhid,bhjd->bhij", "ijk,ikl->l", "ij,ij->", "i...,...i",
    )  # fmt: skip
    lengths = dict(zip("abcdhijklyz", ints(rng, 1, 4, 11)))
    terms = equation.split("->")[0].replace("...", "yz").split(",")
    inputs = [floats(rng, *(lengths[label] for label in term)) for term in terms]
    return Draw("Einsum", inputs, {"equation": equation})


@draws
def non_max_suppression(rng):
    batch, classes, count = ints(rng, 1, 2), ints(rng, 1, 3), ints(rng, 1, 30)
    boxes, scores = np.abs(floats(rng, batch, count, 4)), floats(rng, batch, classes, count)
    limits = [
        [one_of(rng, 0, 3, LIMITS.max)],
        np.float32([0.2]),
        one_of(rng, None, np.float32([0.5])),
    ]
    attributes = {"center_point_box": ints(rng, 0, 1)}
    return Draw("NonMaxSuppression", [boxes, scores, *limits], attributes, data=2)


@draws
def regions(rng):
    x, corners = floats(rng, 2, 3, 9, 8), np.sort(rng.uniform(-2, 18, (4, 2, 2)), 1)
    boxes, images = np.float32(corners.reshape(4, 4)), ints(rng, 0, 1, 4)
    if rng.random() < 0.3:
        rois = np.float32(np.column_stack([images, boxes]))
        return Draw("MaxRoiPool", [x, rois], {"pooled_shape": [2, 3], "spatial_scale": 0.5})
    attributes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    attributes |= {"sampling_ratio": ints(rng, 0, 2), "mode": one_of(rng, "avg", "max")}
    return Draw("RoiAlign", [x, boxes, images], attributes, one_of(rng, 10, 16))


@draws
def grid_sample(rng):
    rank, mode = one_of(rng, (2, "linear"), (2, "nearest"), (2, "cubic"), (3, "linear"))
    attributes = {"mode": mode, "align_corners": ints(rng, 0, 1)}
    attributes["padding_mode"] = one_of(rng, "zeros", "border", "reflection")
    inputs = [floats(rng, 2, 3, *ints(rng, 2, 5, rank)), floats(rng, 2, *[3] * rank, rank)]
    return Draw("GridSample", inputs, attributes)


@draws
def normalization(rng):
    x, vector = floats(rng, 2, 6, 3, 4), lambda: floats(rng, 6)
    return one_of(
        rng,
        Draw(
            "BatchNormalization",
            [x, vector(), vector(), vector(), vector() ** 2],
            opset=one_of(rng, 7, 9, 15),
        ),
        Draw("InstanceNormalization", [x, vector(), vector()]),
        Draw("GroupNormalization", [x, vector(), vector()], {"num_groups": 3}),
        Draw("LayerNormalization", [x, floats(rng, 3, 4)], {"axis": 2}, outputs=3),
        Draw("LpNormalization", [x], {"axis": 1, "p": ints(rng, 1, 2)}),
        Draw("LRN", [x], {"size": 3, "alpha": 0.5}),
    )


@draws
def legacy(rng):
    x, numbers = floats(rng, 2, 3, 6, 7), {"alpha": 0.5, "beta": 1.5}
    return one_of(
        rng,
        Draw(one_of(rng, "Affine", "ScaledTanh", "ParametricSoftplus"), [x], numbers, 7),
        Draw("ImageScaler", [x], {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}, 7),
        Draw("Crop", [x], {"border": ints(rng, 0, 2, 4)} | one_of(rng, {}, {"scale": [2, 3]}), 7),
        Draw("DynamicSlice", [x, [1], [-1], [2]], opset=7),
        Draw("Clip", [x], {"min": -0.5}, 7),
        Draw("Pad", [x], {"pads": ints(rng, 0, 2, 8), "value": 2.0}, 7),
        Draw("Slice", [x], {"starts": [1, -4], "ends": [9, -1], "axes": [3, 2]}, 7),
        Draw("Split", [x], {"axis": 2}, 7, outputs=3),
        Draw("TopK", [x], {"k": 2}, 7, outputs=2),
        Draw("Upsample", [x], {"scales": [1.0, 1.0, 2.0, 2.0]}, 7),
    )
