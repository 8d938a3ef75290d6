import numpy as np
import pandas as pd
import pytest
from scipy import stats

from surrogates import design
from surrogates.study.parameter_space import ParameterSpace

DISTRIBUTIONS = {"a": stats.lognorm(0.5, scale=2), "b": stats.triang(0.2, 1, 3), "k": stats.binom(5, 0.3)}


@pytest.mark.parametrize("method", ["sobol", "lhs", "random"])
def test_a_design_follows_its_distributions(method):
    points = design(DISTRIBUTIONS, 2048, method)
    assert max(stats.kstest(points[name], DISTRIBUTIONS[name].cdf).statistic for name in "ab") < 0.04
    assert list(np.bincount(points["k"], minlength=6) / 2048) == pytest.approx(
        DISTRIBUTIONS["k"].pmf(range(6)), abs=0.03
    )


def test_unit_cube_round_trip_and_support_check():
    space = ParameterSpace(DISTRIBUTIONS)
    points = design(DISTRIBUTIONS, 64)
    assert space.from_unit(space.to_unit(points)).to_numpy() == pytest.approx(points.to_numpy())
    assert space.contains(points).all()
    assert not space.contains(points.assign(b=4.5)).any()


@pytest.mark.parametrize("distribution", [stats.norm(0, -1), stats.norm([0, 1], 1), stats.norm, stats.Normal])
def test_invalid_distribution_is_rejected(distribution):
    with pytest.raises(ValueError, match="'a'.*(impossible parameters|frozen distribution)"):
        design({"a": distribution}, 4)


@pytest.mark.parametrize(
    ("distribution", "equivalent"),
    [
        (stats.Normal(mu=3, sigma=2), stats.norm(3, 2)),
        (stats.exp(stats.Normal()), stats.lognorm(1)),
        (stats.rv_histogram(([5, 5], [1, 2, 3])), stats.uniform(1, 2)),
        (stats.rv_discrete(values=([0, 1], [0.7, 0.3])), stats.bernoulli(0.3)),
    ],
)
def test_other_kinds_of_distribution_equal_their_frozen_equivalents(distribution, equivalent):
    points = design({"a": distribution}, 64)
    pd.testing.assert_frame_equal(points, design({"a": equivalent}, 64))
    space = ParameterSpace({"a": distribution})
    expected = ParameterSpace({"a": equivalent})
    assert space.to_unit(points) == pytest.approx(expected.to_unit(points))
    assert space.compute_log_density(points) == pytest.approx(expected.compute_log_density(points))
    assert str(space.inputs["a"]).endswith(str(expected.inputs["a"]).partition(",")[2])
