"""The programs that one step runs, taken together."""

from collections import Counter

from flax_profiling._diagnosis.finding import Line
from flax_profiling._diagnosis.probes.program import executables
from flax_profiling._diagnosis.probes.program.executables import Results
from flax_profiling._diagnosis.probes.program.reading import Program
from flax_profiling._job.log import events

_MAX_COLLECTIVES = 20
_SAME_FLOPS = 0.02


class StepPrograms:
    """Args: `outside` is the stack on which the step began."""

    def __init__(self, outside: list[Line], unknown: list[str]) -> None:
        self._outside = outside
        self.programs: dict[str, Program] = {}
        # Why nobody can say how many FLOPs a step has.
        self._unknown = unknown

    def read(self, functions: list[str], results: Results) -> None:
        """Takes in the functions that a step compiled, or looks for one that it did not."""
        if self.programs:
            # A function that first runs in a later step is not part of every step.
            for program in executables.named(set(functions) & self.programs.keys()):
                self._replace(program)
            return
        programs = executables.named(functions)
        calls = {program.name: program.callers for program in programs}
        shares = (executables.share_of_state(program, results.state) for program in programs)
        is_missing = not programs or (results.state and max(shares) < 0.5)
        if is_missing and (earlier := executables.returning(results)):
            programs.append(earlier)
            calls[earlier.name] = results.callers
            if not any(program.flops for program in programs):
                self._unknown.append("The step may run other programs from before the run.")
        working = [program for program in programs if program.flops]
        for program in working:
            if line := executables.repeated_at(
                calls[program.name], self._outside, len(working) == 1
            ):
                self._unknown.append(f"{line} may not call {program.name} just once a step.")
        self.programs = {program.name: program for program in programs}

    def _replace(self, program: Program) -> None:
        old = self.programs[program.name]
        if abs(program.flops - old.flops) > _SAME_FLOPS * old.flops:
            self._unknown.append(f"{program.name} is compiled for shapes with different FLOPs.")
        if program.flops >= (1 - _SAME_FLOPS) * old.flops:
            self.programs = {**self.programs, program.name: program}

    @property
    def main(self) -> Program:
        return max(self.programs.values(), key=lambda each: (each.flops, each.memory.output_bytes))

    def updater(self, state: Counter[int]) -> Program:
        """The program that returns the state. Of several that could, the last to run."""
        latest_first = reversed(self.programs.values())
        return max(latest_first, key=lambda each: executables.share_of_state(each, state))

    def plain(self, updates: int) -> events.Program:
        """The `program` of the summary."""
        programs = self.programs.values()
        flops = sum(program.flops for program in programs) / updates
        doubts = [doubt for program in programs for doubt in program.doubts]
        collectives = [each for program in programs for each in program.collectives]
        collectives.sort(key=lambda each: -each.bytes * each.times)
        memory = self.main.memory
        return {
            "name": self.main.name,
            "devices": self.main.devices,
            "flops_per_step": None if self._unknown else flops,
            "uncounted": list(dict.fromkeys(self._unknown + doubts)),
            "argument_bytes": memory.argument_bytes,
            "output_bytes": memory.output_bytes,
            "temporary_bytes": memory.temporary_bytes,
            "donated_bytes": memory.donated_bytes,
            "collectives": [each.plain() for each in collectives[:_MAX_COLLECTIVES]],
            "host_callbacks": sum(program.callbacks.total() for program in programs),
        }
