"""The job behind tests/fixtures. To store a new format's, in tests/: python -m support.fixture_job

Fixtures of released formats are never written again.
"""

import itertools
import json
import sys
import time

import jax
import numpy as np

import flax_profiling as fp
from flax_profiling._job import totals
from flax_profiling._job.log.layout import FORMAT
from support.helpers import At, wait_until
from support.paths import ROOT

FIXTURES = ROOT / "tests/fixtures"


@jax.jit
def update(state, batch):
    count = state["count"] + 1
    return {"count": count, "weights": state["weights"] * 2}, {"loss": 1 / count}


def train(output_dir, max_steps, *callbacks):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("all",))
    everywhere = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    state = {"count": np.int32(0), "weights": np.arange(4, dtype=np.float32)}
    state = jax.tree.map(lambda x: jax.make_array_from_process_local_data(everywhere, x), state)

    def step_fn(state, batch):
        state, metrics = update(state, batch)
        return state, {**metrics, "odd": float("nan"), "text": "no number"}

    trainer = fp.Trainer(
        step_fn,
        name="job",
        output_dir=output_dir,
        group="fixtures",
        config={"learning_rate": 0.5, "api_key": "never-stored"},
        callbacks=[fp.MetricsCallback(), fp.CheckpointCallback(every=4, keep=1), *callbacks],
    )
    return trainer.fit(state, lambda done: itertools.repeat(0), max_steps=max_steps)


def attempt(output_dir, hangs):
    """The first attempt is killed at step 6, after the checkpoint of step 4."""
    from support.processes import say

    # No path of the machine that writes the fixture belongs in it.
    sys.argv = ["train.py"]
    jax.config.update("jax_traceback_in_locations_limit", 0)

    # So short a job would have no running totals.
    totals.CHAPTER_LINES = 4

    def show(run):
        pixels = np.eye(4, dtype=np.float32)
        run.log({"sample": fp.Text("a"), "eye": fp.Image(pixels), "w": fp.Histogram(pixels)})

    def hang(run):
        run._loop.internals.settle()
        say("stuck")
        time.sleep(600)

    profile = fp.ProfileCallback(skip_first=None if hangs else 1, num_steps=2, all_processes=True)
    last = At(6, hang) if hangs else fp.HealthCallback()
    train(output_dir, 8, profile, fp.GoodputCallback(), At(3, show), last)


def write(output_dir, is_saved, env=None):
    from support.processes import Processes, run

    with Processes(attempt, output_dir, True, count=2, env=env) as job:
        for process in range(2):
            job.wait_for("stuck", process=process)
        wait_until(is_saved)
        time.sleep(15)  # Until the last records have been sent.
    run(attempt, output_dir, False, count=2, env=env)


def read(job_folder):
    """What a fixture must go on giving, with its place on the disk left out."""
    job = fp.load_job(job_folder)
    text = json.dumps({"summary": job.summary(), "metrics": job.metrics()}, ensure_ascii=False)
    return json.loads(text.replace(job.directory, "JOB"), parse_constant=str)


def main():
    from support.gcs import Emulator

    folder = FIXTURES / f"format-{FORMAT}"
    folder.mkdir(parents=True)
    write(folder / "local", (folder / "local/job/checkpoints/4").exists)
    with Emulator() as emulator:
        bucket = emulator.new_bucket()
        write(bucket.url, lambda: bucket.names("job/checkpoints/4/commit"), emulator.environment)
        bucket.download("job", folder / "bucket/job")
    for mark in folder.rglob("commit_success.txt"):
        mark.write_text(mark.read_text().replace(f"{folder}/", ""))
    for kind in ("local", "bucket"):
        expected = json.dumps(read(folder / kind / "job"), indent=1)
        (folder / kind / "expected.json").write_text(expected + "\n")


if __name__ == "__main__":
    main()
