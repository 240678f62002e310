"""Takes a stopped trace to the job folder, its summary and the reporters, in the background."""

import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from flax_profiling._common.errors import BUG_ADVICE, describe
from flax_profiling._common.worker import in_background, spawn
from flax_profiling._job.log import events, layout
from flax_profiling._profile.schedule import Window
from flax_profiling._profile.tracers.base import Save, Saved, handling_a_trace
from flax_profiling._run import environment
from flax_profiling._run.run import Run, internals_of

_UPLOAD_SECONDS = 600.0

_BASE_SECONDS = 60.0
_SECONDS_PER_BYTE = 3 / 2**20


@dataclass(frozen=True)
class Capture:
    """A finished profiler window of one process, as reporters get it.

    Attributes:
        first_step: The first step in the trace.
        last_step: The last step in the trace.
        trigger: "schedule", "anomaly" or "request".
        files: The addresses of the trace's files.
        summary: The trace summary of this process's file, or None if there is none.
    """

    first_step: int
    last_step: int
    trigger: str
    files: tuple[str, ...]
    summary: Mapping[str, Any] | None = field(default=None, repr=False)


Reporter = Callable[[Capture], object]
# Gets the window, what went wrong with it, and what to try.
Fail = Callable[[Window, str, str], None]
# When a capture began and ended.
Times = tuple[float, float]


class Delivery:
    """Each trace is written at once, to free its memory. The slow work then waits its turn."""

    def __init__(self, run: Run, reporters: Sequence[Reporter], fail: Fail) -> None:
        self._run = run
        self._workspace = internals_of(run).workspace
        self._note = internals_of(run).note
        self._reporters = reporters
        self._fail = fail
        self._given_up = futures.Future[Any]()
        self._unfinished: dict[str, Window] = {}
        self._thread: threading.Thread | None = None

    def submit(self, name: str, window: Window, times: Times, save: Save) -> None:
        stored = in_background("capture", lambda: self._store(name, window, times, save))
        earlier = self._thread

        def finish() -> None:
            if earlier:
                earlier.join()
            try:
                if files := stored.result():
                    self._report(name, window, files)
                del self._unfinished[name]
            except Exception as error:
                message = f"Delivering a capture failed, and training goes on: {describe(error)}."
                self._run.report_finding("internal_error", message, advice=BUG_ADVICE)

        self._unfinished[name] = window
        self._thread = spawn("reporters", finish)

    def close(self) -> None:
        if self._thread is None:
            return
        # Reporters still get a capture whose summary would miss the deadline.
        self._thread.join(environment.shutdown_seconds() / 2)
        if not self._given_up.done():
            self._given_up.set_result(None)
        self._thread.join(environment.shutdown_seconds() / 2)
        for name, window in self._unfinished.copy().items():
            folder = self._workspace.local / layout.CAPTURES / name
            self._undelivered(window, "was not delivered before the shutdown deadline", folder)

    def _store(self, name: str, window: Window, times: Times, save: Save) -> list[Path]:
        workspace = self._workspace
        try:
            saved = self._save(window, save, workspace.local / layout.CAPTURES / name)
        except Exception as error:
            self._fail(window, f"could not be stopped or saved: {describe(error)}", "")
            return []
        if saved.problem:
            self._fail(window, *saved.problem)
        paths = [self._in_job(file) for file in saved.files]
        if paths and all(paths):
            for path in paths:
                workspace.deliver(path)
            self._note(
                events.Capture(
                    type="capture",
                    name=name,
                    first_step=window.first,
                    last_step=window.last,
                    trigger=window.trigger,
                    files=paths,
                    began=times[0],
                    ended=times[1],
                )
            )
        return saved.files

    @handling_a_trace()
    def _save(self, window: Window, save: Save, folder: Path) -> Saved:
        run_name = self._run.info.run_name
        try:
            return save(folder, run_name)
        except OSError as error:
            spare = Path(tempfile.mkdtemp(prefix="flax_profiling-"))
            saved = save(spare, run_name)
            self._undelivered(window, f"cannot be put in the job folder: {describe(error)}", spare)
            return saved

    def _report(self, name: str, window: Window, files: list[Path]) -> None:
        summary = self._summary(name, window, files)
        if not self._reporters:
            return
        addresses = tuple(map(self._address, files))
        capture = Capture(window.first, window.last, window.trigger, addresses, summary)
        for index, reporter in enumerate(self._reporters):
            try:
                reporter(capture)
            except Exception as error:
                label = getattr(reporter, "__name__", type(reporter).__name__)
                self._run.report_finding(
                    "delivery_failed",
                    f"The reporter {label} failed: {describe(error)}.",
                    advice=f"The capture is kept at {addresses[0]}.",
                    key=f"reporter {index}",
                    step=window.first,
                )

    def _summary(self, name: str, window: Window, files: list[Path]) -> dict[str, Any] | None:
        """Process 0 stores a summary. The others make one only for their reporters."""
        traces = [file for file in files if file.name.endswith(".xplane.pb")]
        stores = self._run.info.process_index == 0
        if not traces or not (stores or self._reporters):
            return None
        outcome = self._summarize_in_time(traces)
        if stores:
            note = {"type": "trace_summary", "name": name, **outcome}
            self._note(cast(events.TraceSummary, note))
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

    def _summarize_in_time(self, traces: list[Path]) -> dict[str, Any]:
        if not self._given_up.done():
            work = in_background("summary", lambda: _summarize(traces))
            futures.wait([work, self._given_up], return_when=futures.FIRST_COMPLETED)
            if work.done():
                return work.result()
        return {"summary_error": "The run ended first. Run `flax-profiling trace` on the job."}

    def _address(self, file: Path) -> str:
        """Where the file can be read now: in the job folder, or failing that on this disk."""
        workspace, path = self._workspace, self._in_job(file)
        if path and workspace.wait_for(path, _UPLOAD_SECONDS):
            return f"{workspace.url}/{path}"
        return str(file)

    def _in_job(self, file: Path) -> str:
        local = self._workspace.local
        return file.relative_to(local).as_posix() if file.is_relative_to(local) else ""

    def _undelivered(self, window: Window, problem: str, folder: Path) -> None:
        self._run.report_finding(
            "delivery_failed",
            f"The capture of steps {window.first}-{window.last} {problem}.",
            advice=f"What was written of it is in {folder}.",
            key=f"capture {window.first}",
            step=window.first,
        )


@handling_a_trace()
def _summarize(traces: list[Path]) -> dict[str, Any]:
    from flax_profiling._profile.trace import TraceError, summarize_in_subprocess

    try:
        seconds = _BASE_SECONDS + _SECONDS_PER_BYTE * sum(path.stat().st_size for path in traces)
        return {"summary": summarize_in_subprocess(traces, timeout_seconds=seconds)}
    except Exception as error:
        return {"summary_error": str(error) if isinstance(error, TraceError) else describe(error)}
