"""The ranked answer and the verdict, as functions of a summary."""

import copy

import pytest

from flax_profiling._diagnosis.answer.verdict import verdict, verdict_lines
from flax_profiling._job import goodput
from support.generated import finding


def attempt(number=1, status="finished", steps=(0, 1000), times=(0, 100), **fields):
    return {
        "attempt": number,
        "status": status,
        "start_step": steps[0],
        "last_step": steps[1],
        "start_time": times[0],
        "end_time": times[1],
        "cost_seconds": 0.0,
        **fields,
    }


def job(*findings, history=None, split=None, platform="gpu", interval=0.1, **seconds):
    """1,000 steps. Keywords are seconds by category, beside 100 productive ones."""
    history = history or [attempt()]
    trace = {"ops": [{}], "split_us": split, "platform": platform, "devices": 2}
    return {
        "status": history[-1]["status"],
        "step": history[-1]["last_step"],
        "attempts": len(history),
        "history": history,
        "step_time_seconds": {"median": 0.1},
        "step_interval_seconds": {"mean": interval},
        "goodput": goodput.goodput(goodput.add_up([{"productive": 100, **seconds}]), 0),
        "checkpoint_advice": {"saves": 10, "interval_seconds": None},
        "checkpoints": [{"step": 500}],
        "program": {"name": "train_step"},
        "searched": True,
        "captures": [{"first_step": 2, "last_step": 6, "summary": trace}] if split else [],
        "findings": [{"attempt": 1, "process": 0, "time": 5.0, **each} for each in findings],
    }


def actions_of(summary):
    return verdict(summary).actions


def kinds(summary):
    return [action.kind for action in actions_of(summary)]


def said(summary):
    return " ".join(verdict_lines(summary, details=True))


def test_a_job_that_nobody_searched_is_not_called_free_of_waste():
    assert "HealthCallback" in said({**job(), "searched": False})
    assert "HealthCallback" not in said({**job(), "program": None})


def test_a_gain_of_the_steps_is_shared_with_the_saves_and_evaluations_beside_them():
    eager = finding("eager_ops", 0, where="train.py:5", expected_speedup=4, speedup_is="at_least")
    assert actions_of(job(eager))[0].gain == "At least 4.0 times faster"
    saving, working = actions_of(job(eager, checkpoint_save=200))
    assert (saving.kind, saving.gain) == ("checkpoint_save", "3.3 min lost")
    assert working.gain == "At least 1.3 times faster"


def test_of_two_findings_on_one_line_the_costlier_gives_the_fix():
    small = finding("recompile", 1, where="train.py:5", advice="Jit.", expected_speedup=1.04)
    large = finding("recompile", 60, where="train.py:5", advice="Pad.")
    [action] = actions_of(job(small, large, compile=61))
    assert (action.fix, action.gain) == ("Pad.", "61.00 s lost")


@pytest.mark.parametrize(
    ("lost", "trained", "first"),
    [
        (1.5, 4, "host_callback"),
        (8, 100, "host_callback"),
        (80, 1000, "host_callback"),
        (40, 100, "slowdown"),
    ],
)
def test_a_waste_with_no_figure_comes_before_a_small_loss_with_no_cause(lost, trained, first):
    found = kinds(job(finding("slowdown", lost), finding("host_callback", 0), productive=trained))
    assert found[0] == first and len(found) == 2


@pytest.mark.parametrize(("gain", "first"), [(1.5, "host_sync"), (1.12, "host_bound")])
def test_a_read_comes_before_the_work_that_it_exposes_unless_it_gains_little(gain, first):
    read = finding("host_sync", 0, expected_speedup=gain, speedup_is="estimate")
    assert kinds(job(finding("host_bound", 0, expected_speedup=3), read))[0] == first


@pytest.mark.parametrize("kind", ["slow_step", "slowdown"])
def test_under_a_second_lost_with_no_cause_is_nothing_to_act_on(kind):
    assert kinds(job(finding(kind, 0.3), productive=4)) == []
    assert kinds(job(finding(kind, 1.5), productive=4)) == [kind]


@pytest.mark.parametrize(("count", "first"), [(1, "host_bound"), (5, "recompile")])
def test_a_compile_that_came_once_is_weighed_against_the_whole_job(count, first):
    found = finding("host_bound", 50), finding("recompile", 60, count=count)
    assert kinds(job(*found, compile=120, startup=50))[0] == first


