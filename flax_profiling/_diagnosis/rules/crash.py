"""An exception ended the run, or a step ran out of memory."""

from collections import deque
from typing import Any

from flax_profiling._diagnosis.finding import Finding, Json, Kind, is_of_last_attempt
from flax_profiling._diagnosis.rule import Findings, Rule
from flax_profiling._job.log.layout import Event
from flax_profiling._job.table import byte_size

_LAST_STEPS = 10
_MAX_METRICS = 50
_LESS_MEMORY = "Lower the batch size, donate the state to the step, or use jax.checkpoint."


class Crash(Rule):
    kinds = (
        Kind(
            "crash",
            """An exception ends the run. It has the `traceback`, the `last_steps`, the `memory`,
            and whether the run was `out_of_memory`. If so, it also has the `largest_arrays` and the
            step's `program`, and says how much the arguments, outputs and temporaries need. A step
            that runs out after its dispatch raises nothing in a loop that reads no result, and a
            `step_failed` finding then says the same. The attempt is stored as `failed` with that
            error, unless a later step gives results again.""",
            ends_the_job=is_of_last_attempt,
        ),
    )

    def __init__(self) -> None:
        self._steps: deque[Event] = deque(maxlen=_LAST_STEPS)
        self._program: Json | None = None
        self._device_was_full = False

    def on_step(self, event: Event) -> None:
        self._steps.append(event)

    def on_programs_read(self, fact: Event) -> Findings:
        self._program = fact["summary"]
        return self._explain_failed_step()

    def on_finding(self, note: Event) -> Findings:
        self._device_was_full |= note["kind"] == "step_failed" and is_out_of_memory(note["message"])
        return self._explain_failed_step()

    def on_raised(self, fact: Event) -> Findings:
        details = {key: fact[key] for key in ("out_of_memory", "traceback", "memory")}
        details["last_steps"] = list(map(_brief, self._steps))
        what = "ran out of memory" if fact["out_of_memory"] else "crashed"
        message = f"The run {what} after step {fact['step']}: {fact['error'].rstrip('.')}."
        advice = "The finding in the job's summary has the traceback, last steps and memory."
        if fact["out_of_memory"]:
            advice, details["largest_arrays"] = _LESS_MEMORY, fact["largest_arrays"]
            if self._program:
                details["program"] = self._program
                message += f" {_breakdown(self._program)}"
        yield Finding("crash", message, advice, fact["step"] + 1, "", details=details)

    def _explain_failed_step(self) -> Findings:
        if self._device_was_full and self._program:
            message = f"A step ran out of memory on the device. {_breakdown(self._program)}"
            details = {"program": self._program}
            yield Finding("step_failed", message, _LESS_MEMORY, details=details, once=True)


def is_out_of_memory(error: BaseException | str) -> bool:
    # Quota errors are RESOURCE_EXHAUSTED too.
    text = str(error).lower()
    exhausted = "resource_exhausted" in text and ("alloc" in text or "memory" in text)
    return isinstance(error, MemoryError) or exhausted or "out of memory" in text


def _brief(event: Event) -> dict[str, Any]:
    metrics = dict(list(event["metrics"].items())[:_MAX_METRICS])
    times = {key: event[key] for key in ("step", "seconds", "data_wait_seconds")}
    return times | {"metrics": metrics}


def _breakdown(program: Json) -> str:
    arguments, temporaries = program["argument_bytes"], program["temporary_bytes"]
    outputs = program["output_bytes"] - program["donated_bytes"]
    return (
        f"{program['name']} needs {byte_size(arguments + outputs + temporaries)} on a device: "
        f"{byte_size(arguments)} of arguments, {byte_size(outputs)} of outputs that reuse no "
        f"donated argument, and {byte_size(temporaries)} of temporaries."
    )
