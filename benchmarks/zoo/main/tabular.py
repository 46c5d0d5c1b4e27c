"""Models of feature vectors."""

from pathlib import Path

import numpy as np

from benchmarks.zoo.cases import Cases
from benchmarks.zoo.exporting import BATCH, export, seeded_torch


def mlp(path: Path) -> Cases:
    nn = seeded_torch().nn
    hidden = [nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU()]
    model = nn.Sequential(*hidden, nn.Linear(64, 4), nn.Softmax(-1))
    rng = np.random.default_rng(0)
    cases = {f"b{b}": {"features": rng.standard_normal((b, 32), np.float32)} for b in (1, 256)}
    axes = {"features": BATCH}
    export(path, model, cases["b256"], ["probabilities"], axes, dynamo=True, opset=18)
    return cases
