import pytest
import small_models
import stand_in


@pytest.fixture(scope="session")
def artifact(tmp_path_factory):
    return stand_in.write(tmp_path_factory.mktemp("stand_in") / "model.kiln")


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def cache(shared_cache, monkeypatch):
    monkeypatch.setenv("ONNXKILN_CACHE", str(shared_cache))
    return shared_cache


@pytest.fixture(scope="session")
def dense_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("dense") / "dense.onnx"
    path.write_bytes(small_models.dense().SerializeToString())
    return path
