import numpy as np
import pytest
import torch
from gpytorch.kernels import MaternKernel
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

from surrogates import GP, ClusteredGP, base
from surrogates.metrics import coverage, log_density, rmse
from surrogates.models.gp import clustered, expert
from surrogates.models.gp.committee import Committee
from surrogates.numerics import chunking
from surrogates.simulators.functions import hartmann6

EMULATOR_OPTIONS = {"kernel": "rbf", "trend": "linear", "noise": 0}
PAPER_OPTIONS = EMULATOR_OPTIONS | {"overlap": 0, "length_scales": "local", "scale": "range"}


def test_closest_and_average_combine_one_emulator_per_cluster(rng):
    corners = np.array([[0, 0], [0, 1], [1, 0], [1, 1.0]])
    clusters = [corner + 0.3 * rng.random((25, 2)) for corner in corners]
    X, Q = np.vstack(clusters), 1.3 * rng.random((50, 2))
    y = np.sin(14 * X[:, 0]) * np.cos(11 * X[:, 1])
    cluster_predictions = np.array(
        [
            GP(**EMULATOR_OPTIONS).fit(cluster, part).predict(Q)
            for cluster, part in zip(clusters, y.reshape(4, -1), strict=True)
        ]
    )
    span = np.ptp(X, axis=0)
    distances = cdist(np.mean(clusters, axis=1) / span, Q / span)
    expected = {
        "closest": cluster_predictions[distances.argmin(0), np.arange(50)],
        "average": np.average(cluster_predictions, axis=0, weights=1 / distances),
    }
    for combine, mean in expected.items():
        assert_allclose(
            ClusteredGP(n_clusters=4, combine=combine, **PAPER_OPTIONS).fit(X, y).predict(Q), mean, atol=0.02
        )


def test_max_cluster_size_holds_on_imbalanced_data(rng):
    X = np.r_[0.01 * rng.random((500, 2)), rng.random((12, 2))]
    model = ClusteredGP(n_clusters=8, max_cluster_size=60, combine="closest", **PAPER_OPTIONS).fit(
        X, X.sum(1) ** 2
    )
    assert model.cluster_sizes_.max() <= 60 and model.cluster_sizes_.sum() == 512
    assert np.isfinite(model.predict(rng.random((50, 2)), return_std=True)).all()


def test_small_table_matches_exact_gp(table):
    X, y, Q = table
    assert_allclose(ClusteredGP().fit(X, y).predict(Q, True), GP().fit(X, y).predict(Q, True))


def test_blend_is_continuous_and_closest_is_not(table):
    X, y, _ = table
    line = np.linspace([0, 0.1], [1, 0.9], 20_000)

    def compute_max_step(combine):
        model = ClusteredGP(max_cluster_size=20, overlap=30, combine=combine).fit(X, y)
        return np.abs(np.diff(model.predict(line, return_std=True))).max()

    assert compute_max_step("blend") < 0.001 and compute_max_step("closest") > 0.01


@pytest.mark.parametrize("combine", ["blend", "closest", "average"])
def test_intervals_are_calibrated_for_each_combine_option(combine, rng):
    X = rng.random((4500, 3))
    y = np.sin(8 * X[:, 0] * X[:, 1]) + np.abs(X[:, 2] - 0.5) + 0.02 * rng.normal(size=4500)
    model = ClusteredGP(max_cluster_size=200, overlap=300, combine=combine).fit(X[:2500], y[:2500])
    assert 0.93 < coverage(y[2500:], *model.predict_interval(X[2500:])) < 0.97


def test_localized_feature_is_not_fitted_as_noise(rng):
    def f(X):
        return np.sin(3 * X[:, 0]) + np.sin(90 * X[:, 1]) * np.exp(-((X - 0.15) ** 2).sum(1) / 0.01)

    X, Q = rng.random((4000, 2)), rng.random((4000, 2))
    assert rmse(f(Q), ClusteredGP().fit(X, f(X) + 0.05 * rng.normal(size=4000)).predict(Q)) < 0.025


