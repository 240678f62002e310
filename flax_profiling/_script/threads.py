"""Leaves our threads out of `threading`'s lists. A script that joins them all would never end."""

import functools
import sys
import threading


def hide() -> None:
    every = threading.enumerate

    @functools.wraps(every)
    def listed() -> list[threading.Thread]:
        is_for_us = str(sys._getframe(1).f_globals.get("__name__")).startswith("flax_profiling.")
        return every() if is_for_us else scripts()

    def scripts() -> list[threading.Thread]:
        return [each for each in every() if not each.name.startswith("flax_profiling.")]

    threading.enumerate = listed
    threading.active_count = functools.wraps(threading.active_count)(lambda: len(scripts()))
