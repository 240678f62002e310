"""What a rule is, and what the rules of one run know together."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

from flax_profiling._diagnosis.finding import Finding, Json, Kind
from flax_profiling._diagnosis.host_profile import Profile
from flax_profiling._diagnosis.steps import Holdups

Findings = Iterator[Finding]
# How long a finding may wait for the samples of the host that could explain it.
HOLD_SECONDS = 3.0
# Other programs take a core now and then, so a smaller loss may be none of the job's doing.
DRIFT_SECONDS = 30.0


@dataclass
class Context:
    # The first fact, `diagnosis`: who runs, and with which options.
    options: Json
    # The latest fact's time, the step that the attempt started from, and the latest that is done.
    now: float = 0.0
    start_step: int = 0
    step: int = 0
    # The latest that was saved or restored.
    checkpoint: int | None = None
    holdups: Holdups = field(default_factory=Holdups)
    # Whether the host is being sampled, what the last burst saw, and when.
    is_sampling: bool = False
    profile: Profile | None = None
    profiled_at: float = -math.inf
    # From the rule of slow steps: the usual seconds of a step, or 0 until they are known; the
    # first step that may yet turn out slow; and the seconds of a step before the host slowed down.
    usual: float = 0.0
    undecided_from: int | None = None
    slowed_from: float = math.inf
    # From the rule of recompiles: the lines whose operations outside jit keep getting new shapes.
    reshaped: set[str] = field(default_factory=set)
    # The probes from which a rule would like to hear more.
    questions: set[str] = field(default_factory=set)
    # The fields of `step_shares` events, which change the goodput, for the run to record.
    corrections: list[Json] = field(default_factory=list)


class Rule:
    """Takes facts and gives findings. It touches no run, thread, clock or JAX.

    A method `on_<type>` gets each fact of that type, and may yield findings. docs/format.md lists
    the facts. `on_steps` gets the timed steps, about four times a second.
    """

    kinds: ClassVar[tuple[Kind, ...]] = ()
    # The judge sets it before the first fact.
    context: Context

    def explains(self, finding: Finding) -> bool:
        """Whether another rule's finding of lost time is only a part of what this one has found."""
        return False
