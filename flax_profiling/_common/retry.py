"""The one loop that tries a failed call again, and the one that polls."""

import math
import random
import time
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


def retry(
    action: Callable[[], Result],
    *,
    first_pause: float,
    longest_pause: float,
    seconds: float = math.inf,
    may_pass: Callable[[Exception], bool] = lambda error: True,
    wait: Callable[[float], object] = time.sleep,
) -> Result:
    """Returns what `action` does, once it works. The pauses between tries double.

    Raises the last error if `may_pass`, which sees each error, refuses it, if `seconds` have
    passed, or if `wait` returns a true value, as the `wait` of an Event that is set does.
    """
    deadline = time.monotonic() + seconds
    pause = first_pause
    while True:
        try:
            return action()
        except Exception as error:
            if not may_pass(error) or time.monotonic() >= deadline:
                raise
            # Hosts that failed together would collide again. The user's seeded generator stays.
            if wait(pause * random.SystemRandom().uniform(0.5, 1.0)):
                raise
        pause = min(2 * pause, longest_pause)


def wait_until(look: Callable[[], Result], seconds: float, pause: float) -> Result:
    """The first true value that `look` gives, or its last when `seconds` have passed."""
    deadline = time.monotonic() + seconds
    while not (found := look()) and time.monotonic() < deadline:
        time.sleep(pause)
    return found
