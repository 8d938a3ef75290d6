"""Likely wrong answers to notebooks 9 and 10, and the grading of the project's submission file."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

from surrogates import cli

POLICY = "09-policy-study"
OWN = "10-bring-your-own"


def run_cells(cells, names=None):
    names = {} if names is None else names
    for cell in cells:
        if cell.cell_type == "code":
            # These two would change the settings of the tests that follow.
            exec(cell.source.replace("\nuse_style()", "").replace("\nshow_progress(False)", ""), names)
    return names


def build_namespace(cells):
    """A solution notebook's variables before its first exercise."""
    return run_cells(cells[: next(i for i, cell in enumerate(cells) if cell.source.startswith("## 1."))])


@pytest.fixture(scope="module")
def policy(read_cells):
    return build_namespace(read_cells(f"solutions/{POLICY}"))


@pytest.fixture(scope="module")
def own(read_cells):
    return build_namespace(read_cells(f"solutions/{OWN}"))


@pytest.fixture
def assert_rejected(run_check):
    def assert_hint(name, exercise, names, hint, **answer):
        output = run_check(name, exercise, names | answer)
        assert output.startswith("Not yet.") and hint in output

    return assert_hint


@pytest.mark.parametrize(
    ("answer", "hint"),
    [
        (lambda m, s, z: (m - z) / np.hypot(s, 0.01), "either direction"),
        (lambda m, s, z: (z - m) / np.hypot(s, 0.01), "either direction"),
        (lambda m, s, z: abs(m - z) / s, "e alone"),
        (lambda m, s, z: abs(m - z) / np.sqrt(s**2 + 0.01), "e alone"),
        (lambda m, s, z: (m - z) ** 2 / (s**2 + 0.01**2), "e alone"),
        (lambda m, s, z: abs(m - z) / (s + 0.01), "add up"),
    ],
)
def test_wrong_implausibility_is_rejected(answer, hint, assert_rejected):
    assert_rejected(POLICY, 1, {"np": np}, hint, compute_implausibility=answer)


def test_wrong_policy_discrepancy_or_pilot_is_rejected(policy, assert_rejected):
    worst = pd.Series(policy["predicted"].min(axis=1))
    costs = policy["compute_cost"](policy["policies"])
    affordable = worst[costs <= 6]
    assert_rejected(POLICY, 2, policy, "too much", best_row=worst.idxmax())
    assert_rejected(POLICY, 2, policy, "number of a row", best_row=affordable.max())
    assert_rejected(
        POLICY, 2, policy, "larger worst gain", best_row=affordable.argmax()
    )  # a position among fewer rows
    assert_rejected(POLICY, 2, policy, "larger worst gain", best_row=affordable.nlargest(2).index[1])
    assert_rejected(POLICY, 3, policy, "survive", discrepancy=0.09**2)
    assert_rejected(POLICY, 4, policy, "some other policy", pilot=policy["TODAY"])
    assert_rejected(POLICY, 4, policy, "ranges", pilot={"fixed_allowance": 2000, "income_allowance": 0.2})
    assert_rejected(POLICY, 4, policy, "both", pilot={"income_allowance": 0.2})


def test_wrong_leakage_or_inventory_answer_is_rejected(own, assert_rejected):
    table = own["read_runs"](own["shipped"]("data") / "fertility_test.csv")[:60]
    for hint, output, inputs in [
        ("both", "cohort_fertility", ["fertility_gap"]),
        ("Predict", "intended_fertility", ["cohort_fertility", "fertility_gap"]),
    ]:
        assert_rejected(OWN, 1, own, hint, leaky_comparison=own["compare"](table, output, [], inputs=inputs))
    lean = {"reorder_level": 20, "batch": 100, "supplier": "express"}
    assert_rejected(OWN, 2, own, "costs", cheapest_inputs=lean)
    assert_rejected(OWN, 2, own, "nothing else", cheapest_inputs=lean | {"cost": 7})


class ScalesByQueries(KNeighborsRegressor):
    def fit(self, X, y):
        return super().fit(MinMaxScaler().fit_transform(X), y)

    def predict(self, X):
        return super().predict(MinMaxScaler().fit_transform(X))


def make_scaled_knn(k=4, **settings):
    return make_pipeline(MinMaxScaler(), KNeighborsRegressor(k, **settings))


@pytest.mark.parametrize(
    ("answer", "hint"),
    [
        (lambda k=4: KNeighborsRegressor(k), "Scale each input"),
        (lambda k=4: ScalesByQueries(k), "training runs"),
        (lambda k=4: make_scaled_knn(k, weights="distance"), "plain mean"),
        (lambda k=4: make_scaled_knn(1), "plain mean"),
        (lambda k=4: make_scaled_knn(k, metric="manhattan"), "Euclidean"),
    ],
)
def test_wrong_nearest_neighbors_model_is_rejected(answer, hint, assert_rejected):
    assert_rejected(OWN, 3, {"np": np}, hint, NearestNeighbors=answer)


