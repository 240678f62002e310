"""Measures the time and peak memory of summarising a trace at the size limit.

Each trace is a real one whose events are repeated, later each time, until it is that large:

    python benchmarks/trace_summary.py [FILE.xplane.pb ...]

With no file it captures a small CPU job.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from flax_profiling._profile.trace import MAX_TRACE_BYTES, summarize_in_subprocess, xspace

CPU_JOB = """
import sys, jax, jax.numpy as jnp
step = jax.jit(lambda x: jax.lax.fori_loop(0, 2000, lambda _, x: jnp.tanh(x @ x), x))
x = step(jnp.ones((32, 32))).block_until_ready()
options = jax.profiler.ProfileOptions()
options.python_tracer_level = 0
with jax.profiler.trace(sys.argv[1], profiler_options=options):
    with jax.profiler.StepTraceAnnotation("train", step_num=1):
        step(x).block_until_ready()
"""

MEASURE = """
import gc, sys, time
from flax_profiling._profile.trace import summarize_trace
gc.disable()
start = time.process_time()
summarize_trace(sys.argv[1:])
peak = [line for line in open("/proc/self/status") if line.startswith("VmHWM")][0].split()[1]
print(f"{time.process_time() - start:.0f} s of CPU, {int(peak) / 2**20:.1f} GiB peak")
"""


def enlarge(source: Path, target: Path) -> int:
    """Repeats the devices' events (on CPU, the host's), the slow ones, and returns how many."""
    space = xspace.XSpace.FromString(source.read_bytes())
    planes = [plane for plane in space.planes if plane.name.startswith(b"/device:")] or space.planes
    originals = []
    for plane in planes:
        names = (b"_p", b"_c") if plane.name == b"/host:CPU" else (b"device_offset_ps",)
        moving = {entry.key for entry in plane.stat_metadata if entry.value.name in names}
        for line in plane.lines:
            originals += [(line, xspace.XEvent.FromString(data), moving) for data in line.events]
    period = max(event.offset_ps + event.duration_ps for _, event, _ in originals)
    size, count = space.ByteSize(), len(originals)
    while True:
        for line, event, moving in originals:
            event.offset_ps += period
            for stat in event.stats:
                if stat.metadata_id in moving:
                    kind = stat.WhichOneof("value")
                    setattr(stat, kind, getattr(stat, kind) + period)
            data = event.SerializeToString()
            size += len(data) + 2 + (len(data) > 127)
            if size > MAX_TRACE_BYTES - 2**16:
                target.write_bytes(space.SerializeToString())
                return count
            line.events.append(data)
            count += 1


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        sources = [Path(name) for name in sys.argv[1:]]
        if not sources:
            subprocess.run([sys.executable, "-c", CPU_JOB, folder], check=True)
            sources = list(Path(folder).rglob("*.xplane.pb"))
        for source in sources:
            start = time.perf_counter()
            platform = summarize_in_subprocess([source], timeout_seconds=600)["platform"]
            seconds = time.perf_counter() - start
            print(
                f"{platform}, {source.stat().st_size / 2**20:.1f} MiB: {seconds:.2f} s in a child"
            )
            large = Path(folder) / "large.pb"
            count = enlarge(source, large)
            result = subprocess.check_output([sys.executable, "-c", MEASURE, large], text=True)
            print(f"{platform}, {large.stat().st_size / 2**20:.0f} MiB, {count:,} events: {result}")


if __name__ == "__main__":
    main()
