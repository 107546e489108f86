"""The threads that run a server's handlers."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from queue import SimpleQueue
from typing import Any

_Task = tuple[Future[Any], Callable[[], Any]]


class WarmPool(Executor):
    """Gives each task to the thread that finished last.

    ThreadPoolExecutor's threads take turns, and each has its own OpenMP team and kernel scratch to wake and refill.
    """

    def __init__(self, threads: int, name: str) -> None:
        self._most, self._name = threads, name
        self._threads: list[threading.Thread] = []
        self._idle: list[SimpleQueue[_Task | None]] = []
        self._waiting: deque[_Task] = deque()
        self._lock, self._is_open = threading.Lock(), True

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        task: _Task = Future(), partial(function, *arguments, **keywords)
        with self._lock:
            if not self._is_open:
                raise RuntimeError("the pool is shut down")
            if not self._idle and len(self._threads) < self._most:
                self._add_thread()
            if self._idle:
                self._idle.pop().put(task)
            else:
                self._waiting.append(task)
        return task[0]

    def shutdown(self, wait: bool = True, **_: bool) -> None:
        """Tasks that were submitted still run."""
        with self._lock:
            self._is_open = False
            while self._idle:
                self._idle.pop().put(None)
        for thread in self._threads if wait else ():
            thread.join()

    def _add_thread(self) -> None:
        inbox: SimpleQueue[_Task | None] = SimpleQueue()
        thread = threading.Thread(target=self._work, args=(inbox,), name=self._name, daemon=True)
        thread.start()
        self._threads.append(thread)
        self._idle.append(inbox)

    def _work(self, inbox: SimpleQueue[_Task | None]) -> None:
        while _run(inbox.get()):
            with self._lock:
                if self._waiting:
                    inbox.put(self._waiting.popleft())
                elif self._is_open:
                    self._idle.append(inbox)
                else:
                    return


def _run(task: _Task | None) -> bool:
    """A function of its own, so that an idle thread holds nothing of its last task."""
    if task is None:
        return False
    future, call = task
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
    return True
