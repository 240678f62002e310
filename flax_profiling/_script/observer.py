"""Turns the calls of a script's jitted functions into the steps of a run.

Every method is called from inside the script's own calls, so none lets a fault of ours through.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from flax_profiling._jax.names import COMPILE, RESTORE_BEGINS, SAVE_BEGINS
from flax_profiling._run import environment
from flax_profiling._script import imports, signals, words
from flax_profiling._script.functions import Function, Functions, flags_of
from flax_profiling._script.job import ScriptJob
from flax_profiling._script.options import Options
from flax_profiling._script.search import Choice, Search
from flax_profiling._script.stepper import Stepper

# With any of these the script has started the backend itself.
_STARTS = (COMPILE, RESTORE_BEGINS, SAVE_BEGINS)

# A call's function and flags, the thread's counts before it, and when it began, if it is followed.
Began = tuple[Function, tuple[Any, ...], int, int, int, float | None]


class _Counts(threading.local):
    depth = 0
    gradients = 0
    compiles = 0
    compiled = ""


class Observer:
    def __init__(self, options: Options) -> None:
        self._wanted = options.step_function
        self._now = environment.make_clock()
        self._counts = _Counts()
        self._functions = Functions()
        self._job = ScriptJob(options, self._now)
        self._lock = threading.RLock()
        self._search: Search | None = Search(self._wanted, self._now)
        self._choice: Choice | None = None
        self._stepper: Stepper | None = None
        self._is_on = True
        environment.before_first_run(self._make_way)

    def switch_off(self) -> None:
        self._is_on = False

    def function(self, fun: Any, caller: FrameType, is_gradient: bool) -> Function | None:
        if self._is_on:
            with self._guarded():
                if is_gradient and self._search:
                    self._search.expects_gradient = True
                return self._functions.find(fun, caller, is_gradient)
        return None

    def note_gradient(self) -> None:
        self._counts.gradients += 1
        self._functions.note_gradient(sys._getframe(1))

    def hear(self, event: str, *_: Any, **details: Any) -> None:
        """For JAX's monitoring events."""
        if event == COMPILE:
            self._counts.compiles += 1
            self._counts.compiled = str(details.get("fun_name", ""))
        is_main = threading.current_thread() is threading.main_thread()
        if event in _STARTS and self._is_on and self._search and is_main:
            with self._guarded(), self._lock:
                self._job.open()

    def give_up_traces(self) -> None:
        if self._is_on:
            with self._guarded():
                self._job.give_up_traces()

    @contextlib.contextmanager
    def tracing(self, function: Function, flags: tuple[Any, ...]) -> Iterator[None]:
        counts = self._counts
        depth, gradients = counts.depth, counts.gradients
        compiles = counts.compiles
        counts.depth += 1
        try:
            yield
        finally:
            counts.depth = depth
            if counts.gradients != gradients:
                function.differentiates = function.variants[flags] = True
            if counts.compiles != compiles:
                function.program = counts.compiled

    def before(self, function: Function, identity: int, args: Any, kwargs: Any) -> Began:
        counts, began, flags = self._counts, None, flags_of(identity, args, kwargs)
        depth = counts.depth
        if not depth and self._is_on:
            try:
                if self._stepper is None:
                    began = self._look(function, (args, kwargs))
                if self._stepper is not None and self._stepper.before(function, flags):
                    began = 0.0
            except Exception as error:
                self._fault(error)
        counts.depth = depth + 1
        return function, flags, depth, counts.gradients, counts.compiles, began

    def after(self, call: Began, result: Any) -> None:
        function, flags, depth, gradients, compiles, began = call
        counts = self._counts
        counts.depth = depth
        if counts.gradients != gradients and not function.is_gradient:
            function.differentiates = function.variants[flags] = True
        if counts.compiles != compiles and not (depth or function.is_gradient):
            self._functions.note_compile(function, flags)
            function.program = counts.compiled
        if not function.differentiates:
            function.differentiates = function.variants.get(flags, False)
        if depth or function.is_gradient:
            # JAX does not trace a function again for each of its callers.
            counts.gradients += function.differentiates
            if function.differentiates and self._search:
                self._functions.note_gradient(sys._getframe(1))
        if began is not None and self._is_on:
            try:
                if self._stepper is not None:
                    self._stepper.after(function, flags, result)
                else:
                    with self._lock:
                        self._job.call_began = None
                        if self._search is not None:
                            self._search.after(function, function.trains(flags), result, began)
            except Exception as error:
                self._fault(error)

    def failed(self, call: Began) -> None:
        self._counts.depth, self._job.call_began = call[2], None
        if call[-1] is not None and self._is_on and self._stepper is not None:
            with self._guarded():
                self._stepper.cancel()

    def end(self, error: BaseException | None) -> None:
        """The script has ended, with `error` if it failed. Only the first call counts."""
        was_on, self._is_on = self._is_on, False
        if not was_on:
            return
        with self._guarded(), self._lock, imports.apart():
            search = self._search
            self._choice = self._choice or (search.best() if search else None)
            if search and self._choice and self._job.open(patiently=True):
                self._start(search, self._choice, is_over=True)
            elif search and error is None:
                self._job.note_no_step(self._functions.called(), search)
            elif search and not self._choice:
                words.say("No step was recorded, since the script failed before one was found.")
            if self._stepper:
                self._stepper.tell_of_others(self._functions.called())
            self._job.close(error)

    def _look(self, function: Function, arguments: Any) -> float | None:
        """Returns the time at which the call begins, unless the step is known by now."""
        with self._lock:
            search = self._search
            if search is None:
                return None
            self._job.call_began = None
            choice = search.before(function, arguments)
            self._choice = self._choice or choice
            # The job is opened on the thread that trains, which this call shows.
            if self._choice and function is self._choice.first and self._job.open(trains_here=True):
                self._start(search, self._choice, is_over=False)
                return None
            self._job.call_began = self._now()
            return self._job.call_began

    def _start(self, search: Search, choice: Choice, is_over: bool) -> None:
        run = self._job.start(choice, search.steps(choice, is_over), is_over)
        self._stepper = Stepper(run, choice, self._wanted)
        self._search = None
        search.close()

    def _make_way(self) -> None:
        if self._is_on:
            with self._guarded():
                words.say("The script opens a Run of its own, and is left to it.")
                if self._stepper is not None:
                    self.end(None)
                self._is_on = False
                self._job.discard()
        words.release_logger()
        signals.switch_off()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fault(error)

    def _fault(self, error: Exception) -> None:
        self._is_on = False
        words.say_fault(error)
        with contextlib.suppress(Exception):
            self._job.abandon(error)
