"""The step returns its state in new memory."""

from flax_profiling._diagnosis.finding import Finding, Kind, at
from flax_profiling._diagnosis.rule import Findings, Rule
from flax_profiling._job.log.layout import Event
from flax_profiling._job.table import byte_size

_LEAST_BYTES = 64_000_000


class NotDonated(Rule):
    kinds = (
        Kind(
            "not_donated",
            f"""The step returns {byte_size(_LEAST_BYTES)} or more of its state in new memory. It
            names the `jit`, and the size of that copy on one device.""",
        ),
    )

    def on_copied_state(self, fact: Event) -> Findings:
        if fact["process_bytes"] >= _LEAST_BYTES:
            each_device = " on each device" if fact["devices"] > 1 else ""
            yield Finding(
                "not_donated",
                f"{fact['name']}{at(fact['where'])} copies {byte_size(fact['bytes'])} of "
                f"state{each_device} in every step, because its arguments are not donated.",
                "Name the state in donate_argnums of that jit, and do not read the old state "
                "after the call.",
                details={"where": fact["where"], "expected_bytes": fact["bytes"]},
                once=True,
            )
