"""Picks the causes in a profile that are worth a finding, and puts them into words."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from flax_profiling._callbacks.health.host.doings import Doing
from flax_profiling._callbacks.health.host.profile import Profile, Slice, by_line, seconds_of
from flax_profiling._callbacks.health.messages import duration
from flax_profiling._callbacks.health.source import Line

# The least gains. A read is certain where it is seen, but a busy host also slows plain work.
READ_GAIN = 1.1
WORK_GAIN = 1.2
# To be rid of a library's own wait, the user must give up a part of that library.
_LIBRARY_GAIN = 1.5
FLOOR_SECONDS = 0.0004
# A cause is seen in so many steps, or in all of a shorter burst.
_STEPS = 4
# With less of its time in the burst's second half, it has ended, like a cache that is now full.
_LATE_SHARE = 0.2
# A line is listed beside the costliest if it costs this share of that one.
_ALSO = 0.2
_MAX_LISTED = 3

_FIXES = {
    Doing.READ: (
        "Read it only every 100 steps or so, or read the result of the step before, after this "
        "step's call. In a flax_profiling.Run, step.report takes it without waiting."
    ),
    Doing.EAGER: "Move that work into the jitted step, or do it with NumPy if it prepares data.",
    Doing.TREES: (
        "Pass fewer and larger arrays, as by stacking layers for a scan. With NNX, call nnx.split "
        "once and jit a function of the state. Move any tree.map into the jitted step."
    ),
    Doing.TRANSFER: "Copy the next batch to the device on a background thread, or send less.",
    Doing.WORK: "Do that work less often, in the background, or inside the jitted step.",
}
_LIBRARY_FIX = "Call that less often, or turn its wait off. A plain jax.jit does not wait."
_EQUINOX_FIX = (
    "eqx.filter_jit waits so that it can raise runtime errors. Split the model once with "
    "eqx.partition, and use jax.jit on a step that takes the arrays and calls eqx.combine."
)
_WORDS = {
    Doing.EAGER: "runs JAX operations one by one, outside jit,",
    Doing.TREES: "walks a large pytree",
    Doing.TRANSFER: "copies data to the device",
    Doing.WORK: "works on the host",
}

Statements = list[tuple[Line, list[Slice]]]


class Cause(NamedTuple):
    kind: str
    line: Line | None
    # The share of the time that would be left without it.
    left: float
    message: str = ""
    advice: str = ""


def causes_in(profile: Profile) -> Iterator[Cause]:
    """A read comes first. Work that would hide behind the device without the read is no cause."""
    unread = profile.seconds_without([], reads_too=True)
    reads = [each for each in profile.reads if not each.place.library]
    waits = [each for each in profile.reads if each.place.library]
    # Behind a library's wait, a read of the user's costs nothing.
    is_library = seconds_of(waits) > seconds_of(reads)
    if is_library:
        is_read = _is_worth(profile, waits, unread, _LIBRARY_GAIN)
    else:
        unread = max(unread, profile.seconds - seconds_of(reads))
        is_read = _is_worth(profile, reads, unread, READ_GAIN)
    # Where a read exposes nothing but garbage collection, that is the one cause.
    pauses = profile.collections
    unpaused = profile.seconds_without(pauses), profile.seconds_without(pauses, reads_too=True)
    is_read = is_read and unpaused[0] >= READ_GAIN * unpaused[1]
    if is_read:
        yield _library_wait(profile, waits, unread) if is_library else _read(profile, reads, unread)
    for kind, doing, part in _work(profile):
        if is_read and unread < WORK_GAIN * profile.seconds_without(part, reads_too=True):
            continue
        seconds = profile.seconds_without([*part, *_set_off_by(part, pauses)])
        if not _is_worth(profile, part, seconds, WORK_GAIN):
            continue
        line, left = profile.blame(part), seconds / profile.seconds
        if kind == "input_bound":
            yield Cause(kind, line, left)
            continue
        message, advice = _words(profile, doing, part)
        yield Cause(kind, line, left, f"{line}{message}", advice)


def loader_in(profile: Profile) -> Cause | None:
    """The waits inside `run.batches`, which the timing log finds by itself."""
    part = profile.select(lambda each: each.place.loading == "batches")
    if not part:
        return None
    return Cause(
        "input_bound", profile.blame(part), profile.seconds_without(part) / profile.seconds
    )


def explains_waits(profile: Profile, causes: Sequence[Cause]) -> bool:
    """Whether the waits inside `run.batches` would be gone once the causes are."""
    kinds = {cause.kind for cause in causes}
    loading = profile.select(lambda each: each.place.loading == "batches")
    if "input_bound" in kinds or ("eager_ops" in kinds and _share(loading, Doing.EAGER) > 0.5):
        return True
    rest = [each for each in loading if each.doing is not Doing.READ]
    unread, unloaded = (profile.seconds_without(part, reads_too=True) for part in ([], rest))
    return "host_sync" in kinds and unread < WORK_GAIN * unloaded


def _read(profile: Profile, reads: list[Slice], unread: float) -> Cause:
    # The first read of a step does all the waiting, so others are named however little they cost.
    (line, _), *others = by_line(reads, -1)
    steps = len({each.step for each in reads})
    often = " in every step" if steps > 0.8 * profile.steps else ""
    also = _others([line for line, _ in others[: _MAX_LISTED - 1]])
    message = f"{line}{also} waits for a result{often}, {_idles(profile)}"
    return Cause("host_sync", line, unread / profile.seconds, message, _FIXES[Doing.READ])


def _library_wait(profile: Profile, waits: list[Slice], unread: float) -> Cause:
    line, group = by_line(waits, -1)[0]
    library = group[0].place.library
    message = f"{line} calls {library}, which itself waits for the result, {_idles(profile)}"
    advice = _EQUINOX_FIX if library == "equinox" else _LIBRARY_FIX
    if reads := by_line((each for each in profile.reads if not each.place.library), -1):
        advice += f" Then read less often at {reads[0][0]}, where the wait would move."
    return Cause("host_sync", line, unread / profile.seconds, message, advice)


def _work(profile: Profile) -> Iterator[tuple[str, Doing, list[Slice]]]:
    """The host's own time by kind of finding. Each statement goes whole to what it mostly does."""
    kinds = (Doing.EAGER, Doing.TREES, Doing.TRANSFER, Doing.WORK)
    work = profile.select(lambda each: each.doing in kinds and each.place.lines)
    eager, loading, rest = [], [], []
    for _, group in by_line(work, -1):
        # Eager operations come with tree.map and the like, which jit removes as well.
        if _share(group, Doing.EAGER) > 0.3:
            eager += group
        else:
            loading += [each for each in group if each.place.loading == "iterator"]
            rest += [each for each in group if not each.place.loading]
    eager_lines = {line for each in eager for line in each.place.lines[-2:]}
    eager += [e for e in rest if e.doing is Doing.TREES and e.place.lines[-1] in eager_lines]
    rest = [e for e in rest if not (e.doing is Doing.TREES and e.place.lines[-1] in eager_lines)]
    statements = _costliest(profile.statements(rest))
    part = [each for _, group in statements for each in group]
    doing, line = _mostly(statements[0][1]) if part else Doing.WORK, profile.blame(part)
    if doing is Doing.WORK and _calls(line, _costliest(profile.statements(part))):
        # Making that call less often spares all that it does.
        part = [each for each in rest if line in each.place.lines]
        if profile.blame(eager) == line and seconds_of(eager) < seconds_of(part):
            part, eager = part + eager, []
    yield "eager_ops", Doing.EAGER, eager
    yield "input_bound", Doing.WORK, loading
    yield "host_bound", doing, part


