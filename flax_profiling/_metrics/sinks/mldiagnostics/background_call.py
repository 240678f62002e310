"""Runs calls that have no timeout of their own, so that nobody waits on them for long."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any

from flax_profiling._common.retry import retry
from flax_profiling._common.worker import in_background

CALL_SECONDS = 60.0


class BackgroundCall:
    """Tries `action` until it works, `may_pass` refuses its error, or time is up.

    `first` comes once before that, and may take as long as it needs.
    """

    def __init__(
        self,
        action: Callable[[], object],
        may_pass: Callable[[BaseException], bool],
        *,
        seconds: float = 300.0,
        first: Callable[[], object] = lambda: None,
    ) -> None:
        self.last_error: BaseException | None = None
        self._abandoned = threading.Event()

        def try_once() -> None:
            call = in_background("mldiagnostics", action)
            silence = TimeoutError(f"no answer in {CALL_SECONDS:g} s")
            error = call.exception() if _is_done(call, CALL_SECONDS) else silence
            if error is not None:
                self.last_error = error
                raise error

        def run() -> None:
            first()
            retry(
                try_once,
                first_pause=0.25,
                longest_pause=20.0,
                seconds=seconds,
                may_pass=may_pass,
                wait=self._abandoned.wait,
            )

        self.outcome = in_background("mldiagnostics", run)

    def wait(self, seconds: float) -> bool:
        return _is_done(self.outcome, seconds)

    def abandon(self) -> None:
        self._abandoned.set()


def _is_done(outcome: concurrent.futures.Future[Any], seconds: float) -> bool:
    return bool(concurrent.futures.wait([outcome], max(0.0, seconds)).done)
