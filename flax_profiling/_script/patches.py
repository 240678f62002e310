"""The wrappers on JAX's public names. `nnx.jit` and `eqx.filter_jit` call `jax.jit` themselves."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import jax

from flax_profiling._jax.compiling import hide_from_programs
from flax_profiling._script.functions import Function, flags_of, identity_of
from flax_profiling._script.observer import Observer
from flax_profiling._script.proxy import behind, hide_frame, stand_in

# What these jit for themselves is never a step, and stays as fast as it was.
_LEFT_ALONE = frozenset({"jax", "jaxlib", "optax", "orbax", "flax_profiling"})
_STAGES = ("trace", "lower", "compile", "eval_shape")


def install(observer: Observer) -> None:
    hide_from_programs(os.path.dirname(__file__))
    for name in ("jit", "pmap", "grad", "value_and_grad"):
        setattr(jax, name, _transform(getattr(jax, name), observer, is_gradient="grad" in name))
    jax.eval_shape = _given_the_real_one(jax.eval_shape)
    jax.vjp = _after(observer.note_gradient, jax.vjp)
    jax.distributed.shutdown = _after(lambda: observer.end(None), jax.distributed.shutdown)
    for name in ("start_trace", "trace", "ProfileSession"):
        if hasattr(jax.profiler, name):
            setattr(
                jax.profiler, name, _after(observer.give_up_traces, getattr(jax.profiler, name))
            )
    jax.monitoring.register_scalar_listener(observer.hear)
    jax.monitoring.register_event_listener(observer.hear)
    jax.monitoring.register_event_duration_secs_listener(observer.hear)
    os.register_at_fork(after_in_child=observer.switch_off)


def _in_place_of(original: Any, call: Callable[..., Any]) -> Any:
    if isinstance(original, type):
        return stand_in(original, lambda _: {"__call__": call})
    functools.update_wrapper(call, original)
    # Pickle finds a function by these, and must find this one.
    for module in (jax, jax.profiler, jax.distributed):
        if getattr(module, original.__name__, None) is original:
            call.__module__ = module.__name__
    return call


def _after(action: Callable[[], object], original: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_globals.get("__package__") != "flax_profiling._profile.tracers":
            action()
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise

    return _in_place_of(original, call)


def _given_the_real_one(original: Any) -> Any:
    """For where JAX asks for a jitted function's exact type. A test looks for such places."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if not args and "fun" in kwargs:
            kwargs["fun"] = behind(kwargs["fun"])
        try:
            return original(*map(behind, args[:1]), *args[1:], **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise

    return _in_place_of(original, call)


def _transform(original: Any, observer: Observer, is_gradient: bool) -> Any:
    def transform(*args: Any, **options: Any) -> Any:
        try:
            made = original(*args, **options)
        except BaseException as error:
            hide_frame(error)
            raise
        fun = args[0] if args else options.get("fun", options.get("f"))
        if fun is None:  # As a decorator with options.
            return functools.partial(transform, **options)
        caller = sys._getframe(1)
        library = str(caller.f_globals.get("__name__")).partition(".")[0]
        if library in _LEFT_ALONE and not is_gradient:
            return made
        function = observer.function(fun, caller, is_gradient)
        if function is None:
            return made
        return stand_in(made, functools.partial(_members, observer, function, identity_of(fun)))

    return _in_place_of(original, transform)


def _members(observer: Observer, function: Function, identity: int, inner: Any) -> dict[str, Any]:
    """For a jitted function, and for each stage on the way from it to a compiled one."""
    before, after, failed = observer.before, observer.after, observer.failed

    def call(*args: Any, **kwargs: Any) -> Any:
        began = None
        try:
            began = before(function, identity, args, kwargs)
            result = inner(*args, **kwargs)
            after(began, result)
        except BaseException as error:
            if began:
                failed(began)
            hide_frame(error)
            raise
        return result

    def staging(name: str) -> Any:
        method = getattr(inner, name)

        def stage(*args: Any, **kwargs: Any) -> Any:
            try:
                with observer.tracing(function, flags_of(identity, args, kwargs)):
                    made = method(*args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise
            if name == "eval_shape":
                return made
            return stand_in(made, functools.partial(_members, observer, function, identity))

        return stand_in(method, lambda _: {"__call__": stage})

    members = {name: staging(name) for name in _STAGES if hasattr(inner, name)}
    return members | {"__call__": call} if callable(inner) else members
