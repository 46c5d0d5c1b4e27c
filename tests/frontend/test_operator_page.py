from onnx import defs

from onnxkiln.frontend.operators import register_all
from onnxkiln.frontend.registry import find_converter
from onnxkiln.frontend.translation.library import NEWEST_OPSET, find_schema, has_body

from .operator_page import PAGE, page


def test_the_page_is_current():
    assert PAGE.read_text() == page(), "run `python -m tests.frontend.operator_page`"


def test_every_standard_operator_has_a_meaning_at_every_opset():
    register_all()
    names = {schema.name for schema in defs.get_all_schemas() if not schema.domain}
    lacking = {
        name
        for name in names
        for opset in range(7, NEWEST_OPSET + 1)
        if (schema := find_schema("", name, opset))
        and not (find_converter("", name, opset) or has_body(schema))
    }
    assert lacking == {"ImageDecoder"}
