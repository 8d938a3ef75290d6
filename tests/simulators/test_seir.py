import numpy as np
import pytest
from scipy.optimize import brentq

from surrogates.simulators import epidemic


def test_outbreaks_agree_with_theory():
    sizes = np.array([epidemic(2.0, seed=seed, first_cases=1)["final_size"] for seed in range(600)])
    assert sizes[sizes > 500].mean() / 5000 == pytest.approx(
        brentq(lambda z: 1 - np.exp(-2 * z) - z, 0.1, 1), abs=0.005
    )

    # A case infects Poisson(0.4) people a day for a geometric number of days, whose mean is 5.
    def evaluate_offspring_pgf(s):
        daily_pgf = np.exp(0.4 * (s - 1))
        return 0.2 * daily_pgf / (1 - 0.8 * daily_pgf)

    assert (sizes <= 500).mean() == pytest.approx(
        brentq(lambda s: evaluate_offspring_pgf(s) - s, 0, 0.99), abs=0.05
    )


def test_seed_is_reproducible_and_weekly_cases_sum_to_final_size():
    run = epidemic(3.0, seed=1, weeks=60)
    short_run = epidemic(3.0, seed=1, weeks=8)
    assert run["weekly_cases"].sum() + 2 == run["final_size"] == short_run["final_size"] > run["peak"] > 100
    assert list(short_run["weekly_cases"]) == list(run["weekly_cases"][:8])


@pytest.mark.parametrize(
    "invalid", [{"r0": -1}, {"latent_days": 0.5}, {"infectious_days": np.nan}, {"people": 1}]
)
def test_invalid_parameter_is_named_in_the_error(invalid):
    with pytest.raises(ValueError, match=next(iter(invalid))):
        epidemic(**{"r0": 2.0} | invalid)