def test_an_action_has_its_gain_its_line_and_its_fix():
    cause, fix = "train.py:58 reads the loss in every step.", "Delete the read."
    read = finding("host_sync", 0, cause, advice=fix, where="train.py:58", expected_speedup=1.72)
    summary = job(read, other=72)
    before = copy.deepcopy(summary)
    assert verdict_lines(summary)[1:] == [f"1. Up to 1.7 times faster: {cause} {fix}"]
    assert summary == before


@pytest.mark.parametrize(
    ("where", "line"),
    [
        ("load (my data.py:7)", "load (my data.py:7)"),
        ("src/train.py:9", "src/train.py:9"),
        ("Python's garbage collector", ""),
        (None, ""),
    ],
)
def test_the_line_is_added_if_the_message_lacks_it(where, line):
    [action] = actions_of(job(finding("slow_step", 30, "It was slow.", where=where)))
    assert (action.where, action.cause) == (line, f"It was slow{f' ({line})' if line else ''}.")


def test_three_at_most_by_gain_with_speed_before_memory():
    found = [
        finding("not_donated", 0, expected_bytes=2e9),
        finding("gc_pauses", 50, expected_speedup=1.05),
        finding("eager_ops", 1, expected_speedup=40.2),
        finding("bad_metric", 0),
    ]
    gains = [action.gain for action in actions_of(job(*found))]
    assert gains == ["Up to 40 times faster", "Up to 5% faster", "2 GB less memory"]
    assert kinds(job(*found, eval=50)) == ["eager_ops", "eval", "gc_pauses"]


def test_what_harms_the_result_comes_before_any_speed():
    fast = finding("eager_ops", 0, expected_speedup=40)
    failed = finding("checkpoint_failed", 0, last_step=900)
    assert kinds(job(fast, failed)) == ["checkpoint_failed", "eager_ops"]
    assert kinds(job(fast, {**failed, "last_step": 400})) == ["eager_ops", "checkpoint_failed"]
    crowded = job(fast, failed, finding("overtaken", 0), finding("memory_growth", 0))
    assert "eager_ops" not in kinds(crowded)
    assert "slower than they need be" in said(crowded) and "Nothing was found" not in said(crowded)


def test_one_cause_is_one_action_over_processes_and_repeats():
    each = [finding("slow_step", 10, phase="data", process=p) for p in (0, 0, 1, 2)]
    [action] = actions_of(job(*each))
    assert action.speedup == pytest.approx(100 / 80)
    two = [finding("host_sync", 0, where=f"a.py:{n}", expected_speedup=n) for n in (2, 3)]
    assert [action.where for action in actions_of(job(*two))] == ["a.py:3", "a.py:2"]


@pytest.mark.parametrize(
    ("kind", "seconds", "wrong"),
    [
        ("recompile", {"compile": 300}, "cache"),
        ("host_sync", {"data_wait": 60}, "loader workers"),
        ("slow_resume", {"data_wait": 60}, "loader workers"),
        ("input_bound", {"other": 60}, "run.span"),
        ("host_bound", {"other": 60}, "run.span"),
    ],
)
def test_general_advice_gives_way_to_the_finding_that_knows_the_cause(kind, seconds, wrong):
    assert wrong in said(job(**seconds))
    explained = job(finding(kind, 55), **seconds)
    assert kinds(explained) == [kind] and wrong not in said(explained)


def test_host_work_that_ended_with_the_first_epoch_promises_no_gain():
    filling = finding("host_bound", 1, expected_speedup=3, step=3, last_step=40)
    assert kinds(job(filling)) == []
    assert actions_of(job({**filling, "last_step": 990}))[0].gain == "Up to 3.0 times faster"


def test_a_running_jobs_waste_has_not_ended_just_because_its_record_lags():
    waste = finding("host_bound", 1, expected_speedup=3, step=3, last_step=15)
    young, old = ([attempt(status="running", steps=(0, steps))] for steps in (150, 1500))
    assert actions_of(job(waste, history=young))[0].gain == "Up to 3.0 times faster"
    assert kinds(job(waste, history=old)) == []


