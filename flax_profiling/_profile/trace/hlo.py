"""What the compiled programs in a trace's metadata plane say about each op.

NNX gives its modules no scope, and Equinox gives all layers of a class the same. Those are named
from the Python stack of each op.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from flax_profiling._profile.trace import xspace
from flax_profiling._profile.trace.op_names import COLLECTIVES, op_category, parse_op_name
from flax_profiling._profile.trace.xspace import Plane, program_id, text

_LIBRARY_FILE = re.compile(
    r"/(jax/(_src|experimental)/|optax/|flax/(?!nnx/nn/)\w+/|equinox/(_|internal/))"
)
_MODEL_FILE = re.compile(r"/(flax/nnx|equinox)/")

_JITTED = re.compile(rb"(?:p?jit|pmap)\((.*?)\)/")
_WRAPPERS = {b"fusion", b"async-start", b"async-update", b"async-done"}
_HEAVY = {b"dot", b"ragged-dot", b"scaled-dot", b"convolution", b"custom-call"}


class CallSite(NamedTuple):
    """One place in the model's code where a module is called."""

    label: str  # The classes on the stack, and where the last is called: `Net/Linear@net.py:9:4`.
    locations: tuple[int, ...]


class CallSites:
    """The call sites of one program's stack frames."""

    def __init__(self, index: Any, jitted_function: str) -> None:
        files = dict(enumerate((text(n).replace("\\", "/") for n in index.file_names), 1))
        functions = dict(enumerate(map(text, index.function_names), 1))
        self._sites: dict[int, CallSite] = {}
        if not any(map(_MODEL_FILE.search, files.values())):
            return
        locations = dict(enumerate(index.file_locations, 1))
        # Frame -> its classes, its locations and its own position. Parents come before children.
        stacks: dict[int, tuple[tuple[str, ...], tuple[int, ...], str]] = {}
        for frame_id, frame in enumerate(index.stack_frames, 1):
            if (at := locations.get(frame.file_location_id)) is None:
                continue
            classes, callers, caller = stacks.get(frame.parent_frame_id, ((), (), ""))
            file = files.get(at.file_name_id, "")
            owner, _, method = functions.get(at.function_name_id, "").rpartition(".")
            if method == jitted_function:
                classes = ()  # The callers of the step are not part of the model.
            if owner and method == "__call__" and not _LIBRARY_FILE.search(file):
                classes += (owner.rpartition(".")[2],)
                label = "/".join(classes) + (f"@{caller}" if len(classes) > 1 else "")
                self._sites[frame_id] = CallSite(label, callers)
            elif classes and frame.parent_frame_id in self._sites:
                self._sites[frame_id] = self._sites[frame.parent_frame_id]
            position = f"{file.rpartition('/')[2]}:{at.line}:{at.column}"
            stacks[frame_id] = (classes, (*callers, frame.file_location_id), position)

    def get(self, frame_id: int) -> CallSite | None:
        """Returns the innermost module call that a frame is in."""
        return self._sites.get(frame_id)


def kernel_owner(argument: str) -> tuple[str, ...]:
    """Returns ("mlp", "up") for the argument `state['mlp']['up']['kernel'].value`, else ()."""
    keys = re.findall(r"\w+", argument.removesuffix(".value"))[1:]
    if keys[-1:] not in (["kernel"], ["weight"]):
        return ()
    while keys[0].isdigit() or keys[0] == "params":
        del keys[0]
    return tuple(keys[:-1])


def common_path(owners: Iterable[tuple[str, ...]]) -> str:
    """Names the modules that one line calls in a loop, as in `layers/*/up`; "" if none fits."""
    owners = set(owners)
    if len({len(owner) for owner in owners}) != 1:
        return ""
    keys = [column[0] if len(set(column)) == 1 else "*" for column in zip(*owners, strict=True)]
    return "" if set(keys) == {"*"} else "/".join(keys)


class Instruction(NamedTuple):
    """An op as its program describes it."""

    opcode: str
    category: str
    module: str
    backward: bool


