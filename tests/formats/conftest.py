import pytest
from formats.engines import Compiled, Interpreted


@pytest.fixture(
    params=[
        pytest.param(Interpreted, id="interpreted"),
        pytest.param(Compiled, id="compiled", marks=pytest.mark.long),
    ]
)
def engine(request):
    """Each test checks the imported IR quickly, and among the long tests the generated code."""
    return request.param
