"""Jobs whose cost can grow faster than they do, and windows at their edges."""

import numpy as np

from .building import build, f32, i64, normal, using


def pool_window_exceeds_input():
    """Without ceil_mode, a window that overhangs the input by under a stride still gives a row."""
    # The spec's floor gives none. onnx's shape inference, onnxruntime and Paddle give one.
    x = normal(210, 1, 2, 2, 8)
    model = build(
        14,
        """g (float[1,2,height,width] x) => (float[1,2,?,?] y) {
            y = AveragePool<kernel_shape = [3, 2], strides = [3, 2]>(x)
        }""",
    )
    return model, {"x": x}, [x.reshape(1, 2, 1, 2, 4, 2).mean(axis=(3, 5))]


def batch_norm_with_five_outputs():
    """Before opset 14, five outputs mean that BatchNormalization uses the batch's statistics."""
    x, scale, bias = normal(213, 2, 3, 4, 4), normal(214, 3), normal(215, 3)
    model = build(
        12,
        """g (float[batch,3,4,4] x) => (float[batch,3,4,4] y) {
            y, unused1, unused2, unused3, unused4 = BatchNormalization(x, scale, bias, mean, var)
        }""",
        scale=scale,
        bias=bias,
        mean=normal(216, 3),
        var=np.abs(normal(217, 3)),
    )
    axes = (0, 2, 3)
    scaled = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)
    return model, {"x": x}, [f32(scaled * scale[:, None, None] + bias[:, None, None])]


def batch_norm_gives_its_statistics():
    """The further outputs are running statistics, the batch's mean and its inverse deviation."""
    x, ones = normal(1, 4, 3, 5), np.ones(3, np.float32)
    model = build(
        12,
        """g (float[4,3,5] x) => (float[3] mean, float[3] var, float[3] centre, float[3] gain) {
            y, mean, var, centre, gain = BatchNormalization(x, ones, ones, ones, ones)
        }""",
        ones=ones,
    )
    mean, variance = x.mean((0, 2)), x.var((0, 2))
    expected = [0.9 + mean / 10, 0.9 + variance / 10, mean, 1 / np.sqrt(variance + 1e-5)]
    return model, {"x": x}, expected


def dft_of_prime_length():
    """A DFT whose length has a large prime factor needs neither quadratic time nor memory."""
    x = normal(255, 1, 300007, 1).astype(np.float64) / 1000
    model = build(17, """g (double[1,n,1] x) => (double[1,?,2] y) { y = DFT<onesided = 1>(x) }""")
    spectrum = np.fft.rfft(x[:, :, 0])
    return model, {"x": x}, [np.stack([spectrum.real, spectrum.imag], axis=-1)]


def _suppress(boxes: np.ndarray, scores: np.ndarray, most: int, iou: float) -> list[int]:
    """Greedy suppression of one class. A box is its low corner and then its high one."""
    left, kept = np.argsort(-scores, kind="stable"), []
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    while len(left) and len(kept) < most:
        best, left = left[0], left[1:]
        kept.append(best)
        low = np.maximum(boxes[left, :2], boxes[best, :2])
        shared = (np.minimum(boxes[left, 2:], boxes[best, 2:]) - low).clip(0).prod(axis=1)
        left = left[shared <= iou * (areas[left] + areas[best] - shared)]
    return kept


def suppression_stops_early():
    """NonMaxSuppression of a few boxes out of many does not rework all the others for each."""
    rng = np.random.default_rng(268)
    low = rng.integers(0, 600, size=(1, 8400, 2))
    boxes = f32(np.concatenate([low, low + rng.integers(10, 90, size=low.shape)], axis=2))
    scores = f32([[rng.permutation(8400) for _ in range(20)]])
    model = build(
        17,
        """g (float[1,n,4] boxes, float[1,classes,n] scores) => (int64[?,3] y) {
            y = NonMaxSuppression(boxes, scores, most, iou)
        }""",
        most=i64(100),
        iou=f32([0.5]),
    )
    rows = [(0, c, k) for c in range(20) for k in _suppress(boxes[0], scores[0, c], 100, 0.5)]
    return model, {"boxes": boxes, "scores": scores}, [np.array(rows, dtype=np.int64)]


def many_small_parts_compile():
    """Hundreds of small parts that differ only in a constant position compile promptly."""
    x, pairs = normal(259, 3, 20), np.transpose(np.triu_indices(20))
    steps = "".join(
        f"""pair{k} = ai.onnx.ml.ArrayFeatureExtractor(x, columns{k})
            product{k} = ReduceProd<axes = [1]>(pair{k})
        """
        for k in range(len(pairs))
    )
    parts = ", ".join(f"product{k}" for k in range(len(pairs)))
    model = build(
        17,
        f"g (float[n,20] x) => (float[n,?] y) {{ {steps} y = Concat<axis = 1>({parts}) }}",
        **{f"columns{k}": pair for k, pair in enumerate(pairs)},
    )
    return using("ai.onnx.ml", model), {"x": x}, [x[:, pairs].prod(axis=2)]


CASES = (
    pool_window_exceeds_input,
    batch_norm_with_five_outputs,
    batch_norm_gives_its_statistics,
    dft_of_prime_length,
    suppression_stops_early,
    many_small_parts_compile,
)