def test_the_headline_does_not_praise_steps_that_are_wasteful():
    assert "100% of its" in verdict(job()).headline
    words = verdict(job(finding("eager_ops", 0, expected_speedup=40)))
    assert "went to training" not in words.headline and (words.bound, words.tone) == ("", "warn")
    unmeasured = verdict(job(finding("host_bound", 0)))
    assert (unmeasured.actions[0].kind, unmeasured.bound) == ("host_bound", "")


def test_a_captures_shares_enter_the_verdict():
    waiting = {"compute": 20, "collectives": 72, "copies": 0, "idle": 8}
    text = said(job(split=waiting, startup=8))
    assert "72% of the time in collectives" in text and "went to training" not in text
    named = finding("collective_bound", 0, expected_speedup=3)
    assert kinds(job(named, split=waiting)) == ["collective_bound"]
    idle = said(job(split={"compute": 30, "idle": 70}))
    assert "computed for only 30%" in idle and "30% computing, 70% idle" in idle
    assert "The host sets their pace" in idle


def test_idling_that_only_the_capture_has_is_not_held_against_the_job():
    # Five steps of 0.1 s on two devices, and a compile of a second among them.
    text = said(job(split={"compute": 0.95e6, "idle": 2.05e6}))
    assert "bound by the step itself" in text and "computed for only" not in text
    assert "32% computing, 68% idle" in text
    assert "idle for 70% of the time" in said(job(split={"compute": 0.3e6, "idle": 2.7e6}))


def test_cpu_devices_that_wait_for_cores_are_left_to_the_detector():
    summary = job(split={"compute": 20, "collectives": 80}, platform="cpu")
    assert kinds(summary) == []
    assert kinds({**summary, "program": None}) == ["collectives"]


@pytest.mark.parametrize(("phase", "category"), [("between_steps", "other"), ("data", "data_wait")])
def test_slow_steps_that_make_up_a_loss_are_its_only_action(phase, category):
    stalls = finding("slow_step", 28, "Step 95 was slow.", phase=phase, count=8)
    [action] = actions_of(job(stalls, **{category: 30}))
    assert (action.kind, action.cause) == ("slow_step", "Step 95 was slow. That happened 8 times.")
    assert kinds(job(stalls, **{category: 90})) == [category, "slow_step"]


@pytest.mark.parametrize("waste", [{"other": 90}, {"split": {"compute": 4, "idle": 96}}])
def test_steps_too_short_to_search_say_so_and_get_their_own_fix(waste):
    short = said(job(interval=0.0004, **waste))
    assert "too short to search" in short and "lax.scan" in short
    assert "run.span" not in short and "Nothing was found" not in short
    assert "lax.scan" not in said(job(**waste)) + said(job(interval=0.0004))


def test_a_job_that_ended_before_it_was_searched_is_not_called_free_of_waste():
    brief = verdict(job(productive=0.2, other=0.3, interval=0.002)).bound
    assert "ended too soon" in brief and "60%, went to host work" in brief


@pytest.mark.parametrize(
    ("bound", "gain"), [("estimate", "2.7"), ("at_least", "At least 2.7"), ("up_to", "Up to 2.7")]
)
def test_the_sentence_says_what_kind_of_figure_a_gain_is(bound, gain):
    [action] = actions_of(job(finding("eager_ops", 0, expected_speedup=2.7, speedup_is=bound)))
    assert action.gain == f"{gain} times faster"


def test_no_ratio_is_given_where_the_rest_was_not_measured():
    assert actions_of(job(finding("recompile", 900), compile=900))[0].gain == "15.0 min lost"
    assert actions_of(job(finding("slow_compile", 30), compile=30))[0].gain == "30.00 s lost"
    assert not kinds(job(finding("slow_compile", 1.5), compile=2))


@pytest.mark.parametrize(("status", "then"), [("running", ""), ("lost", " Went silent after")])
def test_a_job_that_hangs_says_so_first(status, then):
    hang = finding("hang", 30, step=1001, time=80.0, seconds=30.0, where="load (data.py:3)")
    summary = job(hang, history=[attempt(status=status)], other=50)
    start = f"Hung after step 1,000, for 50.00 s, in load (data.py:3).{then}"
    assert verdict(summary).headline.removesuffix(" step 1,000.") == start
    assert verdict(summary).tone == "bad" and "host work" not in said(summary)


