"""The shell commands of docs/recipes.md. Its Python examples run in test_docs.py."""

import csv
import re
import shlex
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from surrogates.cli import main


def write_behaviorspace_table(path):
    """The mean count at the last step is 100 * infection-rate * recovery-time."""
    rng = np.random.default_rng(0)
    settings = product(np.linspace(0.1, 0.5, 6), range(4, 10), range(2))
    with path.open("w", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        writer.writerow(["BehaviorSpace results (NetLogo 6.4.0)"])
        writer.writerow(["[run number]", "infection-rate", "recovery-time", "[step]", "count sick"])
        for run, (rate, time, _) in enumerate(settings, start=1):
            writer.writerows(
                [run, rate, time, step, rng.poisson(20 * step * rate * time)] for step in range(6)
            )


def test_netlogo_recipe_recovers_the_infection_rate(tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs" / "recipes.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    write_behaviorspace_table(tmp_path / "table.csv")
    for command in re.findall(r"```sh\n(.*?)```", page, re.S):
        assert main(shlex.split(command.replace("\\\n", ""))[1:]) == 0
    assert len(list(tmp_path.glob("*.html"))) == 3
    assert pd.read_csv("indices.csv", index_col="input")["total"].idxmax() == "infection-rate"
    posterior = pd.read_csv("posterior.csv")
    assert posterior["recovery-time"].between(6, 8).all()
    assert abs(posterior.prod(axis=1).median() - 1.5) < 0.1