class Program:
    """One compiled function. An empty one stands in when the trace has no HLO."""

    def __init__(self, hlo_proto: bytes = b"") -> None:
        module = xspace.HloProto.FromString(hlo_proto).hlo_module
        self._computations = {each.id: each.instructions for each in module.computations}
        self._by_name = {text(op.name): op for ops in self._computations.values() for op in ops}
        jitted = (_JITTED.match(op.metadata.op_name) for op in self._by_name.values())
        counts = Counter(text(match[1]) for match in jitted if match)
        function = max(counts, key=counts.__getitem__, default="")
        self._sites = CallSites(module.stack_frame_index, function)

    def instruction(self, name: str) -> Instruction | None:
        op = self._by_name.get(name)
        if op is None:
            return None
        source = self._source(op)
        if not source.op_name and op.opcode in _HEAVY and name in self._first_users:
            # XLA drops the metadata of some convolutions, and leaves it on the reshape after them.
            source = self._source(self._first_users[name])
        module, backward = parse_op_name(text(source.op_name))
        unnamed = not module or all(scope.startswith("eqx.nn.") for scope in module.split("/"))
        if unnamed and (site := self._sites.get(source.stack_frame_id)):
            module = common_path(self._kernel_owners.get(site, ())) or site.label
        return Instruction(text(op.opcode), self._category(op), module, backward)

    def name_of_kernel(self, kernel: str) -> str | None:
        """Returns the instruction for which XLA generated a GPU kernel of that name."""
        return self._by_kernel.get(kernel.removesuffix(".kd"))

    @functools.cached_property
    def _by_kernel(self) -> dict[str, str]:
        return {re.sub(r"\W", "_", name): name for name in self._by_name}

    @functools.cached_property
    def _first_users(self) -> dict[str, Any]:
        users: dict[str, Any] = {}
        for ops in self._computations.values():
            names = {op.id: text(op.name) for op in ops}
            for op in ops:
                for key in op.operand_ids:
                    users.setdefault(names.get(key, ""), op)
        return users

    def _inner(self, op: Any) -> list[Any]:
        if op.opcode not in _WRAPPERS:
            return []
        return [
            each for key in op.called_computation_ids for each in self._computations.get(key, ())
        ]

    def _category(self, op: Any) -> str:
        inner = [op_category(text(each.opcode)) for each in self._inner(op)]
        if COLLECTIVES in inner:
            return COLLECTIVES
        if op.opcode == b"fusion":
            return op_category("copy" if op.name.startswith(b"wrapped_copy") else "fusion")
        if op.opcode in _WRAPPERS:
            return inner[-1] if inner else op_category(text(op.name))
        return op_category(text(op.opcode))

    def _source(self, op: Any) -> Any:
        """Returns the metadata that best says where an op came from: a fusion has many."""
        named = [each for each in self._inner(op) if b"/" in each.metadata.op_name]
        for each in named:
            if each.opcode in _HEAVY:
                return each.metadata
        if op.metadata.op_name or not named:
            return op.metadata
        scopes = [each.metadata.op_name.rpartition(b"/")[0] for each in named]
        return named[scopes.index(Counter(scopes).most_common(1)[0][0])].metadata

    @functools.cached_property
    def _kernel_owners(self) -> dict[CallSite, set[tuple[str, ...]]]:
        """Finds whose weights the forward matmuls at each call site read."""
        found = defaultdict(set)
        for ops in self._computations.values():
            owners: dict[int, tuple[str, ...]] = {}
            for op in ops:  # Operands come before their users.
                read = [owners[key] for key in op.operand_ids if owners.get(key)]
                if op.opcode == b"parameter":
                    owners[op.id] = kernel_owner(text(op.metadata.op_name))
                elif read and any(each.opcode in _HEAVY for each in (op, *self._inner(op))):
                    source = self._source(op)
                    site = self._sites.get(source.stack_frame_id)
                    if site and not parse_op_name(text(source.op_name))[1]:
                        found[site].update(read)
                elif read and len(op.operand_ids) == 1:  # A cast, a transpose or an all-gather.
                    owners[op.id] = read[0]
        return found


class Programs:
    """The programs in one file. It holds all that the process compiled; few of them ran."""

    def __init__(self, planes: Iterable[Plane]) -> None:
        self._protos: dict[str, Any] = {}
        self._parsed: dict[str, Program] = {}
        self.names: dict[str, str] = {}
        self._ids: dict[str, set[str]] = defaultdict(set)
        for plane in planes:
            if plane.name != "/host:metadata":
                continue
            hlo_stats = plane.stat_ids({"Hlo Proto"})
            for key, metadata in plane.metadata.items():
                named = re.fullmatch(r"(.*)\((\d+)\)", text(metadata.name))
                identifier = program_id(named[2] if named else key)
                for stat in metadata.stats:
                    if stat.metadata_id in hlo_stats:
                        self._protos[identifier] = stat
                        self.names[identifier] = named[1] if named else text(metadata.name)
                        self._ids[self.names[identifier]].add(identifier)

    def get(self, identifier: str) -> Program:
        """Returns the program with that id, parsing it on first use."""
        if identifier not in self._parsed:
            stat = self._protos.get(identifier)
            self._parsed[identifier] = Program(b"" if stat is None else stat.bytes_value)
        return self._parsed[identifier]

    def identify(self, identifier: object, module_name: object) -> str:
        """Returns an event's program id. Older traces give only the program's name."""
        candidates = self._ids.get(str(module_name), ())
        return program_id(identifier) or (next(iter(candidates)) if len(candidates) == 1 else "")
