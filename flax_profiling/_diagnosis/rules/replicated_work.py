"""Several devices compute the same thing."""

from flax_profiling._diagnosis.finding import Finding, Kind, at
from flax_profiling._diagnosis.rule import Findings, Rule
from flax_profiling._job.log.layout import Event

_LEAST_FLOPS = 1e6


class ReplicatedWork(Rule):
    kinds = (
        Kind(
            "replicated_work",
            """Two or more devices (`copies`) get the same arguments, and each does a million FLOPs
            or more with them. It names the line that placed the batch, or else the `jit`. It is not
            found under `pmap`, or in a program that asks for its device's index.""",
            is_waste=True,
        ),
    )

    def on_copied_work(self, fact: Event) -> Findings:
        if fact["flops"] / fact["devices"] >= _LEAST_FLOPS:
            copies = fact["copies"]
            who = f"All {copies}" if copies == fact["devices"] else f"Groups of {copies}"
            yield Finding(
                "replicated_work",
                f"{who} devices do the same work in {fact['name']}, because the "
                f"batch{at(fact['where'])} is not split between them.",
                "Shard the batch's first axis over those devices, as with "
                "jax.device_put(batch, NamedSharding(mesh, PartitionSpec(mesh.axis_names))).",
                details={"where": fact["where"], "copies": copies},
                once=True,
            )
