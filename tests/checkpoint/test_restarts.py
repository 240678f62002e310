"""Jobs that are killed from outside and started again."""

import itertools
import json
import os
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import flax_profiling as fp
from support import fork_server, processes
from support.helpers import fit, summary, tensorboard_scalars, traced_steps, wait_until

pytest_plugins = ["support.gcs"]


@jax.jit(donate_argnums=0)
def noisy_step(state, batch):
    """Any step that is left out, repeated or given other data changes the result."""
    key, noise = jax.random.split(state["key"])
    weights = jnp.sin(3 * state["weights"] + batch) + jax.random.normal(noise, (8,))
    return {"key": key, "weights": weights}, {"loss": weights.sum()}


def first_state():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    shardings = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("data"))
    key, weights = jax.jit(lambda: (jax.random.key(0), jnp.zeros(8)), out_shardings=shardings)()
    return {"key": key, "weights": weights}


def unbroken(steps):
    state = first_state()
    for batch in range(steps):
        state, _ = noisy_step(state, batch)
    return np.asarray(state["weights"])


def train_until_killed(folder, attempt, halt_after):
    noisy_step(first_state(), 0)

    def step_fn(state, batch):
        began = time.time()
        time.sleep(0.1)
        state, metrics = jax.block_until_ready(noisy_step(state, batch))
        processes.say("step", [batch + 1, time.time() - began])
        return state, {**metrics, "attempt": attempt}

    def batches(done):
        yield from range(done, halt_after)
        if os.fork() == 0:  # A loader's worker, which outlives the kill.
            wait_until(lambda: os.path.exists(f"{folder}/over") or time.sleep(0.2), 300)
            os._exit(0)
        processes.say("halted")
        time.sleep(300)

    callbacks = [
        fp.CheckpointCallback(every=10),
        fp.MetricsCallback(),
        fp.GoodputCallback(),
        fp.ProfileCallback(at_steps=[12], num_steps=2),
    ]
    options = {"step_fn": step_fn, "state": first_state(), "batches": batches}
    result = fit(folder, *callbacks, max_steps=30, **options)
    return [np.asarray(result.state["weights"]).tobytes().hex(), time.time()]