def test_auto_length_scales_beat_shared_on_nonstationary_function(rng):
    X, f = rng.random((9000, 6)), hartmann6  # nearly constant except for a few peaks
    models = (ClusteredGP("matern52", length_scales=s).fit(X[2000:], f(X[2000:])) for s in ("auto", "shared"))
    adapted, shared = (rmse(f(X[:2000]), model.predict(X[:2000])) for model in models)
    assert adapted < 0.9 * shared


def test_heteroscedastic_replicates_reduce_mean_error(rng):
    X, Q = np.repeat(rng.random((300, 2)), 5, axis=0), rng.random((2000, 2)) * [0.3, 1]
    y = np.sin(7 * X[:, 1]) * np.cos(4 * X[:, 0]) + 0.02 * 50 ** X[:, 0] * rng.normal(size=1500)
    truth = np.sin(7 * Q[:, 1]) * np.cos(4 * Q[:, 0])
    varying, constant = (rmse(truth, GP(noise=noise).fit(X, y).predict(Q)) for noise in ("auto", "constant"))
    assert varying < 0.6 * constant


@pytest.mark.parametrize("relative_budget, cached_count", [(0.9, 0), (1, 1), (2, 2)])
def test_factors_are_cached_only_within_budget(table, relative_budget, cached_count, monkeypatch):
    X, y, Q = table
    model = ClusteredGP(noise="constant", max_cluster_size=30, overlap=60)
    expected = model.fit(X, y).predict(Q, return_std=True)
    monkeypatch.setattr(base, "MAX_CACHE_ELEMENTS", relative_budget * len(model.experts_) * 60**2)
    actual = model.fit(X, np.column_stack([y, y])).predict(Q, return_std=True)
    assert_allclose(np.array(actual)[..., 1], expected)
    assert (
        sum(bool(output.regression.predictor.cache.factors) for output in model.fitted_.outputs)
        == cached_count
    )


def test_experts_and_outputs_share_one_copy_of_the_inputs(rng):
    X = rng.random((600, 30))
    arrays = ClusteredGP("rbf", max_cluster_size=50, overlap=200).fit(X, X[:, :3]).to_arrays()
    assert sum(a.shape == X.shape and a.min() == 0 and a.max() == 1 for a in arrays.values()) == 1


def test_storage_per_output_is_dominated_by_expert_weights(rng):
    X = rng.random((3000, 2))
    model = ClusteredGP("rbf", noise=0.01, max_cluster_size=100, overlap=150, length_scales="shared")
    one_output_bytes, two_output_bytes = (
        sum(a.nbytes for a in model.fit(X, X[:, :k]).to_arrays().values()) for k in (1, 2)
    )
    weight_count = sum(len(gp.train_targets) for gp in model.experts_[1])
    # A weight and its row index take 12 bytes. A setting has 8 floats: its mean and 7 held-out values.
    assert two_output_bytes - one_output_bytes < 1.15 * (12 * weight_count + 8 * 8 * len(X))


@pytest.fixture
def bimodal_table(rng):
    X = rng.random((500, 2))
    return X, np.sin(3 * X[:, 1]) + 8 * (rng.random(500) < X[:, 0]) + 0.1 * rng.normal(size=500)


@pytest.mark.parametrize("decimals, copy_count", [(9, 0), (1, 2)])
def test_mixture_components_copy_inputs_only_to_split_replicates(
    decimals, copy_count, bimodal_table, monkeypatch
):
    X, y = bimodal_table[0].round(decimals), bimodal_table[1]
    model = ClusteredGP("rbf", max_cluster_size=60, overlap=100, length_scales="shared")
    (output,) = model.from_arrays(model.fit(X, y).to_arrays()).fitted_.outputs
    tables = [
        output.settings,
        *(part.predictor.experts[0].table.x for part in output.mixture.get_regressions()),
    ]
    assert len({x.data_ptr() for x in tables}) == 1 + copy_count
    shared = model.predict(X[:50] * 0.9, return_std=True)
    monkeypatch.setattr(Committee, "share_training_data", lambda *_: None)
    assert_allclose(shared, model.fit(X, y).predict(X[:50] * 0.9, return_std=True))


