"""An agent-based model of fertility, family allowances and social influence.

This is a reconstruction after Fent, Aparicio Diaz and Prskawetz (2013), not their code:
``docs/fertility-model.md`` lists every assumption. An agent is a household's female partner.
Agents are numbered by cohort, oldest first, so those alive in any year are one slice of an array.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import ndtri

from surrogates.checks import check_count

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

BOUNDS = {
    "fixed_allowance": (0.0, 2.0),  # thousands of euros per child and year
    "income_allowance": (0.0, 0.28),  # share of the household's budget, per child
    "homophily": (0.2, 1.0),
    "positive_influence": (0.0, 0.06),
    "negative_influence": (0.0, 0.06),
}
OUTPUTS = ("cohort_fertility", "intended_fertility", "fertility_gap")

MIN_AGE = 15
MAX_FERTILE_AGE = 49
MAX_AGE = 64
N_AGES = MAX_AGE - MIN_AGE + 1
DEPENDENT_YEARS = 20
N_MEASURED_COHORTS = 10
ADULT_COST_FACTOR = 2.5  # costs are these factors times the square root of the budget
CHILD_COST_FACTOR = 2.3
INITIAL_INTENTION_PROBABILITIES = (0.08, 0.15, 0.54, 0.17, 0.06)  # of 0 to 4 children
DAUGHTER_PROBABILITY = 1 / 2.055
MEAN_FRIEND_COUNT = 7  # with triadic closure, mothers and daughters, about ten contacts each
CLOSURE_PROBABILITY = 0.05


def budget(age: Ints, rank: Floats) -> Floats:
    """Thousands of euros a year: the `rank` quantile of a log-normal whose median rises with `age`."""
    median = np.interp(age, (15, 27, 37, 42), (23, 29, 34, 38))
    return median * np.exp(0.55 * ndtri(rank))


def can_afford(money: Floats, children: Ints, fixed: float, share: float) -> Bools:
    """Whether the budget `money` covers the costs of the adult and of `children`, net of allowances."""
    child_cost = CHILD_COST_FACTOR * np.sqrt(money) - fixed - share * money
    return money >= ADULT_COST_FACTOR * np.sqrt(money) + children * child_cost


def birth_probability(age: Ints) -> Floats:
    """The annual probability of a birth for a woman who intends another child and can afford it."""
    return np.interp(age, (15, 20, 25, 30, 35, 40, 45, 50), (0, 0.1, 0.25, 0.3, 0.25, 0.12, 0.02, 0))


def sample_friendships(rank: Floats, cohort_size: int, homophily: float, rng: np.random.Generator) -> Ints:
    """Pairs drawn with probability proportional to exp(-homophily (|age gap| + 2 |rank gap|)).

    Rejection sampling: the age factor is the proposal, and the rank factor the acceptance probability.
    """
    n = len(rank)
    gaps = np.arange(1 - N_AGES, N_AGES)
    weights = np.exp(-homophily * np.abs(gaps))
    pair_count = n * MEAN_FRIEND_COUNT // 2
    pairs = np.empty((2, 0), dtype=np.int64)
    while pairs.shape[1] < pair_count:
        source = rng.integers(n, size=pair_count)
        cohort = source // cohort_size + rng.choice(gaps, pair_count, p=weights / weights.sum())
        target = cohort * cohort_size + rng.integers(cohort_size, size=pair_count)
        proposed = np.stack([source, target])[:, (target >= 0) & (target < n) & (target != source)]
        rank_gap = np.abs(rank[proposed[0]] - rank[proposed[1]])
        accepted = rng.random(len(rank_gap)) < np.exp(-2 * homophily * rank_gap)
        pairs = np.hstack([pairs, proposed[:, accepted]])
    return pairs[:, :pair_count]


def build_network(pairs: Ints, n: int, closure: float, rng: np.random.Generator) -> sparse.csr_array:
    """The symmetric adjacency matrix of `pairs`, with each open triad closed with probability `closure`."""
    adjacency = sparse.coo_array((np.ones(pairs.shape[1], dtype=bool), tuple(pairs)), (n, n)).tocsr()
    adjacency = adjacency + adjacency.T
    closing_edges = sparse.triu((adjacency @ adjacency).sorted_indices(), k=1, format="csr")
    closing_edges.data = rng.random(closing_edges.nnz) < closure
    return (adjacency + closing_edges + closing_edges.T).tocsr()


def update_intentions(
    intended: Ints,
    parity: Ints,
    above: Ints,
    below: Ints,
    positive: float,
    negative: float,
    rng: np.random.Generator,
) -> Ints:
    """`above` and `below` count the contacts whose parity is above and below the agent's intention."""
    increases = rng.random(len(intended)) < 1 - (1 - positive) ** above
    decreases = rng.random(len(intended)) < 1 - (1 - negative) ** below
    return np.maximum(intended + increases - decreases, parity)


