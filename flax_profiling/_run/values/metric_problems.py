"""The findings about metrics that cannot be stored as they were given."""

from typing import Any

from flax_profiling._common.errors import describe
from flax_profiling._run.recording.findings import Findings
from flax_profiling._run.values.arrays import MAX_ELEMENTS


class Problems:
    """Each key is warned of once. Any thread may use this."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings

    def reject(self, key: str, problem: str, advice: str = "", **details: Any) -> None:
        message = f"The metric {key!r} {problem}, so it is left out."
        advice = advice or "Report a real number, or an array of them."
        self._findings.report("bad_metric", message, advice, key=key, **details)

    def unreadable(self, key: str, error: Exception) -> None:
        self.reject(key or "(all)", f"cannot be read ({describe(error)})")

    def no_number(self, key: str, value: Any) -> None:
        kind = "None" if value is None else f"a {type(value).__name__}"
        advice = "Wrap it in flax_profiling.Text." if isinstance(value, str) else ""
        self.reject(key, f"is {kind}, not a number", advice)

    def too_large(self, key: str, shape: tuple[int, ...]) -> None:
        advice = (
            "Reduce it in the step, or wrap it in flax_profiling.Histogram. "
            "A NaN in it is still seen."
        )
        problem = f"has shape {shape}, which is over {MAX_ELEMENTS} elements"
        self.reject(key, problem, advice, shape=list(shape))

    def in_part(self, key: str) -> None:
        message = f"The metric {key!r} is sharded over processes, so each stores only its own part."
        self._findings.report("bad_metric", message, "Reduce it over all devices.", key=key)

    def too_many(self, count: int, limit: int) -> None:
        message = f"A step has {count} metrics. All are kept, but over {limit} cost time."
        self._findings.report("many_metrics", message, "Report the detailed ones less often.")
