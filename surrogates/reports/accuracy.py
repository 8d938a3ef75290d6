"""The table of a surrogate's accuracy, in the reports of a sensitivity analysis and of a calibration."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from surrogates.reports.rounding import format_rounded


def format_accuracy(domain: Any, outputs: Sequence[str]) -> pd.DataFrame:
    """Each output's model and number of settings, with its RMSE and R² on held-out settings."""
    if domain.curves:
        return _format_curve_accuracy(domain)
    rows = []
    for output, held_out in zip(outputs, domain.model.held_out(outputs), strict=True):
        model = domain.get_model(output)
        setting_count = len(domain.output_models[output].settings)
        row = {
            "output": output,
            "surrogate": repr(model),
            "settings": str(setting_count),
            "RMSE": "not recorded",
        }
        if held_out is not None:
            rmse = np.sqrt(np.mean((held_out["actual"] - held_out["mean"]) ** 2))
            sd = held_out["actual"].std(ddof=0)
            row["RMSE"] = format_rounded(rmse, rmse) + (
                " (of the logarithm)" if model.output_transform else ""
            )
            row["R2"] = f"{1 - (rmse / sd) ** 2:.3f}" if sd else ""
        rows.append(row)
    return pd.DataFrame(rows).fillna("")


def _format_curve_accuracy(domain: Any) -> pd.DataFrame:
    """Of the mean curve that the principal components predict, against single runs and over all steps."""
    basis = domain.curves.basis_
    rmse = np.sqrt(np.mean((basis.curves - basis.compute_mean(basis.scores)) ** 2))
    variance = basis.curves.var(0).mean()
    row = {
        "output": domain.curves.name_,
        "surrogate": repr(domain.get_model(domain.outputs[0])),
        "settings": str(len(domain.sites)),
        "RMSE": format_rounded(rmse, rmse),
        "R2": f"{1 - rmse**2 / variance:.3f}" if variance else "",
    }
    return pd.DataFrame([row])
