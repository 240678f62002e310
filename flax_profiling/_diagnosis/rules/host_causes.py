"""What keeps the device idle in a profile of the host: a read, or the host's own work."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from flax_profiling._diagnosis.finding import Kind, Line, SpeedupIs, step_time
from flax_profiling._diagnosis.host_profile import (
    FLOOR_SECONDS,
    Doing,
    Profile,
    Slice,
    by_line,
    inside_of,
    seconds_of,
    share,
    steps_of,
)
from flax_profiling._diagnosis.rules.input_bound import loader_words

# The least gain. A read is certain where it is seen, so it needs less than other work does.
READ_GAIN = 1.1
# That of other work, and of a read on crowded cores. A busy host also slows both.
WORK_GAIN = 1.2
# To be rid of a library's own wait, the user must give up a part of that library.
_LIBRARY_GAIN = 1.5
# A cause is seen in so many steps, or in all of a shorter burst.
_STEPS = 4
# With less of its time in the burst's second half, it has ended, like a cache that is now full.
_LATE_SHARE = 0.2
MAX_LISTED = 3

_HOST_SYNC = Kind(
    "host_sync",
    f"""The loop reads a result, as with `float`, `.item()`, `print`, `np.asarray`, `device_get` or
    `block_until_ready`, and the device then idles. The finding names up to three reads, and
    predicts the gain of deleting them all. It is reported from a speed-up of {READ_GAIN}. A wait
    that a library adds by itself, as `eqx.filter_jit` does in every call, is named as that, from
    {_LIBRARY_GAIN}. A read that the next step needs, such as an action, is no finding.""",
    explains=("data_wait", "other"),
    is_waste=True,
    may_end=True,
)
_HOST_BOUND = Kind(
    "host_bound",
    f"""Python work, a walk over a large pytree, tracing with no compile, or a copy to the device
    sets the pace. It names the deepest line of yours that holds 60% of that time, and is reported
    from a speed-up of {WORK_GAIN}. The gain counts all that is done under that line.""",
    explains=("other",),
    is_waste=True,
    may_end=True,
)
_EAGER_OPS = Kind(
    "eager_ops",
    f"""JAX operations run one by one, outside `jit`. It names the line as `host_bound` does, and is
    reported from a speed-up of {WORK_GAIN}. The thread of a loader counts while the loop waits.""",
    explains=("data_wait", "other", "compile"),
    is_waste=True,
    may_end=True,
)
KINDS = _HOST_SYNC, _HOST_BOUND, _EAGER_OPS
_FIX = (
    "Read it only every 100 steps or so, or read the result of the step before, after this "
    "step's call. In a flax_profiling.Run, step.report takes it without waiting."
)
_DECISION_FIX = (
    "The loop decides on that value. Decide on the step before's, after this step's call, or move "
    "the decision into the jitted step with jnp.where or lax.cond."
)
_LIBRARY_FIX = "Call that less often, or turn its wait off. A plain jax.jit does not wait."
# What any other trainer does in its own loop is no finding, since its users cannot change it.
_LIBRARY_FIXES = {
    "equinox": "eqx.filter_jit waits so that it can raise runtime errors. Split the model once "
    "with eqx.partition, and use jax.jit on a step that takes the arrays and calls eqx.combine.",
    "keras": "Raise steps_per_execution in model.compile.",
}
_FIXES = {
    Doing.EAGER: "Move that work into the jitted step, or into another function under jax.jit.",
    Doing.TREES: (
        "Pass fewer and larger arrays, as by stacking layers for a scan. With NNX, call nnx.split "
        "once and jit a function of the state. Move any tree.map into the jitted step."
    ),
    Doing.TRANSFER: "Make one NumPy array of a list first, send less, or copy in the background.",
    Doing.TRACING: "Do that once, outside the loop, and keep the result.",
    Doing.WORK: "Do that work less often, in the background, or inside the jitted step.",
}
_NUMPY_FIX = "Keep the data in NumPy arrays, and use NumPy until the batch is whole."
_VALUES_FIX = (
    "It branches on values or takes its shapes from them, so it cannot be jitted as it is. Use "
    "NumPy, or first rewrite it with jnp.where and fixed shapes."
)
_KERAS_FIX = "Pass jit_compile=True to model.compile, and leave run_eagerly off."
_WORDS = {
    Doing.EAGER: "runs JAX operations one by one, outside jit,",
    Doing.TREES: "walks a large pytree",
    Doing.TRANSFER: "copies data to the device",
    Doing.TRACING: "traces or lowers a function again and again,",
    Doing.WORK: "works on the host",
}


class Cause(NamedTuple):
    kind: str
    line: Line | str | None
    # The share of the time that would be left without it.
    left: float
    message: str = ""
    advice: str = ""
    speedup_is: SpeedupIs = "up_to"


def read_in(profile: Profile) -> Cause | None:
    reads = [each for each in profile.reads if not each.place.library]
    waits = [each for each in profile.reads if each.place.library]
    if any(each.place.use == "feeds" for each in profile.reads):
        return None  # The wait of any other read would only move to that one.
    if seconds_of(profile.reads) * profile.steps > 2 * profile.seconds * steps_of(profile.reads):
        return None  # It waits for several steps, so it is seldom made. What follows is the cause.
    # Where a read exposes nothing but garbage collection, that is the one cause.
    unpaused = profile.seconds_without(profile.collections)
    if unpaused < READ_GAIN * profile.seconds_without(profile.collections, reads_too=True):
        return None
    unread = profile.seconds_without([], reads_too=True)
    # The time that the host sleeps through needs no core, however full the device keeps them.
    awake = sum(each.device if each.place.is_blocked else each.seconds for each in profile.slices)
    on_cores = min(profile.on_cores, awake)
    speedup_is: SpeedupIs = "up_to"
    # Behind a library's wait, a read of the user's costs nothing.
    if seconds_of(waits) > seconds_of(reads):
        if not is_worth(profile, waits, max(unread, on_cores), _LIBRARY_GAIN):
            return None
        line, (wait, *_) = by_line(waits, -1)[0]
        library = wait.place.library
        if len(wait.place.lines) <= profile.outer_lines and library not in _LIBRARY_FIXES:
            return None
        message = f"{line} calls {library}, which itself waits for the result"
        advice = _LIBRARY_FIXES.get(library, _LIBRARY_FIX)
        for own, _ in by_line(reads, -1)[:1]:
            advice += f" Then read less often at {own}, where the wait would move."
    else:
        unread = max(unread, profile.seconds - seconds_of(reads))
        gain = WORK_GAIN if profile.on_cores > unread else READ_GAIN
        if not is_worth(profile, reads, max(unread, on_cores), gain):
            return None
        # A step's first read does all the waiting, so others are named however little they cost.
        line, *others = [line for line, _ in by_line(reads, -1)[:MAX_LISTED]]
        often = " in every step" if steps_of(reads) > 0.8 * profile.steps else ""
        message, advice = f"{line}{also(others)} waits for a result{often}", _DECISION_FIX
        if 2 * seconds_of(each for each in reads if each.place.loading) > seconds_of(reads):
            advice = _NUMPY_FIX
        elif not any(each.place.use for each in reads):
            advice, speedup_is = _FIX, "estimate"
    left = unread / profile.seconds
    return Cause("host_sync", line, left, f"{message}, {idles(profile)}", advice, speedup_is)


def is_worth(profile: Profile, part: Sequence[Slice], seconds: float, gain: float) -> bool:
    """Whether `part` is a habit, and the steps would take `seconds` without it."""
    return (
        steps_of(each for each in part if each.place.lines) >= min(_STEPS, profile.steps)
        and sum(each.late for each in part) >= _LATE_SHARE * seconds_of(part)
        and profile.seconds >= gain * seconds
        and profile.seconds - seconds >= FLOOR_SECONDS * profile.steps
    )


def also(lines: Sequence[Line]) -> str:
    return f", with {' and '.join(map(str, lines))}," if lines else ""


def idles(profile: Profile) -> str:
    part = f"{profile.idle_share:.0%}" if profile.guessed < 0.1 else "much"
    return f"and the device idles for {part} of the time."


def work_in(profile: Profile, read: Cause | None, reshaped: Collection[str]) -> Iterator[Cause]:
    for kind, doing, part in _work(profile):
        # Beside a read, work counts only for what it would still cost once the read is gone.
        if read:
            still = read.left * profile.seconds / profile.seconds_without(part, reads_too=True)
            if still < max(WORK_GAIN, 1 / read.left):
                continue
        # Collections go with the work that sets them off, unless they outweigh plain Python.
        lines = {each.place.lines for each in part}
        pauses = [each for each in profile.collections if each.place.lines in lines]
        stay = doing is Doing.WORK and seconds_of(pauses) > seconds_of(part)
        seconds = profile.seconds_without(part if stay else part + pauses)
        if not (is_worth(profile, part, seconds, WORK_GAIN) and (line := profile.blame(part))):
            continue
        cause = Cause(kind, line, seconds / profile.seconds)
        if kind == "input_bound":
            yield cause._replace(**loader_words(line, part))
            continue
        trainer = max(part, key=lambda each: each.seconds).place.library
        if trainer and trainer not in _LIBRARY_FIXES:
            continue
        advice, others, inside = _LIBRARY_FIXES.get(trainer, _FIXES[doing]), "", inside_of(part)
        if kind == "eager_ops":
            advice = _eager_fix(profile, line, part, reshaped)
            # `jit` also fuses what the device does, and that could not be timed apart.
            cause = cause._replace(speedup_is="up_to" if "NumPy" in advice else "at_least")
            apart = by_line((each for each in part if line not in each.place.lines), -1)
            others = also([other for other, _ in apart[: MAX_LISTED - 1]])
        each = step_time(seconds_of(part) / profile.steps)
        message = f"{line}{others} {_WORDS[doing]} for {each} a step{inside}, {idles(profile)}"
        yield cause._replace(message=message, advice=advice)


def _eager_fix(profile: Profile, line: Line, part: list[Slice], reshaped: Collection[str]) -> str:
    if seconds_of(each for each in part if each.place.loading) > seconds_of(part) / 2:
        return _NUMPY_FIX
    if inside_of(part).startswith(", inside keras's"):
        return _KERAS_FIX
    has_new_shapes = any(str(own) in reshaped for each in part for own in each.place.lines[-1:])
    needs_values = any(each.place.use and line in each.place.lines for each in profile.reads)
    return _VALUES_FIX if has_new_shapes or needs_values else _FIXES[Doing.EAGER]


def _work(profile: Profile) -> Iterator[tuple[str, Doing, list[Slice]]]:
    """The host's own time by kind of finding. Each statement goes whole to what it mostly does."""
    kinds = (Doing.EAGER, Doing.TREES, Doing.TRANSFER, Doing.TRACING, Doing.WORK)
    work = profile.select(lambda each: each.doing in kinds and each.place.lines)
    eager, loading, rest = [], [], []
    for _, group in by_line(work, -1):
        # Eager operations come with tree.map, and in Flax with tracing. Jit removes those as well.
        if share([each for each in group if each.doing is not Doing.TRACING], Doing.EAGER) > 0.3:
            eager += group
        else:
            loading += [each for each in group if each.place.loading == "iterator"]
            rest += [each for each in group if not each.place.loading]
    eager_lines = {line for each in eager for line in each.place.lines[-2:]}
    eager += [e for e in rest if e.doing is Doing.TREES and e.place.lines[-1] in eager_lines]
    rest = [e for e in rest if not (e.doing is Doing.TREES and e.place.lines[-1] in eager_lines)]
    line = profile.blame(rest)
    part = [each for each in rest if line in each.place.lines]
    if profile.blame(eager) == line and seconds_of(eager) < seconds_of(part):
        part, eager = part + eager, []  # Making that call less often spares all that it does.
    yield "eager_ops", Doing.EAGER, eager
    yield "input_bound", Doing.WORK, loading
    doing = max(Doing.TRANSFER, Doing.TRACING, Doing.WORK, key=lambda doing: share(part, doing))
    # Freeing the old tree's arrays shows as plain work, and goes with the walk.
    yield "host_bound", Doing.TREES if share(part, Doing.TREES) > 0.3 else doing, part
