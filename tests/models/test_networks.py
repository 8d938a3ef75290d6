import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist, pdist

from surrogates import RBFN, SGRBF
from surrogates.metrics import rmse
from surrogates.models import network
from surrogates.models.rbfn import PoweredExponentials
from surrogates.numerics.clustering import find_clusters
from surrogates.preprocessing.input_table import InputTable
from surrogates.preprocessing.training_data import Runs, TrainingData


def compute_design_matrix(X, centers, width, exponent=2):
    return np.c_[np.exp(-((cdist(X, centers) / width) ** exponent)), np.ones(len(X))]


@pytest.mark.parametrize(("width", "exponent"), [(0.3, 2), (1, 1), (1, 0.5), (np.linspace(0.2, 0.6, 12), 3)])
def test_rbfn_is_least_squares_on_every_run(width, exponent, table, rng, monkeypatch):
    monkeypatch.setattr(network, "CHUNK_ELEMENTS", 500)
    X, y, queries = table
    X = np.r_[X, X[:40]] * [1, 2]
    y = np.r_[y, rng.random(40)]
    centers = X[:12]
    weights = np.linalg.lstsq(compute_design_matrix(X, centers, width, exponent), y)[0]
    model = RBFN(centers=centers, width=width, exponent=exponent, scale=None).fit(X, y)
    assert_allclose(
        model.predict(queries), compute_design_matrix(queries, centers, width, exponent) @ weights, atol=1e-7
    )
    assert_allclose(model.centers_, centers)


def test_kmeans_centers_and_the_heuristic_width(rng):
    cluster_centers = np.array([[0, 0], [0, 1], [1, 0], [1, 1.0]])
    X = np.repeat(cluster_centers, 30, axis=0) + 0.01 * rng.normal(size=(120, 2))
    model = RBFN(4, width="heuristic", scale=None).fit(X, X.sum(1))
    assert cdist(cluster_centers, model.centers_).min(1).max() < 0.01
    assert model.width_ == pytest.approx(pdist(model.centers_).max() / np.sqrt(8))


def test_a_huge_width_is_stable(table):
    X, y, queries = table
    fits = np.array([RBFN(10, width=100).fit(X, y).predict(X) for _ in range(50)])
    assert_array_equal(fits, fits[[0] * 50])
    linear_basis = np.c_[X, np.ones(len(X))]  # such wide basis functions span at least the linear functions
    assert rmse(y, fits[0]) < rmse(y, linear_basis @ np.linalg.lstsq(linear_basis, y)[0])


def test_leave_one_out_equals_refitting(table):
    X, y, _ = table
    runs = Runs.from_column(InputTable.from_rows(np.r_[X, X[:50]]), np.r_[y, y[:50] + 0.1])
    data = TrainingData.pool(runs, torch.device("cpu"))
    basis = PoweredExponentials(data.x[::15], torch.ones(2).double(), torch.tensor(0.4).double())
    rows, held_out, _ = network.predict_held_out(network.fit_least_squares(basis, data), data, 10)
    for row, mean in zip(rows, held_out.mean, strict=True):
        refit = network.fit_least_squares(basis, data[torch.arange(len(data)) != row])
        assert_allclose(refit.predict_mean(data.x[row][None]), mean)


@pytest.mark.parametrize("exponent", [2, 0.5])
def test_each_width_tuning_method_reduces_the_error(exponent, rng):
    X = rng.random((800, 4))
    queries = rng.random((500, 4))
    y, expected = (
        np.exp(-80 * (Z[:, 0] - 0.3) ** 2 - 80 * (Z[:, 1] - 0.6) ** 2) + Z[:, 0] for Z in (X, queries)
    )
    errors = [
        rmse(expected, RBFN(centers=X[:30], width=width, exponent=exponent).fit(X, y).predict(queries))
        for width in ("heuristic", "single", "auto", "per_center")
    ]
    assert errors[0] > errors[2] and errors[1] > errors[2]
    # With an exponent of 0.5, a large width only rescales its basis function.
    assert errors[3] < (0.8 if exponent == 2 else 1.01) * errors[2]


