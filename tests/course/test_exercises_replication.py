"""The checks of notebooks 4 to 7 accept a correct answer, and reject the likely wrong ones."""

import ast
from functools import cache

import matplotlib.pyplot as plt
import pytest

FERTILITY = "04-fertility-model"
DE_MULDER = "05-de-mulder"
WHY_IDW = "06-why-idw"
WIDTHS = "07-widths-and-clusters"
# For each notebook, the names that its exercises need. The cell that first defines each is run, in order.
REQUIRED_NAMES = {
    FERTILITY: ["middle", "w"],
    DE_MULDER: ["OUTPUT", "X", "paper_settings"],
    WHY_IDW: ["N_RUNS", "polynomial", "simulate_scenario", "make_tables", "score_scenario"],
    WIDTHS: ["N_RUNS", "fit_weights", "evaluate_truth", "make_tables", "run_experiment"],
}
# Stubs for variables that are slow to compute.
STUBS = {
    FERTILITY: "replicates = pd.Series([1.17, 1.2, 1.2301])",
    WHY_IDW: "N_SEEDS = 1",
    WIDTHS: "N_SEEDS, N_RUNS = 1, 700",
}

GAP = """
def compute_gap(women, low, high):
    done = women.aged(99, {ages})
    rank = women.rank[done]
    return (women.intended - women.parity)[done[{band}]].mean()
"""
CORNERS = 'm = train.groupby(["positive_influence", "income_allowance"])["cohort_fertility"].mean()\n'
SHARE = """
def compute_nearest_weight(power):
    weights = np.sort(np.linalg.norm(X - X_test[0], axis=1) ** {exponent})
    return weights[{rows}].sum() / weights.sum()
"""
ROBUST = """
from sklearn.linear_model import HuberRegressor
def predict_robustly(x, v, x_new):
    model = make_pipeline(PolynomialFeatures(3, include_bias=False), {fit})
    return np.exp(model.fit(2 * x - 1, np.log(v)).predict(2 * x_new - 1))
"""
LEAVE_ONE_OUT = """
def compute_loo_errors(width):
    phi = build_design_matrix(cdist(x, centers), width)
    H = phi @ np.linalg.pinv(phi)
    return {errors}
"""
# By notebook and exercise number: a correct answer, and then wrong ones.
ANSWERS = {
    (FERTILITY, 1): [f"min_allowance = {value}" for value in (3.7, 7.4, 3700, 2)],
    (FERTILITY, 2): [
        GAP.format(ages="49, 58", band="(low <= rank) & (rank < high)"),
        GAP.format(ages="15, 64", band="(low <= rank) & (rank < high)"),
        GAP.format(ages="49, 58", band="rank < high"),
        GAP.format(ages="49, 58", band="(low <= rank) | (rank < high)"),
    ],
    (FERTILITY, 3): [f"runs_per_policy = {value}" for value in (73, 72, 72.5, 37, 146)],
    (FERTILITY, 4): [
        CORNERS + f"interaction = {value}"
        for value in (
            "m[0.06, 0.28] - m[0.06, 0] - m[0, 0.28] + m[0, 0]",
            "m[0, 0.28] - m[0, 0] - m[0.06, 0.28] + m[0.06, 0]",
            "m[0.06, 0.28] - m[0, 0.28]",
            "m[0, 0.28] - m[0, 0]",
        )
    ],
    (DE_MULDER, 1): [
        f"def compute_ard(a, p): return {value}"
        for value in (
            "np.mean(abs(p - a) / np.where(a == p, 1, (a + p) / 2))",
            "np.mean(abs(p - a) / np.where(a == p, 1, a))",
            "np.mean((p - a) / np.where(a == p, 1, (a + p) / 2))",
            "np.mean(abs(p - a)[1:] / ((a + p) / 2)[1:])",
        )
    ],
    (DE_MULDER, 2): [
        f"ard_of_the_mean = {value}"
        for value in (
            "round(ard(y_test, np.full(500, y.mean())), 3)",
            "ard(y, np.full(len(y), y.mean()))",
            "ard(y_test, np.full(500, y_test.mean()))",
            "ard(y_test, np.full(500, y.median()))",
        )
    ],
    (DE_MULDER, 3): [f"n_neighbors = {value}" for value in (30, 1, 900)],
    (DE_MULDER, 4): [
        f"change = {value}"
        for value in (
            {"noise": "constant"},
            {"kernel": "matern12"},
            {"noise": "constant", "overlap": 500},
            {"random_state": 1},
        )
    ],
    (WHY_IDW, 1): [
        f"def compute_noise_floor(noise): return {value}"
        for value in ("0.8 * noise", "noise", "0.6745 * noise", 0.08)
    ],
    (WHY_IDW, 2): [
        SHARE.format(exponent="-power", rows="-100:"),
        SHARE.format(exponent="-power", rows=":100"),
        SHARE.format(exponent="(-2 * power)", rows="-100:"),
    ],
    (WHY_IDW, 3): [
        f"my_scenario = Scenario({value})"
        for value in ("jumps=0.2, repeats=True", "repeats=True", "jumps=0.2")
    ],
    (WHY_IDW, 4): [
        ROBUST.format(fit="HuberRegressor(max_iter=2000)"),
        ROBUST.format(fit="LinearRegression()"),
        "def predict_robustly(x, v, x_new): return np.full(len(x_new), np.median(v))",
    ],
    (WIDTHS, 1): [
        f"def compute_heuristic_width(c): return cdist(c, c).{value}"
        for value in (
            "max() / (2 * len(c)) ** 0.5",
            "max() / 2 / len(c) ** 0.5",
            "mean() / (2 * len(c)) ** 0.5",
        )
    ],
    (WIDTHS, 2): [
        LEAVE_ONE_OUT.format(errors=value)
        for value in ("(v - H @ v) / (1 - H.diagonal())", "(H @ v - v) / (1 - H.diagonal())", "v - H @ v")
    ],
    (WIDTHS, 3): [
        f"my_network = {value}"
        for value in ("RBFN(600, width=1, exponent=1, output_transform='log')", "RBFN(34, width=1)", "IDW()")
    ],
    (WIDTHS, 4): [
        f"def combine_predictions(p, d): return np.average(p, 1, d ** -{power})"
        for power in (8.0, 1.0, 200.0)
    ],
}


