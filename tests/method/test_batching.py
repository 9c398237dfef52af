import threading

import pytest
import torch

from wardround.model.batching import MODEL_THREAD, Batcher


def test_waiting_cases_go_together_and_each_gets_its_own_result():
    sizes, results, go = [], {}, threading.Event()
    batcher = Batcher(lambda cases: sizes.append(len(cases)) or 2 * cases, size=3)
    MODEL_THREAD.submit(go.wait)
    callers = [
        threading.Thread(target=lambda n=n: results.update({n: int(batcher(torch.tensor(n)))})) for n in range(7)
    ]
    for caller in callers:
        caller.start()
    while len(batcher._waiting) < 7:
        go.wait(0.01)
    go.set()
    for caller in callers:
        caller.join()
    assert (sizes, results) == ([3, 3, 1], {n: 2 * n for n in range(7)})


def test_an_error_in_a_batch_reaches_its_caller_and_stops_nothing():
    batcher = Batcher(torch.linalg.inv, size=3)
    with pytest.raises(torch.linalg.LinAlgError):
        batcher(torch.zeros(1, 1))
    assert batcher(torch.full((1, 1), 2.0)) == 0.5
