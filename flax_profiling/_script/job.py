"""The script's job: when its run opens, with which callbacks, and what is said of it."""

import contextlib
import importlib
import os
import re
import shlex
import shutil
import time
from collections.abc import Callable
from typing import Any, cast

from flax_profiling._common.errors import BUG_ADVICE, describe
from flax_profiling._diagnosis.callback import HealthCallback
from flax_profiling._job.log import layout
from flax_profiling._metrics.goodput import GoodputCallback
from flax_profiling._metrics.metrics import MetricsCallback
from flax_profiling._profile.callback import ProfileCallback
from flax_profiling._profile.limit import Limit
from flax_profiling._run.answer import answer
from flax_profiling._run.run import Run
from flax_profiling._run.settings import checked_settings
from flax_profiling._run.watched import WatchedRun
from flax_profiling._script import imports, words
from flax_profiling._script.functions import Function
from flax_profiling._script.options import Options
from flax_profiling._script.search import Choice, Search
from flax_profiling._storage.address import in_bucket
from flax_profiling._storage.backends import open_store

# How long the script waits for the other processes to open their runs: at first, and at its end.
_JOIN_SECONDS, _LAST_JOIN_SECONDS = 1.0, 10.0
# A script has no spans to tell its plotting or its downloads from a hang.
_HANG_SECONDS = 300.0
_LISTED = _CAPTURED = 5
_JIT = re.compile(r"^jit\((.*)\)$")
_MAX_SPANS = 1000
# Fewer steps would not have shown their waste anyway.
_SEARCHABLE_STEPS = 10
# The run's threads would import these, from the script's path and perhaps across its fork.
_IMPORTED_LATE = ("google_crc32c", "tensorboardX.proto.event_pb2", "tensorboardX.summary")


