"""The checks in notebooks 1, 2, 3 and 8 reject the likely wrong answers, each with a matching hint.

nbval runs the correct answers, in the solutions.
"""

from functools import cache

import matplotlib as mpl
import pytest

FIRST = "01-first-surrogate"
SHIN = "02-shin-sargent-goel"
PROCESS = "03-gaussian-process"
NOISE = "08-noise-and-intervals"
# Variables that the checks need, and that the solutions do not define before their first exercise.
EXTRA_SETUP = {FIRST: 'is_mild = X["strength"] <= 45', SHIN: "x = (rates - 1.1) / 8.9"}


@pytest.fixture(scope="module")
def build_namespace(read_cells):
    @cache
    def build(name):
        namespace = {}
        with mpl.rc_context():
            for cell in read_cells(f"solutions/{name}"):
                if cell.source.startswith("## 1."):
                    break
                if cell.cell_type == "code":
                    exec(cell.source.replace("show_progress(False)", ""), namespace)  # a global setting
        exec(EXTRA_SETUP.get(name, ""), namespace)
        return namespace

    return build


IDW = "def predict_idw(x, xs, ys, power): return "
LEAVE_ONE_OUT = """def compute_loo_rmse(model, X, y):
    errors = np.array([model.fit(X.drop(i), y.drop(i)).predict(X.loc[[i]])[0] - y[i] for i in X.index])
    return """
COUNT = """def count_basis_functions(width, coverage):
    s = np.linalg.svd(np.exp(-(({0}[:, None] - {0}) ** 2) / ({1} * width**2)))[1]
    return {2}"""
ABOVE = "np.sum(s > (1 - coverage) * s[0])"
MATERN = """def compute_matern32(a, b, length, variance):
    r = {} / length
    return {} * (1 + r) * np.exp(-r)"""
RESIDUALS = "def compute_loo_residuals(A, y): P = np.linalg.inv(A); return "
FLOOR = "def estimate_noise_floor(X, y): points = pd.Series(y).groupby(X[:, 0]); return "

