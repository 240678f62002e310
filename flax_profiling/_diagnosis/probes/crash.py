"""Emits how a run was doing when an exception ended it."""

import re
import traceback

from flax_profiling._common.errors import describe
from flax_profiling._common.redact import redact_text
from flax_profiling._diagnosis.live import Diagnosis
from flax_profiling._diagnosis.probes.holders import largest, live_arrays
from flax_profiling._diagnosis.rules.crash import is_out_of_memory
from flax_profiling._metrics.memory import read_memory
from flax_profiling._run.callback import Builtin
from flax_profiling._run.run import Run, internals_of

_LARGEST_ARRAYS = 10
_PEER_FAILED = re.compile(r"Process \d+ failed: ")


class CrashProbe(Builtin):
    def __init__(self, run: Run, diagnosis: Diagnosis) -> None:
        self._tell = diagnosis.tell

    def on_run_end(self, run: Run, error: BaseException | None) -> None:
        if not isinstance(error, Exception) or _PEER_FAILED.match(str(error)):
            return  # A peer that failed has the record.
        out_of_memory = is_out_of_memory(error)
        if internals_of(run).has_started or out_of_memory:  # A refusal to start explains itself.
            self._tell(
                "raised",
                step=run.completed_steps,
                error=describe(error),
                traceback=redact_text("".join(traceback.format_exception(error)))[-20_000:],
                memory=read_memory(),
                out_of_memory=out_of_memory,
                largest_arrays=largest(live_arrays(), _LARGEST_ARRAYS) if out_of_memory else [],
            )
