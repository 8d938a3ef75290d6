"""Properties of every model on random tables: it is its formula, is equivariant, and has one distribution."""

import itertools
from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from surrogates import GP, IDW, RBFN, SGRBF, Calibrated, ClusteredGP
from surrogates.metrics import rmse
from surrogates.models.baselines import Constant, Linear

pytestmark = pytest.mark.filterwarnings("ignore:.*has outliers")

MODELS = {model.__name__: model for model in (Constant, Linear, IDW, RBFN, SGRBF, GP, ClusteredGP)}
MODELS["Calibrated"] = partial(Calibrated, make_pipeline(StandardScaler(), LinearRegression()))
DESIGNS = {
    "scattered": lambda rng: rng.random((60, 3)),
    "uneven grid": lambda rng: np.array(list(itertools.product(*rng.uniform(0.1, 0.35, (3, 4)).cumsum(1)))),
    "sweep": lambda rng: np.c_[rng.random((15, 2)).repeat(4, 0), np.tile(np.linspace(0, 1, 4), 15)],
    "replicates": lambda rng: rng.random((20, 3)).repeat(3, 0),
}
OUTPUTS = {
    "normal": lambda rng, signal: rng.normal(signal, 0.1),
    "counts": lambda rng, signal: rng.poisson(signal**2).astype(float),
    "censored": lambda rng, signal: rng.normal(signal - 1.3, 0.3).clip(min=0),
    "bimodal": lambda rng, signal: rng.normal(signal + 6 * (rng.random(len(signal)) < 0.4), 0.1),
}
parametrize_models = pytest.mark.parametrize("name", MODELS)
parametrize_designs = pytest.mark.parametrize("design", DESIGNS)
given_output_and_seed = given(output=st.sampled_from(list(OUTPUTS)), seed=st.integers(0, 10**6))


def draw_table(design, output, seed):
    """Training inputs and outputs, then queries within their ranges and a new run at each."""
    rng = np.random.default_rng(seed)
    X = DESIGNS[design](rng)
    queries = rng.uniform(X.min(0), X.max(0), (40, 3))
    y, new_runs = (
        OUTPUTS[output](rng, np.sin(3 * points[:, 0]) + 2 * points[:, 1] ** 2 + points[:, 0] * points[:, 2])
        for points in (X, queries)
    )
    return X, y, queries, new_runs


def predict_shepard(X, y, queries, power):
    means = pd.Series(y).groupby(list(X.T)).mean()
    weights = cdist(queries, means.index.to_frame()) ** -power
    return weights @ means.to_numpy() / weights.sum(1)


@parametrize_designs
@settings(max_examples=6)
@given_output_and_seed
def test_simple_models_are_their_formulas(design, output, seed):
    X, y, queries, _ = draw_table(design, output, seed)
    # An input that spans three decades, which these models must not log-transform.
    X[:, 0] = 1000 ** X[:, 0]
    queries[:, 0] = 1000 ** queries[:, 0]
    queries = np.r_[queries, 3 * queries[:5] - 1]
    assert_allclose(Constant().fit(X, y).predict(queries), y.mean())
    assert_allclose(
        Linear().fit(X, y).predict(queries), LinearRegression().fit(X, y).predict(queries), atol=1e-8
    )
    shepard = IDW(2, scale=None, n_neighbors=None).fit(X, y)
    assert_allclose(shepard.predict(queries), predict_shepard(X, y, queries, 2), atol=1e-7)
    neighbors = Calibrated(KNeighborsRegressor(3)).fit(X, y)
    assert_allclose(neighbors.predict(queries), neighbors.estimator_.predict(queries))

    span = np.ptp(X, axis=0)
    for network, divisor in (RBFN(8, width=0.5), 0.5**2), (SGRBF(0.5), 2 * 0.5**2):
        centers = network.fit(X, y).centers_
        design_matrix, query_matrix = (
            np.c_[
                np.exp(-cdist(points / span, centers / span, "sqeuclidean") / divisor), np.ones(len(points))
            ]
            for points in (X, queries)
        )
        assert_allclose(
            network.predict(queries), query_matrix @ np.linalg.lstsq(design_matrix, y)[0], atol=1e-5
        )