class ScriptJob:
    def __init__(self, options: Options, now: Callable[[], float]) -> None:
        self._options = options
        self._now = now
        self._run: WatchedRun | None = None
        self._profiler: ProfileCallback | None = None
        self._may_trace = True
        # Of a call that is under way. If its compile opens the run, it has been traced since then.
        self.call_began: float | None = None

    def open(self, *, trains_here: bool = False, patiently: bool = False) -> bool:
        """Whether the run is open. Only for when the script has started JAX's backend."""
        if (run := self._open_run) is not None:
            if not trains_here or run.loop.on_thread():
                return True
            # The detectors watch the thread that opened the run, and training is on another.
            if run.info.process_count > 1:
                raise RuntimeError("On several processes, the main thread must do the training")
            self.discard()
        began = self._now()
        patience = _LAST_JOIN_SECONDS if patiently else 0.0 if self._run else _JOIN_SECONDS
        if (run := self._run) is None:
            with imports.apart():
                run = self._run = self._new_run()
        run.open(patience)
        if not run.is_open:
            return False
        if self.call_began is not None:
            run.add_span("compile", self.call_began, began)
        run.add_span("profiler", began, self._now())
        if self._options.name not in (None, run.info.name) and run.info.process_index == 0:
            words.say(f"There is a job {self._options.name} already, so this is {run.info.name}.")
        return True

    def start(self, choice: Choice, steps: list[Any], is_over: bool) -> WatchedRun:
        run = self._run
        assert run is not None
        functions = list(dict.fromkeys(choice[:2]))
        if not is_over:
            wanted = self._options.profile_steps
            first = len(steps) if self._may_trace and wanted != 0 else None
            self._profiler = ProfileCallback(skip_first=first, num_steps=wanted or _CAPTURED)
            if wanted is None:
                self._profiler._limit = Limit([each.program for each in functions])
            run.add_callback(self._profiler)
        repeats = choice.first.calls > choice.last.calls + 1
        run.record(
            "step_function",
            functions=list(map(str, functions)),
            reason=choice.reason,
            programs=[_JIT.sub(r"\1", each.program) for each in functions if each.program],
            uncounted=[f"{choice.first} is called several times a step."] * repeats,
        )
        run.start(steps)
        if run.info.process_index == 0:
            what = " with ".join(map(str, functions))
            words.say(f"The step is {what}: {choice.reason}. The job is {run.info.directory}.")
        if is_over and len(steps) >= _SEARCHABLE_STEPS:
            run.report_finding(
                "late_step",
                "The step was known only when the script had ended, too late to look for "
                "recompiles or other waste.",
                advice=f"Run it again with --step-function {choice.first.line}.",
            )
        return run

    def give_up_traces(self) -> None:
        """Two traces cannot be recorded at once, and the script's own comes first."""
        if self._may_trace and (self._run is None or self._run.is_open):
            words.say("The script records a trace of its own, so no capture is scheduled.")
        self._may_trace = False
        if self._run and self._profiler:
            self._profiler.on_run_end(cast(Run, self._run), None)

    def note_no_step(self, called: list[Function], search: Search) -> None:
        wanted = self._options.step_function
        message = "No training step was found."
        advice = (
            "If one scan does all the training, scan over a part of it and call that in a Python "
            "loop. If a function is the step, name it with --step-function."
        )
        if wanted is not None:
            message = f"The script called no jitted function named {wanted!r}."
            advice = "Give --step-function a function's name, or the file.py:LINE that jits it."
        times = {function: search.times_of(function) for function in called}
        spent = [(sum(done - began for began, done in times[f]), f) for f in called]
        longest = sorted(spent, key=lambda pair: -pair[0])
        listed = [
            f"{function} {'once' if function.calls == 1 else f'{function.calls:,} times'}, in "
            f"{seconds:.2f} s with compiling"
            for seconds, function in longest[:_LISTED]
        ]
        if listed:
            message += f" It called {'; '.join(listed)}."
        elif wanted is None:
            message += " It called nothing that it had jitted or differentiated, in this process."
            advice = "Child processes are not observed, so start the one that trains this way."
        if self._run and self.open(patiently=True):
            self._run.start([])
            # Or a scan that does all the training would count as start-up.
            for began, done in times[longest[0][1]][:_MAX_SPANS] if longest else ():
                self._run.add_span("other_programs", began, done)
            self._run.report_finding("no_step", message, advice=advice, key="")
        else:
            words.say(f"{message} {advice}")

    def close(self, error: BaseException | None) -> None:
        if self._run is None:
            return
        if (run := self._end(error)) is None:
            words.say("Not every process began to use JAX under this command, so there is no job.")
        elif run.info.process_index == 0:
            words.write(answer(open_store(run.info.directory)))
            words.say(f"For the report: flax-profiling report {shlex.quote(run.info.directory)}")

    def abandon(self, error: Exception) -> None:
        if run := self._open_run:
            message = f"Observing ended here, and the script went on: {describe(error)}."
            run.report_finding("internal_error", message, advice=BUG_ADVICE)
            self.close(None)
        else:
            self._end(None)

    def discard(self) -> None:
        """Ends a run that has no steps, and removes what it has stored."""
        if (run := self._end(None)) and not in_bucket(folder := run.info.directory):
            # The folder is this run's own: it never joins a job that exists.
            shutil.rmtree(os.path.join(folder, run.info.run_name), ignore_errors=True)
            with contextlib.suppress(OSError):
                if all(layout.process_index(name) is None for name in os.listdir(folder)):
                    shutil.rmtree(folder)
                    os.rmdir(os.path.dirname(folder))

    @property
    def _open_run(self) -> WatchedRun | None:
        return self._run if self._run and self._run.is_open else None

    def _end(self, error: BaseException | None) -> WatchedRun | None:
        """Ends the run and lets go of it. One that never opened is not returned."""
        run, opened, self._run = self._run, self._open_run, None
        if run:
            run.end(error)
        return opened

    def _new_run(self) -> WatchedRun:
        options = self._options
        for module in _IMPORTED_LATE:
            with contextlib.suppress(Exception):  # The sink will report it.
                importlib.import_module(module)
        open_store(options.output_dir)  # For a bucket, this imports the client.
        stem = os.path.basename(options.target.rstrip("/")).removesuffix(".py")[:40]
        stem = stem if stem.isprintable() and stem.strip(".") and "\\" not in stem else "run"
        name = options.name or f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        callbacks = [
            MetricsCallback(),
            _GoodputOnStandardError(),
            HealthCallback(hang_timeout_seconds=_HANG_SECONDS, stop_on_nonfinite=()),
        ]
        settings = checked_settings(name, options.output_dir, options.name or stem, config=None)
        return WatchedRun(settings, callbacks, self._now)


class _GoodputOnStandardError(GoodputCallback):
    def _print(self, table: str) -> None:
        words.write(table)
