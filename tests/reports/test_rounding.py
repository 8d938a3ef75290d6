import pytest
from hypothesis import given
from hypothesis import strategies as st

from surrogates.reports.rounding import format_range, format_rounded, format_significant, format_with_error


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (format_rounded(2020.3, 2), "2020.3"),
        (format_rounded(123_456.7, 2500), "123500"),
        (format_rounded(-0.0001, 0.5), "0.00"),
        (format_rounded(1.2341e-9, 3e-11), "1.234e-09"),
        (format_rounded(1234, 5000), "1234"),
        (format_rounded(1_000_000.25, 0), "1000000.25"),
        (format_with_error(0.79312, 0.0468), "0.793 ± 0.047"),
        (format_range(1_000_000.1, 1_000_000.9), "1000000.1 to 1000000.9"),
        (format_range(1e-4 / 7, 29 / 3), "0.0000143 to 9.667"),
        (format_significant(12_512_350), "12500000"),
        (format_significant(0.000012345), "0.0000123"),
        (format_range(0.0, 99_999.0), "0 to 99999"),
    ],
)
def test_known_values(text, expected):
    assert text == expected


@given(st.floats(-1e6, 1e6), st.floats(1e-6, 1e6), st.integers(-20, 20))
def test_rounding_error_is_at_most_a_twentieth_of_the_width(value, width, exponent):
    value *= 10.0**exponent
    width *= 10.0**exponent
    assert abs(float(format_rounded(value, width)) - value) <= 0.051 * width
