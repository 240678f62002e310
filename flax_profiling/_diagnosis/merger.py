"""Merges the findings of all processes, so that one fault is reported once and where it began."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from flax_profiling._diagnosis.finding import Finding
from flax_profiling._diagnosis.holdups import HOST_CAUSES
from flax_profiling._diagnosis.rules.straggler import RecentSteps, Stragglers
from flax_profiling._diagnosis.steps import PHASES

# Comparisons that a lasting problem waits for, which is enough to name a straggler behind it.
_ROUNDS = 2


class Digest(NamedTuple):
    """What a process tells process 0. Each replaces the one before."""

    # No further slow step up to this one will be found.
    decided: int
    recent: RecentSteps | None
    excused: Sequence[Sequence[int]]
    # The latest findings, and how many there have been in all.
    findings: Sequence[Finding]
    finding_count: int
    final: bool = False

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Self:
        decided, recent, excused, findings, count, final = fields
        findings = [Finding(*finding) for finding in findings]
        return cls(decided, recent and RecentSteps(*recent), excused, findings, count, final)


class _Held(NamedTuple):
    finding: Finding
    time: float
    round: int


class Merger:
    def __init__(self, process_count: int, patience_seconds: float) -> None:
        """After `patience_seconds` it goes on without the processes that have not been heard."""
        self._count = process_count
        self._patience = patience_seconds
        self._stragglers = Stragglers()
        self._taken: dict[int, int] = {}
        self._held: list[_Held] = []
        self._compared: dict[int, int] = {}
        self._compared_at: float | None = None
        self._round = 0
        self._straggled_until = -1
        self._reported: list[Finding] = []

    def merge(
        self, digests: Mapping[int, Digest], now: float, final: bool = False
    ) -> list[Finding]:
        for process, digest in digests.items():
            new = digest.finding_count - self._taken.get(process, 0)
            self._taken[process] = digest.finding_count
            for finding in digest.findings[-new:] if new > 0 else ():
                self._held.append(_Held(finding._replace(process=process), now, self._round))
        findings = self._compare(digests, now, final)
        decided = min((d.decided for d in digests.values() if not d.final), default=float("inf"))
        if len(digests) < self._count:
            decided = -1

        def is_due(held: _Held) -> bool:
            if final or now - held.time > self._patience:
                return True
            if held.finding.kind == "slow_step":
                return decided > held.finding.step
            return self._round >= held.round + _ROUNDS

        due = [held.finding for held in self._held if is_due(held)]
        self._held = [held for held in self._held if not is_due(held)]
        causes = sorted((finding for finding in due if not finding.ongoing), key=_causes_first)
        for finding in causes:
            if not self._is_echo(finding, digests):
                self._reported = [*self._reported[-63:], finding]
                findings.append(finding)
        return findings + [finding for finding in due if finding.ongoing]

    def _compare(self, digests: Mapping[int, Digest], now: float, final: bool) -> list[Finding]:
        recents = {process: d.recent for process, d in digests.items() if d.recent}
        fresh = {p for p, recent in recents.items() if recent.first > self._compared.get(p, -1)}
        ended = {process for process, digest in digests.items() if digest.final}
        if self._compared_at is None or not fresh:
            self._compared_at = now
        everyone = len(fresh | ended) == self._count
        if not (final or (fresh and (everyone or now - self._compared_at > self._patience))):
            return []
        self._compared.update((process, recents[process].last) for process in fresh)
        self._compared_at = now
        self._round += 1
        heard = {p: recent for p, recent in recents.items() if final or p in fresh or p in ended}
        findings = [self._dated(finding) for finding in self._stragglers.compare(heard, final)]
        self._straggled_until = max(
            [self._straggled_until, *(finding.last_step for finding in findings)]
        )
        return findings

    def _dated(self, straggler: Finding) -> Finding:
        """A comparison gives a rough start. The process's own detectors may know step and line."""
        own = [
            finding
            for finding, _, _ in self._held
            if (finding.process, finding.phase) == (straggler.process, straggler.phase)
            and not (finding.ongoing or straggler.ongoing or finding.kind == "slow_step")
        ]
        step = min((finding.step for finding in own), default=straggler.step)
        where = next((finding.where for finding in own if finding.speedup), "")
        earlier = (straggler.step - step) * (straggler.seconds - straggler.usual)
        cost = max(0.0, straggler.cost + earlier)
        return straggler._replace(step=step, where=where, cost=cost)

    def _is_echo(self, finding: Finding, digests: Mapping[int, Digest]) -> bool:
        """Whether `finding` only shows something that is already known."""
        spike = finding.kind == "slow_step"
        if not spike and finding.step <= self._straggled_until:
            return True
        for known in self._reported:
            overlap = known.step <= finding.last_step + 1 and finding.step <= known.last_step + 1
            if (
                overlap
                and known.process != finding.process
                and (spike or known.kind != "slow_step")
            ):
                return True
        if finding.phase not in ("dispatch", "device"):
            return False
        # A peer was compiling, capturing or saving.
        ranges = (pair for digest in digests.values() for pair in digest.excused)
        middle = (finding.step + finding.last_step) // 2
        return any(first <= middle <= last for first, last in ranges)


def _causes_first(finding: Finding) -> tuple[int, bool, int]:
    return PHASES.index(finding.phase), finding.where not in HOST_CAUSES, finding.process
