"""The compiled step calls back into Python."""

from flax_profiling._diagnosis.finding import Finding, Kind, at
from flax_profiling._diagnosis.rule import Findings, Rule
from flax_profiling._job.log.layout import Event

_MAX_NAMED = 3


class HostCallback(Rule):
    kinds = (
        Kind(
            "host_callback",
            "`jax.debug.print` or another callback runs in every step, outside any `lax.cond`.",
            explains=("other",),
            is_waste=True,
        ),
    )

    def on_compiled(self, program: Event) -> Findings:
        if program["callbacks"]:
            lines, counts = zip(*program["callbacks"], strict=True)
            times = "once" if sum(counts) == 1 else f"{sum(counts)} times"
            places = at(", ".join(filter(None, lines[:_MAX_NAMED])))
            yield Finding(
                "host_callback",
                f"{program['name']} calls back into Python {times} a step{places}, and the device "
                "waits for it.",
                "Remove the jax.debug.print or callback, and return the values as metrics.",
                details={"where": lines[0] or program["where"]},
                once=True,
            )
