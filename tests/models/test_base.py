import inspect

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.dummy import DummyRegressor
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch.utils._device import _device_constructors

from surrogates import GP, IDW, RBFN, SGRBF, Calibrated, ClusteredGP, progress
from surrogates.metrics import coverage
from surrogates.models.baselines import Constant, Linear


@parametrize_with_checks(
    [IDW(), RBFN(), SGRBF(), GP(), ClusteredGP(), Linear(), Calibrated(LinearRegression())]
)
def test_scikit_learn_contract(estimator, check):
    check(estimator)


@pytest.mark.parametrize("transform", [None, "log"])
def test_gradients_match_finite_differences(make_model, table, transform):
    X, y, queries = table
    units = np.array([1000, 0.01])
    step = 1e-5
    model = make_model(output_transform=transform).fit(X * units, np.c_[y + 3, 10 - y])
    gradients = model.predict_gradient(queries * units)
    assert gradients.shape == (len(queries), 2, 2)
    for j, offset in enumerate(np.eye(2) * step):
        difference = model.predict((queries + offset) * units) - model.predict((queries - offset) * units)
        assert_allclose(gradients[..., j] * units[j], difference / (2 * step), atol=2e-3, rtol=1e-3)


def test_gradients_at_training_rows_and_along_constant_and_categorical_columns(make_model, table):
    X, y, _ = table
    frame = pd.DataFrame({"a": X[:, 0], "fixed": 3.0, "kind": np.where(X[:, 1] > 0.5, "u", "v")})
    gradients = make_model().fit(frame, y).predict_gradient(pd.concat([frame] * 20))
    assert (
        np.isfinite(gradients[:, 0]).all()
        and (gradients[:, 1] == 0).all()
        and np.isnan(gradients[:, 2]).all()
    )


@pytest.mark.parametrize("dtype", ["str", "object", "category"])
def test_categories_are_fitted_and_an_unknown_one_is_rejected(make_model, rng, dtype):
    effect = {"clay": 0.0, "loam": 3.0, "sand": -2.0}
    X = pd.DataFrame({"x": rng.random(120), "soil": rng.choice(list(effect), 120)}).astype({"soil": dtype})
    model = make_model().fit(X, X["x"] + [effect[soil] for soil in X["soil"]])
    queries = pd.DataFrame({"soil": ["sand", "loam"], "x": 0.5})
    assert_allclose(model.predict(queries), [-1.5, 3.5], atol=0.1)
    with pytest.raises(ValueError, match="category 'peat' at row 1, column 'soil'"):
        model.predict(queries.assign(soil=["sand", "peat"]))


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (pd.DataFrame({"a": [1, 2, "3,5", 4]}), "'3,5' at row 2, column 'a'"),
        (pd.DataFrame({"a": ["u", None, "v", "u"]}), "missing value.* row 1, column 'a'"),
        (pd.DataFrame({"a": pd.date_range("2020", periods=4)}), "'a' holds datetime"),
        (pd.DataFrame(np.eye(4)[:, :2], columns=["a", "a"]), "two columns named 'a'"),
        (np.eye(5), "5 rows but y has 4"),
        (np.arange(4.0), "Reshape your data"),
        (np.random.default_rng(0).random((4, 501)), "limit is 500"),
    ],
)
def test_invalid_tables_raise_a_specific_error(X, message):
    with pytest.raises(ValueError, match=message):
        IDW().fit(X, np.arange(4))


@pytest.mark.parametrize(
    "model",
    [
        IDW(power=0), IDW(n_neighbors=2.5), IDW(scale="std"), IDW(output_transform="sqrt"), IDW(device="tpu"),
        RBFN(width=-1), RBFN(exponent=np.nan), RBFN(n_centers=True), SGRBF(coverage=99.5), GP(kernel="gauss"),
        GP(noise=-1), GP(trend="cubic"), ClusteredGP(combine="mean"), ClusteredGP(max_cluster_size=0),
    ],
    ids=repr,
)  # fmt: skip
def test_invalid_parameters_are_named_and_leave_the_model_unfitted(model, table):
    X, y, queries = table
    name = repr(model).partition("(")[2].partition("=")[0]
    with pytest.raises(ValueError, match=f"{name} must be"):
        model.fit(X, y)
    with pytest.raises(NotFittedError):
        model.predict(queries)


def test_a_failed_refit_keeps_the_previous_fit(table):
    X, y, queries = table
    model = RBFN(20).fit(X, y)
    expected = model.predict(queries)
    with pytest.raises(ValueError, match="at least 20"):
        model.fit(X[:5, :1], y[:5])
    assert_array_equal(model.predict(queries), expected)


def test_predict_interval_takes_a_list_of_levels(table):
    X, y, queries = table
    model = IDW().fit(X, y)
    assert_array_equal(
        np.array(model.predict_interval(queries, [0.5, 0.9]))[:, 1], model.predict_interval(queries, 0.9)
    )
    with pytest.raises(ValueError, match="such as 0.95"):
        model.predict_interval(queries, 95)


@pytest.mark.parametrize(
    ("model", "reference"), [(Linear(), LinearRegression()), (Constant(), DummyRegressor())]
)
def test_baselines_match_scikit_learn(model, reference, table, rng):
    X, y, queries = table
    X = np.r_[X, X[:30]]
    y = np.r_[y, rng.random(30)]
    assert_allclose(model.fit(X, y).predict(queries), reference.fit(X, y).predict(queries))


