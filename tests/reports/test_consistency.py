"""On drawn studies, the advice of a report agrees with its numbers and with the known answer."""

import re
from html import unescape

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from surrogates import compare, design, sensitivity
from surrogates.models.baselines import Linear
from surrogates.reports.rendering import TEMPLATES
from surrogates.study.predictions import build_prediction_table

SQUARE = {"load": (0, 1), "b": (0, 1)}
SLOPES = st.sampled_from([0, 0.05, 0.15, 0.5, 0.97, 1, 4.5])


@pytest.fixture(scope="module")
def read_report(tmp_path_factory):
    """A function for the text of a result's report. It draws no figures, which would take seconds."""
    path = tmp_path_factory.mktemp("pages") / "report.html"

    def read(result):
        result.report(path)
        return " ".join(unescape(re.sub("<.*?>", " ", path.read_text("utf-8"))).split())

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(TEMPLATES.globals, "render_figure", lambda *args, **options: ("", ""))
        TEMPLATES.cache.clear()  # an imported template keeps the globals that it was loaded with
        yield read
    TEMPLATES.cache.clear()


def analyze_linear_curve(slopes):
    """`slopes` has a row per step and a column per input."""
    bounds = {f"x{index}": (0, 1) for index in range(slopes.shape[1])}
    return sensitivity(lambda x: {f"y[{step}]": x @ row for step, row in enumerate(slopes)}, bounds, 1024)


@given(
    st.integers(2, 8).flatmap(
        lambda count: st.lists(st.lists(SLOPES, min_size=count, max_size=count), min_size=1, max_size=3)
    )
)
@example([[4.5] + [1] * 40])
@example([[100, 0, 0], [1, 1.8, 0]])  # x1 matters at the last step only
def test_fixable_inputs_explain_under_5_percent_together_at_every_step(read_report, slopes):
    slopes = np.array(slopes)
    result = analyze_linear_curve(slopes)
    listed = re.search(r"can be fixed.*?: (.*?)\. ", read_report(result))
    indices = [int(name[1:]) for name in listed[1].split(", ")] if listed else []
    variances = slopes**2
    assert (variances[:, indices].sum(axis=1) <= 0.05 * variances.sum(axis=1)).all()
    if variances.any():
        assert set(np.flatnonzero(~variances.any(axis=0))) <= set(indices)


@given(st.lists(SLOPES, min_size=2, max_size=5).filter(any))
@example([1, 0.97, 0.97])
def test_a_leader_is_named_only_without_a_tie(read_report, slopes):
    result = analyze_linear_curve(np.array([slopes]))
    second, first = np.sort(slopes)[-2:]
    for text in str(result), read_report(result):
        leader = re.search(r"depends most on x(\d)", text)
        assert not (leader and " tie " in text)
        assert bool(leader) == (second < 0.9 * first)
        assert not leader or slopes[int(leader[1])] == first


@settings(max_examples=12)
@given(
    st.sampled_from([0, 0.1, 0.5, 0.6, 0.8, 3]), st.sampled_from([1, 3]), st.booleans(), st.integers(0, 99)
)
@example(0.8, 1, False, 0)
def test_the_verdict_the_cautions_and_the_advice_agree(read_report, error_sd, replicates, is_noise, seed):
    runs = design(SQUARE, 100, replicates=replicates, seed=seed)
    errors = np.random.default_rng(seed).normal(size=len(runs)) if is_noise else np.sin(1e4 * runs["b"])
    result = compare(runs[list(SQUARE)], (runs["load"] + error_sd * errors).rename("y"), [])
    text = read_report(result)
    is_recommended = bool(re.match(r"Use \w+:", result.verdicts["y"]))
    assert is_recommended == ("use the surrogate within" in text) == ("Do not use" not in text)
    assert not (is_recommended and "No model predicts" in text)
    assert replicates == 1 or "Replicates would" not in text


@settings(max_examples=6)
@given(st.floats(0.3, 0.7), st.permutations(["wait", "cost"]))
def test_each_output_is_described_by_its_own_runs(read_report, max_load, outputs):
    runs = design(SQUARE, 90)
    is_stable = runs["load"] < max_load
    noise = np.random.default_rng(0).normal(0, 0.02, 90)
    table = runs.assign(wait=runs["load"].where(is_stable) + noise, cost=runs["b"] + noise)
    result = compare(runs, table[outputs], [])
    text = read_report(result)
    for output, own_runs in ("wait", runs[is_stable]), ("cost", runs):
        section = re.search(rf"Output: {output} .*?(\d+) runs.*? load (\S+) to (\S+) ", text)
        expected = [len(own_runs), own_runs["load"].min(), own_runs["load"].max()]
        assert list(map(float, section.groups())) == pytest.approx(expected, abs=1e-4)
    (caution,) = result.cautions
    assert "failed for 'wait'" in caution
    assert "where 'load' is" in caution
    assert "training range for 'wait'" in sensitivity(result.best, n=64).cautions[0]
    queries = pd.DataFrame({"load": [0.2, 0.9], "b": 0.5})
    assert list(build_prediction_table(result.best, queries, 0.9)["outside_range"]) == [False, True]


def test_failures_get_a_caution_only_if_they_depend_on_an_input():
    name = "O'Neil's \\ kind"
    runs = design(SQUARE | {name: ["a", "b", "c"]}, 120)
    at_random = np.random.default_rng(0).random(120) < 0.3
    assert compare(runs, runs["b"].mask(at_random).rename("y"), []).cautions == []
    (caution,) = compare(runs, runs["b"].mask(runs[name] == "c").rename("y"), []).cautions
    assert f"'{name}' is c." in caution


def test_the_report_gives_the_values_at_which_a_slice_holds_the_other_inputs(read_report):
    runs = design(SQUARE, 40)
    result = compare(runs, (runs["load"] + 5 * runs["b"]).rename("y"), [])
    held_value = float(re.search(r" b \S+ to \S+ (\S+) ", read_report(result))[1])
    load, predictions = result.plot("slice", "load").lines[0].get_data()
    plt.close("all")
    assert predictions == pytest.approx(load + 5 * held_value, abs=1e-3)


def test_a_main_effects_band_stays_above_zero_cases():
    runs = design(SQUARE, 40)
    cases = np.random.default_rng(0).poisson(1 + 9 * runs["load"])
    result = sensitivity(Linear().fit(runs, cases), SQUARE, 64)
    band = result.plot_effects()[0].collections[0].get_paths()[0].vertices[:, 1]
    plt.close("all")
    assert (result.effects["load"] - result.effect_margins["load"])["y"].min() < 0 == band.min()
