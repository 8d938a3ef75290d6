"""Each family against SciPy or a closed form, and every composition against its own draws."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from surrogates.uncertainty.censoring import Censoring
from surrogates.uncertainty.families import (
    Censored,
    Empirical,
    LogTransformed,
    Mixture,
    PointMass,
    Rounded,
    StudentT,
)
from surrogates.uncertainty.quantile_table import NODE_LEVELS, QuantileTable


def build_student(mean, sd, dof=1e9):
    mean, sd, dof = np.broadcast_arrays(*np.atleast_1d(mean, sd, dof))
    return StudentT(1.0 * mean, sd**2.0, sd**2 / 2, 1.0 * dof)


@pytest.mark.parametrize("log", [False, True])
def test_student_t_is_scipys(log):
    mean, sd, dof = np.array([0.0, 2.0]), np.array([0.4, 0.8]), np.array([5.0, 1e9])
    expected = stats.t(dof, mean, sd * np.sqrt(1 - 2 / dof))
    distribution = LogTransformed(build_student(mean, sd, dof)) if log else build_student(mean, sd, dof)
    transform = np.exp if log else np.asarray
    assert distribution.quantile([0.01, 0.7]) == pytest.approx(transform(expected.ppf([[0.01], [0.7]])))
    assert distribution.probability(above=transform(0.5)) == pytest.approx(expected.sf(0.5))
    between = distribution.probability(transform(0.5), transform([1, 3]))
    assert between == pytest.approx(expected.cdf([1, 3]) - expected.cdf(0.5))
    assert (distribution.sample(20_000) < transform(0.5)).mean(0) == pytest.approx(
        expected.cdf(0.5), abs=0.01
    )
    assert distribution[1].interval(0.99) == pytest.approx(
        transform(np.array(expected.interval(0.99))[:, 1:])
    )


def test_crps_is_the_closed_form_of_a_normal():
    z, sd = 0.7, 0.6
    expected = sd * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5)
    assert build_student(2, sd).crps(2 + z * sd) == pytest.approx(expected, rel=1e-3)


def test_lognormal_and_censored_normal_moments_are_the_closed_forms():
    lognormal = LogTransformed(build_student(1, 0.7))
    expected = stats.lognorm(0.7, scale=np.e)
    assert [*lognormal.mean, *lognormal.sd()] == pytest.approx([expected.mean(), expected.std()], rel=3e-3)
    rectified = Censored(build_student(0, 1), 0, np.inf)
    assert [*rectified.mean, *rectified.sd() ** 2] == pytest.approx([0.39894, 0.5 - 0.5 / np.pi], rel=2e-3)


def test_a_distant_bound_changes_nothing():
    distribution = Censored(build_student(5, 0.1, 20), 0, np.inf)
    assert [*distribution.mean, *distribution.sd()] == pytest.approx([5, 0.1], rel=1e-9)


def test_rounding_a_certain_value_gives_a_bernoulli_variable():
    distribution = Rounded(PointMass(np.array([0.05, 3.0])))
    assert distribution.probability(above=[0, 3]) == pytest.approx([0.05, 0])
    assert distribution.probability(below=[0, 3]).tolist() == [0, 0]
    assert distribution.sd() ** 2 == pytest.approx([0.05 * 0.95, 0])


@pytest.mark.parametrize("high", [1.0, np.inf])
def test_the_solved_location_gives_the_censored_mean(high):
    censoring = Censoring(QuantileTable(stats.norm.ppf(NODE_LEVELS)), 0, high)
    expected, sd = np.array([0.02, 0.3, 0.9]), np.full(3, 0.4)
    location = censoring.solve_location(expected, sd)
    assert Censored(build_student(location, sd), 0, high).mean == pytest.approx(expected, abs=1e-4)


@st.composite
def draw_distribution(draw):
    def draw_component():
        mean, sd = draw(st.floats(-1, 2)), draw(st.floats(0.05, 0.7))
        skewed = Empirical(np.array([mean]), np.array([sd]), np.zeros(1), stats.expon.ppf(NODE_LEVELS)[None])
        distribution = draw(st.sampled_from([build_student(mean, sd, 8), skewed]))
        if draw(st.booleans()):
            distribution = LogTransformed(distribution)
        return (
            Censored(distribution, 0, draw(st.sampled_from([2, np.inf])))
            if draw(st.booleans())
            else distribution
        )

    distribution = draw_component()
    if draw(st.booleans()):
        lower = PointMass(np.zeros(1)) if draw(st.booleans()) else draw_component()
        distribution = Mixture(np.array([draw(st.floats(0.05, 0.95))]), np.zeros(1), lower, distribution)
    return Rounded(distribution) if draw(st.booleans()) else distribution


@given(draw_distribution())
def test_every_answer_describes_the_same_law(distribution):
    draws = distribution.sample(200_000)[:, 0]
    (sd,) = distribution.sd()
    assert draws.mean() == pytest.approx(distribution.mean[0], abs=0.02 * sd + 1e-4)
    assert draws.std() == pytest.approx(sd, rel=0.06, abs=0.01)
    for p in 0.02, 0.5, 0.9:
        (value,) = distribution.quantile(p)
        assert np.mean(draws < value) - 0.005 < p < np.mean(draws <= value) + 0.005
        assert distribution.probability(above=value) == pytest.approx(np.mean(draws > value), abs=0.005)
        assert distribution.probability(below=value) == pytest.approx(np.mean(draws < value), abs=0.005)


def test_chunks_give_the_answers_of_single_rows():
    mean = np.linspace(-1, 3, 2500)
    mixture = Mixture(np.linspace(0.1, 0.9, 2500), 0 * mean, PointMass(0 * mean), build_student(mean, 1, 5))
    distribution = Rounded(mixture)
    for row in 0, 1700, 2499:
        assert distribution.quantile(0.8)[row] == distribution[row].quantile(0.8)
        assert distribution.crps(mean)[row] == pytest.approx(distribution[row].crps(mean[row]))
        assert distribution.sd()[row] == pytest.approx(distribution[row].sd())


def test_bad_arguments_are_named():
    distribution = build_student([0, 1], 1)
    with pytest.raises(ValueError, match="p must lie between"):
        distribution.quantile(95)
    with pytest.raises(ValueError, match="above must be a number"):
        distribution.probability(above=[1, 2, 3])
    with pytest.raises(TypeError, match="above, below or both"):
        distribution.probability()