@pytest.mark.parametrize("model", [Constant(), Linear(), IDW(), RBFN(), GP()], ids=repr)
def test_intervals_on_skewed_noise_that_no_input_explains(model, rng):
    X = rng.random((4400, 3))
    y = rng.lognormal(size=4400)
    model.fit(X[:400], y[:400])
    assert 0.9 < coverage(y[400:], *model.predict_interval(X[400:])) < 0.98
    assert 0.4 < coverage(y[400:], *model.predict_interval(X[400:], 0.5)) < 0.65


def test_intervals_with_more_inputs_than_runs(make_model, rng):
    X = rng.random((520, 40))
    y = np.sin(3 * X).sum(1)
    assert coverage(y[20:], *make_model().fit(X[:20], y[:20]).predict_interval(X[20:])) > 0.8


def test_predictions_between_the_levels_of_a_grid(make_model, rng):
    X = np.indices((4, 4, 12)).reshape(3, -1).T / [3, 3, 11]
    queries = rng.random((500, 3))
    expected = 10 * queries[:, 0] + 5 * queries[:, 1] ** 2
    model = make_model().fit(X, 10 * X[:, 0] + 5 * X[:, 1] ** 2 + 0.1 * rng.normal(size=len(X)))
    mean, sd = model.predict(queries, return_std=True)
    assert np.abs(mean - expected).max() < 2.5 and sd.max() < 2.5


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu(make_model, table):
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        make_model(device="cuda").fit(*table[:2])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_agrees_with_the_cpu(make_model, table):
    X, y, queries = table
    cpu, gpu = (make_model(device=device).fit(X, y) for device in ("cpu", "cuda"))
    assert_allclose(gpu.predict(queries, return_std=True), cpu.predict(queries, return_std=True), atol=0.005)
    assert_allclose(gpu.predict_gradient(queries), cpu.predict_gradient(queries), atol=0.2)


class RequireExplicitDevice(torch.overrides.TorchFunctionMode):
    """Fails when the library creates a tensor on torch's default device, which would fail on a GPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        caller = inspect.currentframe().f_back
        kwargs = kwargs or {}
        if func in _device_constructors() and caller.f_globals["__name__"].startswith("surrogates."):
            assert "device" in kwargs, inspect.getframeinfo(caller)
        return func(*args, **kwargs)


def test_every_tensor_is_created_on_the_models_device(make_model, table, monkeypatch):
    X, y, queries = table
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)  # a TorchFunctionMode is thread-local
    with RequireExplicitDevice():
        model = make_model().fit(np.r_[X, X].round(1), np.r_[y, y + 0.1])
        assert np.isfinite(
            np.c_[*model.predict(queries, return_std=True), model.predict_gradient(queries)]
        ).all()
        with pytest.raises(AssertionError):
            exec("torch.zeros(1)", {"__name__": "surrogates.example", "torch": torch})


def test_slow_fits_show_progress_until_it_is_turned_off(table, monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setenv(progress.ENVIRONMENT_VARIABLE, "1")
    model = ClusteredGP(max_cluster_size=30, overlap=60)
    model.fit(*table[:2])
    assert "Clusters" in capsys.readouterr().err
    progress.show_progress(False)
    model.fit(*table[:2])
    assert capsys.readouterr().err == ""


def test_intervals_on_twenty_noise_free_runs(rng):
    coverages = []
    for _ in range(40):
        X = rng.random((520, 3))
        direction = rng.normal(size=(3, 6))
        y = np.tanh(3 * (X - 0.5) @ direction) @ rng.normal(size=6)
        coverages.append(coverage(y[20:], *GP().fit(X[:20], y[:20]).predict_interval(X[20:])))
    assert 0.91 < np.mean(coverages) < 0.99


def test_a_forecast_agrees_with_the_other_prediction_methods(make_model, table):
    X, y, queries = table
    model = make_model(output_transform="log").fit(X, pd.DataFrame({"a": y + 3, "b": 10 - y}))
    (b,) = model.forecast(queries, ["b"])
    assert_allclose([b.quantile(0.5), b.sd()], np.array(model.predict(queries, return_std=True))[..., 1])
    assert_allclose(b.interval(0.8), np.array(model.predict_interval(queries, 0.8))[..., 1])
    assert_allclose(model.means(queries, ["b"]), [b.mean])
    with pytest.raises(ValueError, match="no output 'c'"):
        model.forecast(queries, ["c"])


def test_held_out_predictions_have_calibrated_sds_and_are_saved(make_model, rng):
    X = rng.random((300, 2)).repeat(3, axis=0)
    model = make_model().fit(X, np.sin(5 * X) + 0.1 * rng.normal(size=X.shape))
    first, second = make_model().from_arrays(model.to_arrays()).held_out()
    assert set(first.index) == set(second.index) == set(range(300))
    assert np.corrcoef(first["actual"], np.sin(5 * model.sites_[first.index, 0]))[0, 1] > 0.98
    assert 0.7 < ((second["actual"] - second["mean"]) / second["sd"]).std() < 1.3