@pytest.mark.parametrize(
    ("degrees", "folds", "hint"),
    [
        ([1, 2, 3, 4], KFold(3, shuffle=True, random_state=0), "replicates"),
        ([1, 2, 3, 4], KFold(3), "replicates"),
        ([1, 2, 3, 4], GroupKFold(3), "find them in X"),
        ([1, 2, 3], KFold(3), "fourth power"),
        ([4], KFold(3), "30 noisy runs"),
    ],
)
def test_wrong_tuning_is_rejected(own, degrees, folds, hint, assert_rejected):
    class TunedPolynomial(BaseEstimator):
        def fit(self, X, y):
            self.model_ = GridSearchCV(own["Polynomial"](), {"degree": degrees}, cv=folds).fit(X, y)
            return self

        def predict(self, X):
            return self.model_.predict(X)

    assert_rejected(OWN, 4, own, hint, TunedPolynomial=TunedPolynomial)


@pytest.fixture
def run_project(read_cells):
    """A function that runs the project with these answers. An answer may be a function of its variables."""
    code = [
        cell for cell in read_cells("project") if cell.cell_type == "code" and "plt.show" not in cell.source
    ]

    def run(student, directory, **answers):
        names = run_cells(code[:2]) | {"STUDENT": student, "OUTPUT_DIRECTORY": directory}
        run_cells(code[2:-2], names)
        names |= {name: value(names) if callable(value) else value for name, value in answers.items()}
        run_cells(code[-2:], names)

    return run


@pytest.mark.parametrize(
    ("answers", "hint"),
    [
        ({"runs": lambda names: names["runs"].drop(columns="seed")}, "seed"),
        ({"runs": lambda names: names["runs"].assign(seed=1)}, "do not repeat"),
        ({"runs": lambda names: pd.concat([names["runs"]] * 16)}, "budget"),
        ({"STUDENT": "changed since the runs"}, "do not repeat"),
        ({"prediction": np.full(200, 500.0)}, "low needs"),
        (
            {"prediction": np.full(200, np.nan), "low": np.zeros(200), "high": np.ones(200)},
            "prediction needs",
        ),
        ({"prediction": np.full(200, 6.0), "low": np.full(200, 5), "high": np.full(200, 7)}, "logarithms"),
        ({"ranking": pd.Series(0.25, ["masks", "school_closure", "home_working", "testing"])}, "Task 2"),
        ({"contagion_range": (2.4, 2.1)}, "Task 3"),
        ({"contagion_range": 2.2}, "Task 3"),
        ({"measures": [0, 0, 1, 1]}, "Task 4"),
        ({"measures": {"masks": 1}}, "Task 4"),
    ],
)
def test_invalid_submission_is_not_saved(tmp_path, answers, hint, run_project, capsys):
    run_project("a", tmp_path, **answers)
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert last_line.startswith("Not yet.") and hint in last_line
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def grader(read_cells):
    return run_cells(
        cell for cell in read_cells("solutions/project") if "marker" in cell.metadata.get("tags", [])
    )


def test_grader_scores_the_saved_submission(tmp_path, grader, run_project):
    outbreak, prices, _, test_inputs = grader["build_town"]("2027001")
    truth = grader["compute_reference"]("2027001")
    grid = grader["GRID"]
    peaks = pd.DataFrame(grader["simulate_replicates"](outbreak, test_inputs, 80))
    near = grid[(grid[grader["MEASURES"]] @ prices).between(1.05 * truth["cost"], 1.15 * truth["cost"])]
    run_project(
        2027001,
        tmp_path / "new" / "ada",
        prediction=peaks.mean(axis=1).to_frame(),
        low=peaks.quantile(0.05, axis=1),
        high=peaks.quantile(0.95, axis=1).to_numpy(),
        ranking=truth["total"].drop("contagion").sort_values(ascending=False).index,
        contagion_range=truth["contagion"],
        measures=near.iloc[
            grader["simulate_replicates"](outbreak, near, 20).mean(axis=1).argmin()
        ],  # a pandas row
    )
    submission = tmp_path / "new" / "ada" / "answers.json"
    shutil.copytree(submission.parent, submission.parent / ".ipynb_checkpoints")
    (tmp_path / "seedless.json").write_text(json.dumps(json.loads(submission.read_text()) | {"runs": {}}))
    for i in range(61):
        (tmp_path / f"=broken{i}.json").write_text("[")
    (tmp_path / "scores-1.csv").write_text("the teacher's notes")

    grader["mark_class"](tmp_path)

    assert (tmp_path / "scores-1.csv").read_text() == "the teacher's notes"
    sheet = pd.read_csv(tmp_path / "scores-2.csv", index_col="file")
    assert len(sheet) == 63 and sheet.loc["'=broken0.json", "notes"].startswith("unreadable")
    assert sheet.loc["new/ada/answers.json", "total"] == sheet.loc["seedless.json", "total"] == 50
    notes = sheet.loc["new/ada/answers.json", "notes"]
    assert notes == "identifier used twice; predictions too good for the budget"
    assert "runs cannot be checked" in sheet.loc["seedless.json", "notes"]


@pytest.mark.parametrize("directory", [".", "misspelt"])
def test_grader_raises_for_a_directory_without_submissions(tmp_path, grader, directory):
    with pytest.raises(FileNotFoundError, match="SUBMISSIONS"):
        grader["mark_class"](tmp_path / directory)


def test_notebooks_command_names_a_copied_notebook(tmp_path, capsys):
    cli.main(["notebooks", str(tmp_path / "my course")])
    assert (
        f'jupyter lab "{tmp_path / "my course"}" and open 01-first-surrogate.ipynb' in capsys.readouterr().out
    )
    assert (tmp_path / "my course" / "01-first-surrogate.ipynb").exists()
