"""An XGBoost model that orders a kernel's candidates, learnt from the trials of all kernels."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from .records import Trial

_FEWEST_TRIALS, _MOST_TRIALS = 4, 3000
_TREES = 40
_PARAMETERS = {
    "objective": "rank:pairwise",
    "lambdarank_pair_method": "mean",
    "lambdarank_num_pair_per_sample": 8,
    "max_depth": 4,
    "eta": 0.2,
    "min_child_weight": 0,
    "colsample_bynode": 0.5,
    "nthread": 1,
    "verbosity": 0,
}


class Ranker:
    def __init__(self, trials: Sequence[Trial], seed: int) -> None:
        """Only trials of one kernel, size and hardware are compared with each other."""
        self._booster = None
        groups: dict[Hashable, list[Trial]] = {}
        for trial in trials[-_MOST_TRIALS:]:
            groups.setdefault((trial.kernel, trial.size, trial.hardware), []).append(trial)
        rows = [trial for group in groups.values() for trial in group]
        if len(rows) - len(groups) < _FEWEST_TRIALS:
            return
        import xgboost

        self._names = sorted({name for trial in rows for name in trial.features})
        data = xgboost.DMatrix(
            self._table([trial.features for trial in rows]),
            label=[trial.speedup for trial in rows],
            group=list(map(len, groups.values())),
            nthread=1,
        )
        self._booster = xgboost.train(_PARAMETERS | {"seed": seed}, data, _TREES)

    def best(self, candidates: Sequence[Mapping[str, float]]) -> int:
        """The position of the most promising one. With nothing learnt yet, that of the first."""
        if self._booster is None:
            return 0
        return int(np.argmax(self._booster.inplace_predict(self._table(candidates))))

    def _table(self, rows: Sequence[Mapping[str, float]]) -> np.ndarray:
        return np.array([[row.get(name, np.nan) for name in self._names] for row in rows])
