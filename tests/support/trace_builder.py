"""Builds XSpace files in the shapes that accelerators' profilers write. Times are microseconds."""

import itertools

from flax_profiling._profile.trace import summarize_trace, xspace


class Space:
    def __init__(self):
        self.message = xspace.XSpace()
        self._planes = {}

    def plane(self, name):
        if name not in self._planes:
            self._planes[name] = Plane(self.message.planes.add(name=name.encode()))
        return self._planes[name]

    def gpu(self, index=0):
        return self.plane(f"/device:GPU:{index}")

    def program(self, name, identifier, *ops):
        """Each op is (name, opcode, op_name, *the ops that it calls)."""
        proto = xspace.HloProto()
        ids = itertools.count(1)

        def add_computation(ops):
            called = [[add_computation(op[3:])] if op[3:] else [] for op in ops]
            computation = proto.hlo_module.computations.add(id=next(ids))
            for (name, opcode, op_name, *_), callees in zip(ops, called, strict=True):
                computation.instructions.add(
                    name=name.encode(),
                    opcode=opcode.encode(),
                    id=next(ids),
                    metadata={"op_name": op_name.encode()},
                    called_computation_ids=callees,
                )
            return computation.id

        add_computation(ops)
        stats = {"Hlo Proto": proto.SerializeToString()}
        self.plane("/host:metadata").describe(f"{name}({identifier})", **stats)

    def write(self, path):
        path.write_bytes(self.message.SerializeToString())
        return path

    def summary(self, folder):
        return summarize_trace([self.write(folder / "built.xplane.pb")])


class Plane:
    def __init__(self, message):
        self._message = message
        self._lines, self._events, self._strings = {}, {}, {}

    def describe(self, event_name, /, display_name="", **stats):
        if event_name not in self._events:
            key = self._events[event_name] = len(self._events) + 1
            metadata = self._message.event_metadata.add(key=key).value
            metadata.name, metadata.display_name = event_name.encode(), display_name.encode()
            self._add_stats(metadata, stats)
        return self._events[event_name]

    def add(self, line, event_name, start, duration, /, line_id=None, origin=0, **stats):
        if line not in self._lines:
            self._lines[line] = self._message.lines.add(
                id=line_id or len(self._lines), name=line.encode(), timestamp_ns=origin * 1000
            )
        event = xspace.XEvent(
            metadata_id=self.describe(event_name),
            offset_ps=start * 10**6,
            duration_ps=duration * 10**6,
        )
        self._add_stats(event, stats)
        self._lines[line].events.append(event.SerializeToString())

    def kernel(self, kernel, start, duration, /, stream="Stream #7(Compute)", **stats):
        self.add(stream, kernel, start, duration, kernel_details="regs:32", **stats)

    def _string(self, value):
        if value not in self._strings:
            self._strings[value] = len(self._strings) + 1
            self._message.stat_metadata.add(key=len(self._strings)).value.name = value.encode()
        return self._strings[value]

    def _add_stats(self, owner, stats):
        for name, value in stats.items():
            stat = owner.stats.add(metadata_id=self._string(name))
            if isinstance(value, bytes):
                stat.bytes_value = value
            elif isinstance(value, str):
                stat.ref_value = self._string(value)
            elif value < 2**63:
                stat.int64_value = value
            else:
                stat.uint64_value = value


def op_times(summary):
    return {op["name"]: op["total_us"] for op in summary["ops"]}


def module_times(summary):
    return {row["path"]: (row["forward_us"], row["backward_us"]) for row in summary["modules"]}


def split(compute=0, collectives=0, copies=0, idle=0):
    return {"compute": compute, "collectives": collectives, "copies": copies, "idle": idle}
