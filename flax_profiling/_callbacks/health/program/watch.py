"""Reads the step's program after each compile, on a thread of its own, and reports on it."""

import statistics
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from flax_profiling._callbacks.health import source
from flax_profiling._callbacks.health.finding import Finding
from flax_profiling._callbacks.health.host.burst import prompt_switches
from flax_profiling._callbacks.health.program import executables, wastes
from flax_profiling._callbacks.health.program.callback_cost import CallbackCost
from flax_profiling._callbacks.health.program.executables import Results
from flax_profiling._callbacks.health.program.facts import Program
from flax_profiling._callbacks.health.program.step import StepPrograms
from flax_profiling._common.errors import describe, logger
from flax_profiling._common.signals import ignoring_errors
from flax_profiling._common.worker import spawn
from flax_profiling._engine.callback import Builtin, Step
from flax_profiling._engine.run import Run
from flax_profiling._log.events import Program as Summary
from flax_profiling._log.layout import Event

# A loop that compiles in every step has a finding for that, and gains nothing from more reading.
_MAX_READS = 10
_TIMED_STEPS = 5
_NO_RESULTS = Results(Counter(), Counter(), [])
_SAMPLED_SECONDS = 1.0
_FINISH_SECONDS = 20.0
# The last save may be waiting behind the reader.
_PREEMPTED_FINISH_SECONDS = 0.5


