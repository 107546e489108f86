import threading
import weakref

import pytest

from gpuemb.rpc.pool import WarmPool
from tests.rpc.support import wait_until


def test_tasks_beyond_the_threads_wait_their_turn_and_run_before_a_shutdown_ends():
    pool, together, released = WarmPool(3, "test"), threading.Barrier(4), threading.Event()
    busy = [pool.submit(lambda: (together.wait(30), released.wait(), threading.get_ident())[2]) for _ in range(3)]
    later = [pool.submit(threading.get_ident) for _ in range(20)]
    together.wait(30)
    assert not any(future.done() for future in later)
    pool.shutdown(wait=False)
    with pytest.raises(RuntimeError, match="shut down"):
        pool.submit(int)
    released.set()
    pool.shutdown()
    assert {future.result(0) for future in later} <= {future.result(0) for future in busy}


def test_the_thread_that_finished_last_gets_the_next_task():
    with WarmPool(3, "test") as pool:
        gates = [threading.Event() for _ in range(3)]
        futures = [pool.submit(lambda gate: gate.wait() and threading.get_ident(), gate) for gate in gates]
        for count, index in enumerate([2, 0, 1], 1):
            gates[index].set()
            wait_until(lambda count=count: len(pool._idle) == count)
        assert pool.submit(threading.get_ident).result() == futures[1].result()


def test_a_thread_outlives_a_failure_and_keeps_nothing_of_its_task():
    with WarmPool(1, "test") as pool:
        assert isinstance(pool.submit(int, "x").exception(), ValueError)
        body = threading.Event()
        held = weakref.ref(body)
        assert pool.submit(body.is_set).result() is False
        del body
        wait_until(lambda: held() is None)
