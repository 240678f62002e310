"""Which cause a profile gets and what it predicts, for loops whose times are given exactly."""

import dataclasses

import pytest

from flax_profiling._diagnosis.finding import Finding, Line
from flax_profiling._diagnosis.host_profile import Doing, Place, Profile, Slice
from flax_profiling._diagnosis.probes.host.probe import summed
from flax_profiling._diagnosis.rule import Rule
from flax_profiling._diagnosis.rules.host_wastes import (
    GcPauses,
    HostWastes,
    causes_in,
    explains_waits,
)
from support.facts import Facts

READ, WORK, EAGER, TREES = Doing.READ, Doing.WORK, Doing.EAGER, Doing.TREES


def part(doing, lines, ms, busy=0, loading="", every=1, library="", use=""):
    """`busy` is how many of the milliseconds the device works. Line 1 calls the loop."""
    lines = tuple(Line("train.py", number) for number in (1, *lines))
    return Place(doing, lines, loading, 0, False, library, "", use), ms / 1000, busy / 1000, every


def profile(*parts, work_until=40):
    slices = [
        Slice(place, False, [step], seconds, busy, 0.0, seconds * (step >= 20))
        for step in range(40)
        for place, seconds, busy, every in parts
        if step % every == 0 and (place.doing is not WORK or step < work_until)
    ]
    return Profile(summed(slices), steps=40, outer_lines=1)


def verdict(*parts):
    return [(c.kind, c.line.number, round(1 / c.left, 2)) for c in causes_in(profile(*parts))]


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        # Work that would hide behind the device.
        ([part(READ, [5], 30, 30), part(WORK, [6], 20)], [("host_sync", 5, 1.67)]),
        # Work before the read overlaps the device already.
        (
            [part(WORK, [4], 10, 10), part(READ, [5], 20, 20), part(WORK, [6], 15)],
            [("host_sync", 5, 1.5)],
        ),
        # Work that is too long to hide is a second cause.
        (
            [part(READ, [5], 30, 30), part(WORK, [6], 60)],
            [("host_sync", 5, 1.5), ("host_bound", 6, 3.0)],
        ),
        # Unless the read costs more than would be left of it.
        ([part(READ, [5], 30, 30), part(WORK, [6], 40)], [("host_sync", 5, 1.75)]),
        ([part(READ, [5], 30, 30), part(WORK, [6], 1)], []),
        ([part(READ, [5], 300, 300, every=10), part(WORK, [6], 2, 1.8)], []),
        # A save needs its read.
        (
            [part(READ, [5], 80, 80, every=10), part(WORK, [6], 80, every=10)],
            [("host_bound", 6, 2.0)],
        ),
        # A library's own wait must cost much, and makes a read behind it free.
        ([part(READ, [5], 30, 30, library="equinox"), part(READ, [6], 1), part(WORK, [7], 4)], []),
        (
            [part(READ, [5], 30, 30, library="equinox"), part(WORK, [7], 20)],
            [("host_sync", 5, 1.67)],
        ),
        # A trainer's users cannot change its loop.
        ([part(READ, [], 30, 30, library="levanter"), part(TREES, [], 40, library="levanter")], []),
        # An environment needs its action, so its own work is the cause.
        ([part(READ, [5], 30, 30, use="feeds"), part(WORK, [6], 20)], [("host_bound", 6, 1.67)]),
        # One stall is a slow step.
        ([part(Doing.DISPATCH, [5], 10, 10), part(WORK, [6], 900, every=40)], []),
        ([part(WORK, [6], 30, 10)], [("host_bound", 6, 3.0)]),
        ([part(WORK, [6], 30, 28)], []),
        ([part(WORK, [6], 0.5, 0.2)], []),
        # The rest of the host's work limits the gain.
        ([part(EAGER, [6], 80, 5), part(Doing.OURS, [7], 20)], [("eager_ops", 6, 5.0)]),
        ([part(EAGER, [6], 30, 5), part(TREES, [6], 20)], [("eager_ops", 6, 10.0)]),
        # Flax's `apply` outside jit spends most of its time in `eval_shape`.
        ([part(EAGER, [6], 10, 5), part(Doing.TRACING, [6], 40)], [("eager_ops", 6, 10.0)]),
        ([part(WORK, [3, 20], 40, 10, "iterator")], [("input_bound", 20, 4.0)]),
        # A read that exposes only the collector leaves the finding to that.
        ([part(READ, [5], 30, 30), part(Doing.COLLECTING, [6], 20)], []),
        # Collections go with the work that sets them off.
        ([part(TREES, [6], 30, 10), part(Doing.COLLECTING, [6], 10)], [("host_bound", 6, 4.0)]),
        ([part(TREES, [6], 20, 10), part(Doing.COLLECTING, [6], 30)], [("host_bound", 6, 5.0)]),
        (
            [
                part(Doing.DISPATCH, [5], 10, 10),
                part(WORK, [6], 1),
                part(Doing.COLLECTING, [6], 30),
            ],
            [],
        ),
    ],
)
def test_each_cause_gets_its_line_and_its_gain(parts, expected):
    assert verdict(*parts) == expected


