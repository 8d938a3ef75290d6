import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor

from surrogates import Calibrated
from surrogates.base import Surrogate
from surrogates.metrics import coverage
from surrogates.uncertainty.predictor import Predictor


class ConstantPredictor(Predictor):
    def __init__(self, value):
        self.value = value

    def predict_mean(self, x):
        return self.value + 0 * x[:, 0]


class MedianModel(Surrogate):
    def _fit_predictor(self, data):
        return ConstantPredictor(data.y.median()), None


@pytest.mark.parametrize("model", [MedianModel(), Calibrated(KNeighborsRegressor())], ids=repr)
@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_error_bars_come_from_held_out_runs(model, unit, rng):
    X = rng.random((4500, 2))
    y = unit * (np.sin(5 * X[:, 0]) + 0.2 * rng.normal(size=4500))
    assert 0.92 < coverage(y[1500:], *model.fit(X[:1500], y[:1500]).predict_interval(X[1500:])) < 0.98


def test_neighbors_that_predict_each_other_do_not_narrow_the_error_bars(rng):
    X = rng.random((8000, 3))
    y = np.sin(3 * X[:, 0]) + 0.3 * rng.normal(size=8000)
    model = Calibrated(KNeighborsRegressor(1)).fit(X[:3000], y[:3000])
    assert 0.935 < coverage(y[3000:], *model.predict_interval(X[3000:])) < 0.965


class LookupRegressor:
    """Does not use scikit-learn, and requires the original values and dtypes."""

    def fit(self, X, y):
        self.dtypes = X.dtypes
        self.table = pd.Series(y).groupby([X[name].to_numpy() for name in ("rate", "size")]).mean()

    def predict(self, X):
        assert X.dtypes.equals(self.dtypes)
        return self.table.reindex(zip(X["rate"], X["size"], strict=True), fill_value=0).to_numpy()


def test_a_regressor_gets_rows_as_the_user_gave_them(rng):
    X = pd.DataFrame(
        {"rate": rng.choice([0.1, 0.3, 0.7, 1.3], 90), "size": pd.Categorical(rng.choice([5, 10, 50], 90))}
    )
    X = X.assign(on=rng.random(90) < 0.5, n=rng.integers(3, 70, 90), name=rng.choice(["a", "b"], 90), fixed=2)
    y = X["rate"] * X["size"].astype(int)
    model = Calibrated(LookupRegressor()).fit(X, y)
    assert_allclose(model.predict(X), y)


def test_calibrated_exposes_the_estimators_attributes_and_has_gradients(table):
    X, y, queries = table
    model = Calibrated(LinearRegression()).fit(7 * X, y)
    reference = LinearRegression().fit(7 * X, y)
    assert_allclose([model.coef_, *model.predict_gradient(queries)], [reference.coef_] * 41)
    assert_allclose(model.predict(queries), reference.predict(queries))
