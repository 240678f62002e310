"""What the command was asked to do."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    """`target` is a script's path or a module's name. `output_dir` is absolute."""

    target: str
    is_module: bool
    name: str | None
    output_dir: str
    step_function: str | None
    # None if the user did not say.
    profile_steps: int | None
