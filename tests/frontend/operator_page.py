"""Writes the generated part of docs/operators.md: `python -m tests.frontend.operator_page`."""

import textwrap
from collections import defaultdict
from pathlib import Path

from onnx import defs

from onnxkiln.frontend.operators import register_all
from onnxkiln.frontend.registry import all_converters
from onnxkiln.frontend.translation.library import has_body

from .node_cases import CASES, KNOWN_FAILURES

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
MARK = "<!-- The rest is written by `python -m tests.frontend.operator_page`. -->"


def _listing(names):
    return textwrap.fill(", ".join(sorted(names)) + ".", 100)


def page():
    register_all()
    converted, inlined, lacking = defaultdict(set), defaultdict(set), defaultdict(set)
    for converter in all_converters():
        converted[converter.domain].add(converter.op_type)
    for schema in defs.get_all_schemas():
        if schema.name not in converted[schema.domain]:
            (inlined if has_body(schema) else lacking)[schema.domain].add(schema.name)
    failing = sum(known.count for known in KNOWN_FAILURES)
    parts = [
        PAGE.read_text().partition(MARK)[0] + MARK,
        "## ONNX's node tests",
        f"{CASES - failing} of the {CASES} node tests of onnx 1.24 pass at their own tolerances,"
        " each compiled\nwith no sight of its inputs:"
        " `pytest -m long tests/frontend/test_node_cases.py`. These fail:",
        "| Tests | Count | Outcome | Reason |\n| --- | --- | --- | --- |\n"
        + "\n".join(
            "| `{}` | {} | {} | {} |".format(
                k.names.replace("|", r"\|"), k.count, "Refused" if k.refused else "Differ", k.reason
            )
            for k in KNOWN_FAILURES
        ),
    ]
    for domain in sorted(converted):
        parts.append(f"## {domain or 'The default domain'}")
        labels = ("", "Through ONNX's own definition in other operators:\n", "Not supported:\n")
        for label, table in zip(labels, (converted, inlined, lacking)):
            parts += [label + _listing(table[domain])] if table[domain] else []
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
