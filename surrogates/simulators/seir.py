"""An epidemic in a closed population: a chain-binomial SEIR model, in steps of a day."""

from math import expm1
from typing import Any

import numpy as np

from surrogates.checks import check_count


def epidemic(
    r0: float,
    latent_days: float = 3.0,
    infectious_days: float = 5.0,
    seed: int = 0,
    *,
    people: int = 5000,
    first_cases: int = 2,
    weeks: int = 30,
) -> dict[str, Any]:
    """One run's `final_size`, its `peak` of people infectious at once, and its `weekly_cases` as an array.

    The first two are of the whole epidemic, however long it lasts, and the size includes the first cases.
    It may die out at once, even when r0 is well above 1, so both are bimodal.
    """
    if not (r0 >= 0 and 1 <= latent_days < np.inf and 1 <= infectious_days < np.inf):
        raise ValueError(
            "r0 must be zero or more, and latent_days and infectious_days at least 1, "
            f"not {r0}, {latent_days} and {infectious_days}."
        )
    check_count("first_cases", first_cases)
    check_count("people", people, minimum=first_cases)
    check_count("weeks", weeks)
    rng = np.random.default_rng(seed)
    weekly_cases = np.zeros(weeks, dtype=int)
    susceptible = people - first_cases
    exposed = 0
    infectious = first_cases
    peak = first_cases
    day = 0
    while exposed or infectious:
        infected = rng.binomial(susceptible, -expm1(-r0 / infectious_days * infectious / people))
        onsets = rng.binomial(exposed, 1 / latent_days)
        recovered = rng.binomial(infectious, 1 / infectious_days)
        susceptible -= infected
        exposed += infected - onsets
        infectious += onsets - recovered
        if day < 7 * weeks:
            weekly_cases[day // 7] += infected
        peak = max(peak, infectious)
        day += 1
    return {"final_size": people - susceptible, "peak": peak, "weekly_cases": weekly_cases}


epidemic.bounds = {  # type: ignore[attr-defined]
    "r0": (0.8, 4.0),
    "latent_days": (1.0, 5.0),
    "infectious_days": (2.0, 8.0),
}
