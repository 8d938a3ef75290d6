"""Tables from Mesa's own `batch_run`."""

import inspect
import multiprocessing

import mesa
import pandas as pd
import pytest

from surrogates import compare, read_runs
from surrogates.study.compare.dataset import Dataset

PARAMETERS = {"size": [4, 6, 8], "width": 3, "rate": [0.1, 0.2, 0.4], "mode": ["slow", "fast"]}
INPUTS = ["size", "rate", "mode"]
SEEDS = [11, 12, 13]
RUN_COUNT = 54


class Decay(mesa.Model):
    """Agents lose their wealth at random, and the run stops when none has any."""

    def __init__(self, size, width, rate, mode, per_agent=False, rng=None):
        super().__init__(rng=rng)
        self.loss_probability = rate * (2 if mode == "fast" else 1)
        for _ in range(size):
            mesa.Agent(self).wealth = width
        reporters = {
            "capacity": lambda model: size * width,
            "coin": lambda model: int(model.rng.integers(2)),
            "total": lambda model: sum(agent.wealth for agent in model.agents),
        }
        self.datacollector = mesa.DataCollector(reporters, {"Wealth": "wealth"} if per_agent else None)
        self.datacollector.collect(self)

    def step(self):
        for agent in self.agents:
            agent.wealth -= int(agent.wealth > 0 and self.rng.random() < self.loss_probability)
        self.running = any(agent.wealth for agent in self.agents)
        self.datacollector.collect(self)


class UnseededDecay(Decay):
    """Has no seed among its parameters, as is usual before Mesa 3.4, but is reproducible."""

    run_count = 0

    def __init__(self, rng=None, **parameters):
        UnseededDecay.run_count += 1
        super().__init__(**parameters, rng=UnseededDecay.run_count)


def run_batch(parameters=PARAMETERS, seeds=SEEDS, **options):
    start_method = multiprocessing.get_start_method(allow_none=True)
    UnseededDecay.run_count = 0
    if "rng" in inspect.signature(mesa.batch_run).parameters:
        options["rng"] = seeds or [None] * 3
    elif seeds:
        parameters = parameters | {"rng": seeds}
    else:
        options["iterations"] = 3
    model = Decay if seeds else UnseededDecay
    rows = mesa.batch_run(model, parameters, max_steps=15, display_progress=False, **options)
    multiprocessing.set_start_method(start_method, force=True)
    return pd.DataFrame(rows)


multiprocessing.set_start_method(None, force=True)  # importing Mesa sets "spawn" for the whole process


def load_dataset(table, target="total"):
    return Dataset(table, target, None, (), None, None)


@pytest.mark.parametrize("seeds", [SEEDS, None])
@pytest.mark.parametrize("per_agent", [False, True])
def test_parameters_are_the_inputs_and_each_run_counts_once(tmp_path, seeds, per_agent):
    table = run_batch(PARAMETERS | {"per_agent": per_agent}, seeds)
    assert (len(table) > RUN_COUNT) == per_agent
    table.to_csv(tmp_path / "runs.csv")
    shuffled = table.sample(frac=1, random_state=0)
    for variant in (table, shuffled, pd.read_csv(tmp_path / "runs.csv"), read_runs(tmp_path / "runs.csv")):
        data = load_dataset(variant)
        assert list(data.X) == INPUTS
        assert data.n_train == RUN_COUNT
        assert data.left_out["Step"] == "an output of the simulator"
        assert seeds is None or data.left_out["rng"] == "a seed"


def test_the_step_at_which_a_run_stopped_can_be_the_target():
    result = compare(run_batch(), "Step", {})
    assert result.inputs == INPUTS
    assert "share only 3 seeds" in result.cautions[0]


def test_an_agent_reporter_as_the_target_keeps_every_agent():
    table = run_batch(PARAMETERS | {"per_agent": True})
    data = load_dataset(table, "Wealth")
    assert list(data.X) == INPUTS
    assert data.n_train == len(table)


@pytest.mark.parametrize("per_agent", [False, True])
def test_recorded_steps_are_an_input_and_a_run_stays_in_one_group(per_agent):
    table = run_batch(PARAMETERS | {"per_agent": per_agent}, data_collection_period=1)
    data = load_dataset(table)
    assert list(data.X) == ["Step", *INPUTS]
    assert data.n_train == len(table.drop_duplicates(["RunId", "Step"]))
    assert data.X[INPUTS].groupby(data.labels).nunique().eq(1).all(axis=None)
    assert len(set(data.labels)) == len(set(data.groups)) == 18


@pytest.mark.parametrize("seeds", [SEEDS, None])
def test_filtered_and_stacked_batches_keep_their_parameters(seeds):
    table = run_batch(seeds=seeds)
    assert list(load_dataset(table.sample(frac=0.8, random_state=0)).X) == INPUTS
    batches = [run_batch(PARAMETERS | {"mode": mode}, seeds) for mode in ("slow", "fast")]
    assert list(load_dataset(pd.concat(batches)).X) == INPUTS


def test_a_sweep_of_one_parameter():
    table = run_batch({"size": range(3, 12), "width": 3, "rate": 0.1, "mode": "slow"}, seeds=None)
    assert list(load_dataset(table).X) == ["size"]
