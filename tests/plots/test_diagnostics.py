import runpy

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from surrogates import IDW, plots

X = pd.DataFrame({"a": [0.0, 1, 4], "b": [10.0, 20, 60], "kind": ["p", "q", "q"]})


class StubModel:
    def predict(self, rows):
        return (rows["a"] + rows["b"] + 100 * (rows["kind"] == "q")).to_numpy()

    def predict_interval(self, rows):
        return self.predict(rows) - 1, self.predict(rows) + 2


@pytest.fixture
def ax():
    return Figure().subplots()


def test_a_slice_fixes_the_other_inputs_at_the_central_run(ax):
    plots.plot_slice(StubModel(), X, "a", ax=ax)
    a, mean = ax.lines[0].get_data()
    np.testing.assert_allclose(mean, a + 120)
    band = ax.collections[0].get_paths()[0].vertices
    assert (band.min(axis=0).tolist(), band.max(axis=0).tolist()) == ([0, 119], [4, 126])


def test_a_slice_passes_through_a_real_run():
    runs = pd.DataFrame({"a": [0.0, 2, 2, 4, 2], "b": [20.0, 10, 30, 20, 40], "kind": ["p"] * 5})
    rows = plots.diagnostics.vary_central_run(runs, {"kind": np.array(["p"])})
    assert rows.iloc[0].tolist() in runs.to_numpy().tolist()


def test_a_slice_of_categories_has_a_point_for_each(ax):
    plots.plot_slice(StubModel(), X, "kind", ax=ax)
    assert ax.lines[0].get_ydata().tolist() == [21, 121]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["p", "q"]


def test_a_surface_spans_both_ranges(ax):
    contours = plots.plot_surface(StubModel(), X, ["a", "b"], ax=ax).collections[0]
    assert (contours.zmin, contours.zmax, ax.get_xlim()) == (110, 164, (0, 4))
    with pytest.raises(ValueError, match="two different numeric"):
        plots.plot_surface(StubModel(), X, ["a", "kind"], ax=ax)


@pytest.mark.parametrize(
    ("plot", "points"), [(plots.plot_predicted, [[1, 2], [5, 3]]), (plots.plot_residuals, [[2, -1], [3, 2]])]
)
def test_scatter_plots_show_the_expected_points(ax, plot, points):
    assert plot([1, 5], [2, 3], ax=ax).lines[0].get_xydata().tolist() == points


def test_coverage_lists_a_name_that_matplotlib_would_hide(ax):
    plots.plot_coverage([0.5, 0.9], {"_mine": [0.4, 0.8]}, ax)
    assert ax.lines[1].get_xydata().tolist() == [[0.5, 0.4], [0.9, 0.8]]
    assert "_mine" in ax.get_legend().get_texts()[0].get_text()


def test_coverage_gives_each_of_many_models_a_distinct_style(ax):
    lines = plots.plot_coverage([0.5, 0.9], {f"m{i}": [0.4, 0.8] for i in range(20)}, ax).lines[1:]
    assert len({line.get_color() for line in lines[:8]}) == 8
    assert len({(line.get_color(), line.get_linestyle()) for line in lines}) == 20


def test_the_style_falls_back_on_the_cjk_fonts_that_are_installed(monkeypatch):
    monkeypatch.setattr("matplotlib.font_manager.get_font_names", lambda: ["Impact", "Noto Sans CJK JP"])
    assert runpy.run_path(plots.style.__file__)["STYLE"]["font.family"] == ["sans-serif", "Noto Sans CJK JP"]


def test_the_ranking_marks_the_choice_and_the_failures(ax):
    table = pd.DataFrame({"model": list("ABC"), "rmse": [np.nan, 2, 1], "best": [False, True, False]})
    plots.plot_ranking(table.assign(output="y", rmse_se=0.1, noise_floor=0.5, error=["no", "", ""]), ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["C", "B (chosen)", "A (failed)"]


def test_a_slice_shows_the_runs_whose_predictions_are_nearest_to_it(ax):
    runs = pd.DataFrame({"a": np.linspace(0, 4, 600), "b": np.tile([10.0, 20, 30], 200), "kind": "q"})
    plots.plot_slice(StubModel(), runs, "a", ax=ax, y=runs["b"])
    assert ax.lines[1].get_ydata().tolist() == [20] * 200


@pytest.mark.parametrize("minimum", [0, 1e-6])
def test_a_log_scaled_input_has_a_log_axis(ax, minimum):
    runs = pd.DataFrame({"rate": np.r_[minimum, np.geomspace(1e-5, 10, 29)], "b": np.arange(30) % 7})
    model = IDW().fit(runs, np.log10(runs["rate"] + 1e-6))
    grid = plots.plot_slice(model, runs, "rate", ax=ax, y=np.zeros(30)).lines[0].get_xdata()
    assert ax.get_xscale() == "log"
    np.testing.assert_allclose(grid, np.geomspace(minimum or 1e-5, 10, 60))
    surface = plots.plot_surface(model, runs, ["b", "rate"], ax=Figure(layout="constrained").subplots())
    surface.figure.draw_without_rendering()
    assert (surface.get_xscale(), surface.get_yscale()) == ("linear", "log")
