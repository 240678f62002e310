"""Merges the signs of all processes, so that one fault is reported once and where it began."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from flax_profiling._analysis.health.samples import PHASES
from flax_profiling._analysis.health.signs import HOST_CAUSES, Sign
from flax_profiling._analysis.health.stragglers import Stragglers, Window

# Comparisons that a lasting problem waits for, which is enough to name a straggler behind it.
_ROUNDS = 2


class Digest(NamedTuple):
    """What a process tells process 0. Each replaces the one before."""

    # No further slow step up to this one will be found.
    decided: int
    window: Window | None
    excused: Sequence[Sequence[int]]
    # The latest signs, and how many there have been in all.
    signs: Sequence[Sign]
    sign_count: int
    final: bool = False

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Self:
        decided, window, excused, signs, count, final = fields
        signs = [Sign(*sign) for sign in signs]
        return cls(decided, window and Window(*window), excused, signs, count, final)


class _Held(NamedTuple):
    sign: Sign
    time: float
    round: int


class Jury:
    def __init__(self, process_count: int, patience_seconds: float) -> None:
        """After `patience_seconds` it rules without the processes that have not been heard."""
        self._count = process_count
        self._patience = patience_seconds
        self._stragglers = Stragglers()
        self._taken: dict[int, int] = {}
        self._held: list[_Held] = []
        self._compared: dict[int, int] = {}
        self._compared_at: float | None = None
        self._round = 0
        self._straggled_until = -1
        self._ruled: list[Sign] = []

    def rule(self, digests: Mapping[int, Digest], now: float, final: bool = False) -> list[Sign]:
        for process, digest in digests.items():
            new = digest.sign_count - self._taken.get(process, 0)
            self._taken[process] = digest.sign_count
            for sign in digest.signs[-new:] if new > 0 else ():
                self._held.append(_Held(sign._replace(process=process), now, self._round))
        signs = self._compare(digests, now, final)
        decided = min((d.decided for d in digests.values() if not d.final), default=float("inf"))
        if len(digests) < self._count:
            decided = -1

        def is_due(held: _Held) -> bool:
            if final or now - held.time > self._patience:
                return True
            if held.sign.kind == "slow_step":
                return decided > held.sign.step
            return self._round >= held.round + _ROUNDS

        due = [held.sign for held in self._held if is_due(held)]
        self._held = [held for held in self._held if not is_due(held)]
        causes = sorted((sign for sign in due if not sign.ongoing), key=_causes_first)
        for sign in causes:
            if not self._is_echo(sign, digests):
                self._ruled = [*self._ruled[-63:], sign]
                signs.append(sign)
        return signs + [sign for sign in due if sign.ongoing]

    def _compare(self, digests: Mapping[int, Digest], now: float, final: bool) -> list[Sign]:
        windows = {process: d.window for process, d in digests.items() if d.window}
        fresh = {p for p, window in windows.items() if window.first > self._compared.get(p, -1)}
        ended = {process for process, digest in digests.items() if digest.final}
        if self._compared_at is None or not fresh:
            self._compared_at = now
        everyone = len(fresh | ended) == self._count
        if not (final or (fresh and (everyone or now - self._compared_at > self._patience))):
            return []
        self._compared.update((process, windows[process].last) for process in fresh)
        self._compared_at = now
        self._round += 1
        heard = {p: window for p, window in windows.items() if final or p in fresh or p in ended}
        signs = [self._dated(sign) for sign in self._stragglers.compare(heard, final)]
        self._straggled_until = max([self._straggled_until, *(sign.last_step for sign in signs)])
        return signs

    def _dated(self, straggler: Sign) -> Sign:
        """Windows give only a rough start. The process's own detectors may know the step."""
        own = (
            sign.step
            for sign, _, _ in self._held
            if (sign.process, sign.phase) == (straggler.process, straggler.phase)
            and not (sign.ongoing or straggler.ongoing or sign.kind == "slow_step")
        )
        step = min(own, default=straggler.step)
        earlier = (straggler.step - step) * (straggler.seconds - straggler.usual)
        return straggler._replace(step=step, cost=max(0.0, straggler.cost + earlier))

    def _is_echo(self, sign: Sign, digests: Mapping[int, Digest]) -> bool:
        """Whether `sign` only shows something that is already known."""
        spike = sign.kind == "slow_step"
        if not spike and sign.step <= self._straggled_until:
            return True
        for known in self._ruled:
            overlap = known.step <= sign.last_step + 1 and sign.step <= known.last_step + 1
            if overlap and known.process != sign.process and (spike or known.kind != "slow_step"):
                return True
        if sign.phase not in ("dispatch", "device"):
            return False
        # A peer was compiling, capturing or saving.
        ranges = (pair for digest in digests.values() for pair in digest.excused)
        middle = (sign.step + sign.last_step) // 2
        return any(first <= middle <= last for first, last in ranges)


def _causes_first(sign: Sign) -> tuple[int, bool, int]:
    return PHASES.index(sign.phase), sign.where not in HOST_CAUSES, sign.process