@pytest.mark.parametrize(
    ("parts", "advice", "speedup_is"),
    [
        ([part(READ, [5], 30, 30), part(WORK, [6], 20)], "Read it only", "estimate"),
        (
            [part(READ, [5], 30, 30, use="decides"), part(WORK, [6], 20)],
            "The loop decides",
            "up_to",
        ),
        ([part(READ, [5], 30, 30, "iterator"), part(WORK, [6], 20)], "Keep the data", "up_to"),
        ([part(EAGER, [6], 80, 5)], "Move that work", "at_least"),
        ([part(EAGER, [6], 80, 5), part(READ, [6], 1, use="feeds")], "It branches", "up_to"),
        ([part(EAGER, [9], 80, 5)], "It branches", "up_to"),
        ([part(EAGER, [6], 80, 5, "iterator")], "Keep the data in NumPy", "up_to"),
        ([part(WORK, [6], 80, 5, "iterator")], "Make each batch cheaper", "up_to"),
    ],
)
def test_the_first_fix_is_one_that_this_loop_can_take(parts, advice, speedup_is):
    [cause] = causes_in(profile(*parts), reshaped={"train.py:9"})
    assert cause.advice.startswith(advice) and cause.speedup_is == speedup_is


def test_bounds_leave_room_for_chance_and_an_estimate_needs_a_free_core():
    slices = profile(part(WORK, [6], 100, 25)).slices
    exact, sampled = (Profile(slices, 40, error=error) for error in (0, 1 / 300))
    assert exact.gain(0.25, "up_to")["speedup"] == 4
    assert sampled.gain(0.25, "up_to")["speedup"] == pytest.approx(5.08, abs=0.01)
    assert sampled.gain(0.25, "at_least")["speedup"] == pytest.approx(3.25, abs=0.01)
    nearly_idle = Profile(profile(part(WORK, [6], 100, 2)).slices, error=1 / 300)
    assert nearly_idle.gain(0.02, "up_to")["speedup"] == 0
    assert sampled.gain(0.5, "estimate") == {"speedup": 2, "speedup_is": "estimate"}
    assert Profile(slices, 40, load=0.6).gain(0.5, "estimate")["speedup_is"] == "up_to"


def test_no_ceiling_rests_on_a_remainder_that_is_mostly_the_watching():
    short, long = (profile(part(WORK, [6], 24 * ms, ms)) for ms in (1, 4))
    assert short.gain(1 / 24, "up_to")["speedup"] == 0
    assert long.gain(1 / 24, "up_to")["speedup"] == pytest.approx(24)


def test_no_ceiling_rests_on_other_work_of_the_host():
    found = profile(part(TREES, [6], 30, 5), part(WORK, [7], 20, 5))
    assert found.gain(0.4, "up_to")["speedup"] == 0
    assert found.gain(0.22, "up_to")["speedup"] == pytest.approx(5)


def test_a_ceiling_does_not_count_on_calls_that_the_fix_may_spare():
    work = part(TREES, [6], 80, 10)
    assert profile(work, part(Doing.DISPATCH, [5], 10, 10)).gain(0.22, "up_to")["speedup"] == 0
    found = profile(work, part(Doing.DISPATCH, [5], 2, 2))
    assert found.gain(12 / 82, "up_to")["speedup"] == pytest.approx(8.2)


def test_no_ceiling_rests_on_a_device_that_shared_its_cores_with_the_work():
    def ceiling(load, *parts):
        return dataclasses.replace(profile(*parts), load=load).gain(0.5, "up_to")["speedup"]

    work, read = part(WORK, [6], 20, 10), part(READ, [5], 10, 10)
    assert (ceiling(0.1, work), ceiling(0.8, work)) == (pytest.approx(2), 0)
    asleep = work[0]._replace(is_blocked=True), *work[1:]
    assert ceiling(0.8, asleep) == ceiling(0.8, read, part(WORK, [6], 10)) == pytest.approx(2)
    assert ceiling(0.8, part(READ, [5], 10, 10, "iterator"), part(EAGER, [6], 10)) == 0


