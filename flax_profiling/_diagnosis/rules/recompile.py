"""Tells the compiles that a run cannot do without from those that it should not need."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence

from flax_profiling._diagnosis.finding import Finding, Kind
from flax_profiling._diagnosis.rule import Findings, Rule
from flax_profiling._diagnosis.steps import Timed
from flax_profiling._job.log.events import OWN_PREFIX
from flax_profiling._job.log.layout import Event

_EAGER = "operations outside jit"
_OWN_SPANS = ("checkpoint_save", "checkpoint_restore", "profiler")
_MAX_FUNCTIONS = 10_000
# A model that is replaced sooner spends its time compiling, which is worth a finding.
_STEPS_OF_A_MODEL = 10
# Fewer are paid for once, so they have a cost and do not set the pace.
_REPEATS = 3
_CLEAN_STEPS = 3


class Recompile(Rule):
    kinds = (
        Kind(
            "recompile",
            """A step after the first [compiles](health.md#recompiles), or a function outside the
            steps compiles again. It has the `function` and what `changed`. It names the call, or
            the `jit` if that is inside the loop, and predicts a gain from the third time on.""",
            explains=("compile",),
            may_end=True,
        ),
    )

    def __init__(self) -> None:
        self._costs = _Costs()
        self._first_step: int | None = None
        self._seconds = 0.0
        # For each span and function: the last step that compiled it, and how many did.
        self._seen: dict[tuple[str, str], tuple[int, int]] = {}

    def on_steps(self, steps: Sequence[Timed]) -> Findings:
        return self._costs.add(steps)

    def on_start(self, event: Event) -> None:
        self._first_step = event["step"] + 1

    def on_span_end(self, event: Event) -> Findings:
        if "stage" not in event:
            return
        stage, function, step = event["stage"], event["function"], event["step"]
        earlier_stages = 0.0 if stage == "trace" else self._seconds
        seconds = earlier_stages + event["time"] - event["start"]
        self._seconds = 0.0 if stage == "compile" else seconds
        span, eager = event.get("inside", ""), bool(event.get("eager"))
        is_ours = span in _OWN_SPANS or function.startswith(OWN_PREFIX)
        if stage != "compile" or is_ours or event.get("pgle"):
            return

        in_step = bool(event.get("in_step")) and not span
        has_trained = self._first_step is not None and step >= self._first_step + _STEPS_OF_A_MODEL
        if event.get("new_model") and in_step and has_trained:
            # As in a sweep. The new model needs every compile that the first one did.
            self._first_step, self._seen = step - event.get("updates", 1) + 1, {}

        who = (span, str(event.get("defined_at", function)))
        last_step, steps = self._seen.get(who, (-1, 0))
        if steps or len(self._seen) < _MAX_FUNCTIONS:
            self._seen[who] = (step, steps + (step != last_step))
        updates = event.get("updates", 1)
        if self._first_step is None or step < self._first_step + updates:
            return
        earlier_steps = steps - (step == last_step)
        if in_step:
            # The second step is the first that can combine a result with an earlier one.
            expected = step == self._first_step + 2 * updates - 1 and (eager or not earlier_steps)
        else:
            # Unrelated code shares JAX's own operations, so their second compile says little.
            expected = earlier_steps < (2 if eager else 1)
        if expected:
            return
        changed, again = event.get("changed", ""), bool(steps or event.get("changed"))
        where = event.get("jitted_at") or event.get("called_at")
        when = f"at step {step}, in {seconds:.2f} s"
        name = f"The operation {function}, outside jit," if eager else function
        how = "again" if again else "for the first time in this run"
        message = f"{name} was compiled {how} {when}{changed and f': {changed}'}."
        if "jitted_at" in event:
            message = (
                f"{where} jits {function} anew inside the loop, so it was compiled again {when}, "
                "though no argument changed."
            )
        finding = Finding(
            "recompile",
            message,
            _advice(changed, eager, again),
            step,
            _EAGER if eager else function,
            cost=seconds,
            details={"function": function, "changed": changed or None, "where": where},
        )
        self._costs.expect(finding, event["time"])
        yield finding


def _advice(changed: str, eager: bool, again: bool) -> str:
    if "around the call" in changed:
        return "Make every call under the same jax.set_mesh and the same settings."
    if "committed" in changed or "sharding" in changed:
        return "Give every input its sharding with jax.device_put before the first call."
    if "shape" in changed:
        return "Pad inputs to one shape, or drop the short last batch."
    if "dtype" in changed:
        return "Create that input as an array of the dtype that it has later."
    if "new function" in changed:
        return "Call jax.jit once, outside the loop, and pass what changes as an argument."
    if eager:
        return "Move the operation into the jitted step, or do it with NumPy."
    if not again:
        return "Keep its inputs the same in every step; if it is not training, put it in run.span."
    return "Keep the shapes, structure and static values of its arguments the same in every call."


class _Costs:
    """The time that recompiles really cost, and the gain from ending them."""

    def __init__(self) -> None:
        # The key, end and seconds of compiles whose step is not yet done.
        self._waiting: deque[tuple[str | None, float, float]] = deque(maxlen=1000)
        self._latest: dict[str | None, Finding] = {}
        self._counts = Counter[str | None]()
        self._compiled = defaultdict[str | None, float](float)
        # Of steps without a span, and of those with a compile.
        self._clean_steps = self._steps = 0
        self._clean_seconds = self._seconds = self._compiling = self._after_compiling = 0.0

    def expect(self, finding: Finding, time: float) -> None:
        self._latest[finding.key] = finding.goes_on(finding.step)._replace(details={})
        self._waiting.append((finding.key, time, finding.cost))

    def add(self, steps: Sequence[Timed]) -> Findings:
        for step in steps:
            if not step.spans:
                self._clean_steps += 1
                self._clean_seconds += step.done - step.last_done
                continue
            only_compiles = step.spans == {"compile"}
            if only_compiles:
                self._steps += 1
                self._seconds += step.done - step.last_done
                self._compiling += step.spanned
                device = step.done - max(step.spanned_until, step.began, step.last_done)
                # Around a compile, the step's call does much that no span covers.
                in_step = step.spanned_until > step.began
                spared = step.dispatched - step.began if in_step else step.spanned
                self._after_compiling += max(device, step.host_seconds - spared)
            while self._waiting and self._waiting[0][1] <= step.spanned_until:
                key, end, seconds = self._waiting.popleft()
                if only_compiles:
                    self._counts[key] += 1
                    self._compiled[key] += seconds
                # Behind queued steps, a compile costs nothing.
                if (hidden := min(seconds, step.last_done - (end - seconds))) > 0:
                    yield self._latest[key]._replace(cost=-hidden)
        for key, count in self._counts.items():
            if count >= _REPEATS:
                yield self._latest[key]._replace(speedup=self._speedup(key))

    def _speedup(self, key: str | None) -> float:
        needed = self._after_compiling
        if self._clean_steps >= _CLEAN_STEPS:
            needed = self._steps * self._clean_seconds / self._clean_steps
        lost = max(0.0, self._seconds - needed) * min(1.0, self._compiled[key] / self._compiling)
        seconds = self._seconds + self._clean_seconds
        return seconds / max(seconds - lost, seconds / 1000)