def test_tuned_predictions_stay_bounded_away_from_a_collinear_design(rng):
    X = rng.random((400, 3))
    X[:, 2] = X[:, 0] ** 2 + 1e-3 * X[:, 2]
    y = np.sin(3 * X[:, 0]) + X[:, 1] + 0.05 * rng.normal(size=400)
    mean, sd = RBFN().fit(X, y).predict([[0.9, 0.5, 0.1], [0.5, 0.5, 0.25]], return_std=True)
    assert abs(mean[0] - y.mean()) < 10 * y.std() and sd[0] > 2 * sd[1]


def test_a_noisy_output_gets_fewer_centers_than_an_oscillating_one(rng):
    X = rng.random((600, 2))
    noisy = RBFN().fit(X, X[:, 0] + rng.normal(size=600))
    oscillating = RBFN().fit(X, np.sin(12 * X).prod(1))
    assert len(noisy.centers_) <= 16 < 64 <= len(oscillating.centers_)


@given(st.integers(1, 4), st.floats(0.15, 0.8), st.floats(0.9, 0.9999), st.integers(0, 99))
def test_sg_follows_its_three_steps(input_count, width, coverage, seed):
    rng = np.random.default_rng(seed)
    X = np.r_[np.zeros((1, input_count)), np.ones((1, input_count)), rng.random((40, input_count))]
    y = rng.normal(size=42)
    G = compute_design_matrix(X, X, np.sqrt(2) * width)[:, :-1]
    _, values, vectors = np.linalg.svd(G)
    residual = vectors[values > (1 - coverage) * values[0]]
    rows = []
    for _ in residual:  # pivoted QR, by Gram-Schmidt
        rows.append(np.argmax((residual**2).sum(0)))
        pivot = residual[:, rows[-1]]
        residual = residual - np.outer(pivot, pivot @ residual) / (pivot @ pivot)
    model = SGRBF(width, coverage=coverage, fit_intercept=False).fit(X, y)
    assert sorted(map(tuple, model.centers_)) == sorted(map(tuple, X[rows]))
    assert_allclose(model.predict(X), G[:, rows] @ np.linalg.lstsq(G[:, rows], y)[0], atol=1e-7)


def test_full_coverage_interpolates_with_a_nonzero_sd_between_runs(table):
    X, y, queries = table
    model = SGRBF(0.05, coverage=1).fit(X, y)
    assert len(model.centers_) == len(X)
    assert_allclose(model.predict(X), y, atol=1e-6)
    assert np.median(model.predict(queries, return_std=True)[1]) > 0.05


@pytest.mark.parametrize(
    ("row_count", "cluster_count", "max_size"),
    [(2000, 5, 100), (2000, 34, np.inf), (50, 50, 1), (70_000, 300, 400)],
)
def test_clusters_partition_the_rows_within_the_maximum_size(row_count, cluster_count, max_size, rng):
    clusters = find_clusters(torch.tensor(rng.lognormal(size=(row_count, 2))), cluster_count, 0, max_size)
    assert_array_equal(torch.cat(clusters).sort()[0], np.arange(row_count))
    assert max(map(len, clusters)) <= max_size
    assert len(clusters) == cluster_count if max_size == np.inf else len(clusters) >= cluster_count


def test_sg_with_shared_centers_equals_a_separate_fit_to_each_output():
    X = np.random.default_rng(0).random((80, 2))
    Y = np.column_stack([X.sum(1), np.sin(9 * X[:, 0])])
    runs = InputTable.from_rows(X)
    for model in (SGRBF(), SGRBF(coverage=0.9), SGRBF(max_candidates=30)):
        combined = model.fit(runs, Y).predict(X)
        for y, shared in zip(Y.T, combined.T, strict=True):
            assert_array_equal(model.fit(X, y).predict(X), shared)
