"""Opens a session, and says how its attempt ended."""

import contextlib
import dataclasses
import traceback
from collections.abc import Callable

from flax_profiling._common.errors import describe
from flax_profiling._common.redact import redact_text
from flax_profiling._job.log import events, layout
from flax_profiling._job.log.clock import ClockWatch
from flax_profiling._run import environment, ownership, startup
from flax_profiling._run.callback import RunInfo
from flax_profiling._run.cluster.cluster import Cluster, connect
from flax_profiling._run.recording.compiles import CompileListener
from flax_profiling._run.recording.deletion import watch_for_deletion
from flax_profiling._run.recording.position import Position, Spans
from flax_profiling._run.recording.recorder import Recorder
from flax_profiling._run.recording.steps import Steps
from flax_profiling._run.session import Session
from flax_profiling._run.settings import Settings
from flax_profiling._run.stop.stop import NONFINITE, PREEMPTED, Stop
from flax_profiling._storage.workspace import Workspace

_STATUS_OF_STOP = {PREEMPTED: "preempted", NONFINITE: "failed"}
# An onlooker makes way here for a run of the script's own.
before_next_run: list[Callable[[], object]] = []


class Preempted(SystemExit):
    """Ends a loop that went on after SIGTERM, as the signal itself would have."""


def open_session(settings: Settings, can_restore: bool, stack: contextlib.ExitStack) -> Session:
    """Closing `stack` stops the threads, delivers what is left and frees the job's name."""
    while before_next_run:
        before_next_run.pop()()
    now = environment.make_clock()
    start_time = round(now() - environment.seconds_before_run(), 6)
    environment.shutdown_seconds()  # A wrong value is refused before anything is stored.
    cluster = connect()
    facts = {"start_time": start_time, "max_steps": settings.max_steps}
    facts |= environment.describe_process()
    info, workspace = startup.prepare_attempt(settings, cluster, can_restore, facts, stack)
    settings = dataclasses.replace(settings, config=None)  # It is stored, and may hold arrays.
    return begin_session(settings, cluster, info, workspace, now, start_time, stack)


def begin_session(
    settings: Settings,
    cluster: Cluster,
    info: RunInfo,
    workspace: Workspace,
    now: Callable[[], float],
    start_time: float,
    stack: contextlib.ExitStack,
) -> Session:
    """Starts the parts of an attempt on which the processes have agreed. It is no collective."""
    timeout, clock_watch = environment.shutdown_seconds(), ClockWatch()
    position = Position(settings.start_step or 0, now)
    recorder = Recorder(info, workspace, now, start_time, position.step_under_way)
    recorder.log.clock_watch = clock_watch
    findings = recorder.findings
    stack.callback(recorder.log.close, timeout)
    stack.callback(findings.store_repeats, at_once=True)
    watch_for_deletion(workspace, findings, stack)
    stack.callback(recorder.close, timeout)
    steps = Steps(recorder, now, cluster.peer_failure)
    stack.callback(steps.close)
    recorder.emit(events.AttemptBegin(type="attempt_begin", time=start_time, format=layout.FORMAT))
    recorder.log.hurry()

    def overtaken(message: str) -> None:
        findings.report("overtaken", message, ownership.ADVICE)
        cluster.propose("overtaken", message)

    watched_from = start_time if info.process_index == 0 else None
    first = layout.run_name(info.name, 0)
    owner = ownership.Ownership(workspace.store, first, info.attempt, watched_from, overtaken)
    stack.callback(owner.close)

    advice = "Training goes on; the next attempt on this machine sends what is left."
    workspace.start(lambda text: findings.report("delivery_failed", text, advice, key="upload"))
    cluster.start(
        lambda reason: findings.report(
            "coordination_failed",
            f"The processes cannot reach each other: {reason}.",
            "Requests to stop, save or capture have no effect until the job is restarted.",
        )
    )
    spans = Spans(position, now, recorder.emit)
    stack.callback(CompileListener(now, spans.begin, spans.end, findings.internal_error).close)
    return Session(
        settings=settings,
        info=info,
        now=now,
        workspace=workspace,
        cluster=cluster,
        ownership=owner,
        position=position,
        spans=spans,
        stop=Stop(cluster),
        steps=steps,
        recorder=recorder,
        findings=findings,
    )


def is_failure(error: BaseException | None) -> bool:
    """Whether the loop was cut short, so that its state cannot be trusted."""
    return error is not None and not isinstance(error, Preempted)


def attempt_end(
    session: Session, reason: str | None, error: BaseException | None, signalled: bool
) -> events.AttemptEnd:
    position = session.position
    if not isinstance(error, Exception | KeyboardInterrupt | GeneratorExit):
        # A loop that reads no result ends as usual after a step has failed.
        error = session.recorder.failure.error or error
    step = None if position.start_step is None else position.step
    said = reason and redact_text(reason)
    end = events.AttemptEnd(type="attempt_end", status="failed", step=step, stop_reason=said)
    if error is None or isinstance(error, Preempted):
        end["status"] = _STATUS_OF_STOP.get(reason or "", "finished")
        if session.stop.error:
            end["error"] = session.stop.error
    elif isinstance(error, SystemExit) and (signalled or not error.code):
        end["status"] = "preempted" if signalled else "finished"
    elif isinstance(error, KeyboardInterrupt | GeneratorExit):
        end["status"] = "interrupted"
    else:
        end["error"] = describe(error)
        end["traceback"] = redact_text("".join(traceback.format_exception(error)))[-20_000:]
    return end
