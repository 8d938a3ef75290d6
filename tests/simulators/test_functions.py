import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_friedman1

from surrogates.simulators import functions


@pytest.mark.parametrize(
    ("name", "point", "value"),
    [
        ("ishigami", [np.pi / 2, np.pi / 2, 2], 1 + 7 + 1.6),
        ("branin", [np.pi, 2.275], 0.397887),
        ("branin", [9.42478, 2.475], 0.397887),
        ("hartmann6", [0.20169, 0.150011, 0.476874, 0.275332, 0.311652, 0.6573], -3.32237),
        ("borehole", [0.1, 25_050, 89_335, 1050, 89.55, 760, 1400, 10_950], 70.8729),
        ("piston", [45, 0.0125, 0.006, 3000, 100_000, 293, 350], 0.464397),
        ("gramacy_lee", [0.5**0.5, 0], (2 * np.e) ** -0.5),
    ],
)
def test_known_values(name, point, value):
    assert getattr(functions, name)([point]) == pytest.approx([value], rel=1e-5)


def test_friedman_agrees_with_scikit_learn():
    X, y = make_friedman1(50, 5, random_state=0)
    assert functions.friedman(X) == pytest.approx(y)


def test_exact_ishigami_indices_are_the_published_ones():
    assert list(functions.ISHIGAMI_FIRST_ORDER) == pytest.approx([0.3139, 0.4424, 0], abs=1e-4)
    assert list(functions.ISHIGAMI_TOTAL) == pytest.approx([0.5576, 0.4424, 0.2437], abs=1e-4)


def test_columns_are_matched_by_name_and_shape_is_checked():
    assert functions.branin(pd.DataFrame({"x2": [2.275], "x1": [np.pi]})) == pytest.approx([0.397887], 1e-5)
    with pytest.raises(ValueError, match=r"shape \(n, 2\), not \(3,\)"):
        functions.branin([1, 2, 3])
