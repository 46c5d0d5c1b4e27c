import pytest
import stand_in


@pytest.fixture(scope="session")
def artifact(tmp_path_factory):
    return stand_in.write(tmp_path_factory.mktemp("stand_in") / "model.kiln")
