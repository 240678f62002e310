"""One thread for several short jobs that recur."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable

from flax_profiling._common.worker import spawn

# It may return the seconds until its next call, in place of the usual ones.
Job = Callable[[], float | None]


class Timers:
    """Any thread may use this. `on_error` gets what a job raises, and the job stays."""

    def __init__(self, name: str, on_error: Callable[[str, Exception], None]) -> None:
        self._name = name
        self._on_error = on_error
        # When each job is due, and its usual interval.
        self._jobs: dict[Job, list[float]] = {}
        self._asked = queue.SimpleQueue[Job]()
        self._busy_since: float | None = None
        self._is_closed = False
        self._thread = spawn(name, self._serve)

    def add(self, job: Job, seconds: float) -> None:
        self._jobs[job] = [time.monotonic() + seconds, seconds]
        self._asked.put(lambda: None)

    def remove(self, job: Job) -> None:
        self._jobs.pop(job, None)

    def call(self, job: Job, timeout: float) -> None:
        """Has `job` run now. It does not wait behind one that has been stuck for `timeout`."""
        since, done = self._busy_since, threading.Event()
        if not self._is_closed and (since is None or time.monotonic() - since < timeout):
            self._asked.put(job)
            self._asked.put(done.set)
            done.wait(timeout)

    def close(self, timeout: float) -> None:
        self._is_closed, self._jobs = True, {}
        self._asked.put(lambda: None)
        self._thread.join(timeout)

    def _serve(self) -> None:
        while not self._is_closed:
            for job, timer in list(self._jobs.items()):
                if timer[0] <= time.monotonic():
                    timer[0] = (self._run(job) or timer[1]) + time.monotonic()
            dues = [due for due, _ in list(self._jobs.values())]
            wait = max(0.0, min(dues) - time.monotonic()) if dues else None
            with contextlib.suppress(queue.Empty):
                self._run(self._asked.get(timeout=wait))

    def _run(self, job: Job) -> float | None:
        self._busy_since = time.monotonic()
        try:
            return job()
        except Exception as error:
            self._on_error(f"The {self._name} thread", error)
            return None
        finally:
            self._busy_since = None
