"""Fails when JAX's profiler or its PGLE change on the inside."""

import inspect
import threading

import jax
import pytest
from jax._src import config, pjit
from jax._src.profiler import PGLEProfiler

from flax_profiling._jax import find, profiler


def test_a_raw_session_holds_the_profiler_and_stops_into_bytes(tmp_path):
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    session = profiler.raw_session(options)
    try:
        assert jax.profiler.TraceAnnotation.is_enabled()
        with pytest.raises(RuntimeError, match="already been started"):
            jax.profiler.start_trace(tmp_path)
    finally:
        trace = session.stop(threading.Event())
    assert b"/host:CPU" in trace
    with jax.profiler.trace(tmp_path, profiler_options=options):
        pass
    assert list(tmp_path.rglob("*.xplane.pb"))


def test_pgle_waits_until_the_last_of_two_pauses_ends():
    def is_measured():
        with PGLEProfiler.trace(PGLEProfiler(1, 90)):
            return jax.profiler.TraceAnnotation.is_enabled()

    first, second = profiler.pgle_paused(), profiler.pgle_paused()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert not is_measured()
    with pytest.warns(RuntimeWarning, match="PGLE collected an empty trace"):
        assert is_measured()


def test_the_settings_of_pgle_say_how_many_calls_it_takes():
    assert profiler.pgle_calls() == 0
    with config.enable_pgle(True), config.pgle_profiling_runs(2):
        assert profiler.pgle_calls() == 3


def test_the_frame_that_compiles_has_what_pgle_measured():
    code = inspect.unwrap(pjit._pjit_call_impl_python).__code__
    assert "fdo_profile" in code.co_varnames
    assert not profiler.is_pgle_compile()


def test_what_has_moved_is_none():
    assert find("jax._src.profiler:PGLEProfiler") is PGLEProfiler
    assert find("jax._src.profiler:moved") is find("jax._src.moved:anything") is None
