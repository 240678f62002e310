"""Two real processes under `jax.distributed`. A launch takes seconds, so each runs many fits."""

import json
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import flax_profiling as fp
from flax_profiling._checkpoint import folder as checkpoint_folder
from flax_profiling._jax import distributed
from support import processes
from support.helpers import At, ListSink, findings, fit, summary, traced_steps


def spread(values, *axes):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    sharding = NamedSharding(mesh, PartitionSpec(*axes))
    return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)


@jax.jit(donate_argnums=0)
def sharded_step(weights, batch):
    weights = weights + 1
    return weights, {"loss": weights.sum(), "by_row": weights * 2}


def together(folder, name, *callbacks, **options):
    """A fit whose every step needs every process."""
    state = spread(np.arange(8, dtype=np.float32), "data")
    return fit(folder, *callbacks, name=name, step_fn=sharded_step, state=state, **options)


def slowly(done=0):
    for _ in range(20_000):
        time.sleep(0.005)
        yield 0


def on(process, action):
    return lambda run: jax.process_index() == process and action(run)


def terminate(run=None):
    os.kill(os.getpid(), signal.SIGTERM)


def ending(result):
    return [result.stop_reason, result.step]


def failure(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def saved(folder):
    return sorted(map(int, os.listdir(Path(folder, "checkpoints"))))


def mixed_state():
    return {
        "weights": spread(np.arange(8, dtype=np.float32), "data"),
        "key": spread(np.zeros(2, np.uint32)),
        "count": jnp.asarray(0),
        "python": 0,
    }


def mixed_step(state, batch):
    weights, metrics = sharded_step(state["weights"], batch)
    rest = {name: jax.tree.map(lambda x: x + 1, state[name]) for name in state if name != "weights"}
    return {"weights": weights, **rest}, metrics


def many_fits(folder):
    index, seen = jax.process_index(), {}

    def observed():
        sinks = ListSink(), ListSink()
        metrics = [fp.MetricsCallback(sinks=sinks[:1])]
        metrics.append(fp.MetricsCallback(sinks=sinks[1:], all_processes=True))
        profile = fp.ProfileCallback(num_steps=2, all_processes=True)
        wall = time.time
        time.time = lambda: wall() + 4000 * index
        result = together(folder, None, profile, *metrics, max_steps=4)
        time.time = wall
        opened = [[info.run_name for info in sink.infos] for sink in sinks]
        return [result.directory, opened, [len(sink.series.get("loss", ())) for sink in sinks]]

    seen["observed"] = observed()
    together(folder, "first", fp.ProfileCallback(num_steps=1), max_steps=2)

    stop = At(3, on(1, lambda run: run.request_stop("enough")))
    seen["stop"] = ending(together(folder, "stop", stop, fp.CheckpointCallback(), batches=slowly))

    timed = fp.CheckpointCallback(every_seconds=1e6 if index else 0.01, keep=None)
    two = on(0, lambda run: len(timed._archive._folder.steps()) > 1 and run.request_stop())
    watch = type("Watch", (fp.Callback,), {"on_step_end": lambda self, run, step: two(run)})
    seen["timed"] = ending(together(folder, "timed", timed, watch(), batches=slowly))

    bad = At(3, on(1, lambda run: run.request_stop("nonfinite")))
    together(folder, "bad", fp.CheckpointCallback(every=2), bad, max_steps=4)

    for last in (2, 3):
        own = {"position": 2**40 + index, "own_key": jax.random.key(index)} if last == 2 else {}
        state = {"position": 0, "own_key": jax.random.key(9), **own}
        step_fn = lambda state, _: (state, {})  # noqa: E731
        state = fit(
            folder,
            fp.CheckpointCallback(),
            name="own",
            step_fn=step_fn,
            state=state,
            max_steps=last,
        ).state
    seen["own"] = [state["position"], jax.random.key_data(state["own_key"]).tolist()]
    for last in (2, 3):
        options = {"step_fn": mixed_step, "state": mixed_state(), "max_steps": last}
        state = fit(folder, fp.CheckpointCallback(), name="mixed", **options).state
    seen["mixed"] = [float(state["weights"].sum()), int(state["count"]), state["python"]]

    # Process 1 loses its disk between the two attempts.
    attempts = []
    note = At(2, lambda run: attempts.append(run.info.attempt))
    together(f"{folder}/disk-{index}", "apart", max_steps=1)
    disk = f"{folder}/disk-{index * 2}"
    together(disk, "apart", note, fp.ProfileCallback(skip_first=0), start_step=1, max_steps=2)
    seen["attempts"] = attempts
    checkpoint_folder._VISIBLE_SECONDS = 0
    seen["unshared"] = failure(together, disk, "unshared", fp.CheckpointCallback(), max_steps=1)

    seen["names"] = failure(together, folder, f"name{index}", max_steps=1)
    seen["starts"] = failure(together, folder, "starts", start_step=index, max_steps=3)
    seen["unwritable"] = failure(together, os.devnull if index else folder, "x", max_steps=1)
    seen["window"] = failure(together, folder, "window", fp.ProfileCallback(), max_steps=1)
    fail = At(3, on(1, lambda run: 1 / 0))
    seen["error"] = failure(
        fit, folder, fail, fp.CheckpointCallback(), name="error", batches=slowly
    )
    seen["uneven"] = failure(
        fit, folder, fp.CheckpointCallback(), name="uneven", batches=range(2 + index)
    )

    real, distributed.coordination_client = distributed.coordination_client, lambda: None
    result = together(folder, None, stop, fp.CheckpointCallback(), batches=slowly)
    seen["fallback"] = [*ending(result), result.directory]
    distributed.coordination_client = real

    def preempted(name, *callbacks):
        return ending(together(folder, name, fp.CheckpointCallback(), *callbacks, batches=slowly))

    evaluate = fp.EvalCallback(lambda state: None if index else terminate(), every=4)
    seen["in_eval"] = preempted("in_eval", evaluate)
    # JAX's sync fires only once, and its handler would swallow the next signal.
    seen["again"] = preempted("again", At(2, on(1, terminate)))

    noise = spread(np.random.default_rng(0).random(1_000_000, np.float32), "data")
    if index == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
    options = {"step_fn": lambda state, _: (state, {}), "state": noise, "max_steps": 1}
    seen["full"] = failure(fit, folder, fp.CheckpointCallback(), name="full", **options)
    return seen


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("hosts")


@pytest.fixture(scope="module")
def seen(folder):
    results = processes.run(many_fits, folder, count=2, devices=2)
    return {key: [result[key] for result in results] for key in results[0]}


def test_processes_with_skewed_clocks_share_one_job_folder_and_one_capture(seen):
    (job, *_), (other, *_) = seen["observed"]
    assert job == other and summary(job)["processes"] == ["run-0", "run-1"]
    (capture,) = Path(job, "plugins/profile").iterdir()
    assert sorted(os.listdir(capture)) == ["run-0.xplane.pb", "run-1.xplane.pb"]
    assert [traced_steps(path) for path in capture.iterdir()] == [[2, 3], [2, 3]]
    (listed,) = summary(job)["captures"]
    assert len(listed["files"]) == 2


def test_xprof_shows_a_capture_as_two_hosts(seen, tmp_path):
    from xprof.convert import raw_to_tool_data

    # It writes caches beside its input.
    (capture,) = Path(seen["observed"][0][0], "plugins/profile").iterdir()
    paths = sorted(map(str, Path(shutil.copytree(capture, tmp_path / "capture")).iterdir()))
    data, _ = raw_to_tool_data.xspace_to_tool_data(paths, "overview_page", {})
    counts = [table.get("p", {}).get("host_count") for table in json.loads(data)]
    assert [count for count in counts if count] == ["2"]


def test_by_default_only_process_0_captures_and_feeds_sinks(seen, folder):
    first, second = (result[1:] for result in seen["observed"])
    assert first == [[["run"], ["run-0"]], [4, 4]]
    assert second == [[[], ["run-1"]], [0, 4]]
    assert [path.name for path in folder.glob("first/plugins/profile/*/*")] == ["first-0.xplane.pb"]


def test_a_metric_sharded_over_processes_is_stored_in_part_with_a_finding(seen):
    found = findings(seen["observed"][0][0], "bad_metric")
    assert found and all("'by_row'" in finding["message"] for finding in found)


@pytest.mark.parametrize(
    ("name", "reason"), [("stop", "enough"), ("in_eval", "preempted"), ("again", "preempted")]
)
def test_one_process_stops_all_at_one_step_which_is_saved(seen, folder, name, reason):
    (stop_reason, step), other = seen[name]
    assert other == [stop_reason, step] and stop_reason == reason
    assert saved(folder / name) == [step]


def test_the_fallback_on_public_jax_agrees_too(seen):
    (reason, step, job), other = seen["fallback"]
    assert other == [reason, step, job] and reason == "enough" and 3 <= step <= 13
    assert saved(job) == [step]


def test_the_clock_of_process_0_times_the_saves_of_all(seen, folder):
    first, second = seen["timed"]
    assert first == second and first[0] == "requested" and len(saved(folder / "timed")) >= 2


def test_a_bad_step_on_one_process_stops_the_saves_of_all(seen, folder):
    assert saved(folder / "bad") == [2]


def test_host_local_leaves_resume_also_where_processes_differ(seen):
    assert seen["mixed"] == [[28 + 3 * 8, 3, 3]] * 2
    assert seen["own"] == [[2**40, [0, 0]], [2**40 + 1, [0, 1]]]


def test_four_devices_restore_onto_one_unless_leaves_belong_to_processes(seen, folder):
    options = {"step_fn": mixed_step, "state": mixed_state(), "max_steps": 4}
    state = fit(folder, fp.CheckpointCallback(), name="mixed", **options).state
    assert state["weights"].tolist() == list(range(4, 12))
    assert state["weights"].sharding == mixed_state()["weights"].sharding
    own = {"position": 0, "own_key": jax.random.key(0)}
    with pytest.raises(ValueError, match="position has a value for each of 2 processes"):
        fit(folder, fp.CheckpointCallback(), name="own", state=own)


def test_disks_that_are_not_shared_agree_on_the_attempt_but_take_no_checkpoints(seen, folder):
    assert seen["attempts"] == [[2], [2]]
    assert summary(folder / "disk-0/apart")["step"] == summary(folder / "disk-2/apart")["step"] == 2
    assert all("Process 1 does not see the folder" in error for error in seen["unshared"])


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("names", "different names", "different names"),
        ("starts", "start from different steps", "start from different steps"),
        ("unwritable", "Process 1 cannot start", "Cannot write to"),
        ("window", "past the last", "past the last"),
        ("error", "Process 1 failed: ZeroDivisionError", "ZeroDivisionError"),
        ("uneven", "different steps, 2 to 3", "different steps, 2 to 3"),
    ],
)
def test_a_mistake_on_one_process_is_raised_on_all(seen, folder, name, first, second):
    assert first in seen[name][0] and second in seen[name][1]
    assert not (folder / name / "checkpoints").exists()