@pytest.mark.parametrize(("reason", "then"), [("nonfinite", "was stopped"), (None, "in vain")])
def test_a_job_that_ended_on_a_nan_says_so_first_and_nothing_of_restarts(reason, then):
    ended = attempt(cost_seconds=60.0, nonfinite_step=537, stop_reason=reason)
    [line] = verdict_lines(job(history=[ended], lost_work=60), details=True)
    assert line.startswith("Diverged: a value was not finite at step 537") and then in line
    assert line.endswith("A restart resumes from the checkpoint of step 500.")


@pytest.mark.parametrize(
    ("found", "headline"),
    [
        (finding("crash", 0, fitting_batch=8), "Ran out of memory in step 1,001."),
        (finding("step_failed", 0, step=998), "Failed on the device in step 998."),
    ],
)
def test_a_step_that_failed_is_the_headline(found, headline):
    summary = job(found, history=[attempt(status="failed")], startup=90)
    assert verdict(summary).headline == headline and "Starting up" not in said(summary)


def test_one_failure_is_one_action_and_no_advice_on_speed():
    found = finding("step_failed", 0), finding("crash", 0, fitting_batch=8, where="train.py:3")
    assert kinds(job(*found, history=[attempt(status="failed", steps=(0, 3))], other=900)) == [
        "crash"
    ]


def test_with_nothing_found_it_says_what_bounds_the_job():
    words = verdict(job(finding("slow_step", 0.3), startup=20, data_wait=3, eval=2))
    assert (words.actions, words.tone) == ([], "good")
    assert words.bound.endswith(
        "bound by the step itself, which takes 95% of the time after start-up."
    )
    assert "too few steps" in verdict(job(history=[attempt(steps=(0, 3))])).bound
    assert verdict(job(data_wait=9)).bound.endswith("Another 8% went to waiting for data.")


def test_a_job_that_died_while_memory_grew_says_so_first():
    found = finding("eager_ops", 0, expected_speedup=9), finding("memory_growth", 0, "It grows.")
    killed = job(*found, history=[attempt(status="lost")])
    assert "died while memory was growing" in verdict(killed).ending
    assert kinds(killed) == ["memory_growth", "eager_ops"]
    raised = job(*found, history=[attempt(status="failed", error="MemoryError")])
    assert verdict(raised).ending == "It raised MemoryError, while memory was growing."
    assert "memory" not in said(job(history=[attempt(status="lost")]))


def test_restarts_are_priced_and_their_largest_part_gets_the_fix():
    killed = [attempt(n, "lost", cost_seconds=cost) for n, cost in ((1, 12.0), (2, 7.0))]
    summary = job(history=[*killed, attempt(3)], productive=8, lost_work=3, downtime=4, compile=14)
    assert verdict_lines(summary)[1] == (
        "1. Up to 2.9 times faster: 2 kills cost 19.00 s of the job's 29.00 s: 3.00 s of lost "
        "steps, 4.00 s of downtime, 12.00 s to start again. "
        "Turn on JAX's persistent compilation cache."
    )
    small = job(history=[*killed, attempt(3)], productive=900, downtime=19)
    assert not kinds(small) and "2 kills cost 19.00 s" in said(small)


def test_what_is_over_is_no_longer_promised():
    read = finding("host_sync", 0, expected_speedup=2, step=30)
    first = attempt(1, "preempted", (0, 500), (0, 50))
    assert kinds(job(read, history=[first, attempt(2, "running", (500, 510), (60, 62))]))
    assert not kinds(job(read, history=[first, attempt(2, "running", (500, 900), (60, 99))]))
    slow = finding("input_bound", 5, expected_speedup=2, step=100, last_step=150)
    assert actions_of(job(slow, data_wait=5))[0].speedup == pytest.approx(1.05)
    assert actions_of(job({**slow, "last_step": 990}))[0].speedup == 2


@pytest.mark.parametrize("odd", ["x", None, -1, 1e300, [], True])
def test_damaged_numbers_do_not_break_the_answer(odd):
    keys = ("expected_speedup", "expected_bytes", "where", "step", "last_step", "time", "attempt")
    summary = job(finding("recompile", 1e9, **dict.fromkeys(keys, odd)), split={"compute": odd})
    assert kinds(summary) == ["recompile"] and said(summary)
