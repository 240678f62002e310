"""What a long history costs a restart, and what many attempts cost a summary.

    python benchmarks/restart.py [--steps 1000000] [--latency-ms 30]

The restarted attempt has a GoodputCallback, which needs the history. Its 200 steps each leave the
GIL ten times, as dispatch and loading do. Each figure stands beside that of a job with one short
attempt. The emulator comes with the `test` extra.
"""

import argparse
import contextlib
import io
import itertools
import os
import sys
import tempfile
import time
from pathlib import Path

from harness import describe_machine

import flax_profiling as fp
from flax_profiling._storage.bucket.store import inline_metadata
from flax_profiling._storage.pieces import piece_name

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.gcs import Bucket, Emulator
from support.generated import write_attempt, write_totals


def write(job: Path, attempts: int, steps: int, totals: bool = True) -> int:
    """Each attempt is killed, and loses a step. Returns the step to go on from."""
    start = time.time() - attempts * (0.1 * steps + 2)
    for index in range(attempts):
        where = {"attempt": index + 1, "start": start, "start_step": index * (steps - 1)}
        start = write_attempt(job, [0.1] * steps, status=None, **where) + 1
    if totals:
        write_totals(job)
    return attempts * (steps - 1)


def upload(job: Path, bucket: Bucket) -> None:
    for file in job.glob("*/*"):
        name, data = str(file.relative_to(job.parent)), file.read_bytes()
        if file.suffix == ".json":
            bucket.put(name, data)
        elif data:
            bucket.put(piece_name(name, 0, len(data)), data, inline_metadata(data))


def restart(label: str, folder: str, name: str, start_step: int, steps: int = 200) -> None:
    options = {"name": name, "output_dir": folder, "start_step": start_step}
    began = time.perf_counter()
    callbacks = [fp.MetricsCallback(sinks=[]), fp.GoodputCallback()]
    with (
        contextlib.redirect_stdout(io.StringIO()),
        fp.Run(**options, max_steps=start_step + steps, callbacks=callbacks) as run,
    ):
        for index, _ in enumerate(run.batches(itertools.count())):
            if not index:  # Finding the data's place is part of the start.
                started = time.perf_counter()
            with run.step():
                for _ in range(10):
                    time.sleep(0.001)
        trained = time.perf_counter()
    ended = time.perf_counter()
    print(
        f"  {label:<40} start {started - began:5.2f} s, "
        f"{(trained - started) / steps * 1e3:5.1f} ms a step, end {ended - trained:5.2f} s",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--latency-ms", type=float, default=30)
    options = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder, Emulator() as emulator:
        print("A restart on a local disk, after")
        for name, label, steps, totals in (
            ("first", "10 steps (this one also imports)", 10, True),
            ("short", "10 steps", 10, True),
            ("long", f"{options.steps:,} steps", options.steps, True),
            ("old", f"{options.steps:,} steps of format 1.0", options.steps, False),
        ):
            restart(label, folder, name, write(Path(folder, name), 1, steps, totals))

        print("A summary of attempts of 100 steps")
        for attempts in (200, 1600):
            write(job := Path(folder, f"many{attempts}"), attempts, 100)
            began = time.process_time()
            fp.load_job(job).summary()
            print(f"  {attempts:,} attempts: {time.process_time() - began:.2f} s of CPU")

        print(f"A restart of one step in a bucket that adds {options.latency_ms:g} ms, after")
        os.environ.update(emulator.environment, FLAX_PROFILING_STAGING_DIR=f"{folder}/staging")
        for attempts in (1, 200):
            bucket, job = emulator.new_bucket(), Path(folder, f"bucket{attempts}")
            step = write(job, attempts, 100)
            upload(job, bucket)
            bucket.latency_seconds = options.latency_ms / 1000
            restart(f"{attempts} attempts that stored no totals", bucket.url, job.name, step, 1)
            restart("and one more that did", bucket.url, job.name, step + 1, 1)


if __name__ == "__main__":
    main()
