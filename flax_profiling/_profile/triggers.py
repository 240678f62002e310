"""Captures that were not planned: on request, and when steps become slow.

Process 0 decides, and the cluster brings the decision to every process at one step.
"""

import math
from collections.abc import Callable, Sequence

from flax_profiling._common.errors import describe
from flax_profiling._common.worker import spawn
from flax_profiling._diagnosis.live import TIMING_RULES, Diagnosis
from flax_profiling._job.log import events, layout, requests
from flax_profiling._job.log.layout import Event
from flax_profiling._job.log.reader import read_records
from flax_profiling._profile.windows import Windows
from flax_profiling._run.callback import Builtin
from flax_profiling._run.run import Run, internals_of
from flax_profiling._storage.store import Store

COOLDOWN_SECONDS = 600.0
MAX_ANOMALY_CAPTURES = 3
LOCAL_POLL_SECONDS = 1.0
BUCKET_POLL_SECONDS = 5.0
# A store that fails this many times in a row is worth a finding.
_POLL_FAILURES = 12

# Gets the number of steps, the trigger, and whether every process is to capture.
Ask = Callable[[int, str, bool], None]


def connect_triggers(run: Run, windows: Windows, num_steps: int, on_anomaly: bool) -> None:
    engine = internals_of(run)
    earlier = sum(topic.startswith("capture") for topic in engine.on_decision)
    topic = f"capture {earlier}"
    engine.on_decision[topic] = lambda request: windows.ask(*request[:3])

    def ask(steps: int, trigger: str, all_processes: bool) -> None:
        # The time keeps two equal requests from being taken for one.
        engine.cluster.propose(topic, [steps, trigger, all_processes, run.now()])

    windows.propose = ask

    def detect_slow_steps() -> None:
        if not engine.has_diagnosis:
            run.add_callback(Diagnosis(run, TIMING_RULES))

    if on_anomaly:
        engine.on_start.append(detect_slow_steps)
    if run.info.process_index != 0:
        return
    store = engine.workspace.store
    # With several profilers in a run, one request must still make one capture.
    if not earlier:
        run.add_callback(_Requests(run, store, ask))
        engine.emit(events.Signal(type="profiler_ready"))
    if on_anomaly:
        run.add_callback(_AnomalyTrigger(run, store, ask, num_steps))


class _Requests(Builtin):
    def __init__(self, run: Run, store: Store, ask: Ask) -> None:
        self._run = run
        self._store = store
        self._ask = ask
        self._seen: set[str] = set()
        self._failures = 0
        seconds = BUCKET_POLL_SECONDS if store.remote else LOCAL_POLL_SECONDS
        internals_of(run).folder.add(self._poll, seconds)

    def on_run_end(self, run: Run, error: BaseException | None) -> None:
        internals_of(run).folder.remove(self._poll)

    def _poll(self) -> None:
        run, store = self._run, self._store
        if run.stop_reason not in (None, "data_exhausted"):
            return
        try:
            for path in requests.request_paths(store, run.info.attempt):
                if path not in self._seen:
                    self._take(path, b"".join(store.chunks(path)))
            self._failures = 0
        except OSError as error:
            self._failures += 1
            if self._failures == _POLL_FAILURES:
                message = f"Requests for a capture cannot be read: {describe(error)}."
                run.report_finding(
                    "request_failed", message, advice="They are still looked for.", key=""
                )

    def _take(self, path: str, data: bytes) -> None:
        self._seen.add(path)
        try:
            num_steps, all_processes = requests.parse_request(data)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            message = f"{path} is not a request for a capture: {describe(error)}."
            advice = "Ask with `flax-profiling capture`."
            self._run.report_finding("request_failed", message, advice=advice, key="damaged")
        else:
            self._ask(num_steps, "request", all_processes)


class _AnomalyTrigger(Builtin):
    def __init__(self, run: Run, store: Store, ask: Ask, num_steps: int) -> None:
        self._run = run
        self._store = store
        self._ask = ask
        self._num_steps = num_steps
        self._made = 0
        self._last = -math.inf

    def observe(self, run: Run, events: Sequence[Event]) -> None:
        cooled = run.now() - self._last > COOLDOWN_SECONDS
        if cooled and any(event["type"] == "anomaly" for event in events):
            self._last = run.now()
            spawn("anomaly", self._ask_within_cap)

    def _ask_within_cap(self) -> None:
        try:
            if self._made + self._made_by_earlier_attempts() < MAX_ANOMALY_CAPTURES:
                self._made += 1
                self._ask(self._num_steps, "anomaly", False)
        except OSError as error:
            message = f"Slow steps were not captured, as the job cannot be read: {describe(error)}."
            advice = "Later ones are still tried."
            self._run.report_finding("capture_failed", message, advice=advice, key="")

    def _made_by_earlier_attempts(self) -> int:
        info, store = self._run.info, self._store
        paths = (layout.stream_path(info.run_name, "notes", n) for n in range(1, info.attempt))
        notes = (note for path in paths for note in read_records(store, path))
        return sum(note["type"] == "capture" and note.get("trigger") == "anomaly" for note in notes)
