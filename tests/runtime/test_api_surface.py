"""Every public name, signature and exception of onnxruntime is ours too, or listed in the docs."""

import inspect
import re
from enum import Enum
from pathlib import Path
from types import ModuleType

import onnxruntime
import pytest

import onnxkiln
from onnxkiln_alias import modules

OURS = modules._api()
PAGE = (Path(__file__).parents[2] / "docs/api.md").read_text()
LISTED = set(re.findall(r"`([\w.]+)`", PAGE.partition("### Names that are missing")[2]))


def public(owner):
    return {name for name in dir(owner) if not name.startswith("_")}


THEIRS = {
    name: value
    for name in public(onnxruntime) - {"import_capi_exception"}
    if not isinstance(value := getattr(onnxruntime, name), ModuleType)
}
SHARED_CLASSES = sorted(n for n in THEIRS.keys() & OURS.keys() if isinstance(THEIRS[n], type))


@pytest.fixture(scope="module")
def examples(dense_path):
    """Of the classes whose attributes only an instance has."""
    session, [found, *_] = onnxkiln.InferenceSession(dense_path), onnxkiln.get_ep_devices()
    memory = onnxkiln.OrtMemoryInfo("Cpu", 0, 0, 0)
    instances = (session.get_inputs()[0], session.get_modelmeta(), found, found.device, memory)
    return {type(instance).__name__: instance for instance in instances}


def test_the_docs_list_exactly_what_is_missing(examples):
    missing = THEIRS.keys() - OURS.keys()
    for name in SHARED_CLASSES:
        ours = examples.get(name, OURS[name])
        inherent = {"name", "value"} if issubclass(OURS[name], Enum) else set()
        lacking = public(THEIRS[name]) - inherent
        missing |= {f"{name}.{member}" for member in lacking if not hasattr(ours, member)}
    assert sorted(missing) == sorted(LISTED)


def test_enumerations_have_the_same_numbers():
    def numbers(kind):
        return {name: int(member) for name, member in kind.__members__.items()}

    kinds = [name for name in SHARED_CLASSES if hasattr(THEIRS[name], "__members__")]
    assert {k: numbers(OURS[k]) for k in kinds} == {k: numbers(THEIRS[k]) for k in kinds} != {}


def shared_functions():
    for name in sorted(THEIRS.keys() & OURS.keys()):
        if name in SHARED_CLASSES:
            for member in sorted(public(THEIRS[name]) & public(OURS[name]) - public(int)):
                yield f"{name}.{member}", getattr(THEIRS[name], member), getattr(OURS[name], member)
        else:
            yield name, THEIRS[name], OURS[name]
    for name in ("InferenceSession", "IOBinding"):
        yield name, THEIRS[name], OURS[name]


def parameters(function):
    """Each one's name, or None if it is only positional, and whether it has a default."""
    if inspect.isbuiltin(function) or type(function).__name__ == "instancemethod":
        listed = function.__doc__.partition("(")[2].rpartition(") ->")[0]  # As pybind11 writes it.
        found = re.findall(r"(\w+): (.*?)(?=, \w+: |$)", listed)
        return [(None if re.match(r"arg\d", n) else n, " = " in rest) for n, rest in found]
    return [
        (None if one.kind == one.POSITIONAL_ONLY else one.name, one.default is not one.empty)
        for one in inspect.signature(function).parameters.values()
        if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)
    ]


def test_we_take_every_call_that_onnx_runtime_takes():
    compared = 0
    for name, theirs, ours in shared_functions():
        if callable(theirs):
            wanted, taken = parameters(theirs), parameters(ours)
            assert len(taken) >= len(wanted), name
            assert all(optional for _, optional in taken[len(wanted) :]), name
            for (keyword, optional), (our_keyword, our_optional) in zip(wanted, taken):
                assert keyword in (None, our_keyword) and our_optional >= optional, name
            compared += 1
    assert compared > 70


def test_every_exception_can_be_caught_by_name():
    native = vars(onnxruntime.capi.onnxruntime_pybind11_state)
    names = [n for n, v in native.items() if isinstance(v, type) and issubclass(v, Exception)]
    assert len(names) > 10 and all(issubclass(OURS[name], onnxkiln.OnnxKilnError) for name in names)
