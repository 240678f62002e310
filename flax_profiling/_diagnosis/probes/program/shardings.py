"""Reads from a program's shardings how many of its devices hold the same data."""

from typing import Any

import numpy as np

from flax_profiling._diagnosis.probes.program.hlo_text import Module

# Which piece of an array each device holds.
Pieces = tuple[int, ...]


def pieces_of_arguments(module: Module, executable: Any) -> list[Pieces]:
    """Where that cannot be known, each device is taken to have a piece of its own."""
    devices, count = module.devices, len(module.entry.parameters())
    shardings = executable.get_parameter_shardings() if devices > 1 else None
    if not shardings or len(shardings) != count:
        return [tuple(range(devices))] * count
    keys = [sharding.SerializeToString() for sharding in shardings]
    distinct = dict(zip(keys, shardings, strict=True))
    pieces = {key: _pieces(sharding, devices) for key, sharding in distinct.items()}
    return [pieces[key] for key in keys]


def copies_of_the_work(module: Module, arguments: list[Pieces]) -> int:
    """How many devices compute each result. Devices with the same arguments do the same work."""
    if module.devices == 1 or not arguments:
        return 1
    # A program that asks which device it is on can split the work by itself.
    if any(each.opcode in ("partition-id", "replica-id") for each in module.instructions()):
        return 1
    return module.devices // len(set(zip(*set(arguments), strict=True)))


def _pieces(sharding: Any, devices: int) -> Pieces:
    # Replicated is the message's default, and so also the type of any newer form of sharding.
    if not sharding.SerializeToString():
        return (0,) * devices
    tiles, order = sharding.tile_assignment_dimensions, sharding.tile_assignment_devices
    if not tiles or sharding.last_tile_dims:
        return tuple(range(devices))
    if not order:
        grid = np.arange(devices).reshape(sharding.iota_reshape_dims)
        order = grid.transpose(sharding.iota_transpose_perm).ravel()
    copies = tiles[-1] if sharding.replicate_on_last_tile_dim else 1
    return tuple((np.argsort(order) // copies).tolist())
