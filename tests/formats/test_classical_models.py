"""What skl2onnx and onnxmltools really export, against ONNX Runtime."""

import numpy as np
import pytest
from formats.engines import ML, Reference, assert_agrees, assert_close, normal, one_node
from onnx import TensorProto, helper
from onnxmltools import convert_xgboost
from onnxmltools.convert.common import data_types as xgboost_types
from skl2onnx import convert_sklearn, to_onnx
from skl2onnx.common import data_types
from sklearn import (
    ensemble,
    feature_extraction,
    impute,
    linear_model,
    naive_bayes,
    neighbors,
    preprocessing,
    svm,
    tree,
)
from sklearn.pipeline import make_pipeline
from xgboost import XGBClassifier, XGBRegressor

from onnxkiln import OnnxKilnError

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

TRAIN, TEST = normal(200, 6), normal(37, 6)
SIGNAL = TRAIN[:, 0] + TRAIN[:, 1] * TRAIN[:, 2]
LABELS = {
    "two": (SIGNAL > 0).astype(np.int64),
    "three": np.digitize(SIGNAL, [-0.5, 0.5]) * 10,
    "named": np.array(["low", "mid", "high", "top"])[np.digitize(SIGNAL, [-1, 0, 1])],
}
CLASSIFIERS = {
    "forest": lambda: ensemble.RandomForestClassifier(7, random_state=0),
    "boosting": lambda: ensemble.GradientBoostingClassifier(n_estimators=5, random_state=0),
    "adaboost": lambda: ensemble.AdaBoostClassifier(n_estimators=3, random_state=0),
    "logistic": linear_model.LogisticRegression,
    "ridge": linear_model.RidgeClassifier,
    "linear_svc": svm.LinearSVC,
    "svc": svm.SVC,
    "svc_probability": lambda: svm.SVC(kernel="poly", probability=True, random_state=0),
    "bayes": naive_bayes.GaussianNB,
}
OTHERS = {
    "forest": lambda: ensemble.ExtraTreesRegressor(5, random_state=0),
    "boosting": lambda: ensemble.GradientBoostingRegressor(n_estimators=5, random_state=0),
    "linear": linear_model.LinearRegression,
    "svr": lambda: svm.SVR(kernel="sigmoid"),
    "one_class": svm.OneClassSVM,
    "neighbours": neighbors.KNeighborsRegressor,
    "isolation": lambda: ensemble.IsolationForest(n_estimators=2, max_samples=16, random_state=0),
    "scalers": lambda: make_pipeline(preprocessing.RobustScaler(), preprocessing.Normalizer("l1")),
    "normalizer": preprocessing.Normalizer,
    "binarizer": preprocessing.Binarizer,
}


def exported(estimator, rows):
    return to_onnx(estimator, rows[:1], target_opset={"": 18, ML: 3})


def with_gaps(rows):
    return np.where(normal(*rows.shape, seed=1) > 1, np.nan, rows)


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classifiers(engine, name, labels):
    estimator = CLASSIFIERS[name]().fit(TRAIN, LABELS[labels])
    assert_agrees(engine, exported(estimator, TRAIN), {"X": TEST})


@pytest.mark.parametrize("name", OTHERS)
def test_regressors_and_transformers(engine, name):
    assert_agrees(engine, exported(OTHERS[name]().fit(TRAIN, SIGNAL), TRAIN), {"X": TEST})


def test_a_deep_tree_of_doubles_with_two_targets(engine):
    rows = np.arange(60.0)[:, None]
    estimator = tree.DecisionTreeRegressor().fit(rows, np.hstack([1.9**rows, -(1.9**rows)]))
    assert estimator.get_depth() > 20
    (y,) = engine(exported(estimator, rows))({"X": rows})
    np.testing.assert_allclose(y, estimator.predict(rows), rtol=1e-6)


