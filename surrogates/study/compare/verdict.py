"""From a table of scores to a choice of model, and the text that explains it."""

import numpy as np
import pandas as pd

from surrogates.reports.rounding import format_significant
from surrogates.study.compare.cautions import is_noise_limited, is_poor
from surrogates.study.compare.scores import CONSTANT

# The non-inferiority margin: the share by which a simpler model's RMSE may exceed the leader's.
MARGIN = 0.005
# If the truth is linear, a flexible model leads by chance, by about this many over the group count.
LINEAR_MARGIN_RUNS = 8
MAX_LINEAR_MARGIN = 0.1
CRPS_TOLERANCE = 0.03  # about how far the CRPS of equally good models differ
MAX_NULL_R2 = 0.1  # that the best of several models reaches on pure noise
GRADES = {0.95: "very good", 0.8: "good", 0.5: "fair", -np.inf: "weak"}  # by the minimum R²
MAX_RELATIVE_STANDARD_ERROR = 0.1  # of the choice's RMSE, for the folds to stop early


def choose_model(table: pd.DataFrame, group_count: int, settings_differ: bool) -> str:
    """The first, and so simplest, model that is non-inferior to the leader and to the GP."""
    table = table[np.isfinite(table[["rmse", "crps"]]).all(axis=1)]
    if _is_constant_sufficient(table):
        # Where the settings differ all the same, the most flexible model at least tells them apart.
        return table.index[-1] if settings_differ else CONSTANT
    leader = table.loc[table["rmse"].idxmin()]
    rounding_error = 1e-8 * table["rmse"].iloc[0] + 1e-300
    excess_low = table["difference_low"] / (leader["rmse"] + rounding_error)
    excess_high = table["difference_high"] / (leader["rmse"] + rounding_error)
    # Its CRPS must be non-inferior too, which matters for a bimodal output.
    crps_excess = (table["crps"] - leader["crps"]) / (leader["crps"] + rounding_error)
    excess_high = np.maximum(excess_high, crps_excess - CRPS_TOLERANCE)
    if excess_high.get("Linear", 1) <= np.clip(LINEAR_MARGIN_RUNS / group_count, MARGIN, MAX_LINEAR_MARGIN):
        return "Linear"
    # In noise, the lead among flexible models is random, and the GP is most often nearest the true mean.
    if excess_low.loc[leader.name :].get("GP", 0) < -MARGIN:
        return "GP"
    return next(iter(table.index[excess_high <= MARGIN]), leader.name)


def _is_constant_sufficient(table: pd.DataFrame) -> bool:
    return table["difference_low"].get(CONSTANT, 1) <= 0 and not table["r2"].max() > MAX_NULL_R2


def is_settled(table: pd.DataFrame, group_count: int) -> bool:
    """Whether the choice's RMSE is precise, and every simpler model is significantly worse."""
    table = table[table["error"] == ""]
    choice = table.loc[choose_model(table, group_count, settings_differ=False)]
    is_worse = table.loc[: choice.name, "difference_low"].iloc[:-1] > 0
    return choice["rmse_se"] <= MAX_RELATIVE_STANDARD_ERROR * choice["rmse"] and is_worse.all()


def explain_choice(table: pd.DataFrame, choice: str, noise_floor: float, log: bool) -> str:
    """Which model to use and why, and how good it is. With `log`, the table and the floor are of logs."""
    rmse = table.loc[choice, "rmse"]
    r2 = table.loc[choice, "r2"]
    rmse_text = format_significant(rmse)
    if choice == CONSTANT:
        return (
            f"Nothing beats the constant (RMSE {rmse_text}) by more than chance, "
            "so these runs do not show how the output depends on the inputs."
        )
    if _is_limited_to_settings(table, choice):
        return (
            f"Use {choice}, but only at the settings that were run: it predicts no others (RMSE {rmse_text})."
        )
    name = f"{choice} on the logarithm" if log else choice
    r2_text = "over 99.9%" if r2 > 0.999 else f"{r2:.1%}" if r2 > 0.99 else f"{r2:.0%}"
    accuracy = f"on held-out runs it explains {r2_text} of the variance, with an RMSE of {rmse_text}"
    if log:
        factor = format_significant(np.exp(min(rmse, 600)))
        accuracy += f", both on the log scale (a factor of {factor})"
    if is_poor(table.loc[choice], noise_floor):
        return f"No model is accurate enough to use. The choice is {name}: {accuracy}."
    reason = _describe_reason(table["rmse"].dropna(), choice)
    grade = next(word for min_r2, word in GRADES.items() if r2 >= min_r2)
    text = f"Use {name}: {reason}. As a surrogate it is {grade}: {accuracy}."
    if 2 * noise_floor**2 > rmse**2:
        text += " Most of that error is the simulator's own noise."
    if log:
        text += " It predicts the median run, which is below the mean."
    return text


def _is_limited_to_settings(table: pd.DataFrame, choice: str) -> bool:
    return _is_constant_sufficient(table) or not table.loc[choice, "r2"] > 0


def suggest_remedy(settings_differ: bool, has_replicates: bool) -> str:
    """What to do about an output that no model predicts."""
    if settings_differ:
        return (
            "The settings differ significantly, but there are too few to test a model between them. Run more "
            "settings, with fewer replicates of each."
        )
    if has_replicates:
        return "Add runs at new settings, widen the inputs' ranges, or check that no input is missing."
    return "Replicates would show whether the rest is noise; if it is not, add runs, or a missing input."


def advise_use(table: pd.DataFrame, choice: str, noise_floor: float, remedy: str) -> str:
    """The next step. It makes the same tests as `explain_choice`, so the two agree."""
    scores = table.loc[choice]
    if _is_limited_to_settings(table, choice) or is_poor(scores, noise_floor):
        return f"Do not use a surrogate at new settings yet. {remedy}"
    text = "If that accuracy is enough, use the surrogate within the range of this output's runs."
    if is_noise_limited(scores, noise_floor):
        return f"{text} Its RMSE is near the noise floor, so more runs would hardly lower it."
    return f"{text} To lower its error, add runs at new settings."


def _describe_reason(rmse: pd.Series, choice: str) -> str:
    leader = rmse.idxmin()
    simpler = rmse.loc[:choice].iloc[:-1]
    leader_text = f"the leader, {leader} ({format_significant(rmse[leader])})"
    if leader in simpler:
        return f"{leader_text}, is not significantly better"
    if leader != choice:
        return f"it is simpler than {leader_text}, and about as good"
    reason = "its error is the lowest, and no simpler model is shown to be about as good"
    if len(simpler):
        reason += f" ({simpler.idxmin()} comes closest, at {format_significant(simpler.min())})"
    return reason
