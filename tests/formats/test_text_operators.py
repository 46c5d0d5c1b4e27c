import numpy as np
import pytest
from formats.engines import MICROSOFT, assert_agrees, integers, one_node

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


@pytest.mark.parametrize("pattern", [r"\p{L}+", "[[:alpha:]]", "("])
def test_a_pattern_that_would_be_misread_is_refused(engine, pattern):
    with pytest.raises(OnnxKilnError, match="pattern"):
        engine(one_node("RegexFullMatch", TEXT, pattern=pattern)[0])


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
