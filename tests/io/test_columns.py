import pytest

from surrogates.io.columns import find_columns


def test_matching_ignores_case_unless_ambiguous():
    assert find_columns(["cost", "R"], ["Cost", "r", "R"]) == ["Cost", "R"]
    with pytest.raises(ValueError, match="Did you mean 'Cost'"):
        find_columns(["cots"], ["Cost", "rate"])
