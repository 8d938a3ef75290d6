import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

from surrogates import load_fertility, papers
from surrogates.metrics import mse
from surrogates.simulators import sojourn_time

# Ties go to the lowest input, which for C is the mirror image of the paper's choice.
CENTERS = {
    "A": [0, 9, 19],
    "B": [0, 6, 13, 19],
    "C": [0, 4, 9, 15, 19],
    "D": [0, 3, 6, 9, 13, 16, 19],
    "E": [0, 2, 5, 8, 11, 14, 17, 19],
    "F": [0, 1, 3, 5, 7, 9, 10, 12, 14, 16, 18, 19],
    "G": list(range(20)),
}


@pytest.mark.parametrize("name", CENTERS)
def test_shins_table_1(name):
    rates = papers.SHIN_TRAINING_RATES
    sign = -1 if name == "C" else 1
    model = papers.shin_models()[name].fit(rates[:, None], sojourn_time(rates))
    np.testing.assert_allclose(model.centers_[:, 0], rates[CENTERS[name]])
    model.fit(sign * rates[:, None], sojourn_time(rates))
    errors = [mse(sojourn_time(r), model.predict(sign * r[:, None])) for r in (rates, papers.SHIN_TEST_RATES)]
    assert [2 * len(model.centers_) + 1, *np.round(errors, 2)] == papers.SHIN_TABLE_1.loc[name].tolist()[1:]


@pytest.mark.parametrize("scale", ["range", None])
def test_de_mulders_networks_use_the_clusters_centers(scale):
    X = np.random.default_rng(0).random((400, 3)) * [1, 10, 100]
    models = {name: m.fit(X, np.sin(X).sum(1)) for name, m in papers.de_mulder_models(5, scale=scale).items()}
    assert list(models) == list(papers.DE_MULDER_TABLE_II.index)
    centers = models["GP-closest"].centers_
    for name in papers.DE_MULDER_TABLE_I:
        np.testing.assert_allclose(models[name].centers_, centers)
    # In raw units the first input has a negligible range, so the clusters do not split along it.
    assert (np.ptp(centers[:, 0]) < 0.2) == (scale is None)


class MeanModel:
    """An estimator without scikit-learn's base classes, whose `fit` returns None."""

    def fit(self, X, y):
        self.mean = np.mean(y)

    def predict(self, X):
        return np.full(len(X), self.mean)


@pytest.fixture(scope="module")
def runs():
    """256 training runs and 244 test runs, as the first four arguments of the protocol."""
    table = load_fertility()[1]
    X = table.iloc[:, :5]
    y = table["cohort_fertility"]
    return {"X": X[:256], "y": y[:256], "X_test": X[256:], "y_test": y[256:]}


def compute_ard(actual, predicted):
    return np.mean(np.abs(predicted - actual) / ((predicted + actual) / 2))


def test_protocol_scores_the_papers_methods_over_seeds_and_the_callers_models(runs):
    X, y, X_test, y_test = runs.values()
    models = {"mean": MeanModel(), "linear": LinearRegression()}
    settings = {"n_clusters": 3, "power": 4, "scale": None}
    reordered = X_test[X.columns[::-1]]
    table = papers.run_de_mulder_protocol(
        X, y, reordered, y_test, models, n_seeds=3, random_state=7, **settings
    )

    assert list(table.index) == [*papers.DE_MULDER_TABLE_II.index, "mean", "linear"]
    assert not hasattr(models["mean"], "mean") and not hasattr(models["linear"], "coef_")
    assert table.loc["mean", "ard"] == pytest.approx(compute_ard(y_test, y.mean()))
    assert table.loc["mean", "rmse"] == pytest.approx(np.sqrt(np.mean((y_test - y.mean()) ** 2)))
    weights = np.linalg.norm(X_test.to_numpy()[:, None] - X.to_numpy(), axis=2) ** -4
    assert table.loc["IDW", "ard"] == pytest.approx(compute_ard(y_test, weights @ y / weights.sum(axis=1)))
    for name in ("GP-average", "RBFN-2"):
        fits = [papers.de_mulder_models(random_state=seed, **settings)[name].fit(X, y) for seed in (7, 8, 9)]
        expected = sorted(compute_ard(y_test, fit.predict(X_test)) for fit in fits)
        assert expected[0] < expected[2]
        np.testing.assert_allclose(table.loc[name, ["ard_min", "ard", "ard_max"]], expected)


