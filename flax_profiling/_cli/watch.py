"""`flax-profiling watch`, which follows a job until it finishes or is interrupted."""

import argparse
import math
import sys
import time
from collections.abc import Iterator

from flax_profiling._cli.live import State, finding_text, state_of
from flax_profiling._cli.output import say
from flax_profiling._common.errors import describe
from flax_profiling._diagnosis.answer.verdict import verdict_lines
from flax_profiling._job.follow import Follower
from flax_profiling._job.job import load_job
from flax_profiling._report.processes import Process, read_processes
from flax_profiling._storage.store import Store

_POLL_SECONDS = 1.0
_BUCKET_POLL_SECONDS = 5.0
_LINE_SECONDS = 10.0
# Each process costs a request or two, so a large job's are compared less often.
_PROCESS_SECONDS = 5.0
_PROCESSES_A_SECOND = 5


def run(options: argparse.Namespace) -> int:
    states = _follow(load_job(options.job)._store)
    if sys.stdout.isatty():
        from flax_profiling._cli.screen import show

        if show(states):
            return 0
    _print_lines(states)
    return 0


def _follow(store: Store) -> Iterator[State]:
    follower = Follower(store)
    processes: list[Process] = []
    compared, compared_at = -math.inf, None
    state = None
    while True:
        try:
            summary = follower.poll()
            runs, place = follower.runs, (summary["step"], summary["attempts"])
            due = time.monotonic() - compared > _PROCESS_SECONDS + len(runs) / _PROCESSES_A_SECOND
            if len(runs) > 1 and due and place != compared_at:
                processes = read_processes(store, runs, summary, processes)
                compared, compared_at = time.monotonic(), place
            state = state_of(follower, summary, processes)
        except (OSError, ValueError) as error:
            if state is None:
                raise
            state = state._replace(trouble=f"Cannot read the job, trying again: {describe(error)}")
        yield state
        if state.is_over:
            return
        _pause(store)


def _pause(store: Store) -> None:
    time.sleep(_BUCKET_POLL_SECONDS if store.remote else _POLL_SECONDS)


def _print_lines(states: Iterator[State]) -> None:
    seen: set[str] = set()
    phase, step, printed = None, None, -math.inf
    for state in states:
        summary = state.summary
        changed = phase != (phase := (summary["status"], summary["attempts"], state.trouble))
        due = time.monotonic() - printed >= _LINE_SECONDS
        if changed or (due and (step != summary["step"] or state.silence)):
            parts = (state.title, state.progress, state.loss_text, state.pace, state.time_shares)
            say("  ".join(filter(None, (*parts, state.slowest, state.silence))))
            step, printed = summary["step"], time.monotonic()
        for finding in reversed(state.findings):
            identity = repr([finding.get(key) for key in ("attempt", "process", "kind", "time")])
            if (identity := identity + finding["message"]) not in seen:
                seen.add(identity)
                say(finding_text(finding, summary))
        if changed and summary["status"] != "running" and not state.trouble:
            for line in verdict_lines(summary):
                say(line)
        if changed and state.notice:
            say(state.notice)
        sys.stdout.flush()
