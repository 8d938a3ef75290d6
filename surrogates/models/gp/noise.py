"""How the noise varies over the inputs (heteroscedasticity), as far as replicates show it.

Only replicates may reweight the runs. Residuals cannot tell noise from misfit, and a run that was
hard to fit is the last one to discount.
"""

from dataclasses import replace

import torch
from torch import Tensor

from surrogates.models.gp.data import GPData
from surrogates.models.gp.hyperparameters import GPHyperparameters
from surrogates.models.gp.objectives import LeaveOneOutError
from surrogates.models.gp.optimization import compute_loss
from surrogates.models.gp.tuning import initialize_hyperparameters
from surrogates.uncertainty.variance_function import VarianceFunction

MIN_REPLICATED_SETTINGS = 10
MIN_REPLICATED_SHARE = 0.1
TOLERANCE = 0.03  # of the leave-one-out error: what the weights may lose in a quick trial, which is noisy


def compute_noise_covariates(hyper: GPHyperparameters, x: Tensor, y: Tensor) -> Tensor:
    return torch.column_stack([x, (y - hyper.level) / hyper.unit])


def fit_relative_noise(hyper: GPHyperparameters, data: GPData) -> tuple[VarianceFunction | None, GPData]:
    """The noise variance over its average, as a function of the inputs and output; and the data with it."""
    order = data.sample_rows(len(data))
    rows = order[data.count[order] > 1]
    if len(rows) < max(MIN_REPLICATED_SETTINGS, MIN_REPLICATED_SHARE * len(data)):
        return None, data
    covariates = compute_noise_covariates(hyper, data.x, data.y)
    dof = data.count[rows] - 1
    squares = data.scatter[rows] / dof / data.replicate_variance
    function, _ = VarianceFunction.fit(data.x[rows], covariates[rows], squares, dof)
    weighted = replace(data, relative_noise=function(data.x, covariates))
    # Where the noise is largest at the steepest slope, as in a queue, weights would smooth that slope away.
    tuned, blocks = initialize_hyperparameters(hyper, weighted)
    increase = compute_loss(LeaveOneOutError, tuned, blocks)
    increase -= compute_loss(LeaveOneOutError, *initialize_hyperparameters(hyper, data))
    return (function, weighted) if increase < TOLERANCE * blocks.y.numel() else (None, data)
