"""Reads $ONNXKILN_OPTIONS with the flags of `onnxkiln compile`."""

from typing import Any

import typer

from onnxkiln.flags.definitions import CompileFlags, SampleInputs
from onnxkiln.flags.groups import with_groups
from onnxkiln_runtime.baked.labels import OPTIONS_VARIABLE, option_words
from onnxkiln_runtime.errors import InvalidArgument


def options_of_variable() -> dict[str, Any]:
    """As keywords of `onnxkiln.compile`."""
    keywords: dict[str, Any] = {}

    def collect(flags: CompileFlags, inputs: SampleInputs = None) -> None:
        keywords.update(flags.keywords() | ({"inputs": inputs} if inputs else {}))

    app = typer.Typer(add_completion=False)
    app.command(add_help_option=False)(with_groups(collect))
    command, words = typer.main.get_command(app), option_words()
    try:
        with command.make_context(OPTIONS_VARIABLE, words) as context:
            command.invoke(context)
    except Exception as error:  # Typer's releases share no public class for a usage error.
        explain = getattr(error, "format_message", error.__str__)
        raise InvalidArgument(f"${OPTIONS_VARIABLE}: {explain()}") from error
    return keywords
