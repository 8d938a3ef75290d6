"""Edge-case inputs, tested on every model that they apply to."""

import copy
import pickle
import random
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from surrogates import GP, IDW, RBFN, SGRBF, ClusteredGP
from surrogates.metrics import coverage

TOLERANCE = 0.005  # a tenth of the noise in `table`: it allows for the optimizer's convergence error


def predict_summary(model, X):
    """Rows of predictions, sds, and lower and upper interval limits."""
    return np.array([*model.predict(X, return_std=True), *model.predict_interval(X)])


def create_grid(n):
    axis = np.linspace(0, 1, n)
    return np.array(np.meshgrid(axis, axis)).reshape(2, -1).T


def test_row_order_of_noisy_replicates_does_not_matter(make_model, table, rng):
    X, y, queries = table
    X = np.vstack([X, X[:50]])
    y = np.r_[y, y[:50] + 0.05 * rng.normal(size=50)]
    order = rng.permutation(len(y))
    assert_allclose(
        predict_summary(make_model().fit(X[order], y[order]), queries),
        predict_summary(make_model().fit(X, y), queries),
        atol=TOLERANCE,
    )


def test_duplicating_every_row_does_not_change_the_fit(make_model, table):
    X, y, queries = table
    assert_array_equal(
        predict_summary(make_model().fit(np.vstack([X, X]), np.r_[y, y]), queries),
        predict_summary(make_model().fit(X, y), queries),
    )


def test_nearly_duplicate_rows(make_model, table):
    X, y, queries = table
    X[1] = X[0] + 1e-7
    y[1] = y[0] + 0.05
    with warnings.catch_warnings(action="error"):
        first, second = (predict_summary(make_model().fit(X, y), queries) for _ in range(2))
    assert_array_equal(first, second)
    assert np.abs(first[0] - np.sin(5 * queries[:, 0]) - queries[:, 1] ** 2).mean() < 0.1


@pytest.mark.parametrize(
    "model",
    [GP("rbf"), GP("rbf", noise=0), ClusteredGP("rbf", noise=0, overlap=400), RBFN(), SGRBF()],
    ids=repr,
)
def test_gaussians_on_a_fine_grid(model, rng):
    X = create_grid(29)
    queries = rng.random((50, 2))
    with warnings.catch_warnings(action="error"):
        first, second = (model.fit(X, np.sin(3 * X[:, 0]) * X[:, 1]).predict(queries) for _ in range(2))
    assert_array_equal(first, second)
    assert_allclose(
        first,
        np.sin(3 * queries[:, 0]) * queries[:, 1],
        atol=1e-4 if isinstance(model, GP | ClusteredGP) else 0.02,
    )


@pytest.mark.parametrize("model", [IDW(), GP(), ClusteredGP()], ids=repr)
@pytest.mark.parametrize("n", [30, 400, 2500])
@pytest.mark.parametrize("function", [lambda a, b: np.sin(6 * a) * np.exp(b), lambda a, b: 1 / (0.1 + a) + b])
def test_noise_free_rows_are_reproduced(model, n, function, rng):
    X = rng.random((n, 2))
    y = function(*X.T)
    assert np.abs(model.fit(X, y).predict(X) - y).max() < 1e-4 * y.std()


def test_column_types_do_not_matter(make_model, rng):
    X = np.column_stack([rng.integers(0, 250, (80, 4)), rng.integers(0, 2, (80, 2))]).astype(float)
    y = X[:, 0] + 2 * X[:, 1] + 100 * X[:, 4] + rng.integers(0, 30, 80)
    dtypes = ["float32", "uint8", "Int64", "Float64", "bool", "boolean"]
    frame = pd.DataFrame(X).astype(dict(enumerate(dtypes)))
    expected = predict_summary(make_model().fit(X, y), X + 0)
    assert_array_equal(
        predict_summary(make_model().fit(frame, pd.Series(y).astype("Int64")), frame), expected
    )
    assert_array_equal(
        predict_summary(make_model().fit(X.astype("uint8"), y.astype("float32")), X.astype("int64")), expected
    )


@pytest.mark.parametrize(("shift", "factor"), [(1e9, 1), (0, 1e6)])
def test_units_of_an_input(make_model, table, shift, factor):
    X, y, queries = table
    transformed = make_model().fit(X * [factor, 1] + [shift, 0], y)
    assert_allclose(
        predict_summary(transformed, queries * [factor, 1] + [shift, 0]),
        predict_summary(make_model().fit(X, y), queries),
        atol=TOLERANCE,
    )


@pytest.mark.parametrize(("shift", "factor"), [(273.15, 1), (0, 1e-9)])
def test_units_of_the_output(make_model, table, shift, factor):
    X, y, queries = table
    transformed = (
        predict_summary(make_model().fit(X, y * factor + shift), queries) - np.c_[[shift, 0, shift, shift]]
    ) / factor
    assert_allclose(transformed, predict_summary(make_model().fit(X, y), queries), atol=TOLERANCE)


