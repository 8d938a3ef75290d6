"""Other libraries' models, each set up as its own documentation does.

Each fit_* function takes standardised X and y, and returns a function from queries to a mean and an sd
(or None).
"""

import warnings

import numpy as np


def fit_gpboost(X, y):
    from gpboost import GPModel

    model = GPModel(gp_coords=X, cov_function="matern_ard", cov_fct_shape=1.5, gp_approx="vecchia").fit(y)

    def predict(queries):
        prediction = model.predict(gp_coords_pred=queries, predict_var=True)
        return prediction["mu"], np.sqrt(prediction["var"])

    return predict


def fit_sklearn_gp(X, y):
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel

    kernel = ConstantKernel() * RBF(np.ones(X.shape[1])) + WhiteKernel(0.1, (1e-10, 10))
    with warnings.catch_warnings(action="ignore"):  # ConvergenceWarning: length scales at their bounds
        model = GaussianProcessRegressor(kernel, normalize_y=True).fit(X, y)
    return lambda queries: model.predict(queries, return_std=True)


def fit_kmeans_gps(X, y):
    from sklearn.cluster import KMeans

    clusters = KMeans(max(1, round(len(y) / 315)), random_state=0).fit(X)
    experts = [
        fit_sklearn_gp(X[clusters.labels_ == j], y[clusters.labels_ == j]) for j in range(clusters.n_clusters)
    ]

    def predict(queries):
        labels = clusters.predict(queries)
        prediction = np.empty((2, len(queries)))
        for j in np.unique(labels):
            prediction[:, labels == j] = experts[j](queries[labels == j])
        return prediction

    return predict


def fit_libkriging(X, y):
    from pylibkriging import Kriging

    model = Kriging(y, np.asfortranarray(X), "matern5_2", normalize=True, noise="nugget")

    def predict(queries):
        mean, sd, *_ = model.predict(np.asfortranarray(queries), return_stdev=True)
        return mean.ravel(), sd.ravel()

    return predict


def fit_boosting(X, y):
    from sklearn.ensemble import HistGradientBoostingRegressor

    model = HistGradientBoostingRegressor(max_iter=500, random_state=0).fit(X, y)
    return lambda queries: (model.predict(queries), None)


def fit_gpytorch(X, y):
    import gpytorch
    import torch

    class Model(gpytorch.models.ExactGP):
        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    torch.manual_seed(0)
    X, y = torch.tensor(X), torch.tensor(y)
    model = Model(X, y, gpytorch.likelihoods.GaussianLikelihood())
    model.mean = gpytorch.means.ConstantMean()
    model.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=X.shape[1]))
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model.double())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(50):
        optimizer.zero_grad()
        (-objective(model(X), y)).backward()
        optimizer.step()

    def predict(queries):
        with torch.no_grad(), gpytorch.settings.fast_pred_var():
            prediction = model.likelihood(model.eval()(torch.tensor(queries)))
            return prediction.mean.numpy(), prediction.stddev.numpy()

    return predict


def fit_botorch(X, y):
    import torch
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.models.transforms import Normalize
    from gpytorch.mlls import ExactMarginalLogLikelihood

    torch.manual_seed(0)
    model = SingleTaskGP(torch.tensor(X), torch.tensor(y[:, None]), input_transform=Normalize(X.shape[1]))
    with warnings.catch_warnings(action="ignore"):
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))

    def predict(queries):
        with torch.no_grad():
            prediction = model.posterior(torch.tensor(queries), observation_noise=True)
            return prediction.mean[:, 0].numpy(), prediction.variance[:, 0].sqrt().numpy()

    return predict


def _train_smt(model, X, y):
    model.set_training_values(X, y)
    with warnings.catch_warnings(action="ignore"):
        model.train()
    return model


def fit_smt_kriging(X, y):
    from smt.surrogate_models import KRG

    model = _train_smt(KRG(eval_noise=True, print_global=False), X, y)
    return lambda queries: (
        model.predict_values(queries)[:, 0],
        np.sqrt(model.predict_variances(queries)[:, 0]),
    )


def fit_smt_idw(X, y):
    from smt.surrogate_models import IDW

    model = _train_smt(IDW(print_global=False), X, y)
    return lambda queries: (model.predict_values(queries)[:, 0], None)


def fit_rbf_interpolator(X, y):
    from scipy.interpolate import RBFInterpolator

    # RBFInterpolator needs distinct rows, so replicates are averaged.
    sites, index, count = np.unique(X, axis=0, return_inverse=True, return_counts=True)
    model = RBFInterpolator(sites, np.bincount(index, y) / count)
    return lambda queries: (model(queries), None)


# Each peer, and the range of training rows on which it is run by default.
PEERS = {
    "GPBoost": (fit_gpboost, 2001, 50_000),
    "k-means + scikit-learn GPs": (fit_kmeans_gps, 2001, 50_000),
    "libKriging": (fit_libkriging, 0, 2000),
    "scikit-learn GP": (fit_sklearn_gp, 0, 2000),
    "GPyTorch": (fit_gpytorch, 0, 2000),
    "BoTorch": (fit_botorch, 0, 2000),
    "SMT kriging": (fit_smt_kriging, 0, 2000),
    "gradient boosting": (fit_boosting, 0, np.inf),
    "SMT IDW": (fit_smt_idw, 0, 50_000),
    "RBFInterpolator": (fit_rbf_interpolator, 0, 12_000),
}
