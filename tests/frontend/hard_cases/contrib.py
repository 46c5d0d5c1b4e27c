"""Strings, and operators of the com.microsoft domain."""

import numpy as np
import onnx

from .building import build, f32, normal, softmax, using


def _text(values: object) -> np.ndarray:
    return np.array(values, dtype=object)


def _with_text(model: onnx.ModelProto, **attributes: str | list[str]) -> onnx.ModelProto:
    """Give the first node string attributes that the text syntax would have to escape."""
    model.graph.node[0].attribute.extend(onnx.helper.make_attribute(*a) for a in attributes.items())
    return model


def regex_folds_unicode_case():
    """RE2's (?i) ignores the case of every letter, and not only of ASCII ones."""
    model = build(20, """g (string[n] x) => (bool[n] y) { y = RegexFullMatch(x) }""")
    x = _text(["CAFÉ", "Café", "ДА", "nein"])
    return _with_text(model, pattern="(?i)café|да"), {"x": x}, [np.arange(4) < 3]


def tokenizer_takes_longest_match():
    """Tokenizer takes the longest of a pattern's alternatives, and not the first that matches."""
    model = build(
        17,
        """g (string[n] x) => (string[n,?] words) {
            words = com.microsoft.Tokenizer<mark = 0, mincharnum = 1, pad_value = "#">(x)
        }""",
    )
    pattern = r"[a-z]+|[a-z]+'[a-z]+|\d+|\d+\.\d+"
    model = _with_text(using("com.microsoft", model), tokenexp=pattern)
    return model, {"x": _text(["don't pay 3.50"])}, [_text([["don't", "pay", "3.50"]])]


def regex_named_classes():
    """Patterns are RE2's, with its Unicode and POSIX classes."""
    model = build(20, """g (string[n] x) => (bool[n] y) { y = RegexFullMatch(x) }""")
    x = _text(["héllo", "мир", "a1", ""])
    return _with_text(model, pattern=r"\p{L}+"), {"x": x}, [np.arange(4) < 2]


def unique_sorts_strings():
    """Unique sorts strings, as it does by default."""
    x = _text(["pear", "fig", "pear", "apple"])
    model = build(
        17,
        """g (string[n] x) => (string[?] y, int64[?] first, int64[n] inverse, int64[?] counts) {
            y, first, inverse, counts = Unique(x)
        }""",
    )
    return model, {"x": x}, list(np.unique(x, True, True, True))


def _murmur3(data: bytes, seed: int) -> int:
    """MurmurHash3_x86_32, unsigned."""

    def turned(value: int, by: int) -> int:
        value %= 2**32
        return (value << by | value >> 32 - by) % 2**32

    state = seed
    for start in range(0, len(data), 4):
        word = data[start : start + 4]
        state ^= turned(int.from_bytes(word, "little") * 0xCC9E2D51, 15) * 0x1B873593 % 2**32
        if len(word) == 4:
            state = (turned(state, 13) * 5 + 0xE6546B64) % 2**32
    state ^= len(data)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor % 2**32
    return state


def contrib_murmur_hash():
    """com.microsoft's MurmurHash3, which hashing encoders export, is supported."""
    x = _text([["red", "crimson"], ["", "écru"]])
    model = build(
        17,
        """g (string[n,2] x) => (int32[n,2] y) {
            y = com.microsoft.MurmurHash3<positive = 0, seed = 0>(x)
        }""",
    )
    hashes = np.array([_murmur3(word.encode(), 0) for word in x.flat], dtype=np.uint32)
    return using("com.microsoft", model), {"x": x}, [hashes.view(np.int32).reshape(2, 2)]


def contrib_inverse():
    """com.microsoft's Inverse, the usual export of a matrix inverse, is supported."""
    x = normal(242, 2, 3, 3) + 3 * np.eye(3, dtype=np.float32)
    model = build(17, "g (float[n,3,3] x) => (float[n,3,3] y) { y = com.microsoft.Inverse(x) }")
    return using("com.microsoft", model), {"x": x}, [f32(np.linalg.inv(x.astype(np.float64)))]


def _bnb4(seed: int, levels: list[float], n: int, k: int, block: int) -> tuple[np.ndarray, ...]:
    """Random codes, two in a byte with the first on top; each block's scale; the [k, n] weights."""
    codes = np.random.default_rng(seed).integers(0, 16, size=n * k, dtype=np.uint8)
    scales = np.abs(normal(seed, n * k // block))
    weights = np.array(levels)[codes] * np.repeat(scales, block)
    return codes[::2] << 4 | codes[1::2], scales, weights.reshape(n, k).T


def contrib_matmul_bnb4():
    """com.microsoft's MatMulBnb4, the operator of the published bnb4 models, is supported."""
    negative = [-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004]
    positive = [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0]
    packed, scales, weights = _bnb4(244, [*negative, 0.0, *positive], 6, 128, 64)
    x = normal(245, 2, 3, 128)
    model = build(
        17,
        """g (float[batch,time,128] x) => (float[batch,time,6] y) {
            y = com.microsoft.MatMulBnb4<K = 128, N = 6, block_size = 64, quant_type = 1>(
                x, packed, scales)
        }""",
        packed=packed,
        scales=scales,
    )
    return using("com.microsoft", model), {"x": x}, [f32(x @ weights)]


def contrib_mixture_of_experts():
    """com.microsoft's MoE and QMoE, the operators of published expert models, are supported."""
    x, logits = normal(248, 5, 16), normal(249, 5, 4)
    up, down = normal(250, 4, 32, 16) / 4, normal(251, 4, 16, 32) / 4
    model = build(
        17,
        """g (float[n,16] x, float[n,4] logits) => (float[n,16] y) {
            y = com.microsoft.MoE<k = 2, activation_type = "relu", normalize_routing_weights = 1>(
                x, logits, up, , down)
        }""",
        up=up,
        down=down,
    )
    shares = softmax(np.where(logits >= np.sort(logits)[:, -2:-1], logits, -np.inf))
    hidden = np.maximum(np.einsum("nh,eih->nei", x.astype(np.float64), up), 0)
    y = np.einsum("ne,nei,ehi->nh", shares, hidden, down)
    return using("com.microsoft", model), {"x": x, "logits": logits}, [f32(y)]


CASES = (
    regex_folds_unicode_case,
    tokenizer_takes_longest_match,
    regex_named_classes,
    unique_sorts_strings,
    contrib_murmur_hash,
    contrib_inverse,
    contrib_matmul_bnb4,
    contrib_mixture_of_experts,
)