def test_a_constant_input_is_ignored(make_model, table):
    X, y, queries = table
    model = make_model().fit(np.c_[X, np.full(len(X), 7)], y)
    assert model.inputs_.constant == ["x2"]
    assert_array_equal(
        predict_summary(model, np.c_[queries, np.arange(len(queries))]),
        predict_summary(make_model().fit(X, y), queries),
    )


@pytest.mark.parametrize("value", [0.0, 0.1, -3e8])
def test_a_constant_output(make_model, table, value):
    X, _, queries = table
    mean, sd = make_model().fit(X, np.full(len(X), value)).predict(queries, return_std=True)
    assert_allclose(mean, value, rtol=1e-12, atol=1e-12)
    assert np.all(sd < 1e-6 * max(abs(value), 1))


@pytest.mark.parametrize("parameters", [{}, {"noise": 0, "length_scales": "local", "trend": "linear"}])
def test_an_output_constant_within_one_cluster(parameters, rng):
    X = np.r_[rng.random((60, 2)), rng.random((60, 2)) + 5]
    y = np.r_[np.full(60, 2.5), np.sin(4 * X[60:, 0])]
    model = ClusteredGP(n_clusters=2, overlap=0, combine="closest", scale="range", **parameters).fit(X, y)
    mean, sd = model.predict(rng.random((20, 2)), return_std=True)
    # With the default parameters 2.5 is inferred as a bound, and the mean is slightly inside it.
    assert_allclose(mean, 2.5, atol=1e-6 if parameters else 0.01)
    assert np.isfinite(sd).all()


@pytest.mark.parametrize("X", [[[1.0, 2.0]], [[1.0, 2.0]] * 3])
def test_one_distinct_row_is_rejected(make_model, X):
    with pytest.raises(ValueError, match="at least 2 rows"):
        make_model().fit(X, np.arange(len(X)))


@pytest.mark.parametrize("n", [2, 3, 4])
def test_very_few_rows(make_model, n):
    X = np.linspace(0, 1, n)[:, None]
    mean, sd = make_model().fit(X, 1 + 2 * X[:, 0]).predict([[0.1], [0.5], [0.9]], return_std=True)
    assert np.all((mean > 0.5) & (mean < 3.5)) and np.all((sd > 0) & (sd < 20))


@pytest.mark.parametrize("model", [RBFN(10), ClusteredGP(n_clusters=10)], ids=repr)
def test_fewer_distinct_rows_than_centers(model):
    with pytest.raises(ValueError, match="at least 10 distinct rows, but X has 5"):
        model.fit(np.arange(20)[:, None] % 5, np.arange(20))


@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (np.inf, "inf"), (-np.inf, "-inf")])
def test_non_finite_values_are_reported_with_their_row_and_column(make_model, table, value, name):
    X, y, _ = table
    frame = pd.DataFrame(X, columns=["a", "b"])
    invalid = frame.copy()
    invalid.loc[17, "b"] = value
    with pytest.raises(ValueError, match=f"X has {name}.* row 17, column 'b'"):
        make_model().fit(invalid, y)
    with pytest.raises(ValueError, match=f"X has {name}.* row 17, column 'b'"):
        make_model().fit(frame[:20], y[:20]).predict(invalid)
    with pytest.raises(ValueError, match=f"y has {name}.* row 17, column 'b'"):
        make_model().fit(frame, invalid["b"])


def test_far_queries_get_a_wide_sd(make_model, table):
    X, y, _ = table
    result = predict_summary(make_model().fit(X, y), [[30, 30], [-1e6, 0.5], [1e30, -1e30], [1e100, 1e100]])
    assert np.isfinite(result).all()
    assert np.all(result[1] > 0.9 * y.std())


def test_a_prediction_does_not_depend_on_the_batch(make_model, table, rng):
    X, y, _ = table
    model = make_model().fit(X, y)
    queries = rng.random((3000, 2))
    batch = predict_summary(model, queries)
    for i in (0, 1234, 2999):
        assert_allclose(predict_summary(model, queries[i : i + 1])[:, 0], batch[:, i], atol=1e-6)


def test_copies_after_predicting(make_model, table):
    X, y, queries = table
    model = make_model().fit(X, y)
    expected = predict_summary(model, queries)
    for copied in (
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model),
        make_model().from_arrays(model.to_arrays()),
    ):
        assert_allclose(predict_summary(copied, queries), expected, atol=1e-9)


def test_pickles_open_in_a_new_process(table, tmp_path):
    X, y, queries = table
    models = [
        model.fit(X, y)
        for model in (IDW(), RBFN(), SGRBF(), GP(), ClusteredGP(max_cluster_size=30, overlap=60))
    ]
    path = tmp_path / "models.pickle"
    path.write_bytes(pickle.dumps((queries, models, [m.predict(queries, return_std=True) for m in models])))
    script = """
import pathlib, pickle, sys, numpy
queries, models, expected = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
numpy.testing.assert_allclose([m.predict(queries, return_std=True) for m in models], expected, atol=1e-9)
"""
    subprocess.run([sys.executable, "-c", script, path], check=True)


