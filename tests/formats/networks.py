"""Small float models as exporters write them, for ONNX Runtime's tools to work on."""

import numpy as np
from formats.engines import make_model, normal
from onnx import helper


class Network:
    """`net.Op(inputs..., attribute=...)` adds a node. An array among the inputs is a weight."""

    def __init__(self):
        self.nodes, self.constants = [], {}

    def weight(self, *shape):
        fan_in = np.prod(shape[1:]) if len(shape) > 2 else shape[0]
        return normal(*shape, seed=len(self.constants)) / np.float32(np.sqrt(fan_in))

    def _name(self, operand):
        if isinstance(operand, str):
            return operand
        name = f"w{len(self.constants)}"
        self.constants[name] = np.float32(operand) if isinstance(operand, float) else operand
        return name

    def __getattr__(self, op_type):
        def add(*inputs, **attrs):
            name = f"{op_type}{len(self.nodes)}"
            operands = [self._name(x) for x in inputs]
            self.nodes.append(helper.make_node(op_type, operands, [name], f"/{name}", **attrs))
            return name

        return add

    def model(self, feeds, output, shape, free):
        model = make_model(self.nodes, feeds, self.constants, [], opset=17, free=free)
        model.graph.output.append(helper.make_tensor_value_info(output, 1, shape))
        for info in model.graph.input:
            for axis in free:
                info.type.tensor_type.shape.dim[axis].dim_param = f"size{axis}"
        return model, feeds


def convolutional():
    """Strided, depthwise and residual convolutions, pools, a gate, a concat and a classifier."""
    net = Network()

    def conv(x, width, depth, size, **attrs):
        w, pads = net.weight(width, depth, size, size), [size // 2] * 4
        return net.Conv(x, w, net.weight(width), pads=pads, kernel_shape=[size] * 2, **attrs)

    x = net.Relu(conv("x", 16, 3, 3, strides=[2, 2]))
    x = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = conv(net.LeakyRelu(conv(x, 16, 1, 3, group=16), alpha=0.1), 16, 16, 1)
    x = net.Relu(net.Add(x, net.Mul(y, net.Sigmoid(y))))
    x = net.AveragePool(net.Concat(x, conv(x, 8, 16, 3), axis=1), kernel_shape=[2, 2])
    x = net.Flatten(net.GlobalAveragePool(x))
    y = net.Softmax(net.Gemm(x, net.weight(10, 24), net.weight(10), transB=1))
    return net.model({"x": normal(3, 3, 23, 23)}, y, [None, 10], free=[0])


def encoder(width=32, heads=4):
    """One layer of BERT."""
    net = Network()

    def linear(x, size_in=width, size_out=width):
        return net.Add(net.weight(size_out), net.MatMul(x, net.weight(size_in, size_out)))

    def norm(x):
        centered = net.Sub(x, net.ReduceMean(x, axes=[-1]))
        deviation = net.Sqrt(net.Add(net.ReduceMean(net.Pow(centered, 2.0), axes=[-1]), 1e-12))
        scaled = net.Mul(net.Div(centered, deviation), 1 + net.weight(width))
        return net.Add(scaled, net.weight(width))

    def split(x, perm):
        shape = np.array([0, 0, heads, width // heads])
        return net.Transpose(net.Reshape(linear(x), shape), perm=perm)

    length = net.Gather(net.Shape("ids"), np.array(1))
    places = np.array([range(16)]), np.array([0]), net.Unsqueeze(length, np.array([0]))
    embedded = net.Add(
        net.Gather(net.weight(50, width), "ids"), net.Gather(net.weight(2, width), "types")
    )
    x = norm(
        net.Add(embedded, net.Gather(net.weight(16, width), net.Slice(*places, np.array([1]))))
    )
    mask = net.Unsqueeze(net.Unsqueeze("mask", np.array([1])), np.array([2]))
    bias = net.Mul(net.Sub(1.0, net.Cast(mask, to=1)), -10000.0)
    scores = net.MatMul(split(x, [0, 2, 1, 3]), split(x, [0, 2, 3, 1]))
    weights = net.Softmax(net.Add(net.Div(scores, float(np.sqrt(width // heads))), bias), axis=-1)
    mixed = net.Transpose(net.MatMul(weights, split(x, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
    x = norm(net.Add(linear(net.Reshape(mixed, np.array([0, 0, width]))), x))
    h = linear(x, width, 2 * width)
    h = net.Mul(net.Mul(h, net.Add(net.Erf(net.Div(h, float(np.sqrt(2)))), 1.0)), 0.5)
    y = norm(net.Add(linear(h, 2 * width), x))
    ids = np.random.default_rng(0).integers(50, size=(3, 7))
    feeds = {"ids": ids, "types": ids % 2, "mask": np.int64(np.arange(7) < [[7], [3], [5]])}
    return net.model(feeds, y, [None, None, width], free=[0, 1])