def test_protocol_defaults_suit_a_small_table(runs):
    table = papers.run_de_mulder_protocol(**runs, models={"linear": LinearRegression()}, n_seeds=1)
    assert table.attrs == {"n_clusters": 2, "n_centers": 34}
    assert (table.loc[["GP-closest", "GP-average", "RBFN-5"], "ard"] < table.loc["linear", "ard"]).all()


@pytest.mark.parametrize(
    ("setting_count", "expected"),
    [(6, (2, 2)), (40, (2, 10)), (2200, (7, 34)), (10_732, (34, 34)), (31_565, (100, 100))],
)
def test_cluster_counts_follow_the_tables_size(setting_count, expected):
    assert papers._choose_cluster_counts(setting_count, None) == expected


def test_protocol_counts_replicates_once_and_takes_categories():
    rng = np.random.default_rng(0)
    settings = pd.DataFrame({"rate": rng.random(40), "kind": rng.choice(["a", "b"], 40)})
    X = pd.concat([settings] * 25)
    y = 1 + X["rate"] + (X["kind"] == "a")
    table = papers.run_de_mulder_protocol(X, y, X[:40], y[:40], n_seeds=1)
    assert table.attrs == {"n_clusters": 2, "n_centers": 10}
    assert table.loc["IDW", "ard"] < 1e-9


def test_protocol_warns_of_an_output_with_both_signs(runs):
    centered = {name: runs[name] - 1.2 for name in ("y", "y_test")}
    with pytest.warns(UserWarning, match="both signs.*rmse"):
        papers.run_de_mulder_protocol(**runs | centered, n_seeds=1)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"models": [MeanModel()]}, TypeError, "dict of estimators"),
        ({"models": {"IDW": MeanModel()}}, ValueError, "one of the paper's methods"),
        ({"models": {"mean": MeanModel}}, TypeError, "an instance with fit and predict"),
        ({"models": {"mean": np.mean}}, TypeError, "an instance with fit and predict"),
        ({"models": {"faulty": LinearRegression(fit_intercept="yes")}}, ValueError, "the method 'faulty'"),
        ({"n_clusters": 257}, ValueError, "n_clusters.*1 to 256"),
        ({"n_seeds": 0}, ValueError, "n_seeds"),
        ({"X": np.ones(256)}, ValueError, "X must have a row per run"),
        ({"X_test": np.ones((244, 4))}, ValueError, "X has 5 columns, but X_test has 4"),
        ({"X_test": pd.DataFrame({"homophily": np.ones(244)})}, ValueError, "X_test lacks.*fixed_allowance"),
        ({"y": np.ones((256, 2))}, ValueError, "y must have one value for each of 256"),
        ({"y_test": np.ones(10)}, ValueError, "y_test must have one value for each of 244"),
        ({"y_test": np.full(244, np.nan)}, ValueError, "y_test is invalid.*NaN"),
    ],
)
def test_protocol_names_the_invalid_argument(runs, arguments, error, message):
    with pytest.raises(error, match=message):
        papers.run_de_mulder_protocol(**runs | arguments)


@pytest.mark.parametrize("name", ["GP-closest", "GP-average"])
def test_the_papers_34_clusters_warn_on_a_small_table(runs, name):
    with pytest.warns(UserWarning, match="n_clusters=34 leaves about 8 distinct rows"):
        papers.de_mulder_models()[name].fit(runs["X"], runs["y"])