def test_a_save_that_fails_on_one_process_is_raised_on_all_and_is_not_committed(seen, folder):
    assert all("step 1 could not be saved" in error for error in seen["full"])
    assert "Process 1 failed" in seen["full"][0]
    assert os.listdir(folder / "full/checkpoints") == ["1.orbax-checkpoint-tmp"]


def beside_an_orbax_manager(folder):
    manager = ocp.CheckpointManager(f"{folder}/theirs")

    class PollsWithItsOwnIds(fp.Callback):
        def on_step_begin(self, run, step):
            manager.reached_preemption(0)
            time.sleep(0.02)

    callbacks = PollsWithItsOwnIds(), At(2, on(1, terminate))
    return ending(together(folder, "job", *callbacks, max_steps=5000))


def test_other_users_of_jaxs_sync_cannot_hide_a_signal(tmp_path):
    first, second = processes.run(beside_an_orbax_manager, tmp_path, count=2)
    assert first == second and first[0] == "preempted"


def signal_before_the_run(folder):
    heard = []
    signal.signal(signal.SIGTERM, lambda *_: heard.append("before"))
    processes.initialize()
    together(folder, "earlier", max_steps=7)
    if jax.process_index() == 1:
        terminate()
    client = distributed.coordination_client()
    client.blocking_key_value_get("RECEIVED_PREEMPTION_NOTICE", 200_000)
    endings = [ending(together(folder, "job", start_step=100, batches=slowly))]

    signal.signal(signal.SIGTERM, mine := lambda *_: heard.append("after"))
    endings.append(ending(together(folder, "job2", At(2, on(1, terminate)), batches=slowly)))
    return [endings, heard, signal.getsignal(signal.SIGTERM) is mine]


def test_a_signal_between_fits_stops_the_next_and_a_users_handler_still_runs(tmp_path):
    first, second = processes.run(signal_before_the_run, tmp_path, count=2, initialize=False)
    assert first[0] == second[0]
    assert first[0][0] == ["preempted", 100] and first[0][1][0] == "preempted"
    assert (first[1:], second[1:]) == ([[], True], [["after"], True])
