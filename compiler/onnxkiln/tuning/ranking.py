"""An XGBoost model that orders a kernel's candidates, learnt from the trials of all kernels."""

from __future__ import annotations

import math
import random
from collections.abc import Hashable, Sequence

import numpy as np

from onnxkiln.records.file import Trial
from onnxkiln_passes.ir.dtypes import Array

from .features import KNOBS_CHANGED, Features, moves

_FEWEST_TRIALS, _MOST_TRIALS = 4, 3000
_SLOWEST = 0.6  # How much slower than this a candidate is, matters to no choice.
_KNOB_COST = 0.3  # The prior: the defaults come from rules that are mostly right.
_PRIOR_TRIALS = 8  # After as many of a kernel's own trials, it counts half.
_MOST_NEW_MOVES = 2  # Few knobs matter to any one kernel, so a trial can test two.
_BY_CHANCE = 0.05
_TREES = 20
_PARAMETERS = {
    # Unlike a plain pairwise loss, this weighs a pair by the gap, so noise teaches little.
    "objective": "rank:ndcg",
    "ndcg_exp_gain": False,
    "lambdarank_pair_method": "mean",
    "lambdarank_num_pair_per_sample": 8,
    "max_depth": 4,
    "eta": 0.3,
    "min_child_weight": 0,
    "colsample_bynode": 0.5,
    "nthread": 1,
    "verbosity": 0,
}


class Ranker:
    def __init__(self, trials: Sequence[Trial], rng: random.Random) -> None:
        """Only trials of one problem, size and hardware are compared with each other."""
        self._rng, self._booster = rng, None
        groups: dict[Hashable, list[Trial]] = {}
        for trial in trials[-_MOST_TRIALS:]:
            groups.setdefault((trial.problem, trial.size, trial.hardware), []).append(trial)
        rows = [trial for group in groups.values() for trial in group]
        if len(rows) - len(groups) < _FEWEST_TRIALS:
            return
        import xgboost

        known = [trial.features for trial in rows]
        self._names = sorted({name for features in known for name in features})
        data = xgboost.DMatrix(
            self._table(known),
            label=[round(100 * math.log(max(trial.speedup / _SLOWEST, 1))) for trial in rows],
            base_margin=np.concatenate(
                [_prior([t.features for t in group], len(group)) for group in groups.values()]
            ),
            group=list(map(len, groups.values())),
            nthread=1,
        )
        self._booster = xgboost.train(_PARAMETERS | {"seed": rng.getrandbits(31)}, data, _TREES)

    def scores(self, candidates: Sequence[Features], trials: int = 0) -> Array:
        """Higher for a faster one. Their kernel has had `trials`."""
        prior = _prior(candidates, trials)
        if self._booster is None:
            return prior
        table = self._table(candidates)
        return np.asarray(self._booster.inplace_predict(table, base_margin=prior))

    def choose(self, candidates: Sequence[Features], tried: Sequence[Features]) -> int:
        """The position of the one to measure. Moves that are new to the kernel get a bonus."""
        order = self._rng.sample(range(len(candidates)), len(candidates))
        if self._rng.random() < _BY_CHANCE:
            return order[0]
        made = {move for known in tried for move in moves(known)}
        new = [min(len(moves(known) - made), _MOST_NEW_MOVES) for known in candidates]
        scores = self.scores(candidates, len(tried)) + _KNOB_COST * np.array(new)
        return max(order, key=lambda position: round(scores[position], 6))

    def _table(self, rows: Sequence[Features]) -> Array:
        return np.array([[row.get(name, np.nan) for name in self._names] for row in rows])


def _prior(rows: Sequence[Features], trials: int) -> Array:
    cost = _KNOB_COST * _PRIOR_TRIALS / (_PRIOR_TRIALS + trials)
    return np.array([-cost * row.get(KNOBS_CHANGED, 0) for row in rows])
