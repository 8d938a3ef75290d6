import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from surrogates import IDW, RBFN, ClusteredGP
from surrogates.numerics import parallel
from surrogates.numerics.parallel import map_in_threads, run_on_one_thread


@pytest.fixture
def two_threads():
    original_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(original_count)


def test_only_workers_are_limited_to_one_torch_thread(two_threads):
    results = list(map_in_threads(lambda i: (i, torch.get_num_threads()), range(5)))
    assert results == [(i, 1) for i in range(5)]
    thread_counts = [torch.get_num_threads()]
    new_thread = threading.Thread(target=lambda: thread_counts.append(torch.get_num_threads()))
    new_thread.start()
    new_thread.join()
    assert thread_counts == [2, 2]


def test_a_chain_on_one_thread_still_maps_in_threads(two_threads):
    barrier = threading.Barrier(2, timeout=60)  # passed only by two threads at once

    def run_chain():
        return torch.get_num_threads(), sorted(map_in_threads(lambda _: barrier.wait(), range(2)))

    assert run_on_one_thread(run_chain) == (1, [0, 1])
    assert torch.get_num_threads() == 2


def test_worker_exception_propagates(two_threads):
    with pytest.raises(ZeroDivisionError):
        list(map_in_threads(lambda i: 1 / i, range(-3, 3)))


@pytest.mark.parametrize("model", [IDW(3, n_neighbors=None), RBFN(64), ClusteredGP()], ids=repr)
def test_predictions_are_independent_of_the_thread_count(model, two_threads, rng):
    X = rng.random((2500, 2))
    queries = rng.random((3000, 2))
    model.fit(X, np.sin(5 * X).sum(1) + 0.05 * rng.normal(size=2500))
    threaded = np.c_[*model.predict(queries, return_std=True), model.predict_gradient(queries)]
    torch.set_num_threads(1)
    serial = np.c_[*model.predict(queries, return_std=True), model.predict_gradient(queries)]
    assert_allclose(threaded, serial, atol=1e-6)


def test_nested_map_is_serial_with_a_process_wide_thread_count(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(parallel, "_get_executor", parallel._get_executor.__wrapped__)

    def collect_thread_ids(_):
        return {threading.get_ident(), *map_in_threads(lambda _: threading.get_ident(), range(4))}

    assert [len(thread_ids) for thread_ids in map_in_threads(collect_thread_ids, range(4))] == [1] * 4


IMPORT_SCRIPT = """
import csv, os, numpy, torch, surrogates
before = csv.field_size_limit(), torch.get_num_threads(), torch.get_default_dtype()
for name in surrogates.__all__:
    getattr(surrogates, name)
if os.fork():
    raise SystemExit(os.wait()[1] != 0)
surrogates.IDW().fit(numpy.eye(5), numpy.arange(5))
assert before == (csv.field_size_limit(), torch.get_num_threads(), torch.get_default_dtype())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="fork is unsafe elsewhere")
def test_import_preserves_global_state_in_a_forked_child():
    result = subprocess.run([sys.executable, "-c", IMPORT_SCRIPT], env=os.environ | {"OMP_NUM_THREADS": "2"})
    assert result.returncode == 0
