"""Plays a job's history through the real `Run`, on an injected clock."""

import contextlib
from collections import Counter
from pathlib import Path
from unittest import mock

import jax

import flax_profiling as fp
from flax_profiling._run import environment

_COMPILE = "/jax/core/compile/backend_compile_duration"


class Simulation:
    """Every second that passes is booked in `truth` by the code that lets it pass."""

    def __init__(self, output_dir):
        self.directory = Path(output_dir) / "job"
        self.time = 1_700_000_000.0
        self.truth = Counter()
        self._step_seconds = {}

    def spend(self, category, seconds):
        self.time += seconds
        self.truth[category] += seconds

    def compile(self, seconds):
        jax.monitoring.record_scalar(_COMPILE, 0.0, fun_name="jit(step)")
        self.spend("compile", seconds)
        jax.monitoring.record_event_time_span(_COMPILE, 0.0, seconds, fun_name="jit(step)")

    def span(self, run, name, seconds):
        with run.span(name):
            self.spend(name, seconds)

    def step(self, run, seconds, *, wait=0, compile_seconds=0):
        next(run.batches(lambda _: [self.spend("data_wait", wait)]))
        with run.step() as step:
            if compile_seconds:
                self.compile(compile_seconds)
            self.spend("productive", seconds)
        self._step_seconds[step.number] = seconds

    @contextlib.contextmanager
    def attempt(self, start_step, *callbacks, killed=False):
        lost = sum(self._step_seconds.pop(n) for n in list(self._step_seconds) if n > start_step)
        self.truth.update(productive=-lost, lost_work=lost)
        options = {"name": "job", "output_dir": self.directory.parent, "callbacks": callbacks}
        with (
            mock.patch.object(environment, "make_clock", return_value=lambda: self.time),
            mock.patch.object(environment, "_first_run", False),
            fp.Run(start_step=start_step, **options) as run,
        ):
            yield run
        if killed:
            log = self.directory / f"job-0/events-{run.info.attempt:04d}.jsonl"
            log.write_bytes(log.read_bytes().rpartition(b'"attempt_end"')[0])

    def play(self, attempts, callbacks=()):
        """Attempts in the form of the sample timelines, whose `about` gives these durations."""
        for attempt in attempts:
            first, down = attempt["first_step"], attempt.get("killed_then_down_seconds")
            waits = {str(first): 3, **attempt.get("data_wait_before", {})}
            with self.attempt(first - 1, *callbacks, killed=down is not None) as run:
                self.spend("startup", 15)
                if "restore_seconds" in attempt:
                    self.span(run, "checkpoint_restore", attempt["restore_seconds"])
                for number in range(first, attempt["last_step"] + 1):
                    wait = waits.get(str(number), 0)
                    self.step(run, 2, wait=wait, compile_seconds=20 * (number == first))
                    if number in attempt.get("save_after", ()):
                        self.span(run, "checkpoint_save", 4)
                    if number in attempt.get("eval_after", ()):
                        self.span(run, "eval", 7)
            self.spend("downtime", down or 0)
        return self.summary()

    def summary(self):
        return fp.load_job(self.directory).summary()


def nonzero(seconds):
    return {category: value for category, value in seconds.items() if abs(value) > 1e-3}
