"""The devices spend much of a capture waiting on collectives."""

from flax_profiling._diagnosis.finding import UNDER_WAY, Finding, Json, Kind, at
from flax_profiling._diagnosis.rule import Findings, Rule
from flax_profiling._job.log.layout import Event
from flax_profiling._job.table import byte_size

_SHARE = 0.3
# The most that a collective between one process's CPU devices takes: once, and for each byte.
_CPU_COLLECTIVE_US = 200, 0.002
_LEAST_SPEEDUP = 1.05
_MAX_NAMED = 3


class CollectiveBound(Rule):
    kinds = (
        Kind(
            "collective_bound",
            f"""In a [capture](profiling.md), the devices do nothing but wait on collectives for
            {_SHARE:.0%} of the time. It has that `share` and the three costliest `collectives`. The
            gain is the whole wait, with the work of cutting each device's part out of a
            collective's result. A better sharding may keep some of it, or also speed up the
            computation. On CPU devices, the wait that comes from sharing a core is not counted, nor
            is more than collectives of that number and size can take.""",
            explains=("collectives",),
            is_waste=True,
        ),
    )

    def __init__(self) -> None:
        self._programs: dict[str, Event] = {}
        self._captures: list[Json] = []
        self._is_read = False

    def on_compiled(self, program: Event) -> None:
        self._programs[program["name"]] = program

    def on_programs_read(self, _: Event) -> Findings:
        self._is_read = True
        while self._captures:
            yield from self._judge(self._captures.pop())

    def on_trace_summary(self, note: Event) -> Findings:
        if "summary" in note:
            self._captures = [*self._captures[-2:], note["summary"]]
            yield from self.on_programs_read(note) if self._is_read else ()

    def _judge(self, capture: Json) -> Findings:
        split, programs = capture["split_us"], self._programs.values()
        waited, total = split["collectives"], sum(split.values())
        collectives = [pair for program in programs for pair in program["collectives"].items()]
        if capture["platform"] == "cpu":
            waited = self._waited_on_cpu(capture, [each for _, each in collectives])
        if not total or waited < _SHARE * total:
            return
        seconds = {op["name"]: op["total_us"] for op in capture["ops"]}
        # The part of a sum that is cut away had to be written first: half as much again.
        cut = 1.5 * sum(seconds.get(name, 0) for program in programs for name in program["cuts"])
        collectives.sort(key=lambda c: (-seconds.get(c[0], 0), -c[1]["bytes"] * c[1]["count"]))
        largest = [each for _, each in collectives[:_MAX_NAMED]]
        names = "; ".join(map(_describe, largest)) or ", ".join(
            [op["name"] for op in capture["ops"] if op["category"] == "collectives"][:_MAX_NAMED]
        )
        share = split["collectives"] / total
        speedup = 1 / (1 - min((waited + min(cut, split["compute"] / 2)) / total, 0.99))
        where = next((each["where"] for each in largest if each["where"]), None)
        yield Finding(
            "collective_bound",
            f"The devices wait on collectives for {share:.0%} of the captured "
            f"time.{names and f' The largest: {names}.'}",
            "Choose shardings that move less: split the batch rather than small weights, sum over "
            "devices once a step, or give each device a larger batch.",
            min(capture["steps"], default=UNDER_WAY),
            speedup=speedup if speedup >= _LEAST_SPEEDUP else 0.0,
            details={"where": where, "share": share, "collectives": largest},
            once=True,
        )

    def _waited_on_cpu(self, capture: Json, collectives: list[Json]) -> float:
        """Devices that share cores also wait for each other's turn, which no sharding mends."""
        split, devices, options = capture["split_us"], capture["devices"], self.context.options
        turns = max(1.0, devices / options["cores"])
        waited = split["collectives"] - (split["compute"] + split["copies"]) * (turns - 1)
        if collectives and capture["steps"] and options["processes"] == 1:
            once, per_byte = _CPU_COLLECTIVE_US
            longest = sum(each["count"] * (once + per_byte * each["bytes"]) for each in collectives)
            waited = min(waited, longest * devices * len(capture["steps"]))
        return float(waited)


def _describe(collective: Json) -> str:
    times = f", {collective['count']} times a step" if collective["count"] > 1 else ""
    module = f" in {collective['module']}" if collective["module"] else ""
    size = byte_size(collective["bytes"])
    return f"{collective['kind']} of {size}{module}{at(collective['where'])}{times}"
