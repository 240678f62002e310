"""What the timing detectors give: small records that can be sent to another process."""

from typing import NamedTuple

# How often the growing cost of a lasting problem is passed on.
UPDATE_SECONDS = 10.0
GARBAGE_COLLECTOR = "Python's garbage collector"


class Sign(NamedTuple):
    """`seconds` and `usual` are per step: as seen, and as it would be without the problem."""

    kind: str
    phase: str
    step: int
    last_step: int
    cost: float
    seconds: float = 0.0
    usual: float = 0.0
    # What the training thread was doing.
    where: str = ""
    # Only adds `cost` to an earlier sign of this kind and phase.
    ongoing: bool = False
    process: int = 0
