"""Attaches an observer to the script once it has imported JAX, and ends it with the script."""

import os
import sys
from collections.abc import Callable

from flax_profiling._script import imports, signals, threads, words
from flax_profiling._script.options import Options


class Attachment:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._process = os.getpid()
        self._end: Callable[[BaseException | None], None] = lambda _: words.say(
            "The script did not import JAX, so there is nothing to report."
        )
        words.take_logger()
        signals.install()
        threads.hide()

    def on_import(self) -> None:
        if "flax_profiling._run" not in sys.modules:
            self.observe()
        else:  # It is this library that imports JAX, for the script.
            words.say("The script uses flax_profiling itself, and is left to it.")
            words.release_logger()
            signals.switch_off()
            self._end = lambda _: None

    def observe(self) -> None:
        self._end = lambda _: None
        try:
            with imports.apart():
                from flax_profiling._script.observer import Observer
                from flax_profiling._script.patches import install

            observer = Observer(self._options)
            install(observer)
            self._end = observer.end
        except Exception as error:
            words.say_fault(error)

    def end(self, error: BaseException | None) -> None:
        signals.switch_off()
        if os.getpid() == self._process:
            with signals.timers_paused():
                self._end(error)
