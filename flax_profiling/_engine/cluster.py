"""How the processes of a run share values and agree on decisions."""

import itertools
import json
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from flax_profiling._engine import private_jax
from flax_profiling._errors import describe
from flax_profiling._worker import spawn

# A topic and a JSON value.
Decision = tuple[str, Any]

_GATHER_MS = 1_800_000
_ROUND_MS = 60_000
_FALLBACK_POINTS = 20
_run_numbers = itertools.count()


class Cluster:
    """One process. A decision that one process proposes reaches all at the same point.

    Points are numbers that rise along the training loop and are the same on every process.
    """

    def __init__(self, index: int = 0, count: int = 1) -> None:
        self.index = index
        self.count = count
        self._proposed: deque[Decision] = deque()

    def gather(self, value: Any) -> list[Any]:
        """Every process's JSON value. A collective, for the training thread."""
        return [value]

    def start(self, on_failure: Callable[[str], None]) -> None:
        """From here on, proposals are answered."""

    def propose(self, topic: str, value: Any = None, *, urgent: bool = False) -> None:
        """Any thread may call this. If `urgent`, this process's next poll waits for the others."""
        self._proposed.append((topic, value))

    def poll(self, point: int) -> Sequence[Decision]:
        return self._take() if self._proposed else ()

    def close(self, together: bool) -> None:
        """If `together`, every process is known to be closing too."""

    def _take(self) -> list[Decision]:
        return [self._proposed.popleft() for _ in range(len(self._proposed))]


class ServiceCluster(Cluster):
    """Agrees through the coordination service, so a step costs no collective and no request.

    A background thread watches for an open round. Once all have seen it, each process holds its
    loop for a moment and tells the last point that it passed. The one after the highest is due.
    """

    def __init__(self, index: int, count: int, client: Any) -> None:
        super().__init__(index, count)
        self._client = client
        self._prefix = f"flax_profiling/{next(_run_numbers)}"
        self._gathers = 0
        self._state = threading.Condition()
        self._passed = -1
        self._due: deque[tuple[int, list[Decision]]] = deque()
        self._urgent = False
        self._rounds = 0
        self._opened = 0
        self._closing = False
        self._last_round: int | None = None
        self._woken = threading.Event()
        self._thread: threading.Thread | None = None

    def gather(self, value: Any, timeout_ms: int = _GATHER_MS) -> list[Any]:
        self._gathers += 1
        return self._exchange("gather", self._gathers, value, timeout_ms)

    def start(self, on_failure: Callable[[str], None]) -> None:
        self._on_failure = on_failure
        self._thread = spawn("cluster", self._serve)

    def propose(self, topic: str, value: Any = None, *, urgent: bool = False) -> None:
        super().propose(topic, value)
        self._urgent = self._urgent or urgent
        self._woken.set()

    def poll(self, point: int) -> Sequence[Decision]:
        with self._state:
            if self._urgent:
                self._urgent = False
                self._state.wait_for(lambda: not self._proposed or self._closing)
            self._passed = point
            decisions: list[Decision] = []
            while self._due and self._due[0][0] <= point:
                decisions += self._due.popleft()[1]
            return decisions

    def close(self, together: bool) -> None:
        with self._state:
            self._closing = True
        last_round = 0
        if together:
            try:
                # Nobody leaves while a round that needs everybody is open.
                last_round = max(self.gather(self._opened, 2 * _ROUND_MS))
            except Exception as error:
                self._on_failure(describe(error))
        self._last_round = last_round
        self._woken.set()
        if self._thread:
            self._thread.join(5.0)

    def _serve(self) -> None:
        try:
            while self._last_round is None or self._rounds < self._last_round:
                if self._round_is_open():
                    self._settle()
                else:
                    # Keeps the coordinator near 200 requests a second at any size.
                    self._woken.wait(max(0.05, self.count / 200))
                    self._woken.clear()
        except Exception as error:
            with self._state:
                was_closing, self._closing = self._closing, True
                self._state.notify_all()
            if not was_closing:
                self._on_failure(describe(error))

    def _round_is_open(self) -> bool:
        key = f"{self._prefix}/open/{self._rounds + 1}"
        with self._state:
            opening = bool(self._proposed) and not self._closing
            if opening:
                self._opened = self._rounds + 1
        if opening:
            self._client.key_value_set(key, "1", allow_overwrite=True)
            return True
        try:
            self._client.key_value_try_get(key)
        except Exception as error:
            if "NOT_FOUND" not in str(error):
                raise
            return False
        return True

    def _settle(self) -> None:
        self._rounds += 1
        self._client.wait_at_barrier(f"{self._prefix}/seen/{self._rounds}", _ROUND_MS)
        with self._state:
            votes = self._exchange("round", self._rounds, [self._passed, self._take()], _ROUND_MS)
            due = max(passed for passed, _ in votes) + 1
            self._due.append((due, _merged([proposed for _, proposed in votes])))
            self._state.notify_all()

    def _exchange(self, kind: str, number: int, value: Any, timeout_ms: int) -> list[Any]:
        folder = f"{self._prefix}/{kind}/{number}"
        self._client.key_value_set(f"{folder}/{self.index}", json.dumps(value))
        self._client.wait_at_barrier(folder, timeout_ms)
        entries = dict(self._client.key_value_dir_get(folder))
        # All have passed this barrier, so all have read the exchange before it.
        self._client.key_value_delete(f"{self._prefix}/{kind}/{number - 1}/{self.index}")
        return [json.loads(entries[f"{folder}/{index}"]) for index in range(self.count)]


class CollectiveCluster(Cluster):
    """The fallback on public JAX alone: one small collective every ten steps."""

    _next_point = 0

    def gather(self, value: Any) -> list[Any]:
        from jax.experimental.multihost_utils import process_allgather

        data = json.dumps(value).encode()
        size = int(process_allgather(np.int32(len(data))).max())
        # Few distinct sizes mean few compiles.
        padded = np.frombuffer(data.ljust(max(256, 1 << size.bit_length())), np.uint8)
        return [json.loads(row.tobytes()) for row in process_allgather(padded)]

    def poll(self, point: int) -> Sequence[Decision]:
        if point < self._next_point:
            return ()
        self._next_point = point + _FALLBACK_POINTS
        return _merged(self.gather(self._take()))


def _merged(proposals: list[list[Any]]) -> list[Decision]:
    """In process order, and once each, however many processes proposed it."""
    unique = {json.dumps(pair): pair for pair in itertools.chain.from_iterable(proposals)}
    return [(topic, value) for topic, value in unique.values()]


def connect() -> Cluster:
    index, count = jax.process_index(), jax.process_count()
    if count == 1:
        return Cluster()
    client = private_jax.coordination_client()
    return ServiceCluster(index, count, client) if client else CollectiveCluster(index, count)
