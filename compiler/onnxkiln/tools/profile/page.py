"""The profile as one self-contained page. Its script draws it, and treats names only as text."""

import json
from dataclasses import asdict
from pathlib import Path
from string import Template

from onnxkiln.tools.profile.kernels import Profile
from onnxkiln.tools.profile.layout import place


def _read(suffix: str) -> str:
    return Path(__file__).with_suffix(suffix).read_text("utf-8")


def render_page(title: str, headline: str, profile: Profile) -> str:
    places = place({kernel.index: kernel.after for kernel in profile.kernels})
    data = {
        "title": title,
        "headline": headline,
        "peak": profile.peak._asdict() if profile.peak else None,
        "kernels": [asdict(kernel) | {"place": places[kernel.index]} for kernel in profile.kernels],
    }
    return Template(_read(".html")).substitute(
        style=_read(".css"),
        script=_read(".js"),
        data=json.dumps(data).replace("<", "\\u003c"),  # So that no name can end the element.
    )
