"""The M/M/1 queue: one server, Poisson arrivals, exponential service, first come first served."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from surrogates.checks import check_count


def sojourn_time(service_rate: ArrayLike, arrival_rate: float = 1.0) -> NDArray[np.float64]:
    """The steady-state mean time in the system, W = 1 / (service - arrival): Shin et al., eq. (5)."""
    rate = np.asarray(service_rate, dtype=np.float64)
    if not arrival_rate >= 0:
        raise ValueError(f"arrival_rate must be zero or more, not {arrival_rate}.")
    if not np.all(rate > arrival_rate):
        raise ValueError(
            f"service_rate must exceed arrival_rate = {arrival_rate}, or the queue grows without end; "
            f"got {rate.min()}."
        )
    return 1 / (rate - arrival_rate)


def mm1_queue(
    service_rate: float,
    arrival_rate: float = 1.0,
    seed: int = 0,
    *,
    customers: int = 2000,
    warm_up: int = 1000,
) -> dict[str, float]:
    """One run's mean time in the system and in the queue, over the customers who follow the warm-up.

    The queue starts empty, so early customers wait too little. The warm-up that removes this bias
    grows as 1 / (1 - load)^2; the default suffices up to a load of 0.9.
    """
    sojourn_time(service_rate, arrival_rate)  # raises ValueError if there is no steady state
    if arrival_rate == 0:
        raise ValueError("arrival_rate must be positive, or no customer arrives.")
    check_count("customers", customers)
    check_count("warm_up", warm_up, minimum=0)
    rng = np.random.default_rng(seed)
    service = rng.exponential(1 / service_rate, warm_up + customers)
    interarrival = rng.exponential(1 / arrival_rate, len(service) - 1)
    wait = compute_waiting_times(service, interarrival)
    return {
        "sojourn_time": float((wait + service)[warm_up:].mean()),
        "waiting_time": float(wait[warm_up:].mean()),
    }


def compute_waiting_times(
    service: NDArray[np.float64], interarrival: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Lindley's recursion, W[k + 1] = max(0, W[k] + service[k] - interarrival[k]), from W[0] = 0.

    Unrolled, W is a random walk minus its running minimum, which needs no loop.
    """
    walk = np.concatenate([[0], np.cumsum(service[:-1] - interarrival)])
    return walk - np.minimum.accumulate(walk)