@pytest.mark.parametrize("labels", ["two", "three", None])
def test_xgboost_with_missing_values(engine, labels):
    kind, truth = (
        (XGBClassifier, np.unique(LABELS[labels], return_inverse=True)[1])
        if labels
        else (XGBRegressor, SIGNAL)
    )
    estimator = kind(n_estimators=9, max_depth=4, n_jobs=1).fit(with_gaps(TRAIN), truth)
    inputs = [("X", xgboost_types.FloatTensorType([None, 6]))]
    model, rows = convert_xgboost(estimator, initial_types=inputs), with_gaps(TEST)
    run = engine(model)
    assert_close(run({"X": rows}), Reference(model)({"X": rows}))
    expected = estimator.predict_proba(rows) if labels else estimator.predict(rows)[:, None]
    np.testing.assert_allclose(run({"X": rows})[-1], expected, atol=1e-5)
    assert len(run({"X": rows[:0]})[-1]) == 0


def test_an_imputer_before_a_scaler(engine):
    steps = make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    assert_agrees(engine, exported(steps.fit(with_gaps(TRAIN)), TRAIN), {"X": with_gaps(TEST)})


@pytest.mark.parametrize("encoder", [preprocessing.OneHotEncoder, preprocessing.OrdinalEncoder])
def test_categories_of_strings(engine, encoder):
    rows = np.array([["a", "x"], ["b", "y"], ["c", "x"]], object)
    inputs = [("X", data_types.StringTensorType([None, 2]))]
    assert_agrees(engine, convert_sklearn(encoder().fit(rows), "m", inputs), {"X": rows[::-1]})


def test_an_unknown_category_is_an_error_unless_it_may_be_zeros(engine):
    attrs = {"domain": ML, "cats_int64s": [4, 2]}
    assert_agrees(engine, *one_node("OneHotEncoder", np.array([2, 3]), **attrs))
    model, feeds = one_node("OneHotEncoder", np.array([2, 3]), zeros=0, **attrs)
    with pytest.raises(Exception, match="not one of the categories"):
        engine(model)(feeds)


def test_a_text_classifier(engine):
    texts = np.array(["The cat sat", "a dog ran far", "the dog sat down", "Cats ran"], object)
    vectorizer = feature_extraction.text.TfidfVectorizer(ngram_range=(1, 2))
    steps = make_pipeline(vectorizer, linear_model.LogisticRegression()).fit(texts, [0, 1, 1, 0])
    model = convert_sklearn(steps, "m", [("X", data_types.StringTensorType([None, 1]))])
    unseen = np.array(["THE DOG sat on the cat", "nothing known", "ran"], object)
    _, rows = engine(model)({"X": unseen[:, None]})
    chances = [list(row.values()) for row in rows]
    np.testing.assert_allclose(chances, steps.predict_proba(unseen), atol=1e-6)


def test_a_dictionary_as_input(engine):
    vectorizer = feature_extraction.DictVectorizer().fit([{"a": 1.0, "b": 2.0, "c": 3.0}])
    scalar = data_types.StringTensorType([1]), data_types.FloatTensorType([1])
    model = convert_sklearn(vectorizer, "m", [("X", data_types.DictionaryType(*scalar))])
    assert_agrees(engine, model, {"X": {"c": 5.0, "unknown": 1.0, "a": -2.0}})


def test_float_keys_match_nan_and_either_zero(engine):
    x = np.float32([np.nan, -0.0, 2.5, 7, -1])
    attrs = {"keys_floats": [2.5, 0.0, np.nan, -1.0], "values_strings": list("abcd")}
    assert_agrees(engine, *one_node("LabelEncoder", x, domain=ML, ml=4, **attrs))


