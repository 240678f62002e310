"""Carries each process's digest to process 0."""

from collections import deque
from collections.abc import Callable, Iterable

from flax_profiling._common.worker import Ticker
from flax_profiling._diagnosis.finding import Finding
from flax_profiling._diagnosis.judge import Judge
from flax_profiling._diagnosis.merger import Digest, Merger
from flax_profiling._diagnosis.rules.straggler import recent_steps
from flax_profiling._diagnosis.steps import Timed
from flax_profiling._run.run import Run

_MIN_INTERVAL_SECONDS = 0.5
_REQUESTS_PER_SECOND = 100
# With a thousand processes, one reading of all digests stays near 2 MB at worst.
_MAX_FINDINGS = 12
_MAX_RECENT_STEPS = 256
_FLUSH_SECONDS = 5.0


class Peers:
    def __init__(self, run: Run, judge: Judge, report: Callable[[Iterable[Finding]], None]) -> None:
        self._judge = judge
        judge.arbiter.pass_on = self._add
        self._latest = deque[Timed](maxlen=_MAX_RECENT_STEPS)
        self._run = run
        self._report = report
        count = run.info.process_count
        interval = max(_MIN_INTERVAL_SECONDS, count / _REQUESTS_PER_SECOND)
        self._merger = None if run.info.process_index else Merger(count, 10 + 4 * interval)
        self._findings: deque[Finding] = deque(maxlen=_MAX_FINDINGS)
        self._finding_count = 0
        self._digest = self._sent = Digest(-1, None, (), (), 0)
        self._closing = False
        self._ticker = Ticker("health", interval, self._exchange)

    def _add(self, finding: Finding) -> None:
        self._findings.append(finding)
        self._finding_count += 1

    def update(self, steps: Iterable[Timed], final: bool = False) -> None:
        judge = self._judge
        self._latest += (step for step in steps if not step.is_excused)
        if not self._digest.final:
            excused = [tuple(pair) for pair in judge.steps.excused]
            waiting = filter(None, (judge.context.undecided_from, judge.arbiter.held_from))
            decided = min([judge.context.step, *(step - 1 for step in waiting)])
            recent, findings = recent_steps(self._latest), list(self._findings)
            self._digest = Digest(decided, recent, excused, findings, self._finding_count, final)

    def flush(self) -> None:
        self._ticker.flush(_FLUSH_SECONDS)

    def close(self) -> None:
        # After a clean end, the processes have met since each sent its last digest.
        self._closing = True
        self._ticker.stop(_FLUSH_SECONDS)

    def _exchange(self) -> None:
        digest, closing, run = self._digest, self._closing, self._run
        digests = {run.info.process_index: digest}
        try:
            if run.info.process_index == 0 or digest is not self._sent:
                shared = run.share("health", digest)
                digests |= {index: Digest.from_json(found) for index, found in shared.items()}
                self._sent = digest
        except ConnectionError as error:
            if not digest.final:  # By then, process 0 may have failed and left.
                run.report_finding(
                    "coordination_failed",
                    f"The processes cannot share their step times: {error}.",
                    advice="Until they can, only the slow steps of process 0 are reported.",
                    key="health",
                )
        if self._merger is not None:
            self._report(self._merger.merge(digests, run.now(), closing))
