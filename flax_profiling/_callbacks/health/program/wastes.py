"""The findings that follow from a program, with what each fix would gain."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from flax_profiling._analysis.table import byte_size
from flax_profiling._callbacks.health.cores import core_count
from flax_profiling._callbacks.health.finding import Finding, at
from flax_profiling._callbacks.health.program.facts import LARGE_BYTES, Collective, Program
from flax_profiling._callbacks.health.source import Line

_LEAST_REPLICATED_FLOPS = 1e6
# Updating a byte of state and summing its gradient over devices takes as long as so many FLOPs.
_FLOPS_PER_STATE_BYTE = {"cpu": 80, "accelerator": 1500}
_COLLECTIVE_SHARE = 0.3
# The most that a collective between one process's CPU devices takes: once, and for each byte.
_CPU_COLLECTIVE_US = 200, 0.002
_LEAST_SPEEDUP = 1.05
_MAX_NAMED = 3


def not_donated(program: Program, state: Counter[int], alone: bool) -> Finding | None:
    """Looks for arguments that come back in new memory.

    Args:
        program: The one that returns the state.
        state: The sizes of the state's arrays, if the step reports them.
        alone: Whether the step runs nothing else. If it does, that may need the old state.
    """
    fresh = Counter(
        output.array
        for output in program.outputs
        if not output.reuses_argument and (alone or not output.is_gradient)
    )
    left = state.copy()
    copied = []
    for argument in program.arguments:
        array = argument.array
        if not argument.donated and fresh[array] > 0 and (not state or left[array.size] > 0):
            fresh[array] -= 1
            left[array.size] -= 1
            copied.append(argument)
    local = jax.local_device_count()
    if sum(each.array.bytes * min(each.pieces, local) for each in copied) < LARGE_BYTES:
        return None
    size = sum(each.array.bytes for each in copied)
    each_device = " on each device" if program.devices > 1 else ""
    return Finding(
        "not_donated",
        f"{program.name}{at(program.line)} copies {byte_size(size)} of state{each_device} in "
        "every step, because its arguments are not donated.",
        "Name the state in donate_argnums of that jit, and do not read the old state after the "
        "call.",
        program.line,
        {"expected_bytes": size},
    )


def large_constants(program: Program) -> Iterator[Finding]:
    for constant in program.constants:
        line, size = constant.line or program.line, constant.array.bytes
        cost = (
            "The program holds a second copy, and every compile works through it."
            if constant.embedded
            else "It cannot be sharded, and a NumPy array is sent to the device in every call."
        )
        yield Finding(
            "large_constant",
            f"{program.name} closes over an array of {byte_size(size)}, {constant.array}, which "
            f"it reads{at(line)}. {cost}",
            "Put it on the device once, and pass it to the step as an argument.",
            line,
            {
                "key": str(line),
                "expected_bytes": size if constant.embedded else None,
            },
        )


def is_replicated(program: Program) -> bool:
    enough = program.flops / program.devices >= _LEAST_REPLICATED_FLOPS
    return enough and program.copies_of_the_work > 1


def replicated_work(program: Program, line: Line | None, device_share: float) -> Finding:
    """`device_share` is the part of the loop's time that the step takes."""
    copies, flops = program.copies_of_the_work, program.flops / program.devices
    platform = "cpu" if jax.default_backend() == "cpu" else "accelerator"
    update = program.memory.output_bytes * _FLOPS_PER_STATE_BYTE[platform]
    saved = device_share * flops * (1 - 1 / copies) / (flops + update)
    who = f"All {copies}" if copies == program.devices else f"Groups of {copies}"
    return Finding(
        "replicated_work",
        f"{who} devices do the same work in {program.name}, because the batch{at(line)} is not "
        "split between them.",
        "Shard the batch's first axis over those devices, as with "
        "jax.device_put(batch, NamedSharding(mesh, PartitionSpec(mesh.axis_names))).",
        line,
        {"copies": copies, "expected_speedup": _speedup(saved)},
    )


def host_callback(program: Program, saved: float) -> Finding:
    """`saved` is the part of the loop's time that would go with the callbacks."""
    lines = [line for line, _ in program.callbacks.most_common()]
    places = ", ".join(str(line) for line in lines[:_MAX_NAMED] if line)
    count = program.callbacks.total()
    return Finding(
        "host_callback",
        f"{program.name} calls back into Python {'once' if count == 1 else f'{count} times'} a "
        f"step{places and f' at {places}'}, and the device waits for it.",
        "Remove the jax.debug.print or callback, and return the values as metrics.",
        lines[0] or program.line,
        {"expected_speedup": _speedup(saved)},
    )


def collective_bound(capture: Mapping[str, Any], programs: list[Program]) -> Finding | None:
    """`capture` is the summary of a trace."""
    split = capture["split_us"]
    waited, total = split["collectives"], sum(split.values())
    collectives = [each for program in programs for each in program.collectives]
    if capture["platform"] == "cpu":
        waited = _waited_on_cpu(capture, collectives)
    if not total or waited < _COLLECTIVE_SHARE * total:
        return None
    seconds = {op["name"]: op["total_us"] for op in capture["ops"]}
    # The part of a sum that is cut away had to be written first, which costs half as much again.
    cut = 1.5 * sum(seconds.get(name, 0) for program in programs for name in program.cuts)
    collectives.sort(key=lambda each: (-seconds.get(each.name, 0), -each.bytes * each.times))
    largest = collectives[:_MAX_NAMED]
    names = "; ".join(map(_describe, largest)) or ", ".join(
        [op["name"] for op in capture["ops"] if op["category"] == "collectives"][:_MAX_NAMED]
    )
    return Finding(
        "collective_bound",
        f"The devices wait on collectives for {split['collectives'] / total:.0%} of the captured "
        f"time.{names and f' The largest: {names}.'}",
        "Choose shardings that move less: split the batch rather than small weights, sum over "
        "devices once a step, or give each device a larger batch.",
        next((each.line for each in largest if each.line), None),
        {
            "step": min(capture["steps"], default=None),
            "share": split["collectives"] / total,
            "collectives": [plain_collective(each) for each in largest],
            "expected_speedup": _speedup((waited + min(cut, split["compute"] / 2)) / total),
        },
    )


def _waited_on_cpu(capture: Mapping[str, Any], collectives: list[Collective]) -> float:
    """Devices that share cores also wait for each other's turn, which no sharding mends."""
    split, devices = capture["split_us"], capture["devices"]
    turns = max(1.0, devices / core_count())
    waited = split["collectives"] - (split["compute"] + split["copies"]) * (turns - 1)
    if collectives and capture["steps"] and jax.process_count() == 1:
        once, per_byte = _CPU_COLLECTIVE_US
        longest = sum(each.times * (once + per_byte * each.bytes) for each in collectives)
        waited = min(waited, longest * devices * len(capture["steps"]))
    return float(waited)


def plain_collective(collective: Collective) -> dict[str, Any]:
    return {
        "kind": collective.kind,
        "bytes": collective.bytes,
        "count": collective.times,
        "module": collective.module,
        "where": str(collective.line) if collective.line else None,
    }


def _describe(collective: Collective) -> str:
    times = f", {collective.times} times a step" if collective.times > 1 else ""
    module = f" in {collective.module}" if collective.module else ""
    return f"{collective.kind} of {byte_size(collective.bytes)}{module}{at(collective.line)}{times}"


def _speedup(saved: float) -> float | None:
    speedup = 1 / (1 - min(saved, 0.99))
    return round(speedup, 2) if speedup >= _LEAST_SPEEDUP else None