@dataclass
class Population:
    """Every woman who lives during a run, with one entry per agent in each array."""

    cohort_size: int
    rank: Floats
    intended: Ints
    parity: Ints
    dependents: Ints
    mother: Ints  # an agent index, or -1 if the mother is not an agent
    friends: sparse.csr_array
    births: list[Ints]  # for each year so far, the indices of the agents who gave birth

    @classmethod
    def initialize(
        cls, years: int, cohort_size: int, homophily: float, rng: np.random.Generator
    ) -> "Population":
        """A childless population, with the cohorts that will join it."""
        n = (N_AGES + years - 1) * cohort_size
        rank = rng.random(n)
        intended = rng.choice(len(INITIAL_INTENTION_PROBABILITIES), n, p=INITIAL_INTENTION_PROBABILITIES)
        pairs = sample_friendships(rank, cohort_size, homophily, rng)
        friends = build_network(pairs, n, CLOSURE_PROBABILITY, rng)
        zeros = np.zeros(n, dtype=np.int64)
        return cls(cohort_size, rank, intended, zeros.copy(), zeros.copy(), zeros - 1, friends, [])

    def aged(self, year: int, youngest: int, oldest: int) -> Ints:
        """The indices of the agents whose age in `year` is from `youngest` to `oldest`, inclusive."""
        first = year + MAX_AGE - oldest
        last = year + MAX_AGE - youngest
        return np.arange(first * self.cohort_size, (last + 1) * self.cohort_size)

    def age(self, year: int, agents: Ints) -> Ints:
        return year + MAX_AGE - agents // self.cohort_size

    def contacts(self, year: int, agents: Ints) -> tuple[Ints, Ints]:
        """The edges (source, target) from `agents` to their living friends, mothers and daughters."""
        row, friend = self.friends[agents].nonzero()
        daughters = np.flatnonzero(self.mother >= 0)
        mothers = self.mother[daughters]
        is_source = np.zeros(len(self.rank), dtype=bool)
        is_source[agents] = True
        from_daughter = is_source[daughters]
        from_mother = is_source[mothers]
        source = np.concatenate([agents[row], daughters[from_daughter], mothers[from_mother]])
        target = np.concatenate([friend, mothers[from_daughter], daughters[from_mother]])
        age = self.age(year, target)
        is_alive = (age >= MIN_AGE) & (age <= MAX_AGE)
        return source[is_alive], target[is_alive]

    def assign_mothers(self, year: int, rng: np.random.Generator) -> None:
        """Fill the new cohort with a random subset of the daughters. Any remaining agents have no mother."""
        if year >= MIN_AGE:
            mothers = self.births[year - MIN_AGE]
            mothers = rng.permutation(mothers[rng.random(len(mothers)) < DAUGHTER_PROBABILITY])
            indices = self.aged(year, MIN_AGE, MIN_AGE)[: len(mothers)]
            self.mother[indices] = mothers[: len(indices)]

    def simulate_births(self, year: int, fixed: float, share: float, rng: np.random.Generator) -> None:
        """Remove adult children from `dependents`, then sample this year's births."""
        if year >= DEPENDENT_YEARS:
            self.dependents[self.births[year - DEPENDENT_YEARS]] -= 1
        women = self.aged(year, MIN_AGE, MAX_FERTILE_AGE)
        women = women[self.intended[women] > self.parity[women]]
        women = women[rng.random(len(women)) < birth_probability(self.age(year, women))]
        money = budget(self.age(year, women), self.rank[women])
        mothers = women[can_afford(money, self.dependents[women] + 1, fixed, share)]
        self.parity[mothers] += 1
        self.dependents[mothers] += 1
        self.births.append(mothers)

    def apply_influence(self, year: int, positive: float, negative: float, rng: np.random.Generator) -> None:
        """Update the intentions of the fertile contacts of this year's new mothers."""
        women = np.unique(self.contacts(year, self.births[year])[1])
        women = women[self.age(year, women) <= MAX_FERTILE_AGE]
        source, target = self.contacts(year, women)
        difference = self.parity[target] - self.intended[source]
        above = np.bincount(source[difference > 0], minlength=len(self.rank))[women]
        below = np.bincount(source[difference < 0], minlength=len(self.rank))[women]
        self.intended[women] = update_intentions(
            self.intended[women], self.parity[women], above, below, positive, negative, rng
        )


def run_population(
    fixed_allowance: float,
    income_allowance: float,
    homophily: float,
    positive_influence: float,
    negative_influence: float,
    seed: int = 0,
    *,
    years: int = 100,
    cohort_size: int = 100,
) -> Population:
    """Run the model and return its agents. Fifty cohorts are alive at a time."""
    for name, value, maximum in (
        ("fixed_allowance", fixed_allowance, 1000),
        ("income_allowance", income_allowance, 1),
        ("homophily", homophily, 20),
        ("positive_influence", positive_influence, 1),
        ("negative_influence", negative_influence, 1),
    ):
        if not 0 <= value <= maximum:
            raise ValueError(f"{name} must lie between 0 and {maximum}, not {value}.")
    # Fewer years would measure women who were initialized as childless adults.
    min_years = MAX_FERTILE_AGE - MIN_AGE + N_MEASURED_COHORTS
    check_count("seed", seed, minimum=0)
    check_count("years", years, minimum=min_years)
    check_count("cohort_size", cohort_size, minimum=2)
    rng = np.random.default_rng(seed)
    women = Population.initialize(years, cohort_size, homophily, rng)
    for year in range(years):
        women.assign_mothers(year, rng)
        women.simulate_births(year, fixed_allowance, income_allowance, rng)
        women.apply_influence(year, positive_influence, negative_influence, rng)
    return women


def fertility(
    fixed_allowance: float,
    income_allowance: float,
    homophily: float,
    positive_influence: float,
    negative_influence: float,
    seed: int = 0,
    *,
    years: int = 100,
    cohort_size: int = 100,
) -> dict[str, float]:
    """One run's children per woman: born, intended and the gap, over the last ten completed cohorts."""
    inputs = fixed_allowance, income_allowance, homophily, positive_influence, negative_influence
    women = run_population(*inputs, seed, years=years, cohort_size=cohort_size)
    completed = women.aged(years - 1, MAX_FERTILE_AGE, MAX_FERTILE_AGE + N_MEASURED_COHORTS - 1)
    parity = women.parity[completed]
    intended = women.intended[completed]
    outputs = (parity, intended, intended - parity)
    return {name: float(values.mean()) for name, values in zip(OUTPUTS, outputs, strict=True)}
