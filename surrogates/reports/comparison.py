"""A comparison as text, as plots and as an HTML page."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from surrogates.io.columns import as_list, find_columns
from surrogates.plots import diagnostics
from surrogates.preprocessing.curve_columns import STEP_COLUMN
from surrogates.reports.model_plotter import ModelPlotter
from surrogates.reports.rendering import TEMPLATES, write_report
from surrogates.reports.rounding import format_rounded, format_significant, format_with_error

PLOT_KINDS = ("ranking", "calibration", "predicted", "residuals", "slice", "surface")


class ComparisonReportMixin:
    """The display methods of `Comparison`."""

    def plot(
        self: Any,
        kind: str = "ranking",
        inputs: str | Sequence[str] | None = None,
        *,
        output: str | None = None,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw "ranking", "calibration", or the best model's "predicted", "residuals", "slice" or "surface".

        The output defaults to the first, and the inputs of a slice or surface to those of largest effect.
        """
        if kind not in PLOT_KINDS:
            raise ValueError(f"kind must be one of {', '.join(map(repr, PLOT_KINDS))}, not {kind!r}.")
        (output,) = find_columns([output or next(iter(self.verdicts))], self.verdicts)
        validation = self._validations[output]
        if kind == "ranking":
            return diagnostics.plot_ranking(self.table[self.table["output"] == output], ax)
        if kind == "calibration":
            levels, coverage = validation.compute_mean_coverage()
            return diagnostics.plot_coverage(levels, coverage, ax)
        if kind in ("predicted", "residuals"):
            plot = diagnostics.plot_predicted if kind == "predicted" else diagnostics.plot_residuals
            predicted = validation.held_out[validation.choice].mean
            return plot(validation.actual, predicted, output, ax, validation.log)
        plotter = ModelPlotter(validation, self.inputs)
        names = [] if inputs is None else find_columns(as_list(inputs), self.inputs)
        if kind == "slice":
            return plotter.plot_slice((names or plotter.ranked_inputs)[0], ax)
        return plotter.plot_surface(names or plotter.ranked_numeric_inputs[:2], ax)

    def report(self: Any, path: str | Path) -> None:
        """Write one self-contained HTML page, for a reader who does not know this library."""
        models = [{"model": name, "parameters": repr(model)} for name, model in self._candidates.items()]
        write_report(
            path,
            "comparison.html",
            result=self,
            data=self._data,
            plotters=(ModelPlotter(validation, self.inputs) for validation in self._validations.values()),
            models=pd.DataFrame(models),
        )

    def __repr__(self) -> str:
        blocks = self._format_summary()
        return "\n\n".join(
            block if isinstance(block, str) else block.to_string(index=False) for block in blocks
        )

    def _repr_html_(self) -> str:
        return TEMPLATES.get_template("notebook.html").render(blocks=self._format_summary())

    def _format_summary(self: Any) -> Iterator[str | pd.DataFrame]:
        yield from (f"Caution: {caution}" for caution in self.cautions)
        yield "\n".join(self._describe_data())
        for output, verdict in self.verdicts.items():
            yield f"{output}: {verdict}"
            yield from self._format_scores(output)

    def _describe_data(self: Any) -> Iterator[str]:
        run_count = self._data.n_train
        counts = {output: len(validation.rows) for output, validation in self._validations.items()}
        partial_counts = [
            f", {count:,} with {output}" for output, count in counts.items() if count < run_count
        ]
        yield f"{run_count:,} runs{''.join(partial_counts)}. Inputs: {', '.join(self.inputs)}."
        for reason in dict.fromkeys(self.left_out.values()):
            columns = [name for name in self.left_out if self.left_out[name] == reason]
            names = dict.fromkeys(STEP_COLUMN.sub(r"\1[...]", name) for name in columns)
            yield f"Left out ({reason}): {', '.join(names)}."
        yield from self.notes

    def _format_scores(self: Any, output: str) -> Iterator[str | pd.DataFrame]:
        table = self.table[self.table["output"] == output].set_index("model")
        yield pd.DataFrame(_format_score_row(row, table.index[0]) for row in table.itertuples()).fillna("")
        noise_floor = table["noise_floor"].iloc[0]
        if noise_floor > 0:
            yield f"Noise floor: {format_significant(noise_floor)}, the sd between runs with the same inputs."
        for name, error in table.loc[table["error"] != "", "error"].items():
            yield f"{name} failed: {error}"


def _format_score_row(row: Any, leader: str) -> dict[str, str]:
    if row.error:
        return {"model": row.Index, "RMSE": "failed"}
    is_log = row.log_rmse >= 0
    width = max(row.difference_high - row.difference_low, (row.log_rmse if is_log else row.rmse) / 100)
    differences = row.difference, row.difference_low, row.difference_high
    difference, low, high = (format_rounded(value, width) for value in differences)
    return {
        "model": row.Index,
        "RMSE": format_with_error(row.rmse, row.rmse_se),
        **({"RMSE of log": format_rounded(row.log_rmse, row.log_rmse / 10)} if is_log else {}),
        "above the leader (90%)": "leader" if row.Index == leader else f"{difference} ({low} to {high})",
        "R2 of log" if is_log else "R2": f"{row.r2:.3f}".replace("nan", ""),
        "CRPS": format_rounded(row.crps, row.crps / 10),
        "coverage": f"{row.coverage:.1%}",
        "worst coverage": f"{row.worst_coverage:.0%}",
        "seconds": f"{row.seconds:.1f}",
    }
