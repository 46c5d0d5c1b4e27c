import sys

import numpy as np
import pytest
from formats.engines import MICROSOFT, Interpreted, assert_agrees, integers, one_node

from onnxkiln import OnnxKilnError

TEXT = np.array([["The  cat, sat", ""], ["naïve a-b c", " 42 "]], object)
TOKENS = {"domain": MICROSOFT, "mark": 0, "mincharnum": 1, "pad_value": "#"}


@pytest.mark.parametrize(
    ("op_type", "attrs"),
    [
        ("StringSplit", {"outputs": 2}),
        ("StringSplit", {"outputs": 2, "delimiter": " ", "maxsplit": 2}),
        ("RegexFullMatch", {"pattern": r"[\w ,-]*"}),
        ("Tokenizer", TOKENS | {"tokenexp": "[a-zA-Z0-9_]+"}),
        ("Tokenizer", TOKENS | {"separators": [" ", "[,-]"], "mincharnum": 2, "mark": 1}),
    ],
)
def test_splitting_and_matching(engine, op_type, attrs):
    assert_agrees(engine, *one_node(op_type, TEXT, free=[0], **attrs))


def test_concatenation_broadcasts(engine):
    assert_agrees(engine, *one_node("StringConcat", TEXT, np.array(["!", "é"], object), free=[0]))


def test_stop_words_go_and_case_changes(engine):
    attrs = {"stopwords": ["the", "É"], "case_change_action": "UPPER", "free": [1]}
    model, _ = one_node("StringNormalizer", TEXT[:1], **attrs)
    run = engine(model)
    assert run({"x0": np.array([["The", "é", "café"]], object)})[0].tolist() == [["CAFÉ"]]
    assert run({"x0": np.array([["THE"]], object)})[0].tolist() == [[""]]


@pytest.mark.parametrize("pattern", ["(?=a)a", r"(a)\1", "("])
def test_a_pattern_that_re2_rejects_is_refused(engine, pattern):
    with pytest.raises(OnnxKilnError, match="RE2 rejects the pattern"):
        engine(one_node("RegexFullMatch", TEXT, pattern=pattern)[0])


def random_text(rng, *shape):
    letters = list("aab bÉé,1\n\v_日")
    texts = ["".join(rng.choice(letters, rng.integers(10))) for _ in range(np.prod(shape))]
    return np.array(texts, object).reshape(shape)


def random_pattern(rng):
    atoms = [
        "a",
        "b",
        " ",
        "é",
        ".",
        r"\w",
        r"\d",
        r"\s",
        r"\pL",
        "[[:alpha:]]",
        "[a-z,]",
        "(a|ab)",
    ]

    def branch():
        repeats = rng.choice(["", "", "+", "*", "?", "+?"], rng.choice([1, 1, 2, 3]))
        return "".join(rng.choice(atoms) + repeat for repeat in repeats)

    start = rng.choice(["", "", "", "", "(?i)", r"\b", "^"])
    return str(start + "|".join(branch() for _ in range(rng.choice([1, 1, 2]))))


def test_random_patterns():
    for seed in range(100):
        rng = np.random.default_rng(seed)
        text, pattern = random_text(rng, 4, 5), random_pattern(rng)
        shortest = 1 if pattern == "." else int(rng.integers(1, 4))
        attrs = TOKENS | {"mincharnum": shortest, "mark": seed % 2}
        assert_agrees(Interpreted, *one_node("RegexFullMatch", text, pattern=pattern))
        assert_agrees(Interpreted, *one_node("Tokenizer", text, tokenexp=pattern, **attrs))
        separators = [pattern, ","][: rng.integers(1, 3)]
        assert_agrees(Interpreted, *one_node("Tokenizer", text, separators=separators, **attrs))


@pytest.mark.parametrize("attrs", [{"tokenexp": "."}, {"separators": [""]}])
@pytest.mark.parametrize("text", [["aé\nb", ""], ["", ""]])
def test_splitting_into_characters(engine, attrs, text):
    attrs = TOKENS | attrs | {"mark": 1}
    assert_agrees(engine, *one_node("Tokenizer", np.array(text, object), **attrs))


def test_only_intricate_patterns_need_re2(monkeypatch):
    plain, intricate = (one_node("RegexFullMatch", TEXT, pattern=x) for x in ("[a-z]+", r"\pL"))
    monkeypatch.setitem(sys.modules, "re2", None)
    monkeypatch.delitem(sys.modules, "onnxkiln_runtime.execution.operators.re2_steps")
    assert_agrees(Interpreted, *plain)
    with pytest.raises(OnnxKilnError, match="google-re2"):
        Interpreted(intricate[0])


@pytest.mark.parametrize("attrs", [{}, {"axis": 0}, {"axis": 1}, {"sorted": 0}])
def test_unique_strings(engine, attrs):
    text = random_text(np.random.default_rng(0), 3, 3)[[0, 1, 0, 2]][:, [0, 1, 1, 2]]
    assert_agrees(engine, *one_node("Unique", text, outputs=4, free=[0, 1], **attrs))


@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "u8", "f4", "f8", "O"])
def test_murmur_hash(engine, dtype):
    rng = np.random.default_rng(ord(dtype[-1]) + ord(dtype[0]))
    keys = random_text(rng, 9, 5) if dtype == "O" else integers(np.int64, 9, 5).astype(dtype)
    attrs = {"seed": int(rng.integers(-(2**31), 2**32)), "positive": int(rng.integers(2))}
    assert_agrees(engine, *one_node("MurmurHash3", keys, domain=MICROSOFT, free=[0], **attrs))


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_ngrams_with_skips_are_counted(engine, mode):
    model, feeds = one_node(
        "TfIdfVectorizer",
        integers(np.uint8, 5, 19).astype(np.int64) % 5,
        free=[0, 1],
        mode=mode,
        min_gram_length=1,
        max_gram_length=3,
        max_skip_count=2,
        pool_int64s=[3, 1, 1, 2, 0, 0, 1, 3, 1, 2, 3, 0, 0, 1],
        ngram_counts=[0, 2, 8],
        ngram_indexes=[6, 0, 1, 2, 4, 3, 5],
        weights=[0.5, 1, 2, 3, 4, 5, 6],
    )
    assert_agrees(engine, model, feeds)
