"""Puts a symptom into words: what happened, and one thing to try."""

from flax_profiling._callbacks.health.symptoms import CORE_QUEUE, GARBAGE_COLLECTOR, Symptom

_DOING = {
    "data": "waiting for data",
    "between_steps": "on the host between steps",
    "dispatch": "in the step function on the host",
    "device": "on the device",
}
_ADVICE = {
    "data": "Prefetch batches in the background, add loader workers, or read from faster storage.",
    "between_steps": (
        "Do that work less often or in the background. If it is meant, name it with run.span(...)."
    ),
    "dispatch": (
        "Look for Python work, transfers or reads of results in the step function, or capture "
        "the steps with ProfileCallback(on_anomaly=True)."
    ),
    "device": (
        "Capture the steps with ProfileCallback(on_anomaly=True), and look for a slow "
        "collective, a throttled chip or another user of the device."
    ),
}
_HOST_ADVICE = {
    GARBAGE_COLLECTOR: "Call gc.freeze() after the first step, so that collections scan less.",
    CORE_QUEUE: "Give the job more cores, or stop other programs and spare loader workers.",
}


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.1f} s"
    return f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"


def message(symptom: Symptom, several_processes: bool) -> str:
    seconds, usual, doing = (
        duration(symptom.seconds),
        duration(symptom.usual),
        _DOING[symptom.phase],
    )
    at = f", at {symptom.where}" if symptom.where else ""
    if symptom.kind == "straggler":
        return (
            f"Process {symptom.process} holds the others back from step {symptom.step} on: "
            f"it spends {seconds} a step {doing}{at}, where they spend {usual}."
        )
    on_process = f" on process {symptom.process}" if several_processes else ""
    if symptom.message:
        return f"{symptom.message.rstrip('.')}{on_process}."
    if symptom.kind == "input_bound":
        return (
            f"From step {symptom.step} on, the device{on_process} waits for data "
            f"{1 - symptom.usual / symptom.seconds:.0%} of the time, "
            f"{duration(symptom.seconds - symptom.usual)} a step{at}."
        )
    if symptom.kind == "slow_step":
        what = f"Step {symptom.step} took {seconds}{on_process}, against the usual {usual}."
    else:
        what = f"From step {symptom.step} on, steps take {seconds}{on_process}, up from {usual}."
    if symptom.where in _HOST_ADVICE:
        return f"{what} The time was lost in {symptom.where}."
    where = f", with the training thread in {symptom.where}" if symptom.where else ""
    return f"{what} The time was lost {doing}{where}."


def advice(symptom: Symptom) -> str:
    if symptom.advice:
        return symptom.advice
    if symptom.where in _HOST_ADVICE:
        return _HOST_ADVICE[symptom.where]
    if symptom.kind == "straggler":
        cause = (
            "data shard, disk and network" if symptom.phase == "data" else "load and extra duties"
        )
        return f"Compare that host's {cause} with the others', or replace the host."
    return _ADVICE[symptom.phase]
