import itertools
import os
import subprocess
import sys
import threading
from functools import partial
from types import ModuleType

import numpy as np
import pandas as pd
import pytest

from surrogates import read_runs, simulate

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

POINTS = pd.DataFrame({"x": np.arange(1, 9) / 8})
LIBRARY = """
import abc, dataclasses, functools
import numpy as np

@functools.cache
def get_offset():
    return 11

@dataclasses.dataclass
class Model(abc.ABC):
    scale: float = 12

    @property
    def rate(self):
        return 13

    def run(self, x, seed):
        noise = np.random.default_rng(seed).normal()
        return get_offset() + self.scale * self.rate * x + noise
"""
SCRIPT = """
WEIGHTS = {"a": [14]}

def fn(x, seed, shift=15):
    return {"y": library.Model().run(x, seed) + sum(WEIGHTS["a"]) + shift + min(100 * x, 16 + 80)}
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.csv"


def load_simulator(monkeypatch, old="", new=""):
    library = ModuleType("library")
    monkeypatch.setitem(sys.modules, "library", library)
    exec(LIBRARY.replace(old, new), vars(library))
    namespace = {"library": library, "__name__": "script"}
    exec(SCRIPT.replace(old, new), namespace)
    return namespace["fn"]


@pytest.mark.parametrize("constant", ["11", "12", "13", "14", "15", "16"])
def test_change_anywhere_in_the_code_is_refused(path, monkeypatch, constant):
    points = POINTS[::-1]
    simulate(load_simulator(monkeypatch), points[:6], path)
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    for design in (points, points[:6]):
        with pytest.raises(ValueError, match="left as it is: the simulator has changed. In row 7, 'y' is"):
            simulate(load_simulator(monkeypatch, constant, "10"), design, path)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before
    assert len(simulate(load_simulator(monkeypatch), points, path)) == 8


def test_unchanged_script_repeats_no_run_in_a_new_process(path):
    (path.parent / "library.py").write_text(LIBRARY)
    script = f"""
import sys, library, pandas, surrogates
{SCRIPT}
def log_call(x, seed):
    with open("calls.log", "a") as file:
        print(x, file=file)
    return fn(x, seed)

surrogates.simulate(log_call, pandas.DataFrame({{"x": range(int(sys.argv[1]))}}), "runs.csv")
"""
    for size in (3, 5):
        subprocess.run([sys.executable, "-c", "\n" * size + script, str(size)], cwd=path.parent, check=True)
    assert (path.parent / "calls.log").read_text().split() == list("01234")


@pytest.mark.parametrize("holds_lock", [False, True])
def test_changed_argument_is_refused_even_if_the_simulator_cannot_be_pickled(path, holds_lock):
    def fn(x, scale, lock):
        return {"y": [0, scale * x]}

    lock = threading.Lock() if holds_lock else None
    simulate(partial(fn, scale=1, lock=lock), POINTS[:4], path)
    with pytest.raises(ValueError, match=r"'y\[1\]' is 0.5, but the same run now gives 1.0"):
        simulate(partial(fn, scale=2, lock=lock), POINTS, path)


@pytest.mark.parametrize("is_imported", [False, True])
def test_changed_file_that_the_simulator_names_or_imports_is_refused(path, monkeypatch, is_imported):
    program = path.with_name("external_program.py")
    monkeypatch.syspath_prepend(path.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def import_program(x):
        import external_program

        return {"y": sys.modules.pop(external_program.__name__).scale * x}

    fn = import_program if is_imported else lambda x: {"y": int(program.read_text()[-1]) * x}
    program.write_text("scale = 1")
    os.utime(program, (0, 0))
    simulate(fn, POINTS[:4], path)
    program.write_text("scale = 2")
    with pytest.raises(ValueError, match="simulator has changed"):
        simulate(fn, POINTS, path)


@pytest.mark.parametrize("float_format", [None, "%.6g", "%.3f"])
def test_repair_of_failed_runs_resumes_after_any_rounding(path, float_format):
    with pytest.warns(UserWarning, match="1 of 8 runs failed"):
        simulate(lambda x: {"y": x / 7 + 0 / (x - 0.5)}, POINTS, path)
    pd.read_csv(path).to_csv(path, index=False, float_format=float_format)
    runs = simulate(lambda x: {"y": x / 7, "added": 1}, POINTS, path)
    assert runs["y"].tolist() == pytest.approx(POINTS["x"] / 7, abs=5e-4)


def test_irreproducible_simulator_resumes_with_one_warning(path):
    rng = np.random.default_rng(0)
    simulate(lambda x: {"y": rng.poisson(3)}, POINTS[:4], path)

    def fn(x):
        return {"y": rng.poisson(3.0)}

    with pytest.warns(UserWarning, match="'y' is not reproducible from the seed"):
        simulate(fn, POINTS[:6], path)
    assert len(simulate(fn, POINTS, path)) == 8


def test_irreproducible_output_does_not_hide_a_change_in_another(path):
    clock = itertools.count()
    simulate(lambda x: {"seconds": next(clock), "y": x}, POINTS[:4], path)
    with pytest.raises(ValueError, match="'y' is 0.5"):
        simulate(lambda x: {"seconds": next(clock), "y": -x}, POINTS, path)


def test_verification_that_fails_is_repeated_by_the_next_call(path, monkeypatch):
    simulate(lambda x: {"y": x}, POINTS[:4], path)

    def fn(x):
        return {"y": float(os.environ["SIMULATOR_SCALE"]) * x}

    with pytest.warns(UserWarning, match="cannot verify .* row 3 succeeded before, but now fails: KeyError"):
        simulate(fn, POINTS[:4], path)
    monkeypatch.setenv("SIMULATOR_SCALE", "2")
    with pytest.raises(ValueError, match="simulator has changed"):
        simulate(fn, POINTS, path)


def test_file_without_a_record_is_verified_only_before_runs_are_added(path):
    runs = simulate(lambda x: {"y": x}, POINTS[:4], path)
    copy = path.with_name("copy.csv")
    copy.write_bytes(path.read_bytes())
    assert simulate(lambda x: 1 / 0, POINTS[:4], copy).equals(runs)
    with pytest.raises(ValueError, match="simulator has changed"):
        simulate(lambda x: {"y": -x}, POINTS, copy)
    simulate(lambda x: {"y": x}, POINTS, copy)
    assert read_runs(copy)["y"].equals(POINTS["x"])


def test_deleted_file_starts_afresh(path):
    simulate(lambda x: {"y": x}, POINTS, path)
    path.unlink()
    simulate(lambda x: {"y": -x}, POINTS[:4], path)
    with pytest.raises(ValueError, match="simulator has changed"):
        simulate(lambda x: {"y": x}, POINTS, path)