@parametrize_designs
@settings(max_examples=4)
@given_output_and_seed
def test_a_gp_with_known_noise_is_its_formula(design, output, seed):
    X, y, queries, _ = draw_table(design, output, seed)
    model = GP("rbf", noise=0.05).fit(X, y)
    covariance, cross = (
        model.variance_
        * np.exp(-cdist(points / model.length_scales_, X / model.length_scales_, "sqeuclidean") / 2)
        for points in (X, queries)
    )
    weights, constant_weights = np.linalg.solve(
        covariance + 0.05 * np.eye(len(X)), np.c_[y, np.ones(len(X))]
    ).T
    level = weights.sum() / constant_weights.sum()
    assert_allclose(model.predict(queries), level + cross @ (weights - level * constant_weights), atol=1e-4)


@parametrize_models
@parametrize_designs
@settings(max_examples=3)
@given_output_and_seed
def test_answers_are_equivariant(name, design, output, seed):
    X, y, queries, new_runs = draw_table(design, output, seed)
    expected = np.array(MODELS[name]().fit(X, y).predict(queries, return_std=True))
    error = rmse(new_runs, expected[0])

    def check_same(X, y, queries, unit=1.0, tolerance=0.2):
        mean, sd = MODELS[name]().fit(X, y).predict(queries, return_std=True)
        assert rmse(expected[0], mean / unit) < tolerance * error
        assert np.abs(np.log(sd / abs(unit) / expected[1])).mean() < 0.05 + tolerance

    rows = np.random.default_rng(seed).permutation(np.arange(len(y)).repeat(2))
    table, new = (pd.DataFrame(T, columns=["b", "c", "a"])[["a", "b", "c"]] for T in (X[rows], queries))
    check_same(table, y[rows], new)
    scale, offset = np.array([1e-3, 1, 5e4]), np.array([2, 273.15, -1e3])
    check_same(X * scale + offset, -y, queries * scale + offset, unit=-1)
    check_same(X, 0.37 * y, queries, unit=0.37)
    level = np.unique(X[:, 0])[1]
    check_same(np.where(level == X, level + 1e-4, X), y, queries, tolerance=0.3)


@pytest.mark.parametrize("name", ["GP", "IDW"])
def test_tied_neighbors_do_not_make_the_sd_depend_on_the_units(name):
    X, y, queries, _ = draw_table("sweep", "censored", 178)
    _, expected = MODELS[name]().fit(X, y).predict(queries, return_std=True)
    _, sd = MODELS[name]().fit(X, 0.37 * y).predict(queries, return_std=True)
    assert_allclose(sd / 0.37, expected, rtol=1e-3)


@parametrize_models
@parametrize_designs
@settings(max_examples=3)
@given(output=st.sampled_from(list(OUTPUTS)), seed=st.integers(0, 10**6), log=st.booleans())
def test_a_forecast_is_one_distribution(name, design, output, seed, log):
    X, y, queries, _ = draw_table(design, output, seed)
    model = MODELS[name](output_transform="log" if log else None).fit(X, y + 2 * log)
    queries = queries[:4]
    (forecast,) = model.forecast(queries)
    draws = forecast.sample(20_000)
    prediction, sd = model.predict(queries, return_std=True)
    assert_allclose(prediction, model.predict(queries), rtol=1e-9, atol=1e-12)
    assert_allclose([sd, model.means(queries)[0]], [forecast.sd(), forecast.mean], rtol=1e-9, atol=1e-12)
    assert (np.abs(draws.mean(0) - forecast.mean) < 0.05 * sd + 1e-4).all()
    # Samples estimate the sd of a heavy tail poorly, so use evenly spaced quantiles.
    quantiles = forecast.quantile((np.arange(200_000) + 0.5) / 200_000)
    assert_allclose(quantiles.std(0), sd, rtol=0.1, atol=0.01)
    high = forecast.quantile(0.9)
    assert_allclose(forecast.probability(above=high), (draws > high).mean(0), atol=0.01)
    if "GP" in name and not log:
        assert_allclose(prediction, forecast.mean, rtol=1e-9, atol=1e-12)
    if "GP" in name and log:
        assert_allclose(prediction, forecast.quantile(0.5), atol=1 if output == "counts" else 1e-9)
    if output == "counts" and y.min() == 0 and not log:
        assert draws.min() >= 0 and not (draws % 1).any()
