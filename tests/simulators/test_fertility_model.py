import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from surrogates import load_fertility
from surrogates.simulators import fertility
from surrogates.simulators import fertility_model as model

MIDPOINT = {name: (low + high) / 2 for name, (low, high) in model.BOUNDS.items()}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def women():
    return model.run_population(**MIDPOINT)


def compute_mean_outputs(**changes):
    return np.mean([list(fertility(**MIDPOINT | changes, seed=seed).values()) for seed in range(3)], axis=0)


@pytest.mark.parametrize(("age", "median"), [(27, 29), (37, 34), (42, 38)])
def test_budgets_are_log_normal(age, median):
    ranks = np.array([0.1, 0.5, 0.9])
    assert_allclose(model.budget(age, ranks), stats.lognorm(0.55, scale=median).ppf(ranks))


@pytest.mark.parametrize(
    ("children", "fixed", "share", "min_budget"),
    [
        (1, 0, 0, 4.8**2),
        (2, 0, 0, 7.1**2),
        (1, 0, 0.2, 4.0**2),
        (1, 3.2, 0, 4.0**2),
        (2, 2.064, 0.15, 4.8**2),
    ],
)
def test_the_budget_at_which_children_become_affordable(children, fixed, share, min_budget):
    assert model.can_afford(min_budget * np.array([0.97, 1.03]), children, fixed, share).tolist() == [
        False,
        True,
    ]


def test_births_require_intention_and_budget(rng):
    women = model.Population.initialize(1, 3000, 0.5, rng)
    women.simulate_births(0, 0, 0, rng)
    aged_30 = women.aged(0, 30, 30)
    is_eligible = (women.intended[aged_30] > 0) & (model.budget(30, women.rank[aged_30]) >= 4.8**2)
    assert women.parity[aged_30][~is_eligible].sum() == 0
    assert women.parity[aged_30][is_eligible].mean() == pytest.approx(0.3, abs=0.03)
    assert women.parity[women.aged(0, 50, 64)].sum() == 0
    assert_allclose(np.bincount(women.intended) / len(women.rank), [0.08, 0.15, 0.54, 0.17, 0.06], atol=0.005)


def test_children_are_dependent_for_twenty_years(women):
    n = len(women.rank)
    assert_array_equal(women.parity, np.bincount(np.concatenate(women.births), minlength=n))
    assert_array_equal(women.dependents, np.bincount(np.concatenate(women.births[-20:]), minlength=n))


def test_daughters_enter_at_fifteen_with_an_edge_to_their_mothers(women):
    cohorts = {year: women.mother[women.aged(year, 15, 15)] for year in range(60, 100)}
    assert all(
        np.isin(mothers[mothers >= 0], women.births[year - 15]).all() for year, mothers in cohorts.items()
    )
    daughters = sum((mothers >= 0).sum() for mothers in cohorts.values())
    assert daughters / sum(map(len, women.births[45:85])) == pytest.approx(1 / 2.055, abs=0.02)
    newest = women.aged(99, 15, 15)
    edges = set(zip(*women.contacts(99, women.aged(99, 15, 64)), strict=True))
    assert all((source, women.mother[source]) in edges for source in newest if women.mother[source] >= 0)


def test_edges_are_symmetric_with_mean_degree_near_ten(women):
    source, target = women.contacts(99, women.aged(99, 15, 64))
    assert (
        set(zip(source, target, strict=True)) == set(zip(target, source, strict=True))
        and (source != target).all()
    )
    assert 9 < len(women.contacts(99, women.aged(99, 25, 49))[0]) / 2500 < 11