def get_defined_names(source):
    """The names that a cell assigns, or defines as functions, at its top level."""
    names = set()
    for statement in ast.parse(source).body:
        targets = [node for target in getattr(statement, "targets", []) for node in ast.walk(target)]
        names |= {getattr(statement, "name", None), *(getattr(node, "id", None) for node in targets)}
    return names


@pytest.fixture(scope="module")
def build_namespace(read_cells):
    @cache
    def build(name):
        sources = [cell.source for cell in read_cells(name) if cell.cell_type == "code"]
        namespace = {"__name__": "notebook"}
        with plt.rc_context():
            exec(sources[0], namespace)
        exec("train, test = load_fertility()", namespace)
        for variable in REQUIRED_NAMES[name]:
            exec(next(source for source in sources if variable in get_defined_names(source)), namespace)
        exec(STUBS.get(name, ""), namespace)
        return namespace

    return build


@pytest.mark.parametrize(("name", "number"), ANSWERS)
def test_check_accepts_only_the_correct_answer(name, number, run_check, build_namespace):
    correct, *wrong = ANSWERS[name, number]
    assert run_check(name, number, build_namespace(name), correct) == "Correct.\n"
    for answer in wrong:
        output = run_check(name, number, build_namespace(name), answer)
        assert output.startswith("Not yet.") and "raised" not in output, answer


@pytest.mark.parametrize("name", REQUIRED_NAMES)
def test_every_exercise_is_covered(name, read_cells):
    check_count = sum("@check_exercise" in cell.source for cell in read_cells(name))
    assert check_count == sum(notebook == name for notebook, _ in ANSWERS)
