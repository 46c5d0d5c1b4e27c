"""Draw a comparison's JSON as an SVG bar chart of our speed over each peer's."""

import argparse
import json
import math
from html import escape
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from onnxkiln.tools.measure.compare import OURS

PEERS = {"onnxruntime": ("ONNX Runtime", "#d9480f"), "openvino": ("OpenVINO", "#1c64b8")}
WIDTH, LEFT, RIGHT, TOP, ROW, BAR = 760, 140, 700, 84, 27, 10


def speedups(engines: dict[str, Any]) -> dict[str, float]:
    """For each peer that ran the model, the geometric mean over its cases."""
    ours = engines[OURS]["latency"]
    return {
        peer: geometric_mean(
            engines[peer]["latency"][case]["median"] / ours[case]["median"] for case in ours
        )
        for peer in PEERS
        if peer in engines and not engines[peer]["failure"]
    }


def text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(content)}</text>'


def draw(report: dict[str, Any]) -> str:
    finished = [model for model in report["models"] if not model["failure"]]
    rows = [(model["name"], speedups(model["engines"])) for model in finished]
    rows.sort(key=lambda row: -min(row[1].values()))
    rows += [(model["name"], {}) for model in report["models"] if model["failure"]]
    most = math.ceil(max(ratio for _, ratios in rows for ratio in ratios.values()))

    def at(ratio: float) -> float:
        return LEFT + (RIGHT - LEFT) * ratio / most

    bottom = TOP + ROW * len(rows)
    options = (
        f"--max-error {budget:g}" if (budget := report.get("max_error")) else "default options"
    )
    setup = f"{report['cpu']}, {report['threads']} threads, {options}; longer is faster"
    parts = [
        text(16, 26, "How many times as fast onnxkiln runs", 'font-size="16" font-weight="bold"'),
        text(16, 45, setup, 'fill="#5b6475"'),
    ]
    for tick in range(0, most + 1, 1 + most // 10):
        parts.append(f'<path d="M{at(tick):.0f} {TOP - 4}V{bottom}" stroke="#e4e6eb"/>')
        parts.append(text(at(tick), bottom + 16, f"{tick}x", 'text-anchor="middle"'))
    for place, (peer, (title, colour)) in enumerate(PEERS.items()):
        if peer not in report["versions"]:
            continue
        x = LEFT + 240 * place
        parts.append(f'<rect x="{x}" y="58" width="{BAR}" height="{BAR}" fill="{colour}"/>')
        parts.append(text(x + 16, 67, f"against {title} {report['versions'][peer]}"))
        for index, (_, ratios) in enumerate(rows):
            if peer in ratios:
                y, end = TOP + ROW * index + (BAR + 1) * place, at(ratios[peer])
                size = f'width="{end - LEFT:.1f}" height="{BAR}"'
                parts.append(f'<rect x="{LEFT}" y="{y}" {size} fill="{colour}"/>')
                parts.append(text(end + 4, y + 9, f"{ratios[peer]:.2f}", 'font-size="10"'))
    for index, (name, ratios) in enumerate(rows):
        label = name if ratios else f"{name} (failed)"
        parts.append(text(LEFT - 8, TOP + ROW * index + 15, label, 'text-anchor="end"'))
    parts.append(f'<path d="M{at(1):.0f} {TOP - 4}V{bottom}" stroke="#1d2330"/>')
    return document(parts, bottom + 28)


def document(parts: list[str], height: int) -> str:
    frame = f'width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
    paper = f'<rect width="{WIDTH}" height="{height}" rx="6" fill="white"/>'
    font = 'font-family="sans-serif" font-size="12" fill="#1d2330"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {frame} {font}>', paper, *parts, "</svg>\n"]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("report", type=Path, help="what `benchmarks.compare --json` printed")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    args = parser.parse_args()
    args.chart.write_text(draw(json.loads(args.report.read_text())))