def test_a_job_killed_twice_ends_as_an_unbroken_one_does(tmp_path, request):
    request.addfinalizer((tmp_path / "over").touch)
    fork_server.shared()  # Its start is no part of the job.
    job, seconds, began = tmp_path / "job", {}, time.time()

    def is_stored(step):
        on_board = tensorboard_scalars(job / "job-0").get("loss", [(0, 0)])[-1][0]
        now = summary(job)
        saved = (job / f"checkpoints/{step // 10 * 10}").exists()
        return saved and now["step"] == on_board == step and len(now["captures"]) == now["attempts"]

    for attempt, halt_after in [(1, 15), (2, 23)]:
        with processes.Processes(train_until_killed, tmp_path, attempt, halt_after) as process:
            process.wait_for("halted")
            wait_until(lambda step=halt_after: is_stored(step))
            if attempt == 1:
                pid = process.children[0].pid
                with pytest.raises(RuntimeError, match=f"already running .* in process {pid}"):
                    fit(tmp_path, max_steps=1)
            process.kill()
            seconds.update(process.said("step"))
        assert summary(job)["status"] == "lost"
    with processes.Processes(train_until_killed, tmp_path, 3, 30) as process:
        ((weights, ended),) = process.results()
        seconds.update(process.said("step"))

    assert weights == unbroken(30).tobytes().hex()
    result = summary(job)
    assert (result["status"], result["step"], result["attempts"]) == ("finished", 30, 3)
    assert [attempt["lost_steps"] for attempt in result["history"]] == [5, 3, 0]
    assert result["goodput"]["lost_steps"] == 8
    by_the_tests_clock = sum(seconds.values()) / (ended - began)
    assert result["goodput"]["fraction"] == pytest.approx(by_the_tests_clock, abs=0.02)
    newest = [(step, (step + 9) // 10) for step in range(1, 31)]
    assert tensorboard_scalars(job / "job-0")["attempt"] == newest
    traces = [file for capture in result["captures"] for file in capture["files"]]
    assert [traced_steps(file) for file in set(traces)] == [[12, 13], [12, 13]]


def train_in_a_bucket(url, max_steps):
    def batches(done):
        for batch in itertools.count(done):
            if batch == done + 5:
                processes.say("training")
            time.sleep(0.02)
            yield batch

    callbacks = [
        fp.CheckpointCallback(every=4, keep=2),
        fp.MetricsCallback(),
        fp.ProfileCallback(num_steps=2, all_processes=True),
    ]
    options = {"step_fn": noisy_step, "state": first_state(), "batches": batches}
    result = fit(url, *callbacks, name="run", max_steps=max_steps, **options)
    return [result.stop_reason, result.step]


def test_two_processes_in_a_bucket_are_preempted_and_finish(bucket, tmp_path):
    with processes.Processes(train_in_a_bucket, bucket.url, None, count=2) as job:
        job.wait_for("training", process=1)
        job.signal(signal.SIGTERM, process=1)
        (reason, step), other = job.results()
    assert other == [reason, step] and reason == "preempted"
    assert summary(f"{bucket.url}/run")["status"] == "preempted"

    # As a kill leaves them: at a step that is saved again, and at one that is not.
    last = step + 4
    ledger = json.loads(bucket.read("run/checkpoints.json"))
    ledger["steps"] += [last, last + 1]
    bucket.put("run/checkpoints.json", json.dumps(ledger).encode())
    for half_written in (last, last + 1):
        bucket.put(f"run/checkpoints/{half_written}/default/_METADATA", b"{")
    elsewhere = {"FLAX_PROFILING_STAGING_DIR": str(tmp_path / "another machine")}
    endings = processes.run(train_in_a_bucket, bucket.url, last, count=2, env=elsewhere)
    assert endings == [["max_steps", last]] * 2

    result = summary(f"{bucket.url}/run")
    assert (result["status"], result["processes"]) == ("finished", ["run-0", "run-1"])
    assert (result["attempts"], result["goodput"]["lost_steps"]) == (2, 0)
    copy = bucket.download("run", tmp_path / "copy")
    for name in ("run-0", "run-1"):
        traces = sorted(copy.glob(f"plugins/profile/*/{name}.xplane.pb"))
        assert [traced_steps(file) for file in traces] == [[2, 3], [step + 2, step + 3]]
    steps = [step for step, _ in tensorboard_scalars(copy / "run-0")["loss"]]
    assert steps == list(range(1, last + 1))
    kept = sorted(map(int, os.listdir(copy / "checkpoints")))
    assert kept == [max(step, (last - 1) // 4 * 4), last]
    with ocp.CheckpointManager(f"{bucket.url}/run/checkpoints") as manager:
        state = manager.restore(last, args=ocp.args.StandardRestore(first_state()))
    assert np.asarray(state["weights"]).tobytes() == unbroken(last).tobytes()


def fail_to_save(url):
    with pytest.raises((OSError, RuntimeError)) as failure:
        train_in_a_bucket(url, 3)
    return str(failure.value)


@pytest.mark.skipif(not hasattr(ocp.AsyncCheckpointer, "cancel"), reason="needs Orbax 0.12.4")
def test_both_processes_exit_when_the_bucket_refuses_the_save_of_process_0(bucket):
    # Orbax has the other processes wait for this folder.
    bucket.fail(403, match="checkpoints/3/.*array_metadatas", kinds=["upload"])
    first, second = processes.run(fail_to_save, bucket.url, count=2)
    assert "step 3 could not be saved" in first and "Process 0 failed" in second
    assert not [name for name in bucket.names() if name.endswith("3/commit_success.txt")]


def test_a_job_that_is_live_in_this_process_is_refused_until_it_ends(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    with fp.Run(name="job", output_dir=tmp_path):
        with pytest.raises(RuntimeError, match="already running"):
            fit(tmp_path / "link", max_steps=1)
        assert fit(tmp_path, name="other", max_steps=1).step == 1
    assert summary(fit(tmp_path, max_steps=1))["attempts"] == 2
