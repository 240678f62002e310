"""This attempt differs from the one before: in its settings, its first batch or its pace."""

import statistics

from flax_profiling._diagnosis.finding import Finding, Kind, at, step_time
from flax_profiling._diagnosis.first_wait import LEAST_STEPS, FirstWait, block_means
from flax_profiling._diagnosis.rule import Context, Findings, Rule
from flax_profiling._job.log.layout import Event

# Steps must take so many times as long and so many seconds more. Short ones wander further.
_SLOWER = ((1.2, 0.003), (1.5, 0.001))
_LEAST_TIMED_SECONDS = 1.0
_TIMED_SECONDS = 30.0
_SLOW_RESUME_SECONDS = 1.0
_SLOW_RESUME_STEPS = 5
_MAX_NAMED = 5


class Restart(Rule):
    kinds = (
        Kind(
            "config_changed",
            """A config key, a package's version, a flag of XLA or the devices differ from the
            latest earlier attempt that trained. A key that only mirrors `max_steps` does not count,
            and neither does a secret, which is not stored. Each of its `changes` has `name`, `old`
            and `new`.""",
        ),
        Kind(
            "slow_resume",
            """The first batch after a resume takes twice as long as the job's very first did, and
            the extra time is over a second and over five steps. It has those `seconds`, and `where`
            is the line that the loop waited on.""",
            explains=("data_wait", "startup"),
        ),
        Kind(
            "slower_after_restart",
            """In each fifth of the first 30 s, steps take 20% and 3 ms more than near the end of
            the last attempt, or 50% and 1 ms more. A shorter run needs 15 steps and a second. It
            has `seconds` and `usual_seconds`.""",
            is_waste=True,
        ),
    )

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._earlier: Event | None = None
        self._wait = FirstWait()
        self._waited_at = ""
        self._timed: list[float] = []
        self._timed_seconds = 0.0
        self._judged_start = self._judged_pace = self._has_timed_enough = False

    def on_start(self, event: Event) -> None:
        self._wait.add(event)

    on_span_end = on_start

    def on_earlier_attempt(self, fact: Event) -> Findings:
        self._earlier = fact
        yield from self._judge(self._has_timed_enough)

    def on_step(self, event: Event) -> Findings | None:
        if self._has_timed_enough:
            return None
        if self._wait.is_over:
            self._timed.append(event["interval_seconds"])
            self._timed_seconds += event["interval_seconds"] * event.get("updates", 1)
        else:
            self._wait.add(event)
            place = self.context.holdups.place(*self._wait.period)
            self._waited_at = place.partition(" (")[2].removesuffix(")")
        is_long = self._timed_seconds >= _TIMED_SECONDS
        self._has_timed_enough = is_long and len(self._timed) >= LEAST_STEPS
        return self._judge(self._has_timed_enough) if self._earlier else None

    def on_end(self, _: Event) -> Findings:
        yield from self._judge(self._timed_seconds >= _LEAST_TIMED_SECONDS)
        self._judged_start = self._judged_pace = True

    def _judge(self, pace_is_known: bool) -> Findings:
        earlier, found = self._earlier, list[Finding]()
        if earlier and self._wait.is_over and not self._judged_start:
            self._judged_start = True
            found += [*_config_changed(earlier), *self._slow_resume(earlier)]
        if earlier and pace_is_known and not self._judged_pace:
            self._judged_pace = True
            found += self._slower(earlier)
        return (finding._replace(step=self.context.start_step + 1) for finding in found)

    def _slow_resume(self, earlier: Event) -> Findings:
        seconds, first, start = self._wait.seconds, earlier["first_wait"], self.context.start_step
        least = max(_SLOW_RESUME_SECONDS, first, _SLOW_RESUME_STEPS * (earlier["interval"] or 0))
        if start and seconds - first >= least:
            yield Finding(
                "slow_resume",
                f"The first batch after the resume at step {start} took "
                f"{step_time(seconds)}{at(self._waited_at)}, against {step_time(first)} when the "
                "job began. Skipping the used batches takes longer with every restart.",
                "Make the loader seek to its position without reading what it skips, or pass one "
                "that has get_state and set_state.",
                cost=seconds - first,
                details={"where": self._waited_at or None, "seconds": seconds},
            )

    def _slower(self, earlier: Event) -> Findings:
        means, before = block_means(self._timed), earlier["interval"]
        if not means or not before:
            return
        if all(min(means) < max(times * before, before + more) for times, more in _SLOWER):
            return
        now = statistics.median(means)
        yield Finding(
            "slower_after_restart",
            f"Since the restart a step takes {step_time(now)}, against {step_time(before)} in "
            f"attempt {earlier['attempt']}.",
            f"See whether this change is the cause: {_listed(earlier)}."
            if earlier["changes"]
            else "No recorded setting changed. Look for a change in the code, a slower host or "
            "device, or a restored state with other shardings or types.",
            speedup=now / before,
            details={"where": None, "seconds": now, "usual_seconds": before},
        )


def _config_changed(earlier: Event) -> Findings:
    if earlier["changes"]:
        yield Finding(
            "config_changed",
            f"Since attempt {earlier['attempt']}, this changed: {_listed(earlier)}.",
            "If that was not meant, put it back. A value that lives in the restored state, such as "
            "an injected learning rate, stays as it was saved.",
            details={"where": None, "changes": earlier["changes"]},
        )


def _listed(earlier: Event) -> str:
    named = [
        "{name} from {old} to {new}".format(**each) for each in earlier["changes"][:_MAX_NAMED]
    ]
    more = earlier["change_count"] - _MAX_NAMED
    return "; ".join(named) + (f"; and {more} more" if more > 0 else "")
