import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.neighbors import KNeighborsRegressor

from surrogates import IDW
from surrogates.metrics import coverage, rmse


def make_unscaled_idw(power, **parameters):
    return IDW(power, **{"scale": None, "n_neighbors": None} | parameters)


def compute_reference_idw(distances, y, power):
    weights = distances**-power
    return weights @ y / weights.sum(1)


@pytest.mark.parametrize(("power", "expected"), [(1, 2 / 3), (2, 4 / 5), (3, 8 / 9)])
@pytest.mark.parametrize("make_model", [IDW, make_unscaled_idw])
def test_two_points_match_the_closed_form(power, expected, make_model):
    assert_allclose(make_model(power).fit([[1], [-2]], [1, 0]).predict([[0]]), expected)


@given(st.floats(0.01, 60), st.sampled_from([None, 1, 5]), st.sampled_from([0, 1e3, 1e9]), st.integers(0, 99))
def test_exact_at_the_sites_and_bounded_between(power, neighbor_count, offset, seed):
    rng = np.random.default_rng(seed)
    X = rng.random((40, 3)) + offset
    y = rng.normal(size=40)
    model = make_unscaled_idw(power, n_neighbors=neighbor_count).fit(X, y)
    assert_array_equal(model.predict(X), y)
    predictions = model.predict(rng.random((20, 3)) + offset)
    assert y.min() - 1e-12 <= predictions.min()
    assert predictions.max() <= y.max() + 1e-12


@pytest.mark.parametrize("power", [0.5, 2, "auto"])
def test_query_at_a_tiny_distance_returns_the_site_value(power):
    assert IDW(power).fit([[0.0], [1], [2]], [5, 7, 1]).predict([[1e-200]]) == 5


def test_replicates_are_averaged():
    assert IDW().fit([[0], [1], [0], [0]], [1, 9, 2, 6]).predict([[0]]) == 3


@pytest.mark.parametrize("unit", [1e4, 1e-4])
def test_large_power_does_not_overflow(unit):
    assert_allclose(make_unscaled_idw(100).fit([[unit], [-2 * unit]], [3, 8]).predict([[0]]), 3)


@pytest.mark.parametrize(
    "metric", ["euclidean", "cityblock", "chebyshev", "cosine", lambda a, b: abs(a - b).sum() ** 2]
)
def test_metrics_match_scipy_distances(metric, table):
    X, y, queries = table
    X = X * [3, 40] + 1
    queries = queries * [3, 40] + 1
    expected = compute_reference_idw(cdist(queries, X, metric), y, 1.5)
    assert_allclose(make_unscaled_idw(1.5, metric=metric).fit(X, y).predict(queries), expected, rtol=1e-6)


def test_mahalanobis_covariance_uses_only_the_training_sites(table):
    X, y, queries = table
    expected = compute_reference_idw(cdist(queries, X, "mahalanobis", VI=np.linalg.inv(np.cov(X.T))), y, 2)
    assert_allclose(make_unscaled_idw(2, metric="mahalanobis").fit(X, y).predict(queries[:1]), expected[:1])


@pytest.mark.parametrize(
    ("row_count", "metric"), [(50, "euclidean"), (3000, "euclidean"), (300, "manhattan")]
)
def test_neighbors_match_scikit_learn(row_count, metric, rng):
    X = rng.random((row_count, 2))
    y = rng.random(row_count)
    queries = rng.random((300, 2))
    expected = KNeighborsRegressor(7, weights="distance", metric=metric).fit(X, y).predict(queries)
    assert_allclose(make_unscaled_idw(1, n_neighbors=7, metric=metric).fit(X, y).predict(queries), expected)


def test_the_tuned_power_minimizes_the_leave_one_out_error(table):
    X, y, _ = table
    distances = cdist(X, X) + np.diag(np.full(len(X), np.inf))
    powers = np.arange(0.5, 12, 0.05)
    best = powers[np.argmin([rmse(y, compute_reference_idw(distances, y, p)) for p in powers])]
    assert make_unscaled_idw("auto").fit(X, y).power_ == pytest.approx(best, rel=0.05)


def test_irrelevant_inputs_get_small_scales(rng):
    X = rng.random((600, 6))
    queries = rng.random((300, 6))
    model = IDW()
    y = np.sin(6 * X[:, 0]) * X[:, 1]
    expected = np.sin(6 * queries[:, 0]) * queries[:, 1]
    unscaled_rmse = rmse(expected, make_unscaled_idw("auto").fit(X, y).predict(queries))
    assert rmse(expected, model.fit(X, y).predict(queries)) < 0.3 * unscaled_rmse
    assert model.scales_[2:].max() < 0.3 * model.scales_[:2].min()


def test_tuning_on_a_grid_generalizes_to_off_grid_queries(rng):
    def simulate(X):
        return X[:, 0] + 2 * X[:, 1] ** 2 + 0.03 * rng.normal(size=len(X))

    X = np.indices((7, 7, 7, 7)).reshape(4, -1).T / 6
    queries = rng.random((1000, 4))
    model = IDW().fit(X, simulate(X))
    y = simulate(queries)
    assert rmse(y, model.predict(queries)) < 0.06  # the nearest level of each input would give 0.12
    assert coverage(y, *model.predict_interval(queries)) > 0.9


@pytest.mark.parametrize("row_count", [8, 11, 20, 50])
def test_equally_spaced_runs_are_not_fitted_as_piecewise_constant(row_count):
    x = np.linspace(0, 1, row_count)
    queries = np.linspace(0, 1, 500)
    nearest_values = x[np.abs(queries[:, None] - x).argmin(1)] ** 2
    prediction = IDW().fit(x[:, None], x**2).predict(queries[:, None])
    assert np.std(prediction - queries**2) < 0.5 * np.std(nearest_values - queries**2)


def test_scales_are_not_tuned_with_fewer_runs_than_inputs(rng):
    X = rng.random((20, 50))
    model = IDW().fit(X, X[:, 0])
    assert np.allclose(model.scales_ * np.ptp(X, axis=0), 1)


def test_tuned_power_is_at_least_one_with_two_neighbors():
    x = np.linspace(0, 1, 8)
    model = IDW(n_neighbors=2).fit(x[:, None], np.abs(x - 0.43) ** 0.5)
    assert model.power_ >= 1
