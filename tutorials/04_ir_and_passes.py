"""Read a model's IR, write a pass, and check that the pass keeps the results."""

import numpy as np
import onnx.parser

from onnxkiln.frontend import import_model
from onnxkiln_passes.ir import ops
from onnxkiln_passes.ir.graph import Node, Value
from onnxkiln_passes.ir.interpret import interpret
from onnxkiln_passes.ir.text import print_function
from onnxkiln_passes.ir.verify import verify
from onnxkiln_passes.manager import run_passes
from onnxkiln_passes.rewrite import rewrite, rule

MODEL = onnx.parser.parse_model("""
    <ir_version: 9, opset_import: ["" : 19]>
    example (float[n, 4] x) => (float[n, 4] y) {
        wave = Sin(x)
        first = Exp(x)
        second = Exp(wave)
        y = Mul(first, second)
    }
""")

# Each value has a type, in which a size such as `d1` is symbolic.
# `onnxkiln compile MODEL.onnx --dump-ir DIR` writes this text after every pass.
function = import_model(MODEL).function
print("From the front end:", print_function(function), sep="\n")
x = np.random.default_rng(0).standard_normal((3, 4), np.float32)
before = interpret(function, [x])


# A rule takes an op's operands and gives a replacement, or None. The driver does the rest.
@rule("mul")
def merge_exponentials(a: Value, b: Value) -> Value | None:
    match a.producer, b.producer:
        case Node(_, [p], {"fn": "exp"}), Node(_, [q], {"fn": "exp"}):
            return ops.exp(p + q)
    return None


# A pass is a function that changes a program. PASSES, in the manager, lists the compiler's own.
assert rewrite(function, [merge_exponentials])
verify(function)
print("After our pass:", print_function(function), sep="\n")

# The interpreter gives the meaning that every pass must keep.
np.testing.assert_allclose(interpret(function, [x]), before, rtol=1e-5)

run_passes(function, level=3)
print("After the compiler's passes:", print_function(function), sep="\n")
