"""The errors that a user can cause, under ONNX Runtime's names where it has one."""


class OnnxKilnError(Exception):
    """The base of every error here. Its message names the file, node or input, and the cause."""


class Fail(OnnxKilnError):
    """A failure of no more specific kind, such as a full disk or a terminated run."""


class InvalidArgument(OnnxKilnError, ValueError):
    """A wrong option, or an input with a wrong name, type, size or value."""

    # If one of the model's own checks failed: which, and the two numbers in its message.
    check: tuple[int, int, int] | None = None


class NoSuchFile(OnnxKilnError):
    """A model, its external data or a library is missing or cannot be read."""


class InvalidProtobuf(OnnxKilnError):
    """A file is not an ONNX model."""


class InvalidGraph(OnnxKilnError):
    """A model breaks ONNX's rules."""


class Unsupported(OnnxKilnError):
    """A valid model or request needs something that onnxkiln lacks."""


class InvalidArtifact(OnnxKilnError):
    """A file is not an artifact, is damaged, or cannot run on this machine."""


class RuntimeException(OnnxKilnError, RuntimeError):
    """A run could not finish, or an object was used in a state that does not allow it."""


class EPFail(OnnxKilnError):
    """A device or its driver failed."""