def test_mixture_components_count_towards_cache_budget(bimodal_table, monkeypatch):
    monkeypatch.setattr(base, "MAX_CACHE_ELEMENTS", 500**2)
    model = GP("rbf").fit(*bimodal_table)
    model.predict(bimodal_table[0], return_std=True)
    (output,) = model.fitted_.outputs
    regressions = [output.regression, *output.mixture.get_regressions()]
    factor_sizes = [
        factor[0].numel() for part in regressions for factor in part.predictor.cache.factors.values()
    ]
    assert 0 < sum(factor_sizes) <= 500**2


@pytest.mark.parametrize("kernel", ["warped_matern32", "anova", "modulated_rbf", MaternKernel(1.5)])
def test_local_variance_matches_posterior_of_nearest_settings(kernel, table):
    X, y, Q = table
    model = ClusteredGP(kernel, n_clusters=3, overlap=16, max_cluster_size=16).fit(X[:60], y[:60])
    committee, x = model.fitted_.outputs[0].regression.predictor, torch.tensor(model.inputs_.scale(Q[:20]))
    with torch.no_grad():
        nearest_indices = committee.partition.compute_weights(x)[0]
        expected = [
            model.experts_[j](torch.tensor(q[None])).variance
            for j, q in zip(nearest_indices[:, 0], Q, strict=False)
        ]
        assert_allclose(committee.compute_local_variance(x, nearest_indices), torch.cat(expected), rtol=1e-5)


@pytest.mark.parametrize("noise", [0, 0.1])
def test_local_variances_are_calibrated_without_factors(noise, rng, monkeypatch):
    X = rng.random((3500, 3))
    y = np.sin(8 * X[:, 0] * X[:, 1]) + np.abs(X[:, 2] - 0.5) + noise * rng.normal(size=3500)
    model = ClusteredGP("matern52", max_cluster_size=150, overlap=300)
    exact = log_density(y[1500:], *model.fit(X[:1500], y[:1500]).predict(X[1500:], return_std=True))
    monkeypatch.setattr(clustered, "MAX_FACTOR_ELEMENTS", 0)
    model.from_arrays(model.fit(X[:1500], y[:1500]).to_arrays())
    monkeypatch.delattr(expert, "factorize_table")
    forecast = model.forecast(X[1500:])[0]
    assert log_density(y[1500:], forecast.mean, forecast.sd()) > exact - 0.1
    assert 0.92 < coverage(y[1500:], *forecast.interval(0.95)) < 0.98


def test_constant_zero_region_does_not_inflate_sd(rng):
    X = rng.random((7000, 6))
    y = np.maximum(X[:, 0] * 0.7 + 0.3 * X[:, 1] + 0.2 * X[:, 2] ** 2 - 0.6, 0) * (1 + X[:, 3])
    model = ClusteredGP("rotated_matern32", distribution="symmetric").fit(X[:6000], y[:6000])
    mean, sd = model.predict(X[6000:], return_std=True)
    assert np.mean(np.abs(mean - y[6000:]) <= 1.96 * sd) > 0.9
    assert np.sqrt(np.mean(sd**2)) < 3 * rmse(y[6000:], mean)


def test_duplicate_queries_match_distinct_queries(rng):
    X, Q, rows = rng.random((60, 2)), rng.random((8, 2)), rng.integers(8, size=30)
    model = ClusteredGP("rbf").fit(X, np.sin(4 * X[:, 0]) + 0.1 * rng.normal(size=60))
    assert_allclose(model.predict(Q[rows], True), np.array(model.predict(Q, True))[:, rows])


@pytest.mark.parametrize("combine", ["blend", "average"])
def test_batches_of_a_gpu_give_the_same_model(combine, table, monkeypatch):
    X, y, Q = table
    model = ClusteredGP("warped_matern52", max_cluster_size=25, overlap=20, combine=combine)
    monkeypatch.setattr(clustered, "MAX_FACTOR_ELEMENTS", 0)
    results = []
    for chunk_elements in 20**2, chunking.GPU_CHUNK_ELEMENTS:  # one expert at a time, and all at once
        monkeypatch.setattr(chunking, "CHUNK_ELEMENTS", chunk_elements)
        results.append(np.r_[*model.fit(X, y).predict(Q, return_std=True), model.held_out()[0]["mean"]])
    assert_allclose(*results, atol=1e-6)
