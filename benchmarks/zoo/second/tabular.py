"""Tree ensembles trained on synthetic data, converted with the usual tools."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.zoo.cases import Array, Cases

FEATURES = 40


def train(model: Any) -> Array:
    """Fit `model` to three classes, and return rows that it has not seen."""
    from sklearn.datasets import make_classification

    rows, labels = make_classification(
        6000, FEATURES, n_informative=20, n_classes=3, random_state=0
    )
    rows = rows.astype(np.float32)
    model.fit(rows[:3000], labels[:3000])
    return rows[3000:]


def row_cases(rows: Array) -> Cases:
    return {f"b{count}": {"features": rows[:count]} for count in (1, 3000)}


def xgboost(path: Path) -> Cases:
    from onnxmltools import convert_xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType
    from xgboost import XGBClassifier

    model = XGBClassifier(n_estimators=100, max_depth=6, random_state=0, n_jobs=1)
    rows = train(model)
    inputs = [("features", FloatTensorType([None, FEATURES]))]
    path.write_bytes(convert_xgboost(model, initial_types=inputs).SerializeToString())
    return row_cases(rows)


def forest_pipeline(path: Path) -> Cases:
    """An imputer, a scaler and a random forest."""
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import FloatTensorType
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    forest = RandomForestClassifier(50, max_depth=12, random_state=0)
    model = make_pipeline(SimpleImputer(), StandardScaler(), forest)
    rows = train(model)
    inputs = [("features", FloatTensorType([None, FEATURES]))]
    converted = convert_sklearn(model, "forest", inputs, options={id(forest): {"zipmap": False}})
    path.write_bytes(converted.SerializeToString())
    return row_cases(rows)
