"""What tuning gains, how soon its search gets there, and how it compares with MetaSchedule."""

from pathlib import Path

from benchmarks.zoo import MAIN_FOLDER, SECOND_FOLDER


def model_folder(name: str) -> Path:
    """For argparse: a name from either zoo, or a folder of the same form."""
    for root in (MAIN_FOLDER, SECOND_FOLDER, Path()):
        if (root / name / "model.onnx").exists():
            return root / name
    raise ValueError(name)
