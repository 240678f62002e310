"""SIGTERM in a single process. These tests signal the process that runs them."""

import faulthandler
import multiprocessing
import os
import signal
import threading
import time
import warnings

import jax.numpy as jnp
import pytest

import flax_profiling as fp
from support.helpers import At, fit, summary, tiny_step, warnings_in


@pytest.fixture(autouse=True)
def heard():
    """The user's handler, which also keeps a missed signal from ending the test run."""
    calls = []
    before = signal.signal(signal.SIGTERM, lambda number, frame: calls.append(number))
    yield calls
    signal.signal(signal.SIGTERM, before)


def terminate(*_):
    signal.raise_signal(signal.SIGTERM)


def saved(tmp_path):
    return sorted(os.listdir(tmp_path / "job/checkpoints"))


def test_sigterm_saves_and_stops_and_the_users_handler_runs_and_stays(tmp_path, heard):
    mine = signal.getsignal(signal.SIGTERM)
    result = fit(tmp_path, fp.CheckpointCallback(), At(3, terminate), max_steps=9)
    assert (result.stop_reason, result.step, saved(tmp_path)) == ("preempted", 3, ["3"])
    assert summary(result)["status"] == "preempted"
    assert heard == [signal.SIGTERM] and signal.getsignal(signal.SIGTERM) is mine
    result = fit(tmp_path, fp.CheckpointCallback(), max_steps=9)
    assert (result.stop_reason, result.state) == ("max_steps", 9)


class Begin(fp.Callback):
    def __init__(self, action):
        self.on_run_begin = action


def test_a_signal_during_start_up_stops_before_the_first_step(tmp_path):
    result = fit(tmp_path, Begin(terminate), fp.CheckpointCallback(), max_steps=9)
    assert (result.stop_reason, result.step) == ("preempted", 0)
    assert not (tmp_path / "job/checkpoints").exists()


def test_a_signal_in_the_last_step_leaves_a_finished_job_and_a_warning(tmp_path, caplog):
    assert fit(tmp_path, At(2, terminate), max_steps=2).stop_reason == "max_steps"
    assert ["SIGTERM came while" in warning for warning in warnings_in(caplog)] == [True]


@pytest.mark.parametrize("chains", [False, True])
def test_a_handler_that_a_callback_sets_runs_beside_ours_and_stays(tmp_path, heard, chains):
    def install(run):
        def theirs(number, frame):
            heard.append("theirs")
            if chains:
                previous(number, frame)

        previous = signal.signal(signal.SIGTERM, theirs)

    result = fit(tmp_path, Begin(install), At(2, terminate), max_steps=9)
    terminate()
    assert result.stop_reason == "preempted"
    assert heard == (["theirs", signal.SIGTERM] if chains else ["theirs"]) * 2


def test_a_handler_set_by_c_code_is_put_back(tmp_path):
    with open(tmp_path / "stacks", "w") as file:
        faulthandler.register(signal.SIGTERM, file, all_threads=False)
        try:
            assert fit(tmp_path, At(1, terminate), max_steps=9).stop_reason == "preempted"
            terminate()
        finally:
            faulthandler.unregister(signal.SIGTERM)
    assert "most recent call first" in (tmp_path / "stacks").read_text()


def test_a_loop_that_ignores_the_stop_is_ended_with_a_checkpoint(tmp_path):
    def loop():
        state = jnp.float32(0)
        with fp.Run(name="job", output_dir=tmp_path, callbacks=[fp.CheckpointCallback()]) as run:
            for _ in range(9):
                with run.step() as step:
                    state, metrics = tiny_step(state, 0)
                    step.report(metrics, state=state)
                if step.number == 2:
                    terminate()

    with pytest.raises(SystemExit) as ended:
        loop()
    assert (ended.value.code, saved(tmp_path)) == (143, ["3"])
    assert summary(tmp_path / "job")["status"] == "preempted"


def test_a_forked_worker_still_dies_of_sigterm(tmp_path):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    codes = []

    def start_and_end_workers(run):
        for _ in range(5):
            worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(30,))
            with warnings.catch_warnings(action="ignore"):  # JAX warns of every fork.
                worker.start()
            worker.terminate()
            worker.join()
            codes.append(worker.exitcode)

    result = fit(tmp_path, At(1, start_and_end_workers), max_steps=2)
    assert (codes, result.stop_reason) == ([-signal.SIGTERM] * 5, "max_steps")
    assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_a_run_on_another_thread_says_that_it_cannot_hear(tmp_path, caplog):
    thread = threading.Thread(target=lambda: fit(tmp_path, max_steps=1))
    thread.start()
    thread.join()
    assert summary(tmp_path / "job")["status"] == "finished"
    assert ["cannot hear SIGTERM" in warning for warning in warnings_in(caplog)] == [True]
