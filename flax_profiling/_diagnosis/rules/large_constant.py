"""The step closes over a large array."""

from flax_profiling._diagnosis.finding import Finding, Kind, at
from flax_profiling._diagnosis.rule import Findings, Rule
from flax_profiling._job.log.layout import Event
from flax_profiling._job.table import byte_size

LEAST_BYTES = 64_000_000


class LargeConstant(Rule):
    kinds = (
        Kind(
            "large_constant",
            f"""The step closes over an array of {byte_size(LEAST_BYTES)} or more. It names the
            array's first use. JAX 0.12 passes such an array as a hidden argument, so the fix frees
            memory only with older releases.""",
        ),
    )

    def on_compiled(self, program: Event) -> Findings:
        for constant in program["constants"]:
            where, size = constant["where"] or program["where"], constant["bytes"]
            cost = "It cannot be sharded, and a NumPy array is sent to the device in every call."
            if is_embedded := constant["embedded"]:
                cost = "The program holds a second copy, and every compile works through it."
            yield Finding(
                "large_constant",
                f"{program['name']} closes over an array of {byte_size(size)}, "
                f"{constant['array']}, which it reads{at(where)}. {cost}",
                "Put it on the device once, and pass it to the step as an argument.",
                key=str(where),
                details={"where": where} | ({"expected_bytes": size} if is_embedded else {}),
                once=True,
            )
