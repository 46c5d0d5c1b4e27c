import pytest
import small_models
import stand_in


@pytest.fixture(scope="session")
def artifact(tmp_path_factory):
    return stand_in.write(tmp_path_factory.mktemp("stand_in") / "model.kiln")


@pytest.fixture(scope="session")
def dense_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("dense") / "dense.onnx"
    path.write_bytes(small_models.dense().SerializeToString())
    return path
