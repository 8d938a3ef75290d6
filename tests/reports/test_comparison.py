import re
from html import escape

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.neighbors import KNeighborsRegressor

from surrogates import compare

NAME = "<i>$a_^$"  # markup in a page, and a broken formula in a plot
RNG = np.random.default_rng(0)
X = pd.DataFrame({"weak": RNG.random(40), NAME: RNG.random(40), "policy": ["$x^$", "b"] * 20})
Y = (5 * X[NAME] + X["weak"] + RNG.normal(0, 0.01, 40)).rename("$y^$")


@pytest.fixture(scope="module")
def result():
    return compare(X, Y, [])


def test_plots_use_the_given_axes_and_the_inputs_of_largest_effect(result):
    ax = Figure().subplots()
    assert result.plot("slice", ax=ax) is ax
    x, y = ax.lines[0].get_data()
    assert np.polyfit(x, y, 1)[0] == pytest.approx(5, abs=0.05)
    assert result.plot("surface", ax=Figure().subplots()).get_ylabel() == "weak"
    with pytest.raises(ValueError, match="kind must be"):
        result.plot("pie")


def test_a_third_party_model_on_arrays_can_be_sliced():
    x = np.linspace(0, 1, 50)[:, None]
    ax = compare(x, np.cos(12 * x[:, 0]), [KNeighborsRegressor(1)]).plot("slice", ax=Figure().subplots())
    grid, predicted = ax.lines[0].get_data()
    np.testing.assert_allclose(predicted, np.cos(12 * grid), atol=0.13)


def test_the_report_has_the_verdict_plots_and_method_with_names_escaped(result, tmp_path):
    result.report(tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    for html in (page, result._repr_html_()):
        assert escape(result.verdicts[Y.name]) in html
        assert escape(NAME) in html
        assert "<i>" not in html
    assert page.count("<img") == 7  # "policy" has no effect, and so no slice
    assert re.search(r"SHA-256 of these columns: [0-9a-f]{64}<", page)
    assert "seed 0" in page
    assert f"numpy {np.__version__}" in page


def test_the_hash_depends_on_values_and_not_on_dtypes(result):
    other_dtype = compare(X.astype({"policy": "category"}), Y, [])
    other_value = compare(X, Y + (Y.index == 3), [])
    assert other_dtype._data.fingerprint() == result._data.fingerprint() != other_value._data.fingerprint()
