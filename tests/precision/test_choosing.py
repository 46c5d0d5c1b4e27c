"""The search, on made-up models whose errors are known."""

import itertools

import numpy as np
import pytest

from onnxkiln.codegen.forms import Form
from onnxkiln.precision.groups import Group
from onnxkiln.precision.search import search

BUDGET, MANY = 0.02, np.array([1e6])


def made_up(seed, count):
    """Groups, and the error of each in each form."""
    rng = np.random.default_rng(seed)
    groups, errors = [], {}
    for number in range(count):
        share, sensitivity = rng.uniform(0.5, 2) / count, rng.lognormal(-0.7, 1)
        gains = {Form.INT16: share / 2, Form.INT8: share * 3 / 4}
        groups.append(group := Group(f"family {number % 3}", {}, gains))
        errors |= {(group, Form.INT16): 1e-4 * sensitivity, (group, Form.INT8): 1e-2 * sensitivity}
    return groups, errors


def gain_of(choice):
    return sum(group.gains[form] for group, form in choice.items())


@pytest.mark.parametrize("seed", range(10))
def test_the_choice_is_near_the_best_of_all(seed):
    groups, errors = made_up(seed, 8)

    def errors_of(choice):
        return np.array([np.linalg.norm([errors[pair] for pair in choice.items()])])

    choice, error = search(groups, errors_of, MANY, BUDGET, 100)
    everything = itertools.product((Form.INT16, Form.INT8), repeat=len(groups))
    choices = (dict(zip(groups, forms)) for forms in everything)
    best = max(gain_of(each) for each in choices if errors_of(each) <= BUDGET)
    assert error == errors_of(choice) <= BUDGET and gain_of(choice) > 0.95 * best


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("power", [1, 0.5])
def test_errors_that_add_faster_than_in_squares_still_end_within_the_budget(seed, power):
    groups, errors = made_up(seed, 60)
    runs = []

    def errors_of(choice):
        runs.append(choice)
        return np.array([sum(errors[pair] ** power for pair in choice.items()) ** (1 / power)])

    choice, error = search(groups, errors_of, MANY, BUDGET, 19)
    assert len(runs) <= 19 and error == errors_of(choice) <= BUDGET
    assert choice or power < 1


def test_an_output_of_one_number_leaves_other_inputs_within_twice_the_budget():
    excesses = []
    for seed in range(40):
        groups, errors = made_up(seed, 30)
        draws = dict(zip(errors, np.random.default_rng(seed).standard_normal(len(errors))))

        def errors_of(choice, errors=errors, draws=draws):
            return np.abs([sum(errors[pair] * draws[pair] for pair in choice.items())])

        choice, _ = search(groups, errors_of, np.array([1]), BUDGET, 200)
        excesses.append(np.linalg.norm([errors[pair] for pair in choice.items()]) / BUDGET)
    # This is the error's standard deviation over inputs.
    assert 0.2 < np.median(excesses) < 0.6 and np.quantile(excesses, 0.9) < 1 and max(excesses) < 2
