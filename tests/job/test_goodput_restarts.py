"""Goodput through crashes: against known timelines, against Google's library, and its advice."""

import json
import math
import random

import pytest

from support import google_goodput
from support.paths import SHARED
from support.simulated import Simulation, nonzero

SAMPLES = SHARED / "goodput-timelines.json"
TIMELINES = json.loads(SAMPLES.read_text())["timelines"] if SAMPLES.exists() else []


@pytest.mark.parametrize("timeline", TIMELINES, ids=lambda timeline: timeline["name"])
def test_a_sample_timeline_gives_its_true_seconds(tmp_path, timeline):
    goodput = Simulation(tmp_path).play(timeline["attempts"])["goodput"]
    assert nonzero(goodput["seconds"]) == pytest.approx(timeline["seconds"], abs=1e-3)
    assert goodput["fraction"] == pytest.approx(timeline["goodput"], abs=1e-5)
    theirs = google_goodput.fraction(google_goodput.record(timeline["attempts"]), tmp_path)
    assert theirs == pytest.approx(timeline["ml_goodput_measurement"], abs=1e-4)


def crash_history(rng):
    """Each attempt resumes from the last save of the ones before."""
    period, saved, attempts = rng.randint(10, 30), 0, []
    for crashes_left in reversed(range(rng.randint(1, 5))):
        last = saved + rng.randint(8, 70)
        saves = range(saved + period, last, period)
        attempt = {"first_step": saved + 1, "last_step": last, "save_after": saves}
        if saved:
            attempt["restore_seconds"] = 6
        if crashes_left:
            attempt["killed_then_down_seconds"] = rng.randint(5, 90)
        attempts.append(attempt)
        saved = max(saves, default=saved)
    return attempts


@pytest.mark.parametrize("seed", range(25))
def test_googles_library_agrees_on_random_crash_histories(tmp_path, seed):
    attempts = crash_history(random.Random(seed))
    job = Simulation(tmp_path)
    goodput = job.play(attempts)["goodput"]
    assert nonzero(goodput["seconds"]) == pytest.approx(nonzero(job.truth), abs=1e-3)
    theirs = google_goodput.fraction(google_goodput.record(attempts), tmp_path)
    assert goodput["fraction"] == pytest.approx(theirs, abs=1e-4)


def test_one_failure_is_too_little_history_for_advice(tmp_path):
    crash = {"first_step": 1, "last_step": 9, "save_after": [5], "killed_then_down_seconds": 1}
    told = Simulation(tmp_path).play([crash, {"first_step": 6, "last_step": 10}])
    assert told["checkpoint_advice"]["interval_seconds"] is None
    assert "too little history" in told["checkpoint_advice"]["message"]
    assert told["goodput"]["lost_steps"] == 4


def test_following_the_advice_gains_about_what_it_says(tmp_path):
    def play(folder, period):
        attempts, saved = [], 0
        for budget in (700, 1100, 1500, 1900):  # Seconds until each crash.
            last = saved + int(budget / (2 + 4 / period))
            saves = range(saved + period, last + 1, period)
            attempt = {"first_step": saved + 1, "last_step": last, "save_after": saves}
            attempts.append({**attempt, "killed_then_down_seconds": 10})
            saved = saves[-1]
        ending = {"first_step": saved + 1, "last_step": saved + 1}
        return Simulation(tmp_path / folder).play([*attempts, ending])

    before = play("before", 5)
    advice = before["checkpoint_advice"]
    assert advice["interval_seconds"] == pytest.approx(math.sqrt(2 * 4 * 1300), rel=0.05)
    after = play("after", advice["interval_steps"])
    gain = after["goodput"]["fraction"] - before["goodput"]["fraction"]
    assert advice["expected_gain"] == pytest.approx(gain, abs=0.03)
    assert gain > 0.15
