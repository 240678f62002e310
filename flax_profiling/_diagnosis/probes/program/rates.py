"""Turns counted FLOPs into rates, for a run whose user gave no count."""

from collections.abc import Sequence

import jax

from flax_profiling._common.errors import logger
from flax_profiling._job.log.layout import Event
from flax_profiling._metrics.peak_flops import peak_flops
from flax_profiling._run.callback import Builtin
from flax_profiling._run.run import Run


class CountedRates(Builtin):
    """The count includes rematerialisation, so its tags are not those of the model's FLOPs."""

    def __init__(self, run: Run, diagnosis: object) -> None:
        # Divided by a step's interval, each gives its tag's value.
        self._work: dict[str, float] = {}
        self._said = False

    def observe(self, run: Run, events: Sequence[Event]) -> None:
        for event in events:
            if event["type"] == "program":
                self._work = self._work_of(run, event)

    def derive_metrics(self, run: Run, event: Event) -> dict[str, float] | None:
        if self._work and (interval := event["interval_seconds"]) > 0:
            return {tag: work / interval for tag, work in self._work.items()}
        return None

    def _work_of(self, run: Run, program: Event) -> dict[str, float]:
        publishers = [each for each in run.callbacks if hasattr(each, "peak_flops_per_device")]
        if not publishers or any(getattr(each, "flops_per_step", None) for each in publishers):
            return {}
        if program["uncounted"]:
            if not self._said and run.info.process_index == 0:
                self._said = True
                logger.warning(
                    "The step's FLOPs cannot be counted. %s Give MetricsCallback flops_per_step "
                    "to get TFLOP/s.",
                    " ".join(program["uncounted"]),
                )
            return {}
        if not (flops := program["flops_per_step"] / program["devices"]):
            return {}
        work = {"perf/per_device_hardware_tflops_per_sec": flops / 1e12}
        given = max(vars(each).get("peak_flops_per_device") or 0 for each in publishers)
        if peak := given or peak_flops(jax.local_devices()[0].device_kind):
            work["perf/hfu"] = flops / peak
        return work