WRONG_ANSWERS = [
    (
        FIRST,
        1,
        "prediction_error = curves.GP.min() - simulate_epidemic(curves.GP.idxmin())",
        "from the simulator's",
    ),
    (FIRST, 1, "prediction_error = 0", "from the simulator's"),
    (FIRST, 2, IDW + "np.sum(ys / abs(x - xs) ** power)", "sum of the weights"),
    (FIRST, 2, IDW + "np.average(ys, weights=1 / (x - xs) ** 2)", "power that is given"),
    (FIRST, 2, IDW + "np.average(ys, weights=1 / (x - xs) ** power)", "positive"),
    (FIRST, 2, IDW + "np.nan if x in xs else np.average(ys, weights=1 / abs(x - xs) ** power)", "is zero"),
    (FIRST, 3, LEAVE_ONE_OUT + "np.mean(errors**2)", "Take its root"),
    (FIRST, 3, LEAVE_ONE_OUT + "np.mean(abs(errors))", "Square the errors"),
    (FIRST, 3, "def compute_loo_rmse(model, X, y): return rmse(y, model.fit(X, y).predict(X))", "Fit again"),
    (FIRST, 4, "limit = y[is_mild].iloc[-1]", "distances"),
    (FIRST, 4, "limit = y.mean()", "mild runs"),
    (SHIN, 1, COUNT.format("rates", 2, ABOVE), "scaled"),
    (SHIN, 1, COUNT.format("x", 1, ABOVE), "2σ²"),
    (SHIN, 1, COUNT.format("x", 2, "np.sum(s > 1 - coverage)"), "times the largest"),
    (SHIN, 1, COUNT.format("x", 2, "1 + np.sum(s.cumsum() < coverage * s.sum())"), "times the largest"),
    (SHIN, 2, "negative_models = 'ABCD'", "There are more"),
    (SHIN, 2, "negative_models = 'ABCDEFG'", "too many"),
    (SHIN, 3, "my_rates = test_rates", "test rates"),
    (SHIN, 3, "my_rates = test_rates.clip(max=9.99) + 0.001", "test rates"),
    (SHIN, 3, "my_rates = np.geomspace(1.1, 20, 20)", "between 1.1 and 10"),
    (SHIN, 3, "my_rates = np.geomspace(1.05, 10, 20)", "between 1.1 and 10"),
    (SHIN, 3, "my_rates = np.geomspace(1.1, 10, 40)", "20 rates"),
    (SHIN, 3, "my_rates = rates", "too high"),
    (SHIN, 3, "my_rates = np.linspace(1.1, 3, 20)", "too high"),
    (SHIN, 4, "def transform_rate(rate): return np.log(rate)", "straight line"),
    (SHIN, 4, "def transform_rate(rate): return rate - 1", "straight line"),
    (PROCESS, 1, "posterior_variance = (4 / 13) ** 0.5", "That is the sd"),
    (PROCESS, 1, "posterior_variance = 1 / 3", "prior counts"),
    (PROCESS, 1, "posterior_variance = 4 / 5", "less noise"),
    (PROCESS, 2, MATERN.format("3**0.5 * (a[:, None] - b)", "variance"), "absolute value"),
    (PROCESS, 2, MATERN.format("abs(a[:, None] - b)", "variance"), "√3"),
    (PROCESS, 2, MATERN.format("3**0.5 * abs(a[:, None] - b)", "variance**2"), "already s²"),
    (PROCESS, 2, MATERN.format("3**0.5 * abs(b[:, None] - a)", "variance"), "a row for each a"),
    (PROCESS, 3, "next_input = grid[compute_posterior(x, y, grid, 1, 1, 0.02)[1].argmax()]", "does better"),
    (PROCESS, 3, "next_input = 77", "position"),
    (PROCESS, 4, RESIDUALS + "P @ y * np.diag(A)", "diagonal of the inverse"),
    (PROCESS, 4, RESIDUALS + "y - P @ y / np.diag(P)", "minus its prediction"),
    (NOISE, 1, "replicate_count = 18", "Too few"),
    (NOISE, 1, "replicate_count = 300", "Fewer"),
    (NOISE, 1, "replicate_count = (noise['std'].iloc[0] / 0.05) ** 2", "whole number"),
    (NOISE, 2, FLOOR + "points.var().mean()", "Take its root"),
    (NOISE, 2, FLOOR + "points.std().mean()", "not their sds"),
    (NOISE, 2, FLOOR + "points.var(ddof=0).mean() ** 0.5", "r - 1"),
    (NOISE, 3, "def assign_folds(X): return np.arange(len(X)) % 5", "two folds"),
    (NOISE, 3, "def assign_folds(X): return X[:, 0] // 12", "block"),
    (NOISE, 3, "def assign_folds(X): return np.arange(60) % 5", "every row"),
    (NOISE, 3, "def assign_folds(X): return X[:, 0] % 5 + 1", "0 to 4"),
    (NOISE, 3, "def assign_folds(X): return (X[:, 0] % 30).clip(max=4)", "twice as large"),
    (NOISE, 4, "def compute_scale(prediction): return 1", "How fast"),
    (NOISE, 4, "def compute_scale(prediction): return prediction", "How fast"),
    (NOISE, 4, "def compute_scale(prediction): return np.log(prediction)", "positive"),
]


@pytest.mark.parametrize(
    ("name", "exercise", "answer", "hint"), WRONG_ANSWERS, ids=[f"{n[:2]}.{e}" for n, e, *_ in WRONG_ANSWERS]
)
def test_wrong_answer_prints_a_matching_hint(name, exercise, answer, hint, run_check, build_namespace):
    output = run_check(name, exercise, build_namespace(name), answer)
    assert output.startswith("Not yet.") and hint in output


@pytest.mark.parametrize(
    ("name", "exercise", "answer"),
    [
        (FIRST, 1, "prediction_error = round(simulate_epidemic(curves.GP.idxmin()) - curves.GP.min(), 1)"),
        (SHIN, 2, "negative_models = 'a, b, c, d, e, f'"),
        (SHIN, 2, "negative_models = list('FEDCBA')"),
        (SHIN, 3, "my_rates = list(1.1 + 8.9 * np.linspace(0, 1, 20) ** 2)"),
        (PROCESS, 1, "posterior_variance = 0.31"),
    ],
)
def test_equivalent_correct_answer_passes(name, exercise, answer, run_check, build_namespace):
    assert run_check(name, exercise, build_namespace(name), answer) == "Correct.\n"
