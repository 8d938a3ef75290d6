import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from surrogates.study.compare.cautions import check_values
from surrogates.study.compare.scores import (
    LEVELS,
    HeldOut,
    compute_coverage,
    estimate_noise_floor,
    score_models,
)
from surrogates.study.compare.verdict import choose_model, explain_choice


def score_errors(errors, groups=None):
    n = len(errors["Constant"])
    actual = np.linspace(0, 1, n)
    held_out = {
        name: HeldOut(actual + e, np.ones((n, len(LEVELS))), abs(e), 0.0) for name, e in errors.items()
    }
    return score_models(actual, np.arange(n) if groups is None else groups, held_out)


def test_error_bars_agree_with_a_bootstrap():
    rng = np.random.default_rng(0)
    shared = rng.normal(size=1000)
    a, b = shared + rng.normal(0, 0.8, 1000), shared + rng.normal(0, 0.3, 1000)
    draws = rng.integers(1000, size=(2000, 1000))
    rmse_a, rmse_b = (np.sqrt((e[draws] ** 2).mean(axis=1)) for e in (a, b))
    row = score_errors({"Constant": a, "GP": b}).loc["Constant"]
    assert row["rmse_se"] == pytest.approx(rmse_a.std(), rel=0.1)
    ends = np.quantile(rmse_a - rmse_b, [0.05, 0.95])
    assert [row["difference_low"], row["difference_high"]] == pytest.approx(ends, abs=0.006)


@settings(derandomize=True, max_examples=15, deadline=None, database=None)
@given(st.integers(0, 1000), st.integers(2, 6))
def test_copies_within_a_group_add_no_certainty(seed, copies):
    errors = dict(zip(["Constant", "GP"], np.random.default_rng(seed).normal(size=(2, 20)), strict=True))
    repeated = score_errors(
        {name: e.repeat(copies) for name, e in errors.items()}, np.arange(20).repeat(copies)
    )
    columns = ["rmse", "rmse_se", "difference_low", "difference_high"]
    np.testing.assert_allclose(repeated[columns], score_errors(errors)[columns], atol=1e-9)


def choose_by_errors(errors):
    return choose_model(score_errors(errors), len(errors["Constant"]), settings_differ=False)


def test_on_pure_noise_the_constant_is_kept_95_times_in_100():
    rng = np.random.default_rng(0)
    choices = [
        choose_by_errors({"Constant": rng.normal(size=60), "GP": rng.normal(size=60)}) for _ in range(200)
    ]
    assert choices.count("Constant") / 200 == pytest.approx(0.95, abs=0.04)


def test_one_outlying_error_does_not_excuse_a_model():
    small = np.random.default_rng(0).normal(size=40)
    assert choose_by_errors({"Constant": np.r_[1000, 3 * small[1:]], "GP": small}) == "GP"


E = np.random.default_rng(0).normal(0, 0.03, 50)


@pytest.mark.parametrize(
    ("simpler", "choice", "reason"),
    [
        (1.002 * E, "IDW", "simpler than the leader, GP"),
        (1.1 * E[::-1], "GP", "no simpler model is shown"),  # not significantly worse, but not shown as good
        (0.99 * E[::-1], "GP", "the leader, IDW .* not significantly better"),
        (0.9 * E, "IDW", "its error is the lowest"),
    ],
)
def test_a_simpler_model_wins_only_when_shown_to_be_about_as_good(simpler, choice, reason):
    errors = {"Constant": 9 * E, "IDW": simpler, "GP": E}
    assert choose_by_errors(errors) == choice
    assert re.search(reason, explain_choice(score_errors(errors), choice, np.nan, log=False))


def test_a_simpler_model_needs_as_good_a_distribution_too():
    table = score_errors({"Constant": 9 * E, "Linear": 1.01 * E, "GP": E})
    assert choose_model(table, 50, settings_differ=False) == "Linear"
    assert choose_model(table.assign(crps=[9, 1.2, 1]), 50, settings_differ=False) == "GP"


@pytest.mark.parametrize(("size", "expected_text"), [(1, "very good.* 99.1%"), (8, "weak.* 4\\d%")])
def test_the_verdict_says_how_good_the_choice_is(size, expected_text):
    assert re.search(
        expected_text,
        explain_choice(score_errors({"Constant": 20 * E, "GP": size * E}), "GP", np.nan, log=False),
    )


RUNS = np.random.default_rng(0).gamma(2, size=200)


@pytest.mark.parametrize(
    ("values", "code"),
    [
        (np.r_[RUNS, -999], "-999 in 1 of"),
        (np.r_[RUNS, 1e30], "1e+30 in 1 of"),
        (np.r_[RUNS, [-1] * 80], "-1 in 80 of"),
        (np.r_[RUNS - 3, [-1] * 80], "-1 in 80 of"),
        (np.r_[np.round(100 * RUNS), -1], "-1 in 1 of"),
        (np.r_[RUNS + 50, [0] * 9], "0 in 9 of"),
        (np.r_[RUNS, [0] * 80], None),  # died out
        (np.round(5 * RUNS - 10), None),
        (np.exp(RUNS / 2), None),
        (np.r_[RUNS + 4000, RUNS.round()], None),
    ],
)
def test_codes_for_failure_are_told_from_results(values, code):
    cautions = check_values(pd.Series(values, name="y"), log=False)
    assert code in cautions[0] if code else not cautions


def test_a_model_with_a_nan_score_is_not_chosen():
    table = score_errors({"Constant": 9 * E, "Linear": E, "GP": 2 * E})
    assert choose_model(table, 50, settings_differ=False) == "Linear"
    assert choose_model(table.assign(crps=[9, np.nan, 2]), 50, settings_differ=False) == "GP"


@pytest.mark.parametrize("level", LEVELS)
def test_the_true_distribution_of_counts_has_nominal_coverage(level):
    counts = np.arange(30)
    distribution = stats.poisson(0.7)
    coverage = compute_coverage(distribution.cdf(counts - 1), distribution.sf(counts), level)
    assert coverage @ distribution.pmf(counts) == pytest.approx(level)


def test_a_continuous_value_is_inside_an_interval_or_outside():
    below = np.array([0.01, 0.5, 0.97, 0.99])
    assert compute_coverage(below, 1 - below, 0.95).tolist() == [0, 1, 1, 0]


def test_noise_floor_by_hand():
    assert estimate_noise_floor([1, 3, 10, 10, 13, 99], np.array([0, 0, 1, 1, 1, 2])) == pytest.approx(
        np.sqrt(8 / 3)
    )
    assert np.isnan(estimate_noise_floor([1, 2], np.array([0, 1])))
