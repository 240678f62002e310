"""Goodput accounting, on an injected clock."""

import random

import pytest

import flax_profiling as fp
from flax_profiling._job.attempt import Attempt
from support.helpers import At, ListSink, fit, summary, tensorboard_scalars, wait_until
from support.simulated import Simulation, nonzero


def replay(events, paint=None):
    attempt = Attempt(1, paint=paint)
    steps = attempt.add(events)
    return attempt.seconds(), [phase for step in steps for phase in step.phases]


@pytest.mark.parametrize("seed", range(15))
def test_random_jobs_get_their_true_seconds_live_and_afterwards(tmp_path, seed):
    rng, job, sink = random.Random(seed), Simulation(tmp_path), ListSink()
    callbacks = fp.GoodputCallback(), fp.MetricsCallback(sinks=[sink])
    began, done = job.time, 0
    for attempts_left in reversed(range(rng.randint(1, 4))):
        with job.attempt(rng.randint(0, done), *callbacks, killed=attempts_left > 0) as run:
            job.spend("startup", rng.uniform(0, 30))
            for _ in range(rng.randint(1, 30)):
                if rng.random() < 0.2:
                    job.span(run, rng.choice(["eval", "checkpoint_save", "sample"]), rng.random())
                if rng.random() < 0.1:
                    job.compile(rng.random())
                wait, compiling = (rng.choice([0, 0, rng.uniform(0, 3)]) for _ in range(2))
                job.step(run, rng.uniform(0.01, 2), wait=wait, compile_seconds=compiling)
                job.spend("other", rng.uniform(0, 0.1))
            job.span(run, "checkpoint_save", 1)
            done = run.completed_steps
        job.spend("downtime", rng.uniform(0, 100) * (attempts_left > 0))
    goodput = job.summary()["goodput"]
    assert nonzero(goodput["seconds"]) == pytest.approx(nonzero(job.truth), abs=1e-3)
    assert goodput["wall_seconds"] == pytest.approx(job.time - began, abs=1e-4)
    live = sink.rows[-1][1]
    assert live["goodput/goodput"] == pytest.approx(100 * goodput["fraction"], abs=1e-3)
    shares = [value for tag, value in live.items() if tag.startswith("badput/")]
    assert live["goodput/goodput"] + sum(shares) == pytest.approx(100)


@pytest.mark.parametrize("seed", range(200))
def test_categories_sum_to_the_wall_time_however_events_overlap(seed):
    rng = random.Random(seed)
    events = [{"type": "attempt_begin", "time": 1000.0}]
    for number in range(1, rng.randint(2, 40)):
        time = 1000 + number + rng.uniform(-0.9, 3)
        before = sorted((rng.randrange(4_000_000) for _ in range(4)), reverse=rng.random() < 0.8)
        kind = rng.choice(["step", "step", "span_begin", "span_end", "heartbeat"])
        name = rng.choice(["compile", "eval"])
        events.append(
            {"type": kind, "time": time, "step": number, "before_us": before, "name": name}
        )
    seconds, phases = replay(events)
    assert sum(seconds.values()) == pytest.approx(max(e["time"] for e in events) - 1000)
    assert min(*seconds.values(), *phases, 0) > -1e-9
    # Painting turns off the short way for steps that meet no span.
    painted, painted_phases = replay(events, lambda *stretch: None)
    assert nonzero(painted) == pytest.approx(nonzero(seconds))
    assert painted_phases == pytest.approx(phases, abs=1e-9)


def test_a_compile_hidden_behind_a_running_step_costs_only_what_shows():
    events = [
        {"type": "attempt_begin", "time": 100.0},
        {"type": "span_begin", "time": 101.0, "name": "compile"},
        {"type": "step", "step": 1, "time": 104.0, "before_us": [4_000_000] * 4},
        {"type": "span_end", "time": 107.0, "name": "compile"},
        {"type": "step", "step": 2, "time": 111.0, "before_us": [10_000_000] * 3 + [4_000_000]},
    ]
    assert nonzero(replay(events)[0]) == {"productive": 8, "compile": 3}


def test_a_batch_fetched_and_a_span_opened_inside_a_step_are_taken_out_of_it(tmp_path):
    job = Simulation(tmp_path)
    with job.attempt(0) as run:
        batches = run.batches(job.spend("data_wait", 3) for _ in range(9))
        for _ in range(2):
            with run.step():
                next(batches)
                job.spend("productive", 2)
                job.span(run, "sample", 5)
    assert nonzero(job.summary()["goodput"]["seconds"]) == pytest.approx(nonzero(job.truth))
    assert job.summary()["step_time_seconds"]["median"] == pytest.approx(2)


@pytest.mark.parametrize(("error", "down"), [(KeyboardInterrupt, 0), (RuntimeError, 50)])
def test_time_after_ctrl_c_is_not_the_jobs_but_time_after_a_failure_is(tmp_path, error, down):
    job = Simulation(tmp_path)
    with pytest.raises(error), job.attempt(0) as run:  # noqa: PT012
        job.step(run, 2)
        raise error
    job.spend("away", 50)
    with job.attempt(1) as run:
        job.step(run, 2)
    assert job.summary()["goodput"]["wall_seconds"] == pytest.approx(4 + down)


def test_a_restart_on_a_clock_that_is_behind_gives_no_negative_time(tmp_path):
    job = Simulation(tmp_path)
    with job.attempt(0, killed=True) as run:
        job.step(run, 2)
    job.time -= 500
    with job.attempt(1) as run:
        job.step(run, 2)
    assert nonzero(job.summary()["goodput"]["seconds"]) == pytest.approx({"productive": 4})


def test_goodput_is_published_at_its_interval_while_the_loop_is_stuck(tmp_path):
    def published(interval, name, *callbacks):
        sink = sinks[name] = ListSink()
        goodput = fp.GoodputCallback(upload_interval_seconds=interval)
        fit(tmp_path, fp.MetricsCallback(sinks=[sink]), goodput, *callbacks, name=name, max_steps=4)
        return [step for step, _ in sink.series["goodput/goodput"]]

    sinks = {}
    stuck = At(
        2, lambda _: wait_until(lambda: len(sinks["a"].series.get("goodput/goodput", ())) > 2)
    )
    often = published(0.02, "a", stuck)
    assert (often[:3], often[-1]) == ([2, 2, 2], 4)
    assert published(3600, "b") == [4]
    assert "goodput/step_time_deviation_seconds" in sinks["b"].series
    assert not list(tmp_path.rglob("*tfevents*"))


def test_alone_it_writes_to_tensorboard_and_prints_the_summarys_figures(tmp_path, capsys):
    result = fit(tmp_path, fp.GoodputCallback(), max_steps=3)
    fraction = summary(result)["goodput"]["fraction"]
    [(step, percent)] = tensorboard_scalars(tmp_path / "job/job-0")["goodput/goodput"]
    assert (step, percent) == (3, pytest.approx(100 * fraction, abs=0.5))
    assert f"Goodput {percent / 100:.1%}" in capsys.readouterr().out


def test_a_span_cannot_take_the_name_of_a_computed_category(tmp_path):
    with fp.Run(output_dir=tmp_path) as run, pytest.raises(ValueError, match="Rename it"):
        run.span("productive")
