"""Summarises each capture in a child process, and stores the result with the job."""

from concurrent import futures
from pathlib import Path
from typing import Any, cast

from flax_profiling._common.errors import describe
from flax_profiling._common.worker import in_background
from flax_profiling._job.log import events
from flax_profiling._profile.schedule import Window
from flax_profiling._profile.tracers.base import handling_a_trace
from flax_profiling._run.run import Run, internals_of

_BASE_SECONDS = 60.0
_SECONDS_PER_BYTE = 3 / 2**20


class Summaries:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._note = internals_of(run).note
        self._given_up = futures.Future[Any]()

    def make(
        self, name: str, window: Window, files: list[Path], wanted: bool
    ) -> dict[str, Any] | None:
        """Process 0 stores a summary. The others make one only if it is `wanted`."""
        traces = [file for file in files if file.name.endswith(".xplane.pb")]
        stores = self._run.info.process_index == 0
        if not traces or not (stores or wanted):
            return None
        outcome = self._wait_for(traces)
        if stores:
            self._note(
                cast(events.TraceSummary, {"type": "trace_summary", "name": name, **outcome})
            )
        problem = outcome.get("summary_error", "")
        # A step that runs nothing on a device has no ops to list, and that is no fault.
        if problem and "holds no XLA ops" not in problem:
            self._run.report_finding(
                "not_summarised",
                f"The capture of steps {window.first}-{window.last} is kept, with no summary.",
                advice=problem,
                key="",
                step=window.first,
            )
        return outcome.get("summary")

    def give_up(self) -> None:
        if not self._given_up.done():
            self._given_up.set_result(None)

    def _wait_for(self, traces: list[Path]) -> dict[str, Any]:
        if not self._given_up.done():
            work = in_background("summary", lambda: _summarize(traces))
            futures.wait([work, self._given_up], return_when=futures.FIRST_COMPLETED)
            if work.done():
                return work.result()
        return {"summary_error": "The run ended first. Run `flax-profiling trace` on the job."}


@handling_a_trace()
def _summarize(traces: list[Path]) -> dict[str, Any]:
    from flax_profiling._profile.trace import TraceError, summarize_in_subprocess

    try:
        seconds = _BASE_SECONDS + _SECONDS_PER_BYTE * sum(path.stat().st_size for path in traces)
        return {"summary": summarize_in_subprocess(traces, timeout_seconds=seconds)}
    except Exception as error:
        return {"summary_error": str(error) if isinstance(error, TraceError) else describe(error)}
