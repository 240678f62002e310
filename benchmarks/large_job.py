"""How long the summary of a very large job takes, on a disk and in an emulated bucket.

    python benchmarks/large_job.py [--processes N] [--attempts N] [--latency-ms N]

Every process has a finding in every attempt, the worst case for the number of files to read.
The emulator comes with the `test` extra.
"""

import argparse
import bisect
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import describe_machine

from flax_profiling._job.log import layout
from flax_profiling._storage.bucket.store import inline_metadata
from flax_profiling._storage.pieces import is_piece, piece_name

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.gcs import Bucket, Emulator

STEPS = 3000
REDONE = 100
# About what merging leaves of an attempt of some days.
PIECES = 30

# Runs in a process of its own, which shares no GIL with the emulator.
READER = """
import json, sys, time
from flax_profiling import load_job
start = time.perf_counter()
summary = load_job(sys.argv[1]).summary()
seconds = time.perf_counter() - start
findings = sum(finding.get("process_count", 1) for finding in summary["findings"])
print(json.dumps([seconds, summary["step"], findings]))
"""


def lines(records: list[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def events(attempt: int, steps: int) -> list[dict[str, Any]]:
    start, first = 1.7e9 + attempt * 2 * STEPS, (attempt - 1) * (STEPS - REDONE)
    step = {"type": "step", "before_us": [900_000, 890_000, 880_000, 870_000]}
    return [
        {"type": "attempt_begin", "time": start, "format": layout.FORMAT},
        {"type": "start", "time": start, "step": first},
        *({**step, "step": first + n, "time": start + n} for n in range(1, steps + 1)),
    ]


def job_files(processes: int, attempts: int) -> Iterator[tuple[str, list[bytes]]]:
    """Each file's path and pieces. A summary reads the steps of process 0, so only it has any."""
    for attempt in range(1, attempts + 1):
        for process in range(processes):
            run = layout.run_name("llm", process)
            manifest = {"format": layout.FORMAT, "name": "llm", "attempt": attempt}
            yield layout.manifest_path(run, attempt), [json.dumps(manifest).encode()]
            log = events(attempt, 0 if process else STEPS)
            size = len(log) // PIECES + 2
            pieces = [lines(log[at : at + size]) for at in range(0, len(log), size)]
            yield layout.stream_path(run, "events", attempt), pieces
            finding = {
                "type": "finding",
                "attempt": attempt,
                "process": process,
                "kind": "recompile",
                "step": 2,
                "cost_seconds": 1.5,
                "message": "train_step was compiled again at step 2.",
            }
            yield layout.stream_path(run, "notes", attempt), [lines([finding])]


def store_job(folder: Path, bucket: Bucket, processes: int, attempts: int) -> None:
    for path, pieces in job_files(processes, attempts):
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_bytes(b"".join(pieces))
        start = 0
        for data in pieces:
            name = piece_name(path, start, start + len(data)) if "jsonl" in path else path
            bucket.put(f"llm/{name}", data, inline_metadata(data) if is_piece(name) else None)
            start += len(data)


def index_names(emulator: Emulator, bucket: Bucket) -> None:
    """Cloud Storage keeps names sorted. The emulator would go through all for each listing."""
    names, objects = bucket.names(), emulator.storage.objects[bucket.name]

    def with_prefix(_: str, prefix: str) -> list[tuple[str, Any]]:
        start, end = (bisect.bisect_left(names, key) for key in (prefix, prefix + "\U0010ffff"))
        return [(name, objects[name]) for name in names[start:end]]

    emulator.storage._list_live_candidates = with_prefix


def summary_seconds(url: str, environment: dict[str, str], expected: list[int]) -> float:
    output = subprocess.check_output([sys.executable, "-c", READER, url], env=environment)
    seconds, *found = json.loads(output)
    if found != expected:
        raise SystemExit(f"The summary of {url} has step and findings {found}, not {expected}.")
    return float(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=1024)
    parser.add_argument("--attempts", type=int, default=20)
    parser.add_argument("--latency-ms", type=float, default=30)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    expected = [options.attempts * (STEPS - REDONE) + REDONE, options.processes * options.attempts]
    with tempfile.TemporaryDirectory() as folder, Emulator() as emulator:
        bucket = emulator.new_bucket()
        store_job(Path(folder), bucket, options.processes, options.attempts)
        index_names(emulator, bucket)
        print(describe_machine())
        print(
            f"{options.processes} processes, {options.attempts} attempts of {STEPS} steps, "
            f"{len(bucket.names())} objects; {options.rounds} round(s), median"
        )
        environment = {**os.environ, **emulator.environment}
        for label, url, latency in (
            ("local disk", folder, 0),
            ("emulator", f"{bucket.url}/llm", 0),
            (f"emulator + {options.latency_ms:g} ms", f"{bucket.url}/llm", options.latency_ms),
        ):
            bucket.latency_seconds = latency / 1000
            times = []
            for _ in range(options.rounds):
                bucket.requests.clear()
                times.append(summary_seconds(url, environment, expected))
            requests = f"{bucket.requests.total():6} requests {dict(bucket.requests) or ''}"
            print(f"{label:<20} {statistics.median(times):6.2f} s {requests}", flush=True)


if __name__ == "__main__":
    main()