@pytest.mark.parametrize("homophily", [0.2, 1.0])
def test_friendship_probability_decays_with_age_and_rank_gaps(homophily, rng):
    rank = np.tile([0.1, 0.6], 30_000)
    source, target = model.sample_friendships(rank, 100, homophily, rng)
    gaps = np.bincount(np.abs(source // 100 - target // 100))
    assert gaps[2] / gaps[1] == pytest.approx(np.exp(-homophily), rel=0.03)
    mixed_fraction = np.mean(rank[source] != rank[target])
    assert mixed_fraction / (1 - mixed_fraction) == pytest.approx(np.exp(-homophily * 2 * 0.5), rel=0.03)


@pytest.mark.parametrize("closure", [0, 0.3, 1])
def test_friends_of_friends_link_with_a_fixed_probability(closure, rng):
    first = 3 * np.arange(3000)
    edges = model.build_network(np.hstack([[first, first + 1], [first + 1, first + 2]]), 9000, closure, rng)
    assert edges[first, first + 2].mean() == pytest.approx(closure, abs=0.03)


@pytest.mark.parametrize(
    ("above", "below", "parity"), [(3, 0, 0), (0, 5, 0), (2, 4, 0), (0, 5, 2), (0, 0, 0)]
)
def test_intention_change_probabilities(above, below, parity, rng):
    ones = np.ones(100_000, dtype=int)
    change = model.update_intentions(2 * ones, parity * ones, above * ones, below * ones, 0.06, 0.04, rng) - 2
    p_increase = 1 - 0.94**above
    p_decrease = 1 - 0.96**below
    assert np.mean(change == 1) == pytest.approx(p_increase * (1 - p_decrease), abs=0.005)
    assert np.mean(change == -1) == pytest.approx(p_decrease * (1 - p_increase) * (parity < 2), abs=0.005)


def test_only_contacts_of_a_new_mother_update_intentions(rng):
    women = model.Population.initialize(1, 100, 0.5, rng)
    mother = women.aged(0, 30, 30)[:1]
    women.intended[:] = 0
    women.parity[mother] = 1
    women.intended[mother] = 1
    women.births = [mother]
    women.apply_influence(0, 1, 0, rng)
    assert set(np.flatnonzero(women.intended)) == {*mother, *women.contacts(0, mother)[1]}


@pytest.mark.parametrize("name", ["fixed_allowance", "income_allowance"])
def test_allowances_raise_both_fertilities_and_narrow_the_gap(name):
    low, high = (compute_mean_outputs(**{name: value}) for value in model.BOUNDS[name])
    assert np.sign(high - low).tolist() == [1, 1, -1]


@given(st.floats(0, 20), st.floats(0, 1), st.floats(0, 20), st.floats(0, 1), st.floats(0, 1))
def test_outputs_are_consistent_at_extreme_inputs(fixed, share, homophily, positive, negative):
    run = fertility(fixed, share, homophily, positive, negative, years=50, cohort_size=10)
    assert 0 <= run["cohort_fertility"] <= run["intended_fertility"]
    assert run["fertility_gap"] == pytest.approx(run["intended_fertility"] - run["cohort_fertility"])


@pytest.mark.parametrize(
    "invalid", [{"homophily": -1}, {"positive_influence": 3}, {"fixed_allowance": np.nan}, {"seed": 0.5}]
)
def test_invalid_input_is_named_in_the_error(invalid):
    with pytest.raises(ValueError, match=next(iter(invalid))):
        fertility(**MIDPOINT | invalid)


def test_shipped_runs_are_reproducible():
    train, test = load_fertility()
    inputs = list(model.BOUNDS)
    assert (len(train.drop_duplicates(inputs)), len(test)) == (10_732, 500)
    assert not set(train["seed"]) & set(test["seed"])
    for name, bounds in model.BOUNDS.items():
        assert_allclose(np.unique(train[name]), np.linspace(*bounds, 7), atol=1e-6)
        assert test[name].between(*bounds).all() and not test[name].isin(train[name]).any()
    for row in [*train.sample(4, random_state=0).to_dict("records"), *test.tail(2).to_dict("records")]:
        expected = {name: row.pop(name) for name in model.OUTPUTS}
        assert fertility(**row) == expected
