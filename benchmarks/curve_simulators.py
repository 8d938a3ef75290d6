"""Stochastic simulators of curves, for time_series.py. Each returns a row of steps for each row of X.

In each, the input `policy` acts only after the first POLICY_FRACTION of the steps.
"""

import numpy as np

POLICY_FRACTION = 0.4
POPULATION = 5000


def simulate_epidemic(X, rng, step_count=30):
    """The library's SEIR model, for many runs at once. `policy` is the fraction of contacts avoided."""
    r0, latent_days, infectious_days, policy = X.to_numpy().T
    susceptible = np.full(len(X), POPULATION - 2)
    exposed = np.zeros(len(X), int)
    infectious = np.full(len(X), 2)
    cases = np.zeros((len(X), step_count))
    for day in range(7 * step_count):
        rate = r0 / infectious_days * (1 - policy * (day >= 7 * POLICY_FRACTION * step_count))
        infected = rng.binomial(susceptible, -np.expm1(-rate * infectious / POPULATION))
        onsets = rng.binomial(exposed, 1 / latent_days)
        recovered = rng.binomial(infectious, 1 / infectious_days)
        susceptible -= infected
        exposed += infected - onsets
        infectious += onsets - recovered
        cases[:, day // 7] += infected
    return cases


def simulate_predator_prey(X, rng, step_count=60):
    """Oscillating counts of prey. The predators are not recorded, and `policy` adds to their mortality."""
    growth, attack, mortality, policy = X.to_numpy().T
    prey = np.full(len(X), 300)
    predators = np.full(len(X), 60)
    counts = np.zeros((len(X), step_count))
    for step in range(step_count):
        death_rate = mortality + policy * (step >= POLICY_FRACTION * step_count)
        for _ in range(4):
            eaten = rng.binomial(prey, -np.expm1(-attack * predators / 400))
            prey += rng.poisson(growth * prey * (1 - prey / 3000).clip(0) / 4) - eaten
            predators += rng.binomial(eaten, 0.25) - rng.binomial(predators, death_rate / 4)
        counts[:, step] = prey
    return counts


def simulate_cull(X, rng, step_count=40):
    """Seasonal growth of a herd, of which the fraction `policy` is culled at each step."""
    growth, capacity, policy = X.to_numpy().T
    size = np.full(len(X), 40)
    counts = np.zeros((len(X), step_count))
    for step in range(step_count):
        season = 1 + 0.8 * np.sin(2 * np.pi * step / 12)
        size += rng.poisson(growth * season * size) - rng.binomial(
            size, (growth * size / capacity).clip(0, 1)
        )
        size -= rng.binomial(size, policy * (step >= POLICY_FRACTION * step_count))
        counts[:, step] = size
    return counts


def simulate_double_well(X, rng, step_count=30):
    """A continuous diffusion of either sign, between two stable states. `policy` adds to its drift."""
    barrier, tilt, volatility, policy = X.to_numpy().T
    position = rng.normal(0, 0.3, len(X))
    values = np.zeros((len(X), step_count))
    for step in range(step_count):
        drift = tilt + policy * (step >= POLICY_FRACTION * step_count)
        for _ in range(5):
            position += 0.1 * (barrier * position - position**3 + drift)
            position += volatility * rng.normal(0, 0.1**0.5, len(X))
        values[:, step] = position
    return values


def simulate_mesa_virus(X, rng, step_count=30):
    """The infected agents in Mesa's example of a virus on a network. `policy` adds to the recovery chance."""
    from mesa.examples import VirusOnNetwork

    counts = np.zeros((len(X), step_count))
    for row, (spread, recovery, resistance, policy) in enumerate(X.to_numpy()):
        model = VirusOnNetwork(
            num_nodes=80,
            avg_node_degree=4,
            initial_outbreak_size=3,
            virus_spread_chance=spread,
            recovery_chance=recovery,
            gain_resistance_chance=resistance,
            seed=int(rng.integers(2**31)),
        )
        for step in range(step_count):
            if step == POLICY_FRACTION * step_count:
                model.agents.set("recovery_chance", recovery + policy)
            model.step()
        counts[row] = model.datacollector.model_vars["Infected"][1:]
    return counts


SIMULATORS = {
    "epidemic": (
        simulate_epidemic,
        {"r0": (0.8, 4), "latent_days": (1, 5), "infectious_days": (2, 8), "policy": (0, 0.6)},
    ),
    "predator_prey": (
        simulate_predator_prey,
        {"growth": (0.4, 0.8), "attack": (0.4, 0.8), "mortality": (0.3, 0.6), "policy": (0, 0.2)},
    ),
    "cull": (simulate_cull, {"growth": (0.1, 0.4), "capacity": (200, 800), "policy": (0, 0.2)}),
    "double_well": (
        simulate_double_well,
        {"barrier": (0, 1.5), "tilt": (-0.5, 0.5), "volatility": (0.2, 0.8), "policy": (0, 0.5)},
    ),
    "mesa_virus": (
        simulate_mesa_virus,
        {"spread": (0.05, 0.5), "recovery": (0.1, 0.5), "resistance": (0, 0.6), "policy": (0, 0.4)},
    ),
}
