import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pandas as pd
import psutil
import pytest

from surrogates import read_runs, simulate

pytestmark = pytest.mark.skipif(os.name == "nt", reason="uses a POSIX shell")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def have_exited(pid_path):
    for pid in pid_path.read_text().split():
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE:
                return False
    return True


@pytest.mark.parametrize("n_jobs", [None, 2])
def test_hung_and_crashed_runs_fail_and_leave_no_process(tmp_path, n_jobs):
    pid_path = tmp_path / "pids"

    def fn(mode):
        with pid_path.open("a") as file:
            print(os.getpid(), file=file)
        if mode == "C code":
            re.match("(a+)+b", "a" * 99)  # holds the GIL
        if mode == "subprocesses":
            subprocess.run(["sh", "-c", 'sleep 600 & echo $! >> "$0"', pid_path])  # leaves an orphan
            subprocess.run(["sh", "-c", 'echo $$ >> "$0"; exec sleep 600', pid_path], start_new_session=True)
        return os._exit(1) if mode == "crash" else {"y": 1}

    points = pd.DataFrame({"mode": ["ok", "C code", "subprocesses", "crash", "ok"]})
    with pytest.warns(UserWarning, match="3 of 5 runs failed.*row 1: .*timeout=1.5 seconds"):
        simulate(fn, points, tmp_path / "runs.csv", n_jobs, timeout=1.5)
    runs = read_runs(tmp_path / "runs.csv")
    assert runs["y"].notna().tolist() == [True, False, False, False, True]
    assert "timed out" in runs["error"][2]
    assert "crashed" in runs["error"][3]
    assert len(pid_path.read_text().split()) == 7
    wait_until(lambda: have_exited(pid_path))


def test_worker_is_reused_and_its_start_up_does_not_count():
    class SlowToLoad:
        def __reduce__(self):
            return time.sleep, (1.2,)

    def fn(x, seed, resource=SlowToLoad()):  # noqa: B008
        return {"y": seed, "pid": os.getpid()}

    runs = simulate(fn, pd.DataFrame({"x": range(20)}), timeout=1)
    assert runs["y"].equals(runs["seed"])
    assert runs["pid"].nunique() == 1


@pytest.mark.parametrize(("signal_name", "n_jobs"), [("SIGINT", 2), ("SIGKILL", 1)])
def test_workers_exit_with_the_calling_process(tmp_path, signal_name, n_jobs):
    code = """if True:
        import signal, subprocess, sys, pandas, surrogates
        signal.signal(signal.SIGINT, signal.default_int_handler)
        command = ["sh", "-c", 'echo $$ $PPID >> "$0"; exec sleep 600', sys.argv[1]]
        fn = lambda x: subprocess.run(command)
        surrogates.simulate(fn, pandas.DataFrame({"x": range(9)}), n_jobs=int(sys.argv[2]), timeout=600)
    """
    pid_path = tmp_path / "pids"
    pid_path.touch()
    with subprocess.Popen([sys.executable, "-c", code, pid_path, str(n_jobs)]) as process:
        wait_until(lambda: pid_path.read_text().count("\n") == n_jobs)
        process.send_signal(getattr(signal, signal_name))
    wait_until(lambda: have_exited(pid_path))


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "60", True])
def test_invalid_timeout_raises(timeout):
    with pytest.raises(ValueError, match="timeout must be a positive number"):
        simulate(lambda x: {"y": x}, pd.DataFrame({"x": [1]}), timeout=timeout)
