"""Tells the compiles that a run cannot do without from those that it should not need."""

from typing import NamedTuple

from flax_profiling._log.events import OWN_PREFIX
from flax_profiling._log.layout import Event

EAGER = "operations outside jit"
_OWN_SPANS = ("checkpoint_save", "checkpoint_restore", "profiler")
_MAX_FUNCTIONS = 10_000
# A model that is replaced sooner spends its time compiling, which is worth a finding.
_STEPS_OF_A_MODEL = 10


class Recompile(NamedTuple):
    function: str
    step: int
    seconds: float
    # Whether it was compiled before in this run, and what is known to differ.
    again: bool
    changed: str
    eager: bool
    in_step: bool
    # The user's line, and whether that makes a new function where one would do.
    where: str = ""
    is_new_function: bool = False


class Recompiles:
    def __init__(self) -> None:
        self._first_step: int | None = None
        self._seconds = 0.0
        # For each span and function: the last step that compiled it, and how many did.
        self._seen: dict[tuple[str, str], tuple[int, int]] = {}

    def add(self, event: Event) -> Recompile | None:
        if event["type"] == "start":
            self._first_step = event["step"] + 1
        if event["type"] != "span_end" or "stage" not in event:
            return None
        stage, function, step = event["stage"], event["function"], event["step"]
        earlier_stages = 0.0 if stage == "trace" else self._seconds
        seconds = earlier_stages + event["time"] - event["start"]
        self._seconds = 0.0 if stage == "compile" else seconds
        span, eager = event.get("inside", ""), bool(event.get("eager"))
        if stage != "compile" or span in _OWN_SPANS or function.startswith(OWN_PREFIX):
            return None
        if event.get("pgle"):
            return None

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
            return None
        earlier_steps = steps - (step == last_step)
        if in_step:
            # The second step is the first that can combine a result with an earlier one.
            expected = step == self._first_step + 2 * updates - 1 and (eager or not earlier_steps)
        else:
            # Unrelated code shares JAX's own operations, so their second compile says little.
            expected = earlier_steps < (2 if eager else 1)
        if expected:
            return None
        changed = event.get("changed", "")
        again, where = bool(steps or changed), event.get("jitted_at") or event.get("called_at", "")
        is_new = "jitted_at" in event
        return Recompile(function, step, seconds, again, changed, eager, in_step, where, is_new)


def message(found: Recompile) -> str:
    if found.is_new_function:
        return (
            f"{found.where} jits {found.function} anew inside the loop, so it was compiled again "
            f"at step {found.step}, in {found.seconds:.2f} s, though no argument changed."
        )
    name = f"The operation {found.function}, outside jit," if found.eager else found.function
    again = "again" if found.again else "for the first time in this run"
    cause = f": {found.changed}" if found.changed else ""
    return f"{name} was compiled {again} at step {found.step}, in {found.seconds:.2f} s{cause}."


def advice(found: Recompile) -> str:
    if "around the call" in found.changed:
        return "Make every call under the same jax.set_mesh and the same settings."
    if "committed" in found.changed or "sharding" in found.changed:
        return "Give every input its sharding with jax.device_put before the first call."
    if "shape" in found.changed:
        return "Pad inputs to one shape, or drop the short last batch."
    if "dtype" in found.changed:
        return "Create that input as an array of the dtype that it has later."
    if "new function" in found.changed:
        return "Call jax.jit once, outside the loop, and pass what changes as an argument."
    if found.eager:
        return "Move the operation into the jitted step, or do it with NumPy."
    if not found.again:
        return "Keep its inputs the same in every step; if it is not training, put it in run.span."
    return "Keep the shapes, structure and static values of its arguments the same in every call."
