"""Made-up facts on a made-up clock, for the tests of rules."""

import json
import random

from flax_profiling._diagnosis.judge import Judge
from flax_profiling._diagnosis.rules import RULES

OPTIONS = {
    "process": 0,
    "processes": 1,
    "saves_are_announced": True,
    "hang_timeout_seconds": None,
    "on_hang": "report",
    "stop_on_nonfinite": ["loss"],
    "nonfinite_kinds": ["nan", "inf"],
    "cores": 2,
}


class Facts:
    """Plays a run to a judge. Each method returns the run, so that they can be chained."""

    def __init__(self, rules=RULES, seed=0, noise=0.03, start=0, **options):
        self.judge = Judge(rules, OPTIONS | options)
        self.findings = self.judge.arbiter.verdicts
        self.now = 0.0
        self.step = start
        self._noise = noise
        self._random = random.Random(seed)
        self.fact("start")

    def fact(self, type, **fields):
        self.timed(self.judge.add([{"type": type, "time": self.now, "step": self.step, **fields}]))
        assert not self.findings or self.findings[-1].kind != "internal_error", self.findings[-1]
        return self

    def timed(self, steps):
        """For a test that stands in for a probe."""

    def stored(self, type, **fields):
        """As it would come back from the log."""
        return self.fact(type, **json.loads(json.dumps(fields)))

    def steps(self, count, device=0.1, *, data=0.0, between=0.0, dispatch=0.0, metrics=None):
        for _ in range(count):
            on_device = device * self._random.uniform(1 - self._noise, 1 + self._noise)
            seconds = dispatch + on_device
            self.now += data + between + seconds
            self.step += 1
            before = [data + between + seconds, between + seconds, seconds, on_device]
            self.fact(
                "step",
                seconds=seconds,
                interval_seconds=before[0],
                data_wait_seconds=data,
                before_us=[each * 1e6 for each in before],
                metrics=metrics or {},
            )
        return self

    def span(self, name, seconds, **details):
        start, self.now = self.now, self.now + seconds
        return self.fact("span_end", name=name, start=start, **details)

    def compile(self, seconds=2, **details):
        details = {"stage": "compile", "function": "step", "in_step": True, **details}
        return self.span("compile", seconds, step=self.step + 1, **details)

    def end(self, kind=None):
        """The findings, without their updates."""
        self.fact("steps_end").fact("end")
        return [each for each in self.findings if not each.ongoing and kind in (None, each.kind)]
