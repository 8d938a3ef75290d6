import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError

from surrogates import IDW, Curves, load, save
from surrogates.models.baselines import Linear
from surrogates.models.multi_output import MultiOutput, combine_models
from surrogates.preprocessing.encoding import Inputs
from surrogates.preprocessing.input_table import InputTable

X = np.random.default_rng(0).random((30, 3))
Y = np.c_[X @ [1, 2, 3], np.sin(5 * X[:, 0])]


@pytest.mark.parametrize(("second", "expected_type"), [(Linear(), Linear), (IDW(), MultiOutput)])
def test_each_column_is_predicted_by_that_outputs_model(second, expected_type):
    models = {"a": Linear().fit(X, Y[:, 0]), "b": second.fit(X, Y[:, 1])}
    combined = combine_models(models)
    queries = X[:4] + 0.01
    assert type(combined) is expected_type
    moments = np.array(combined.predict(queries, True))
    intervals = np.array(combined.predict_interval(queries))
    for index, model in enumerate(models.values()):
        np.testing.assert_array_equal(moments[..., index], model.predict(queries, True))
        np.testing.assert_array_equal(intervals[..., index], model.predict_interval(queries))
    np.testing.assert_allclose(combined.predict_gradient(queries)[:, 0], [[1, 2, 3]] * 4)


def test_curves_with_the_same_parameters_stay_separate_outputs():
    curves = pd.DataFrame(np.c_[Y, -Y], columns=["a[0]", "a[1]", "b[0]", "b[1]"])
    linear = Linear()
    models = {name: Curves(linear).fit(X, curves.filter(like=name)) for name in "ab"}
    combined = combine_models(models)
    assert combined.output_names_ == list(curves)
    np.testing.assert_array_equal(combined.predict(X)[:, 2:], models["b"].predict(X))
    (forecast,) = combined.forecast(X, ["b"])
    np.testing.assert_array_equal(forecast.mean, models["b"].forecast(X)[0].mean)
    with pytest.raises(TypeError, match="one at a time"):
        combined.predict_gradient(X)


@pytest.mark.parametrize("member", [Linear(), Curves(Linear())], ids=repr)
def test_an_unfitted_model_raises_not_fitted_error(member, tmp_path):
    model = MultiOutput({"a": member})
    for method in model.predict, model.predict_interval, model.forecast:
        with pytest.raises(NotFittedError):
            method(X)
    with pytest.raises(NotFittedError):
        save(model, tmp_path / "model.npz")


@pytest.mark.parametrize("second", [IDW(), Linear()], ids=repr)
def test_outputs_fitted_separately_to_one_table_share_their_settings(second):
    table = InputTable.from_rows(X)
    combined = combine_models({"a": IDW().fit(table, Y[:, 0]), "b": second.fit(table, Y[:, 1])})
    assert sum(np.array_equal(array, table.settings) for array in combined.to_arrays().values()) == 1


@pytest.mark.parametrize("model", [IDW(), MultiOutput({"a": IDW(), "b": Linear()})], ids=repr)
def test_outputs_share_settings_and_encoded_queries_before_and_after_loading(model, tmp_path, monkeypatch):
    save(model.fit(X, Y), tmp_path / "model.npz")
    encode = Inputs.encode
    encoded = []
    monkeypatch.setattr(Inputs, "encode", lambda self, X: encoded.append(X) or encode(self, X))
    for fitted in (model, load(tmp_path / "model.npz")):
        first, second = fitted.fitted_.outputs
        assert (
            first.settings.data_ptr() == second.settings.data_ptr() == first.regression.predictor.x.data_ptr()
        )
        fitted.predict(X)
    assert len(encoded) == 2


def test_to_arrays_returns_read_only_views():
    model = IDW().fit(X, Y[:, 0])
    arrays = model.to_arrays()
    settings = model.fitted_.outputs[0].settings.numpy()
    assert any(np.shares_memory(array, settings) for array in arrays.values())
    assert not any(array.flags.writeable for array in arrays.values())
