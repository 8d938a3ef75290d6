import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import mean_squared_error, root_mean_squared_error

from surrogates.metrics import ard, coverage, log_density, mse, rmse


def test_metrics_match_scikit_learn_and_scipy():
    y, m, s = np.random.default_rng(0).uniform(0.1, 2, (3, 50))
    assert mse(y, m[:, None]) == pytest.approx(mean_squared_error(y, m))
    assert rmse(y, m) == pytest.approx(root_mean_squared_error(y, m))
    assert log_density(y, m, s) == pytest.approx(stats.norm(m, s).logpdf(y).mean())


def test_known_values():
    assert ard([1, 0, 2, 0], [3, 0, 2, 5]) == (1 + 0 + 0 + 2) / 4
    assert coverage([0, 1, 2, 3], [0, 0, 0, 0], [1, 1, 1, 1]) == 0.5


@given(st.lists(st.tuples(st.floats(0, 1e6), st.floats(0, 1e6)), min_size=1))
def test_ard_is_symmetric_and_at_most_two(pairs):
    a, b = np.array(pairs).T
    assert 0 <= ard(a, b) == ard(b, a) <= 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mse([1, 2], [1, 2, 3]), "shape"),
        (lambda: mse([], []), "empty"),
        (lambda: rmse([1, 2], [1, np.nan]), "predicted has nan at row 1"),
        (lambda: log_density([1, 2], [1, 2], [1, 0]), "positive.* row 1"),
        (lambda: coverage([1], [2], [0]), "low exceeds high"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