def test_a_tree_with_a_cycle_is_refused(engine):
    columns = {"treeids": [0, 0], "nodeids": [0, 1], "featureids": [0, 0], "values": [0.0, 0.0]}
    columns |= {"modes": ["BRANCH_LT", "LEAF"], "truenodeids": [0, 0], "falsenodeids": [1, 0]}
    attrs = {f"nodes_{name}": column for name, column in columns.items()}
    with pytest.raises(OnnxKilnError, match="cycle"):
        engine(one_node("TreeEnsembleRegressor", TEST, domain=ML, **attrs)[0])


def stumps(class_ids, weights, **attrs):
    """One split, whose two leaves vote for `class_ids`."""
    columns = {"treeids": [0] * 3, "nodeids": [0, 1, 2], "featureids": [1] * 3}
    columns |= {"truenodeids": [1, 0, 0], "falsenodeids": [2, 0, 0], "values": [0.1, 0, 0]}
    columns |= {"modes": ["BRANCH_GT", "LEAF", "LEAF"]}
    attrs |= {f"nodes_{name}": column for name, column in columns.items()}
    votes = {"class_ids": class_ids * 2, "class_nodeids": sorted([1, 2] * len(class_ids))}
    return attrs | votes | {"class_treeids": [0] * len(weights), "class_weights": weights}


ROW = normal(6).tolist()
TWO, THREE = {"classlabels_strings": ["no", "yes"]}, {"classlabels_strings": list("abc")}
WRITTEN_BY_OTHER_EXPORTERS = [
    ("TreeEnsembleClassifier", stumps([0], [0.2, 0.7], **TWO)),
    ("TreeEnsembleClassifier", stumps([0], [-0.2, 0.3], **TWO)),
    ("TreeEnsembleClassifier", stumps([0], [-0.2, 0.3], post_transform="LOGISTIC", **TWO)),
    ("TreeEnsembleClassifier", stumps([0], [0.2, 0.8], post_transform="PROBIT", **THREE)),
    (
        "TreeEnsembleClassifier",
        stumps([0, 2], [1.0, 2, 4, 3], post_transform="SOFTMAX_ZERO", **THREE),
    ),
    ("LinearClassifier", {"coefficients": ROW, "intercepts": [0.1], **TWO}),
    (
        "SVMClassifier",
        {"coefficients": normal(18).tolist(), "rho": [0.1], "kernel_params": [0.0] * 3, **THREE},
    ),
    ("SVMRegressor", {"coefficients": ROW, "rho": [0.1], "kernel_params": [0.0] * 3}),
    ("LinearRegressor", {"coefficients": ROW * 2, "targets": 2, "post_transform": "LOGISTIC"}),
    ("Normalizer", {"norm": "MAX"}),
    ("FeatureVectorizer", {"inputdimensions": [8]}),
    ("Imputer", {"imputed_value_floats": [9.0], "replaced_value_float": float(TEST[0, 0])}),
]


@pytest.mark.parametrize(("op_type", "attrs"), WRITTEN_BY_OTHER_EXPORTERS)
def test_single_operators(engine, op_type, attrs):
    outputs = 1 + op_type.endswith("Classifier")
    assert_agrees(engine, *one_node(op_type, TEST, domain=ML, outputs=outputs, **attrs))


@pytest.mark.parametrize("x", [np.array([5, 7, 1]), np.array(["b", "?", "a"], object)])
def test_categories_map_both_ways(engine, x):
    attrs = {"cats_strings": ["a", "b"], "cats_int64s": [1, 5], "default_string": "none"}
    assert_agrees(engine, *one_node("CategoryMapper", x, domain=ML, **attrs))


@pytest.mark.parametrize("attrs", [{}, {"map_form": "SPARSE", "max_map": 5, "cast_to": "TO_INT64"}])
def test_a_map_becomes_a_row(engine, attrs):
    model, _ = one_node("CastMap", TEST, domain=ML, **attrs)
    scalar = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    model.graph.input[0].type.CopyFrom(helper.make_map_type_proto(TensorProto.INT64, scalar))
    assert_agrees(engine, model, {"x0": {3: 1.5, 0: -2.0, 7: 4.0}})
