"""NonMaxSuppression against ONNX Runtime."""

import numpy as np
import pytest

from .model_runs import assert_close, compiled, interpreted, parse, reference


def draw(rng):
    """Whole coordinates and few scores, so that overlaps and scores tie."""
    batch, classes, count = rng.integers(1, 4), rng.integers(1, 4), rng.choice([0, 1, 2, 9, 200])
    scores = rng.choice([-np.inf, -1, -0.0, 0, 0.25, 0.5, 0.75, 3], (batch, classes, count))
    return {
        "boxes": rng.integers(-1, 12, (batch, count, 4)).astype(np.float32),
        "scores": scores.astype(np.float32),
        "most": np.array([rng.choice([0, 1, 3, 20, 2**63 - 1])]),
        "iou": np.float32([rng.choice([0, 0.25, 0.5, 1])]),
        "floor": np.float32([rng.choice([-2, 0, 0.5, 9])]),
    }


@pytest.mark.parametrize("engine", [interpreted, compiled])
@pytest.mark.parametrize(("centred", "floor"), [(0, ""), (1, ", floor")])
def test_the_same_boxes_are_taken_in_the_same_order(engine, centred, floor):
    model = parse(
        f"""g (float[b,n,4] boxes, float[b,c,n] scores, int64[1] most, float[1] iou, float[1] floor)
              => (int64[?,3] y) {{
            y = NonMaxSuppression<center_point_box = {centred}>(boxes, scores, most, iou{floor})
        }}"""
    )
    run, expected, rng = engine(model), reference(model), np.random.default_rng(centred)
    for _ in range(300 if engine is compiled else 40):
        feeds = draw(rng)
        assert_close(run(feeds), expected(feeds))
