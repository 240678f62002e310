"""`flax-profiling capture`."""

import argparse
import shlex

from flax_profiling._cli.output import say
from flax_profiling._job.job import load_job
from flax_profiling._job.log.reader import RunLog
from flax_profiling._job.log.requests import request_capture
from flax_profiling._job.status import latest_status
from flax_profiling._job.table import counted


def run(options: argparse.Namespace) -> int:
    log, _ = load_job(options.job)._open()
    url = log.store.url
    if (status := latest_status(log).status) != "running":
        raise ValueError(f"{url} is not running (its status is {status}), so it cannot capture.")
    _check_profiler(log)
    request_capture(log.store, options.steps, options.all_processes)
    who = "every process" if options.all_processes else "process 0"
    say(f"Asked {who} for a capture of {counted(options.steps, 'step')}.")
    say(f"Once those have run, read it with: flax-profiling trace {shlex.quote(url)}")
    return 0


def _check_profiler(log: RunLog) -> None:
    for event in log.records("events", log.attempts[-1]):
        if event["type"] == "profiler_ready":
            return
        if event["type"] == "step":
            raise ValueError(
                f"{log.store.url} has no ProfileCallback, so it cannot capture. "
                "Restart it with ProfileCallback(skip_first=None), which waits for requests."
            )
    raise ValueError(f"{log.store.url} is still starting. Ask again after its first step.")