@pytest.mark.parametrize(("load", "kind"), [(0.6, "host_sync"), (0.67, "input_bound")])
def test_a_read_is_blamed_only_if_a_core_is_free_for_the_work_that_it_exposes(load, kind):
    found = profile(part(READ, [5], 30, 30), part(WORK, [6], 10, loading="iterator"))
    assert [cause.kind for cause in causes_in(dataclasses.replace(found, load=load))] == [kind]


def test_a_read_that_exposes_a_sleep_is_blamed_however_full_the_device_keeps_the_cores():
    place, *times = part(WORK, [6], 10)
    found = profile(part(READ, [5], 30, 30), (place._replace(is_blocked=True), *times))
    (cause,) = causes_in(dataclasses.replace(found, load=0.75))
    assert (cause.kind, cause.line.number, cause.left) == ("host_sync", 5, pytest.approx(0.75))


def test_a_helper_is_entered_only_if_one_of_its_lines_holds_the_time():
    assert verdict(part(WORK, [6, 20], 28, 5), part(WORK, [6, 21], 2))[0][1] == 20
    assert verdict(*(part(WORK, [6, line], 10, 2) for line in (20, 21, 22)))[0][1] == 6


def test_the_gain_is_that_of_the_named_line_and_its_fix():
    parts = part(TREES, [6], 30, 5), part(Doing.TRANSFER, [5], 20), part(TREES, [7], 10)
    [cause] = causes_in(profile(*parts))
    assert cause.message.startswith("train.py:6 walks a large pytree for 30 ms")
    assert "nnx.split" in cause.advice and 1 / cause.left == pytest.approx(2)


def test_all_operations_in_a_floor_are_named():
    [cause] = causes_in(profile(part(EAGER, [6], 30, 5), part(EAGER, [7], 10)))
    assert cause.message.startswith("train.py:6, with train.py:7, runs JAX operations")


@pytest.mark.parametrize("beside", [[], [part(WORK, [4], 0.001)]])
def test_a_helper_that_does_many_things_is_one_cause_with_the_gain_of_them_all(beside):
    plots = [part(WORK, [6, 20 + n], 10) for n in range(6)]
    operations = [part(EAGER, [6, 30 + n], 15) for n in range(2)]
    assert verdict(part(Doing.DISPATCH, [5], 10, 10), *plots, *operations, *beside) == [
        ("host_bound", 6, 10)
    ]


def test_a_call_that_walks_a_tree_and_frees_its_arrays_gets_the_trees_fix():
    [cause] = causes_in(profile(part(TREES, [6], 8, 2), part(WORK, [6], 10, 2)))
    assert "nnx.split" in cause.advice


def test_work_that_ends_during_the_burst_is_no_cause():
    parts = part(Doing.DISPATCH, [5], 3, 3), part(WORK, [6], 9)
    assert [cause.kind for cause in causes_in(profile(*parts))] == ["host_bound"]
    assert list(causes_in(profile(*parts, work_until=15))) == []


def test_further_reads_are_named_since_the_wait_would_move_to_them():
    parts = part(READ, [5], 30, 30), part(READ, [7], 0.2), part(WORK, [8], 20)
    [cause] = causes_in(profile(*parts))
    assert cause.message == (
        "train.py:5, with train.py:7, waits for a result in every step, and the device idles for "
        "40% of the time."
    )
    # A script under `flax-profiling run` has no step.report.
    assert cause.advice.startswith("Read it only every")


@pytest.mark.parametrize(("loader", "explained"), [(20, True), (33, True), (90, False)])
def test_a_loader_is_left_out_only_if_it_would_hide(loader, explained):
    found = profile(part(READ, [5], 30, 30), part(WORK, [3], loader, loading="batches"))
    assert explains_waits(found, list(causes_in(found))) == explained

    run = Facts(samples_host=True).steps(40, 0.03, data=loader / 1000).fact("sampling")
    assert "host" in run.judge.context.questions and not run.findings
    told = {each.kind: each for each in run.stored("host", profile=dataclasses.asdict(found)).end()}
    assert ("input_bound" not in told, told["host_sync"].where) == (explained, "train.py:5")
    if not explained:
        gain = pytest.approx((30 + loader) / 30)
        assert (told["input_bound"].where, told["input_bound"].speedup) == ("train.py:3", gain)


