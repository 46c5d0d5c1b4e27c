import itertools

import pytest
from budget_models import CPU

import onnxkiln


@pytest.fixture
def build(tmp_path):
    """Compiles a model, and gives a session and the summary's report."""
    paths = (tmp_path / f"model{k}.kiln" for k in itertools.count())

    def build(model, **options):
        made = onnxkiln.compile(model, next(paths), cpu=CPU, **options)
        return onnxkiln.InferenceSession(made.path), made.precision

    return build
