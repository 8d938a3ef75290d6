"""Numbers as text, with the digits that their uncertainty or range supports."""

import math
from numbers import Integral

import numpy as np
import pandas as pd

PLAIN_RANGE = (1e-6, 1e15)  # magnitudes outside it are written with an exponent


def format_number(value: float) -> str:
    """Up to 15 significant digits. Every other format ends here, so one rule decides on the exponent."""
    if PLAIN_RANGE[0] <= abs(value) < PLAIN_RANGE[1]:
        return np.format_float_positional(value, 15, fractional=False, trim="-")
    return f"{value:.15g}"


def format_rounded(value: float, width: float) -> str:
    """Round to the second significant digit of `width`, or to ten digits if that is 0. NaN is blank."""
    if math.isnan(value):
        return ""
    if isinstance(value, Integral):
        return str(value)
    if not 0 < width < math.inf:
        return format_significant(value, 10)
    decimals = 1 - math.floor(math.log10(width))
    value = round(float(value), decimals) + 0.0  # the sum drops the sign of -0.0
    return f"{value:.{decimals}f}" if 0 < decimals <= 6 else format_number(value)


def format_significant(value: float, digits: int = 3) -> str:
    return format_number(float(f"{value:.{digits}g}"))


def format_with_error(value: float, error: float) -> str:
    """Round both to the second significant digit of `error`. `value` keeps at most seven digits."""
    return f"{format_rounded(value, max(error, abs(value) / 1e5))} ± {format_rounded(error, error)}"


def format_given_value(value: float, width: float) -> str:
    """A value of up to eight digits is exact. Any other keeps four digits of `width`, or three of its own."""
    if float(f"{value:.8g}") != value:
        value = float(format_rounded(value, min(width / 100, abs(value) / 10)))
    return format_number(value)


def format_range(low: float, high: float) -> str:
    return f"{format_given_value(low, high - low)} to {format_given_value(high, high - low)}"


def format_values(column: pd.Series) -> str:
    """A column's range, or its categories."""
    if column.dtype.kind in "iuf":
        return format_range(column.min(), column.max())
    return ", ".join(sorted(map(str, column.unique())))