def _mostly(statement: Sequence[Slice]) -> Doing:
    # Freeing the old tree's arrays shows as plain work, and goes with the walk.
    if _share(statement, Doing.TREES) > 0.3:
        return Doing.TREES
    return max(Doing.TRANSFER, Doing.WORK, key=lambda doing: _share(statement, doing))


def _calls(line: Line | None, statements: Statements) -> bool:
    return len(statements) > 1 and all(line in group[0].place.lines for _, group in statements)


def _words(profile: Profile, doing: Doing, part: list[Slice]) -> tuple[str, str]:
    """What follows the line in the message, and a fix for each statement that needs its own."""
    statements, advice = _costliest(profile.statements(part)), _FIXES[doing]
    is_caller = _calls(profile.blame(part), statements)
    alike, seconds = [line for line, _ in statements[:1] if is_caller], seconds_of(part)
    has_one_fix = doing is Doing.EAGER or (is_caller and doing is Doing.WORK)
    for line, group in statements[1:]:
        if has_one_fix or (own := _mostly(group)) is doing:
            alike.append(line)
        else:
            seconds -= seconds_of(group)
            each = duration(seconds_of(group) / profile.steps)
            advice += f" The gain also counts {line}, which {_WORDS[own]} for {each}. {_FIXES[own]}"
    others = _others(alike, "mostly at" if is_caller else "with")
    each = duration(seconds / profile.steps)
    return f"{others} {_WORDS[doing]} for {each} a step, {_idles(profile)}", advice


def _set_off_by(part: Sequence[Slice], pauses: Sequence[Slice]) -> list[Slice]:
    """The collections that would go with the work, unless they are the larger cause."""
    lines = {each.place.lines for each in part}
    own = [each for each in pauses if each.place.lines in lines]
    return own if seconds_of(own) < seconds_of(part) else []


def _is_worth(profile: Profile, part: Sequence[Slice], seconds: float, gain: float) -> bool:
    steps = len({each.step for each in part if each.place.lines})
    middle = (profile.slices[0].step + profile.slices[-1].step) / 2
    late = seconds_of(each for each in part if each.step >= middle)
    return (
        steps >= min(_STEPS, profile.steps)
        and late >= _LATE_SHARE * seconds_of(part)
        and profile.seconds >= gain * seconds
        and profile.seconds - seconds >= FLOOR_SECONDS * profile.steps
    )


def _costliest(groups: Statements) -> Statements:
    least = _ALSO * seconds_of(groups[0][1]) if groups else 0.0
    return [group for group in groups[:_MAX_LISTED] if seconds_of(group[1]) >= least]


def _share(slices: Sequence[Slice], doing: Doing) -> float:
    return seconds_of(each for each in slices if each.doing is doing) / (seconds_of(slices) or 1.0)


def _others(lines: Sequence[Line], joint: str = "with") -> str:
    return f", {joint} {' and '.join(map(str, lines))}," if lines else ""


def _idles(profile: Profile) -> str:
    share = f"for {profile.idle_share:.0%}" if profile.is_certain else "for much"
    return f"and the device idles {share} of the time."
