"""Prediction metrics. Each function takes the true values first and returns one number."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def _reject_invalid(is_invalid: NDArray[np.bool_], values: NDArray[np.float64], message: str) -> None:
    """Raise ValueError for the first invalid element, whose value replaces {} in `message`."""
    if is_invalid.any():
        row, column = np.argwhere(is_invalid)[0]
        raise ValueError(f"{message.format(values[row, column])} at row {row}, column {column}.")


def _align_arrays(**named: ArrayLike) -> list[NDArray[np.float64]]:
    """Finite arrays of one shape, so that (n,) against (n, 1) cannot broadcast to (n, n)."""
    arrays = {name: np.atleast_1d(np.asarray(x, dtype=np.float64)) for name, x in named.items()}
    arrays = {name: x.reshape(len(x), -1 if x.size else 0) for name, x in arrays.items()}
    for name, x in arrays.items():
        if x.shape != arrays["actual"].shape:
            expected = np.shape(named["actual"])
            raise ValueError(f"actual has shape {expected} but {name} has {np.shape(named[name])}.")
        if not x.size:
            raise ValueError(f"{name} is empty.")
        _reject_invalid(~np.isfinite(x), x, name + " has {}")
    return list(arrays.values())


def mse(actual: ArrayLike, predicted: ArrayLike) -> float:
    """Mean squared error: Shin et al., eq. (2)."""
    y, m = _align_arrays(actual=actual, predicted=predicted)
    return float(np.mean((y - m) ** 2))


def rmse(actual: ArrayLike, predicted: ArrayLike) -> float:
    """Root mean squared error, in the output's units."""
    return mse(actual, predicted) ** 0.5


def relative_differences(actual: ArrayLike, predicted: ArrayLike) -> NDArray[np.float64]:
    """|m - y| / |(m + y) / 2| for each row: De Mulder et al., section IV-A.

    It is 0 where both values are zero, and infinite where they are opposite.
    """
    y, m = _align_arrays(actual=actual, predicted=predicted)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(y == m, 0, np.abs(2 * (m - y) / (m + y))).reshape(np.shape(actual))


def ard(actual: ArrayLike, predicted: ArrayLike) -> float:
    """The average relative difference, which De Mulder et al. report."""
    return float(relative_differences(actual, predicted).mean())


def log_density(actual: ArrayLike, mean: ArrayLike, sd: ArrayLike) -> float:
    """Mean log density of the true values under normal predictions. Higher is better."""
    y, m, s = _align_arrays(actual=actual, mean=mean, sd=sd)
    _reject_invalid(s <= 0, s, "sd must be positive, but is {}")
    return float(np.mean(-0.5 * ((y - m) / s) ** 2 - np.log(s)) - 0.5 * np.log(2 * np.pi))


def coverage(actual: ArrayLike, low: ArrayLike, high: ArrayLike) -> float:
    """The fraction of true values that lie inside their intervals, ends included."""
    y, lower, upper = _align_arrays(actual=actual, low=low, high=high)
    _reject_invalid(lower > upper, lower, "low exceeds high")
    return float(np.mean((lower <= y) & (y <= upper)))
