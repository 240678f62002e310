"""The compiles that a run should not need, and those that take far longer than they need."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Sequence

from flax_profiling._diagnosis.finding import Finding, Kind
from flax_profiling._diagnosis.rule import Findings, Rule
from flax_profiling._diagnosis.steps import READING, Timed
from flax_profiling._job.log.events import OWN_PREFIX
from flax_profiling._job.log.layout import Event

_OWN_SPANS = ("checkpoint_save", "checkpoint_restore", "profiler")
# Fewer are paid for once, so they have a cost and do not set the pace.
_REPEATS = 3
# By a word in what changed. The first that fits is given.
_ADVICE = {
    "around the call": "Make every call under the same jax.set_mesh and the same settings.",
    "changed sharding": "Give every input its sharding with jax.device_put before the first call.",
    "changed shape": "Pad inputs to one shape, or drop the short last batch.",
    "changed dtype": "Create that input as an array of the dtype that it has later.",
    "new function": "Call jax.jit once, outside the loop, and pass what changes as an argument.",
    "the static": "Pass a number that changes as an array, and make any other static value once.",
    "": "Keep the shapes, structure and static values of its arguments the same in every call.",
}
_INTO_JIT = "Move the operation into a function that is jitted once, outside the loop."
_NEW_SHAPES = "Its shapes or static values change. Use NumPy, or keep them fixed, as by padding."


class Recompile(Rule):
    kinds = (
        Kind(
            "recompile",
            """A function is [compiled again](health.md#recompiles). It has the `function` and what
            `changed`. It names the call, or the `jit` if that is inside the loop, and predicts a
            gain from the third time on, unless shapes change.""",
            explains=("compile",),
            may_end=True,
        ),
        Kind(
            "slow_compile",
            """A compile takes a second or more, and a Python loop of 16 rounds or more has made
            half of the program. It names the loop, and has the `function`.""",
            explains=("compile",),
        ),
    )

    def __init__(self) -> None:
        self._seconds = 0.0
        # The key, end and seconds of recompiles whose step is not yet done.
        self._waiting: deque[tuple[str | None, float, float]] = deque(maxlen=1000)
        self._latest: dict[str | None, Finding] = {}
        # For each key: the steps that it held up, and the seconds of its compiles in them.
        self._counts, self._lost = Counter[str | None](), defaultdict[str | None, float](float)
        # Of the steps with no span but a compile.
        self._steps_seconds = 0.0

    def on_span_end(self, event: Event) -> Findings:
        if "stage" not in event:
            return
        stage, function, step = event["stage"], event["function"], event["step"]
        seconds = (0.0 if stage == "trace" else self._seconds) + event["time"] - event["start"]
        self._seconds = 0.0 if stage == "compile" else seconds
        is_ours = event.get("inside") in _OWN_SPANS or function.startswith(OWN_PREFIX)
        if stage != "compile" or is_ours:
            return
        if "first_seconds" in event:
            if loop := event.get("loop"):
                yield _slow_compile(function, loop, step, seconds)
            return
        changed, eager = event.get("changed", ""), "eager" in event
        where = event.get("jitted_at") or event.get("called_at", "")
        when = f"at step {step}" if step > self.context.start_step else "in the first steps"
        name = f"The operation {function}, outside jit," if eager else function
        message = f"{name} was compiled again {when}{changed and f': {changed}'}."
        advice = next(advice for word, advice in _ADVICE.items() if word in changed)
        if "jitted_at" in event:
            message = f"{where} jits {function} anew inside the loop, so it compiles again {when}."
        elif eager:
            if re.search("changed shape|is new|is gone|the static", changed):
                self.context.reshaped.add(where)
            advice = _NEW_SHAPES if where in self.context.reshaped else _INTO_JIT
        key = f"{'operations outside jit' if eager else function}: {advice}"
        finding = Finding("recompile", message, advice, step, key, where, seconds)
        # Padding and NumPy change the step's own time, so only other fixes get a figure.
        is_exact = "changed shape" not in changed and advice != _NEW_SHAPES
        self._latest[key] = finding._replace(speedup_is="at_least" if is_exact else "up_to")
        self._waiting.append((key, event["time"], seconds))
        yield finding._replace(details={"function": function, "changed": changed or None})

    def on_steps(self, steps: Sequence[Timed]) -> Findings:
        for step in steps:
            is_plain, keys = step.spans <= {"compile", READING}, set()
            self._steps_seconds += is_plain * (step.done - step.last_done)
            while self._waiting and self._waiting[0][1] <= step.spanned_until:
                key, end, seconds = self._waiting.popleft()
                # Behind queued steps, a compile costs nothing.
                if hidden := max(0.0, min(seconds, step.last_done - (end - seconds))):
                    yield self._latest[key].goes_on(step.step, -hidden)
                self._lost[key] += is_plain * (seconds - hidden)
                keys |= {key} if is_plain else set()
            self._counts.update(keys)
        for key in (key for key, count in self._counts.items() if count >= _REPEATS):
            finding, left = self._latest[key], self._steps_seconds - self._lost[key]
            if left > 0 and finding.speedup_is == "at_least":
                yield finding.goes_on(finding.step)._replace(speedup=self._steps_seconds / left)


def _slow_compile(function: str, loop: Event, step: int, seconds: float) -> Finding:
    where, details = loop["where"], {"function": function}
    message = (
        f"{function} took {seconds:.1f} s to compile. The Python loop at {where} is unrolled "
        f"about {loop['repeats']} times, and makes {loop['share']:.0%} of its operations."
    )
    advice = "Write that loop with jax.lax.scan, or with jax.vmap if its rounds are independent."
    return Finding("slow_compile", message, advice, step, where, where, seconds, details=details)