@pytest.mark.parametrize(("every", "kinds"), [(1, []), (8, ["host_bound"])])
def test_a_slowdown_of_the_usual_step_does_not_explain_rare_work(every, kinds):
    found = profile(part(Doing.DISPATCH, [5], 5, 5), part(WORK, [6], 25 * every, every=every))
    run = Facts([HostWastes]).steps(40, 0.03).fact("sampling")
    run.judge.context.slowed_from = 0.005
    run.stored("host", profile=dataclasses.asdict(found))
    assert [each.kind for each in run.end()] == kinds


def gc_finding(every, pause, queue, seconds=0.01, in_other_steps=0.0, seen=None):
    """Steps of `seconds` on the device, with the host at most `queue` steps ahead."""
    run, steps, pauses, host, done = Facts([GcPauses]), [], [], 0.0, [0.0] * queue
    for step in range(1, 401):
        host = max(host, done[-queue])
        if length := in_other_steps if step % every else pause:
            pauses.append([host := host + length, length])
        done.append(max(host, done[-1]) + seconds)
        before = [round((done[-1] - host) * 1e6)] * 4
        steps.append({"step": step, "time": done[-1], "before_us": before, "seconds": seconds})
    run.stored("holdups", pauses=pauses)
    run.judge.context.profile = seen
    for step in steps:
        run.fact("step", **step, data_wait_seconds=0)
    return run.findings[-1] if run.end() else None


def gc_gain(*args, **options):
    found = gc_finding(*args, **options)
    assert not found or found.speedup_is == "estimate"
    return found and found.speedup


def test_with_a_pause_in_every_step_no_gain_rests_on_a_guess_about_the_device():
    guess = profile(part(READ, [5], 10, 10), part(Doing.COLLECTING, [6], 20, 10))
    found = gc_finding(1, 0.02, queue=1, seen=guess)
    assert found.kind == "gc_pauses" and not found.speedup


def test_collections_count_as_far_as_the_device_waits_for_them():
    assert gc_gain(10, 0.03, queue=1) == pytest.approx(1.3, abs=0.01)
    assert gc_gain(20, 0.15, queue=5) == pytest.approx(1.55, abs=0.03)
    assert gc_gain(10, 0.03, queue=8) is None
    assert gc_gain(100, 0.03, queue=1) is None
    assert gc_gain(200, 2.0, queue=1) is None
    assert gc_gain(10, 0.001, queue=1, seconds=0.0003) is None


@pytest.mark.parametrize("short", [0.0001, 0.001, 0.002])
def test_short_collections_that_the_queue_hides_do_not_hide_the_long_ones(short):
    assert gc_gain(15, 0.1, queue=2, in_other_steps=short) == pytest.approx(1.6, abs=0.05)
    assert gc_gain(15, short, queue=2, in_other_steps=short) is None


def collect_between_steps(run, count, span=None, how="call"):
    for _ in range(count):
        run.stored("holdups", pauses=[[run.now + 0.05, 0.05]], triggers=[["a.py:5", how, 0.05]])
        if span:
            run.span(span, 0.05)
        run.steps(1, between=0.0 if span else 0.05).steps(3)
    return run


def test_collections_during_our_own_reading_of_the_program_are_not_the_users():
    run = collect_between_steps(Facts([GcPauses]).steps(3).fact("reading_programs"), 8)
    assert not run.fact("programs_read").steps(12).end()
    run = Facts([GcPauses]).steps(3).fact("reading_programs").fact("programs_read")
    assert [each.kind for each in collect_between_steps(run, 8).end()] == ["gc_pauses"]


@pytest.mark.parametrize(
    ("span", "how", "is_found"),
    [
        ("other_programs", "call", True),
        ("other_programs", "library", False),
        ("eval", "call", False),
    ],
)
def test_beside_other_programs_only_a_call_of_the_collector_counts(span, how, is_found):
    run = collect_between_steps(Facts([GcPauses]).steps(30), 40, span, how)
    assert [(each.where, each.speedup) for each in run.end()] == [("a.py:5", 0)] * is_found


def test_a_finding_that_is_told_once_is_not_used_up_while_another_explains_it():
    class Pauses(Rule):
        kinds = GcPauses.kinds

        def on_pause(self, fact):
            yield Finding("gc_pauses", "Paused.", step=fact["step"], phase="data", once=True)

    class Work(Rule):
        def explains(self, finding):
            return finding.step == 1

    run = Facts([Pauses, Work])
    for _ in range(3):
        run.steps(1).fact("pause")
    assert [finding.step for finding in run.end()] == [2]