class ProgramWatch(Builtin):
    def __init__(self, run: Run) -> None:
        self._run = run
        self.summary: Summary | None = None
        # From the training thread, in the first step.
        self._step: StepPrograms | None = None
        self._results: Results | None = None
        self._updates = 1
        # From the events.
        self._compiled: dict[str, None] = {}
        self._doubts: list[str] = []
        self._runs_eager_ops = False
        self._has_compiled = False
        self._due = False
        self._has_stepped = False
        self._timings: deque[tuple[float, float]] = deque(maxlen=200)
        self._captures: list[Mapping[str, Any]] = []

        self._lock = threading.Lock()
        self._reader: threading.Thread | None = None
        self._reads = 0
        self._ending = threading.Event()
        self._reported: set[tuple[str, str]] = set()

    def on_step_begin(self, run: Run, step: Step) -> None:
        if self._step is None:
            self._updates = step.updates
            self._step = StepPrograms(source.users_lines(sys._getframe()), self._doubts)

    def on_step_end(self, run: Run, step: Step) -> None:
        if self._results is None:
            results = _NO_RESULTS
            with ignoring_errors():  # A state that is no pytree, or a part of it that was donated.
                results = executables.describe_results(step.state, step.metrics)
            self._results = results

    def observe(self, run: Run, events: Sequence[Event]) -> None:
        with self._lock:
            for event in events:
                self._add(event)
            if not self._ending.is_set() and not (self._reader and self._reader.is_alive()):
                self._start_reading()
            if self._captures and not (self._reader and self._reader.is_alive()):
                self._judge_captures()

    def on_run_end(self, run: Run, error: BaseException | None) -> None:
        """Reads what is left. A first step that ran out of memory was compiled, and never ended."""
        self._ending.set()
        is_preempted = run.stop_reason == "preempted"
        deadline = time.monotonic() + (
            _PREEMPTED_FINISH_SECONDS if is_preempted else _FINISH_SECONDS
        )
        for last in (False, True):
            if self._reader:
                self._reader.join(max(0.0, deadline - time.monotonic()))
                if last or self._reader.is_alive():
                    return
            with self._lock:
                self._due = not last and (self._due or bool(self._compiled))
                self._start_reading()

    def _add(self, event: Event) -> None:
        if event["type"] == "step":
            if self._compiled or not self._has_stepped:
                self._due = True
            if self._has_stepped and not self._has_compiled:
                self._timings.append((event["seconds"], event["interval_seconds"]))
            self._has_stepped, self._has_compiled = True, False
        elif event["type"] == "step_function":  # `flax-profiling run` knows it only afterwards.
            self._compiled.update(dict.fromkeys(event["programs"]))
            self._doubts += event["uncounted"]
        elif event["type"] == "trace_summary" and "summary" in event:
            self._captures.append(event["summary"])
        elif event.get("stage") == "compile" and event.get("in_step") and "inside" not in event:
            self._has_compiled = True
            if event.get("eager"):
                self._runs_eager_ops = True
            elif not event["function"].startswith("flax_profiling_"):
                self._compiled[event["function"]] = None

    def _start_reading(self) -> None:
        ready = self._results is not None or self._ending.is_set()
        if self._due and ready and self._reads < _MAX_READS:
            functions, self._compiled, self._due = list(self._compiled), {}, False
            self._reads += 1
            self._reader = spawn("program", lambda: self._read(functions))

    def _read(self, functions: list[str]) -> None:
        step, results = self._step, self._results or _NO_RESULTS
        if step is None:
            return
        try:
            step.read(functions, results)
            if step.programs:
                self._publish(step.plain(self._updates))
                self._judge(step, results.state)
            elif self._reads == 1:
                logger.info("The step's compiled program was not found, so it gets no advice.")
        except Exception as error:
            self._reads = _MAX_READS
            logger.warning(
                "The compiled step cannot be read with JAX %s on this backend, so it gets no "
                "advice and no FLOPs are counted. Everything else goes on. (%s)",
                jax.__version__,
                describe(error),
            )

    def _publish(self, summary: Summary) -> None:
        if summary != self.summary:
            self.summary = summary
            self._run.record("program", **summary)

    def _judge(self, step: StepPrograms, state: Counter[int]) -> None:
        if self._run.info.process_index:
            return  # Every process runs the same program.
        alone = len(step.programs) == 1 and not self._runs_eager_ops
        self._report(wastes.not_donated(step.updater(state), state, alone))
        for program in step.programs.values():
            for finding in wastes.large_constants(program):
                self._report(finding)
        if wastes.is_replicated(step.main) and ("replicated_work", "") not in self._reported:
            self._judge_replication(step.main, state)
        calling = [program for program in step.programs.values() if program.callbacks]
        if calling and ("host_callback", "") not in self._reported:
            with prompt_switches():
                saved = self._cost_of_callbacks(calling[0].callbacks.total())
            self._report(wastes.host_callback(calling[0], saved))

    def _judge_replication(self, program: Program, state: Counter[int]) -> None:
        arrays = [argument.array for argument in program.arguments]
        returned = state or Counter(output.array.size for output in program.outputs)
        given = [array for array in arrays if array.size not in returned] or arrays
        batch = {max(given, key=lambda array: array.bytes).shape} if given else set()
        line = executables.placed_at(batch, program.callers) or program.line
        while len(self._timings) < _TIMED_STEPS and not self._ending.wait(0.1):
            pass
        self._report(wastes.replicated_work(program, line, self._device_share()))

    def _cost_of_callbacks(self, count: int) -> float:
        """Samples the threads for a second, and returns the share of time to be saved."""
        cost, first = CallbackCost(), self._run.completed_steps
        while cost.seconds < _SAMPLED_SECONDS or len(self._timings) < _TIMED_STEPS:
            if self._ending.wait(max(0.002, cost.seconds / 500)):
                break
            cost.look()
        if len(self._timings) < _TIMED_STEPS or cost.seconds < _SAMPLED_SECONDS / 2:
            return 0.0
        calls = (self._run.completed_steps - first) / self._updates
        return cost.share_saved(self._device_share(), count * calls / cost.seconds)

    def _device_share(self) -> float:
        with self._lock:
            timings = list(self._timings)
        if not timings:
            return 0.0
        seconds, intervals = map(statistics.fmean, zip(*timings, strict=True))
        return min(1.0, seconds / intervals) if intervals else 0.0

    def _judge_captures(self) -> None:
        programs = list(self._step.programs.values()) if self._step else []
        while self._captures:
            self._report(wastes.collective_bound(self._captures.pop(), programs))

    def _report(self, finding: Finding | None) -> None:
        if (
            finding
            and (key := (finding.kind, finding.details.get("key", ""))) not in self._reported
        ):
            self._reported.add(key)
            finding.report(self._run)
