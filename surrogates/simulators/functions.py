"""Standard test functions. Each maps an (n, d) array to n values, and carries its `bounds`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class BenchmarkFunction:
    """A formula and its standard input bounds."""

    formula: Callable[..., Floats]
    bounds: dict[str, tuple[float, float]]

    def __call__(self, X: ArrayLike) -> Floats:
        """One value per row. The columns of a DataFrame are matched by name."""
        if hasattr(X, "columns"):
            X = X[list(self.bounds)]  # type: ignore[index]
        points = np.asarray(X, dtype=np.float64)
        if points.ndim != 2 or points.shape[1] != len(self.bounds):
            raise ValueError(f"X must have shape (n, {len(self.bounds)}), not {points.shape}.")
        return self.formula(*points.T)


def _with_bounds(**bounds: tuple[float, float]) -> Callable[[Callable[..., Floats]], BenchmarkFunction]:
    return lambda formula: BenchmarkFunction(formula, bounds)


@_with_bounds(x1=(-np.pi, np.pi), x2=(-np.pi, np.pi), x3=(-np.pi, np.pi))
def ishigami(x1: Floats, x2: Floats, x3: Floats) -> Floats:
    """Ishigami and Homma's function, in which x3 acts only through its interaction with x1."""
    return np.sin(x1) + 7 * np.sin(x2) ** 2 + 0.1 * x3**4 * np.sin(x1)


# The variances due to x1 alone, x2 alone, and x1 with x3.
_V1 = (1 + 0.1 * np.pi**4 / 5) ** 2 / 2
_V2 = 7**2 / 8
_V13 = 0.1**2 * np.pi**8 * 8 / 225
ISHIGAMI_FIRST_ORDER = np.array([_V1, _V2, 0]) / (_V1 + _V2 + _V13)
ISHIGAMI_TOTAL = np.array([_V1 + _V13, _V2, _V13]) / (_V1 + _V2 + _V13)


@_with_bounds(
    rw=(0.05, 0.15), r=(100, 50_000), Tu=(63_070, 115_600), Hu=(990, 1110),
    Tl=(63.1, 116), Hl=(700, 820), L=(1120, 1680), Kw=(9855, 12_045),
)  # fmt: skip
def borehole(*x: Floats) -> Floats:
    """The flow of water through a borehole between two aquifers, in cubic metres a year."""
    rw, r, Tu, Hu, Tl, Hl, L, Kw = x
    log_ratio = np.log(r / rw)
    return 2 * np.pi * Tu * (Hu - Hl) / (log_ratio * (1 + 2 * L * Tu / (log_ratio * rw**2 * Kw) + Tu / Tl))


@_with_bounds(x1=(-5, 10), x2=(0, 15))
def branin(x1: Floats, x2: Floats) -> Floats:
    """Three equal minima of 0.397887, one of them at (pi, 2.275)."""
    valley = x2 - 5.1 * x1**2 / (4 * np.pi**2) + 5 * x1 / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(x1) + 10


@_with_bounds(**{f"x{i}": (0, 1) for i in range(1, 7)})
def hartmann6(*x: Floats) -> Floats:
    """Four Gaussian wells in six inputs. The minimum is -3.32237."""
    precisions = np.array([
        [10, 3, 17, 3.5, 1.7, 8], [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8], [17, 8, 0.05, 10, 0.1, 14],
    ])  # fmt: skip
    centers = 1e-4 * np.array([
        [1312, 1696, 5569, 124, 8283, 5886], [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650], [4047, 8828, 8732, 5743, 1091, 381],
    ])  # fmt: skip
    offsets = np.column_stack(x)[:, None] - centers
    return -np.exp(-(precisions * offsets**2).sum(axis=2)) @ np.array([1, 1.2, 3, 3.2])


@_with_bounds(**{f"x{i}": (0, 1) for i in range(1, 6)})
def friedman(x1: Floats, x2: Floats, x3: Floats, x4: Floats, x5: Floats) -> Floats:
    """Friedman's function: an interaction, a quadratic term and two linear terms."""
    return 10 * np.sin(np.pi * x1 * x2) + 20 * (x3 - 0.5) ** 2 + 10 * x4 + 5 * x5


@_with_bounds(
    M=(30, 60), S=(0.005, 0.02), V0=(0.002, 0.01), k=(1000, 5000),
    P0=(90_000, 110_000), Ta=(290, 296), T0=(340, 360),
)  # fmt: skip
def piston(M: Floats, S: Floats, V0: Floats, k: Floats, P0: Floats, Ta: Floats, T0: Floats) -> Floats:
    """The seconds that a piston takes for one cycle."""
    force = P0 * S + 19.62 * M - k * V0 / S
    gas = P0 * V0 * Ta / T0
    volume = S / (2 * k) * (np.sqrt(force**2 + 4 * k * gas) - force)
    return 2 * np.pi * np.sqrt(M / (k + S**2 * gas / volume**2))


@_with_bounds(x1=(-2, 6), x2=(-2, 6))
def gramacy_lee(x1: Floats, x2: Floats) -> Floats:
    """Gramacy and Lee's local feature: a maximum and a minimum in one corner, and flat elsewhere."""
    return x1 * np.exp(-(x1**2) - x2**2)
