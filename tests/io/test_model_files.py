import json
import pickle
import re
from pathlib import Path

import gpytorch
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge

from surrogates import GP, IDW, RBFN, load, save
from surrogates.io.model_files import CLASSES

SAVED = Path(__file__).parent / "saved"
X = pd.DataFrame({"débit": np.linspace(1, 2, 20), "policy": ["a", "b", "c", "a"] * 5})
Y = pd.DataFrame({"cost": X["débit"] ** 3 + (X["policy"] == "a"), "time": np.exp(X["débit"])})


@pytest.mark.parametrize("name", CLASSES)
def test_a_loaded_model_equals_the_saved_model(tmp_path, name):
    model = CLASSES[name](output_transform="log").fit(X, Y)
    save(model, tmp_path / "model")
    loaded = load(tmp_path / "model")
    queries = X.assign(débit=X["débit"] + 0.01)
    np.testing.assert_array_equal(
        loaded.predict(queries, return_std=True), model.predict(queries, return_std=True)
    )
    assert (type(loaded), loaded.get_params()) == (type(model), model.get_params())
    assert loaded.inputs_.ranges == {"débit": (1, 2)}
    assert loaded.inputs_.categories == {"policy": ["a", "b", "c"]}
    assert loaded.output_names_ == ["cost", "time"]


@pytest.mark.parametrize("directory", [SAVED, *sorted(SAVED.glob("version?"))], ids=lambda path: path.name)
@pytest.mark.parametrize("name", [*CLASSES, "PerOutput"])
def test_files_of_each_version_still_predict_the_same(name, directory):
    expected = json.loads((directory / "expected.json").read_text())
    predicted = load(directory / f"{name}.npz").predict(pd.DataFrame(expected["inputs"]), return_std=True)
    np.testing.assert_allclose(predicted, expected["mean_and_sd"][name], rtol=1e-6)


@pytest.mark.parametrize("method", ["components", "transitions"])
def test_curves_of_version_4_still_predict_the_same(method):
    expected = json.loads((SAVED / "version4" / "expected.json").read_text())
    model = load(SAVED / "version4" / f"Curves_{method}.npz")
    predicted = model.predict(pd.DataFrame(expected["inputs"]), return_std=True)
    assert model.method_ == method
    # On another processor, a few of the simulated counts may round the other way.
    np.testing.assert_allclose(predicted, expected["mean_and_sd"][f"Curves_{method}"], atol=0.03)


VERSION2_EXPECTED = json.loads((SAVED / "version2_distributions" / "expected.json").read_text())


@pytest.mark.parametrize("name", VERSION2_EXPECTED["models"])
def test_version_2_keeps_its_mixtures_bounds_and_curves(name, tmp_path):
    queries = pd.DataFrame(VERSION2_EXPECTED["inputs"])
    expected = VERSION2_EXPECTED["models"][name]
    migrated = load(SAVED / "version2_distributions" / f"{name}.npz")
    save(migrated, tmp_path / "resaved.npz")
    for model in migrated, load(tmp_path / "resaved.npz"):
        predicted = model.predict(queries, return_std=True)
        np.testing.assert_allclose(predicted[0], expected["prediction"], rtol=1e-6, atol=1e-9)
        if "curves" in name:  # their variance is now that of the nearest stored run, in a Student-t
            assert np.median(predicted[1] / expected["sd"]) == pytest.approx(1, rel=0.1)
            widths = np.ptp(model.predict_interval(queries, 0.9), axis=0).mean(1)
            expected_widths = np.subtract(expected["high"], expected["low"]).mean(1)
            assert np.median(widths / expected_widths) == pytest.approx(1, rel=0.3)
            continue
        np.testing.assert_allclose(predicted[1], expected["sd"], rtol=1e-6, atol=1e-9)
        tolerance = 0.01 * np.subtract(expected["high"], expected["low"]) + 1e-9
        errors = np.abs(
            np.subtract(model.predict_interval(queries, 0.9), [expected["low"], expected["high"]])
        )
        assert (errors <= tolerance).all()
        if "gradient" in expected:
            np.testing.assert_allclose(
                model.predict_gradient(queries), expected["gradient"], rtol=1e-5, atol=1e-5
            )


def test_the_manual_documents_every_key_in_a_file():
    documented = set(
        re.findall(r"`(\w+)`", (SAVED.parents[2] / "docs" / "file-formats.md").read_text(encoding="utf-8"))
    )
    models = [*(cls() for cls in CLASSES.values()), GP("rotated_warped_anova")]
    states = "".join(model.fit(X, Y["cost"]).to_arrays()["state"].tobytes().decode() for model in models)
    assert set(re.findall(r'"(\w+)":', states)) - documented == {"array"}


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame])
def test_array_parameters_are_restored(tmp_path, convert):
    x = X[["débit"]]
    model = RBFN(centers=convert(x[::4]), exponent=np.int64(2)).fit(x, Y)
    save(model, tmp_path / "m.npz")
    np.testing.assert_allclose(load(tmp_path / "m.npz").fit(x, Y).predict(x), model.predict(x))


class IDWSubclass(IDW):
    pass


@pytest.mark.parametrize(
    "model",
    [
        IDW(2, metric=lambda a, b: abs(a - b).sum()),
        GP(kernel=gpytorch.kernels.RBFKernel()),
        IDWSubclass(),
        Ridge(),
    ],
    ids=["metric", "kernel", "subclass", "third_party"],
)
def test_a_model_with_user_code_is_rejected_before_anything_is_written(tmp_path, model):
    model.fit(X[["débit"]], Y["time"])
    with pytest.raises(TypeError, match="Cannot save.*code"):
        save(model, tmp_path / "m.npz")
    assert not list(tmp_path.iterdir())


def test_an_unfitted_model_is_rejected(tmp_path):
    with pytest.raises(NotFittedError):
        save(IDW(), tmp_path / "m.npz")


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.floats(0, 0.999))
def test_a_truncated_file_gets_a_clear_error(tmp_path_factory, fraction):
    content = (SAVED / "Linear.npz").read_bytes()
    path = tmp_path_factory.mktemp("truncated") / "m.npz"
    path.write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(ValueError, match="truncated"):
        load(path)


class TouchOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_other_file_formats_are_rejected_without_running_code(tmp_path):
    payload = TouchOnUnpickle(tmp_path / "ran")
    (tmp_path / "pickle.npz").write_bytes(pickle.dumps(payload))
    np.savez(tmp_path / "objects.npz", metadata=np.array([payload], dtype=object))
    np.savez(tmp_path / "other.npz", a=[1])
    np.savez_compressed(tmp_path / "compressed.npz", **np.load(SAVED / "Linear.npz"), a=np.zeros(2 * 10**6))
    for path in list(tmp_path.iterdir()):
        with pytest.raises(ValueError, match="not a model file"):
            load(path)
    assert not payload.path.exists()


def test_a_newer_file_asks_for_an_upgrade(tmp_path):
    np.savez(tmp_path / "m.npz", metadata=json.dumps({"format": "surrogates model", "version": 99}))
    with pytest.raises(ValueError, match="version 99, newer"):
        load(tmp_path / "m.npz")
