"""Preprocessing: scalers, imputers, encoders and vectorisers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxkiln_passes.ir import control, ops
from onnxkiln_passes.ir.dtypes import BOOL, F32, F64, I64, STRING, Array
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value

from ...registry import Site, converts
from ...values.containers import Map, ZipMap, flat
from ..tensors.cast import cast
from . import DOMAIN, as_rows
from .lookup import data_of, find, table_of


@converts("ArrayFeatureExtractor", domain=DOMAIN)
def array_feature_extractor(x: Value, indices: Value) -> Value:
    picked = ops.gather(x, flat(indices), axis=-1)
    return as_rows(picked) if x.rank == 1 else picked


@converts("Binarizer", domain=DOMAIN)
def binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    return ((x if x.dtype.is_float else x.astype(F64)) > threshold).astype(x.dtype)


@converts("Scaler", domain=DOMAIN)
def scaler(x: Value, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Value:
    x = x if x.dtype is F64 else x.astype(F32)
    return ((x - ops.constant(offset, x.dtype)) * ops.constant(scale, x.dtype)).astype(F32)


@converts("Normalizer", domain=DOMAIN)
def normalizer(x: Value, *, norm: str = "MAX") -> Value:
    require(norm in ("MAX", "L1", "L2"), f"there is no norm {norm!r}")
    x = x.astype(F32)
    terms = {"MAX": x, "L1": abs(x), "L2": x * x}[norm]
    size = ops.reduce(terms, "max" if norm == "MAX" else "add", [-1])
    return x / ops.where(ops.equal(size, 0), 1, ops.sqrt(size) if norm == "L2" else size)


@converts("Imputer", domain=DOMAIN)
def imputer(
    x: Value,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    imputed = imputed_value_floats if x.dtype.is_float else imputed_value_int64s
    replaced = replaced_value_float if x.dtype.is_float else replaced_value_int64
    require(imputed, f"there are no values to impute in {x.dtype}")
    missing = x.apply("isnan", x) if np.isnan(replaced) else ops.equal(x, replaced)
    return ops.where(missing, ops.constant(imputed, x.dtype), x)


def _translate(x: Value, keys: Value, values: Value, default: Value) -> Value:
    require((x.dtype is STRING) == (keys.dtype is STRING), f"the keys are not {x.dtype}")
    require(keys.count == values.count, "the keys and the values differ in number")
    table = np.append(data_of(values), data_of(default)[:1])
    return ops.gather(ops.constant(table, values.dtype), find(x, data_of(keys)))


@converts("CategoryMapper", domain=DOMAIN)
def category_mapper(
    x: Value,
    *,
    node: Site,
    cats_strings: Sequence[str],
    cats_int64s: Sequence[int],
    default_string: str = "_Unused",
    default_int64: int = -1,
) -> Value:
    strings, integers = node.strings.constant(cats_strings), ops.constant(cats_int64s, I64)
    if x.dtype is STRING:
        return _translate(x, strings, integers, ops.constant(default_int64, I64))
    return _translate(x, integers, strings, node.strings.constant([default_string]))


@converts("LabelEncoder", domain=DOMAIN)
def label_encoder_by_position(
    x: Value, *, node: Site, classes_strings: Sequence[str], **defaults: Any
) -> Value:
    positions = range(len(classes_strings))
    return category_mapper(
        x, node=node, cats_strings=classes_strings, cats_int64s=positions, **defaults
    )


@converts("LabelEncoder", domain=DOMAIN, since=2)
def label_encoder(
    x: Value,
    *,
    node: Site,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Value | None = None,
    **lists: Any,
) -> Value:
    def given(role: str) -> Value:
        if tensor := lists.get(f"{role}_tensor"):
            assert isinstance(tensor, Value)
            return tensor
        if floats := lists.get(f"{role}_floats"):
            return ops.constant(floats, F32)
        return table_of(node, lists.get(f"{role}_strings", ()), lists.get(f"{role}_int64s", ()))

    values = given("values")
    default = default_tensor or (
        node.strings.constant([default_string])
        if values.dtype is STRING
        else ops.constant(default_float if values.dtype.is_float else default_int64, values.dtype)
    )
    return _translate(x, given("keys"), values, default)


@converts("OneHotEncoder", domain=DOMAIN)
def one_hot_encoder(
    x: Value,
    *,
    node: Site,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
    zeros: int = 1,
) -> Value:
    keys = table_of(node, cats_strings, cats_int64s)
    require((x.dtype is STRING) == (keys.dtype is STRING), f"the categories are not {x.dtype}")
    place = find(cast(x, keys.dtype), data_of(keys)).astype(I64)
    if not zeros:
        known = ops.reduce(place < ops.from_size(keys.count), "min", range(x.rank))
        control.check(ops.to_sizes(known)[0], "a value is not one of the categories")
    return ops.equal(ops.unsqueeze(place, [-1]), ops.iota(keys.shape)).astype(F32)


@converts("FeatureVectorizer", domain=DOMAIN)
def feature_vectorizer(*inputs: Value, inputdimensions: Sequence[int]) -> Value:
    require(len(inputs) == len(inputdimensions), "each input needs one of inputdimensions")
    rows = [as_rows(x).astype(F32) for x in inputs]
    fitted = [ops.pad_to(x, 1, n) for x, n in zip(rows, inputdimensions)]
    return ops.concat(fitted, 1)


def _dense(places: Value, values: Value, width: int, fill: Value) -> Value:
    """One row. A place of `width` is nowhere."""
    row = ops.scatter(ops.expand(fill, [width + 1]), values, places)
    return as_rows(ops.narrow(row, 0, 0, width))


@converts("DictVectorizer", domain=DOMAIN)
def dict_vectorizer(
    x: Map,
    *,
    node: Site,
    int64_vocabulary: Sequence[int] = (),
    string_vocabulary: Sequence[str] = (),
) -> Value:
    require(isinstance(x, Map), "the input must be a map")
    keys = data_of(table_of(node, string_vocabulary, int64_vocabulary))
    return _dense(find(x.keys, keys), x.values, len(keys), ops.constant(0, x.values.dtype))


@converts("CastMap", domain=DOMAIN)
def cast_map(
    x: Map, *, node: Site, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Value:
    require(isinstance(x, Map), "the input must be a map")
    dtypes = {"TO_FLOAT": F32, "TO_INT64": I64, "TO_STRING": STRING}
    require(cast_to in dtypes, f"there is no cast_to {cast_to!r}")
    values = cast(x.values, dtypes[cast_to])
    if map_form == "DENSE":
        return as_rows(ops.gather(values, ops.sort(x.keys)))
    fill = node.strings.constant(["0"]) if values.dtype is STRING else ops.constant(0, values.dtype)
    places = ops.where((x.keys >= 0) & (x.keys < max_map), x.keys, max_map)
    return _dense(places, values, max_map, fill)


@converts("ZipMap", domain=DOMAIN)
def zip_map(
    x: Value, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> ZipMap:
    labels, rows = classlabels_strings or classlabels_int64s, as_rows(x)
    return ZipMap(ops.require_shape(rows, (rows.shape[0], len(labels)), "the class count"), labels)


@converts("TfIdfVectorizer", since=9)
def tf_idf_vectorizer(
    x: Value,
    *,
    node: Site,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Value:
    require(mode in ("TF", "IDF", "TFIDF"), f"there is no mode {mode!r}")
    require(min(ngram_indexes, default=0) >= 0, "one of ngram_indexes is negative")
    pool = data_of(table_of(node, pool_strings, pool_int64s))
    vocabulary, words = np.unique(pool, return_inverse=True)
    tokens, width = find(as_rows(x), vocabulary).astype(I64), max(ngram_indexes, default=-1) + 1
    counts, seen = ops.full((tokens.shape[0], width + 1), 0, F32), 0
    for length, run in enumerate(np.split(words, ngram_counts[1:]), 1):
        require(len(run) % length == 0, "ngram_counts do not divide the pool into n-grams")
        grams = run.reshape(-1, length)
        columns = ops.constant([*ngram_indexes[seen : seen + len(grams)], width], I64)
        seen += len(grams)
        if len(grams) and min_gram_length <= length <= max_gram_length:
            for step in range(1, max_skip_count + 2 if length > 1 else 2):
                hits = ops.gather(columns, _find_grams(tokens, grams, step, len(vocabulary)))
                counts = ops.put_along_axis(counts, ops.full(hits.shape, 1, F32), hits, 1, "add")
    counts = ops.narrow(counts, 1, 0, width)
    counts = counts.astype(BOOL).astype(F32) if mode == "IDF" else counts
    if weights and mode != "TF":
        require(len(weights) == len(ngram_indexes), "each n-gram needs one weight")
        by_column = np.zeros(width, np.float32)
        by_column[list(ngram_indexes)] = weights
        counts *= ops.constant(by_column)
    return ops.reshape(counts, (*x.shape[:-1], width))


def _find_grams(tokens: Value, grams: Array, step: int, unknown: int) -> Value:
    """Which n-gram starts at each token. Each prefix is numbered, then extended by one word."""
    found, prefixes = tokens, grams[:, 0]
    for k in range(1, grams.shape[1]):
        following = ops.pad_axis(tokens, 1, -k * step, k * step, unknown)
        known, prefixes = np.unique(prefixes * (unknown + 1) + grams[:, k], return_inverse=True)
        found = find(found * (unknown + 1) + following, known).astype(I64)
    return find(found, prefixes)
