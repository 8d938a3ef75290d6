import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import sem

from surrogates.simulators import mm1_queue, sojourn_time
from surrogates.simulators.queue import compute_waiting_times


def test_closed_form_agrees_with_littles_law():
    # The number in the system is geometric, and its mean is the arrival rate times the time spent.
    load = 2 / 2.5
    count = np.arange(500)
    assert sojourn_time(2.5, 2) == pytest.approx((count * (1 - load) * load**count).sum() / 2)
    assert sojourn_time([1.1, 2, 11]) == pytest.approx([10, 1, 0.1])


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.floats(0, 9), st.floats(0, 9)), min_size=1, max_size=30))
def test_waiting_times_follow_lindleys_recursion(pairs):
    expected = [0.0]
    for service, gap in pairs[:-1]:
        expected.append(max(0, expected[-1] + service - gap))
    service, gaps = np.array(pairs).T
    assert compute_waiting_times(service, gaps[:-1]) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(("service", "arrival"), [(1.11, 1), (2, 1), (10, 1), (5, 3)])
def test_simulation_agrees_with_the_closed_form(service, arrival):
    runs = np.array([list(mm1_queue(service, arrival, seed).values()) for seed in range(1000)])
    exact = 1 / (service - arrival) - np.array([0, 1 / service])
    assert (np.abs(runs.mean(axis=0) - exact) < 3.5 * sem(runs)).all()


def test_warm_up_removes_the_bias_of_an_empty_start():
    cold, warm = (
        np.mean([mm1_queue(1.2, seed=s, customers=20, warm_up=n)["sojourn_time"] for s in range(2000)])
        for n in (0, 1000)
    )
    assert cold < 3
    assert warm == pytest.approx(5, rel=0.07)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sojourn_time([2, 1]), "grows without end; got 1.0"),
        (lambda: sojourn_time(np.nan), "must exceed"),
        (lambda: sojourn_time(2, -1), "arrival_rate must be zero or more"),
        (lambda: mm1_queue(0.5), "grows without end"),
        (lambda: mm1_queue(2, 0), "arrival_rate must be positive"),
        (lambda: mm1_queue(2, customers=0), "customers must be a whole number"),
    ],
)
def test_invalid_input_raises_with_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