def get_global_state():
    generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()  # noqa: NPY002
    return generators, torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()


def test_a_fit_neither_depends_on_nor_modifies_thread_counts_and_global_generators(make_model, rng):
    from threadpoolctl import threadpool_limits

    X = create_grid(20)
    queries = rng.random((60, 2))
    results = []
    original_thread_count = torch.get_num_threads()
    y = np.sin(5 * X[:, 0]) + X[:, 1] ** 2 + 0.05 * rng.normal(size=len(X))
    try:
        for thread_count in (1, 2):
            torch.manual_seed(thread_count)
            np.random.seed(thread_count)  # noqa: NPY002
            random.seed(thread_count)
            with threadpool_limits(thread_count):
                torch.set_num_threads(thread_count)
                state = get_global_state()
                model = make_model().fit(X, y)
                results.append((predict_summary(model, queries), getattr(model, "centers_", 0)))
                assert get_global_state() == state
    finally:
        torch.set_num_threads(original_thread_count)
    assert_allclose(results[0][1], results[1][1], atol=1e-12)
    assert_allclose(results[0][0], results[1][0], atol=TOLERANCE)


def test_several_outputs_are_separate_fits(make_model, rng):
    X = rng.random((60, 1))
    queries = rng.random((9, 1))
    Y = np.column_stack([np.sin(20 * X), 1e6 * X, rng.normal(size=60)])
    combined = predict_summary(make_model().fit(X, Y), queries)
    assert combined.shape == (4, 9, 3)
    assert_array_equal(predict_summary(make_model().fit(X, Y[:, :1]), queries), combined[..., :1])
    for j in range(3):
        assert_array_equal(predict_summary(make_model().fit(X, Y[:, j]), queries), combined[..., j])


def test_columns_are_matched_by_name(make_model, table):
    X, y, queries = table
    model = make_model().fit(pd.DataFrame(X, columns=["a", "b"]), y)
    frame = pd.DataFrame(queries, columns=["a", "b"])
    shuffled = frame[["b", "a"]].assign(note="text", when=pd.Timestamp("2020-01-01"))
    assert_array_equal(predict_summary(model, shuffled), predict_summary(model, queries))
    with pytest.raises(ValueError, match="lacks the input 'b'"):
        model.predict(frame.rename(columns={"b": "c"}))


def test_editing_the_table_after_fit(make_model, table):
    X, y, queries = table
    model = make_model().fit(X[::-1], y[::-1])
    expected = predict_summary(model, queries)
    X[:] = 0
    y[:] = 0
    assert_array_equal(predict_summary(model, queries), expected)


def test_many_replicates_at_few_settings(make_model, rng):
    settings = np.linspace(0, 1, 10)[:, None]
    X = np.repeat(settings, 200, axis=0)
    model = make_model().fit(X, 2 * X[:, 0] + rng.normal(size=2000))
    assert_allclose(model.predict(settings, return_std=True)[1], 1, atol=0.2)
    if isinstance(model, GP | ClusteredGP):
        assert model.predict(settings, return_std=True, include_noise=False)[1].max() <= 0.08


@pytest.mark.parametrize("model", [IDW(), RBFN(), SGRBF(), ClusteredGP()], ids=repr)
@pytest.mark.parametrize("replicates", [1, 10])
@pytest.mark.parametrize("min_sd", [0.01, 0.04])
def test_intervals_follow_heteroscedastic_noise(model, replicates, min_sd, rng):
    def simulate_runs(X):
        return np.sin(6 * X[:, 1]) + (min_sd + (1 - min_sd) * X[:, 0]) * rng.normal(size=len(X))

    X = np.repeat(rng.random((3000 // replicates, 2)), replicates, axis=0)
    queries = rng.random((6000, 2))
    y = simulate_runs(queries)
    lower, upper = model.fit(X, simulate_runs(X)).predict_interval(queries)
    for third in range(3):
        rows = (3 * queries[:, 0]).astype(int) == third
        assert 0.92 <= coverage(y[rows], lower[rows], upper[rows]) <= 0.98


def test_log_transform_keeps_a_queue_positive(make_model):
    rates = np.linspace(1.1, 10, 20)[:, None]
    queries = np.linspace(1.1, 12, 200)[:, None]
    model = make_model(output_transform="log").fit(rates, 1 / (rates[:, 0] - 1))
    mean, sd, low, high = predict_summary(model, queries)
    assert np.all((low > 0) & (low <= mean) & (mean <= high) & (sd >= 0))
    assert np.median(np.abs(mean * (queries[:, 0] - 1) - 1)) < 0.1
    with pytest.raises(ValueError, match="positive outputs.* row 0"):
        model.fit(rates, rates[:, 0] - 1.1)
