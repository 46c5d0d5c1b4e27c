"""Casts, packing and block formats, against ml_dtypes and ONNX's reference evaluator."""

import ml_dtypes
import numpy as np
import pytest
from formats.engines import integers, normal, one_node
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from onnxkiln import OnnxKilnError
from onnxkiln.frontend.operators.quantized.gguf import FORMATS

SMALL_FLOATS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
SMALL_FLOATS += ["float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"]
# Every float16, and so every tie of a smaller type, with the float32 on each side of it.
with np.errstate(all="ignore"):
    HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    FLOATS = np.concatenate([HALVES, np.nextafter(HALVES, np.inf), np.nextafter(HALVES, -np.inf)])


def cast(engine, x, dtype, **attrs):
    to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    model, feeds = one_node("Cast", x, to=to, opset=28, **attrs)
    (y,) = engine(model)(feeds)
    assert y.dtype == dtype
    return y


def assert_same(actual, expected):
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    assert np.array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("name", SMALL_FLOATS)
def test_small_floats_round_as_ml_dtypes_does(engine, name, saturate):
    dtype = getattr(ml_dtypes, name)
    expected = numpy_helper.saturate_cast(FLOATS, dtype) if saturate else FLOATS.astype(dtype)
    # Types with no NaN give it no meaning.
    defined = ~np.isnan(FLOATS) | name.startswith("float8")
    assert_same(cast(engine, FLOATS, dtype, saturate=saturate)[defined], expected[defined])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "name", [*SMALL_FLOATS, "float8_e8m0fnu", "int4", "uint4", "int2", "uint2"]
)
def test_every_code_of_a_narrow_type_converts_and_returns(engine, name):
    dtype = getattr(ml_dtypes, name)
    bits = (ml_dtypes.iinfo if "int" in name else ml_dtypes.finfo)(dtype).bits
    codes = np.arange(2**bits, dtype=np.uint8).view(dtype)
    wide = cast(engine, codes, np.float64)
    assert_same(wide, codes)
    assert_same(cast(engine, wide, dtype, saturate=0), codes)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2])
def test_out_of_range_a_float_becomes_zero_and_an_integer_wraps(engine, dtype):
    limits = ml_dtypes.iinfo(dtype)
    x = np.append(np.arange(-20, 20, 0.25), [np.nan, np.inf, -1e30]).astype(np.float32)
    whole = np.trunc(x)
    expected = np.where((whole >= limits.min) & (whole <= limits.max), whole, 0)
    np.testing.assert_array_equal(cast(engine, x, dtype).astype(np.float32), expected)
    integers = np.arange(-20, 20)
    wrapped = (integers - limits.min) % 2**limits.bits + limits.min
    np.testing.assert_array_equal(cast(engine, integers, dtype).astype(np.int64), wrapped)


@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
def test_powers_of_two_follow_the_round_mode(engine, mode):
    x = np.append(HALVES[1:31744:7], np.float32([0, 1e-45, 7e-39, 9e-39, 1.2e-38, 3e38, np.nan]))
    expected = numpy_helper.to_float8e8m0(x, True, mode)
    assert_same(cast(engine, x, ml_dtypes.float8_e8m0fnu, round_mode=mode), expected)


def test_numbers_convert_to_text_and_back(engine):
    x = np.float32([0.25, -3, 1e10, np.inf, -np.inf, np.nan])
    text = cast(engine, x, object)
    assert text.tolist() == ["0.25", "-3", "1e+10", "INF", "-INF", "NaN"]
    assert_same(cast(engine, text, np.float32), x)
    whole = np.array(["-9007199254740993", "100.5", "+7"], object)
    assert cast(engine, whole, np.int64).tolist() == [-9007199254740993, 100, 7]
    with pytest.raises(OnnxKilnError, match="'seven' is not a number"):
        cast(engine, np.array(["seven"], object), np.float32)


def test_bits_cannot_be_read_at_another_width(engine):
    model, _ = one_node("BitCast", integers(np.uint8, 3), to=TensorProto.INT4, opset=26)
    with pytest.raises(OnnxKilnError, match="cannot be read as int4"):
        engine(model)


@pytest.mark.parametrize("word", [TensorProto.UINT8, TensorProto.UINT32])
@pytest.mark.parametrize(
    "layout",
    [{"bits": 3}, {"bits": 4}, {"radix": 3, "group_size": 5}, {"radix": 7, "group_size": 22}],
)
def test_codes_pack_and_unpack(engine, layout, word):
    codes = integers(np.uint8, 37, 3) % layout.get("radix", 2 ** layout.get("bits", 0))
    model, feeds = one_node("Pack", codes, opset=29, axis=0, output_type=word, free=[0], **layout)
    (words,) = engine(model)(feeds)
    np.testing.assert_array_equal(words, ReferenceEvaluator(model).run(None, feeds)[0], strict=True)
    model, feeds = one_node("Unpack", words, np.array(37), fed=(0, 1), opset=29, axis=0, **layout)
    np.testing.assert_array_equal(engine(model)(feeds)[0], codes, strict=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", FORMATS)
def test_gguf_blocks_decode(engine, name):
    values, size, _ = FORMATS[name]
    x = integers(np.uint8, 6 * size)
    model, feeds = one_node("DequantizePacked", x, format=name, shape=[3, 2 * values], opset=29)
    (expected,) = ReferenceEvaluator(model).run(None, feeds)
    # Where a product and a sum fuse, the last bit of the larger term may differ.
    atol = 1e-7 * np.nanmax(np.abs(expected).reshape(6, -1), axis=1, initial=0, keepdims=True)
    (actual,) = engine(model)(feeds)
    assert np.isclose(actual.reshape(6, -1), expected.reshape(6, -1), 0, atol, equal_nan=True).all()


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, ml_dtypes.int4, ml_dtypes.uint2])
@pytest.mark.parametrize("shape", [(), (10,), (3, 3)])
def test_quantisation_per_tensor_axis_and_block(engine, dtype, shape):
    x, scale = normal(3, 10) * 3, np.abs(normal(*shape)) / 4 + np.float32(0.01)
    zero = (integers(np.uint8, *shape) % 3).astype(dtype)
    attrs = {"opset": 25, "block_size": 4 * (len(shape) == 2), "free": [0, 1]}
    for op_type in ("QuantizeLinear", "DequantizeLinear"):
        model, feeds = one_node(op_type, x, scale, zero, **attrs)
        (x,) = ReferenceEvaluator(model).run(None, feeds)
        np.testing.assert_array_equal(engine(model)(feeds)[0], x, strict=True)
