"""Stands in for an object of JAX's, and differs from it only in the members that it is given."""

import copy
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

_own = object.__getattribute__
_PROTOCOLS = frozenset({"__get__", "__reduce_ex__", "__copy__", "__deepcopy__"})

# Gets the object, and returns the members to replace. `__call__` may be among them.
Members = Callable[[Any], dict[str, Any]]


def stand_in(inner: Any, members: Members) -> Any:
    replaced = members(inner)
    kind: Any = type(inner)
    proxy: Any = object.__new__(_named_as(kind, "__call__" in replaced))
    object.__setattr__(proxy, "parts", (inner, replaced, members))
    if "__call__" in replaced:
        object.__setattr__(proxy, "__call__", replaced["__call__"])
    return proxy


def behind(value: Any) -> Any:
    """JAX's own object, if `value` stands in for one."""
    return _own(value, "parts")[0] if issubclass(type(value), _Proxy) else value


def hide_frame(error: BaseException) -> None:
    """For the frame that has caught it. A bare `raise` does not add the frame again."""
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next


@functools.cache
def _named_as(kind: type, is_callable: bool) -> type:
    """Chex knows a jitted function by the name of its type, and Python's errors give that name."""
    members = {"__slots__": (), "__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind.__name__, (_CallableProxy if is_callable else _Proxy,), members)


class _Proxy:
    """Even `__class__` and `__dict__` are the object's, so `isinstance` and `wraps` see that."""

    __slots__ = ("__weakref__", "parts")

    def __getattribute__(self, name: str) -> Any:
        inner, replaced, _ = _own(self, "parts")
        if name in replaced:
            return replaced[name]
        return _own(self, name) if name in _PROTOCOLS else getattr(inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        inner, replaced, _ = _own(self, "parts")
        setattr(inner, name, value)
        replaced.pop(name, None)

    def __delattr__(self, name: str) -> None:
        delattr(_own(self, "parts")[0], name)

    def __repr__(self) -> str:
        return repr(_own(self, "parts")[0])

    def __dir__(self) -> list[str]:
        return dir(_own(self, "parts")[0])

    def __reduce_ex__(self, protocol: Any) -> Any:
        """What is unpickled is JAX's own object, which needs no library of ours."""
        inner = _own(self, "parts")[0]
        return inner.__qualname__ if hasattr(inner, "__code__") else inner.__reduce_ex__(protocol)

    def __copy__(self) -> Any:
        return _around(self, copy.copy(_own(self, "parts")[0]))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _around(self, copy.deepcopy(_own(self, "parts")[0], memo))


class _CallableProxy(_Proxy):
    # As a slot, it is each proxy's own function, and a call has no frame but that one.
    __slots__ = ("__call__",)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        binds = instance is not None and hasattr(type(_own(self, "parts")[0]), "__get__")
        return MethodType(self, instance) if binds else self  # type: ignore[arg-type]


def _around(proxy: _Proxy, copied: Any) -> Any:
    inner, _, members = _own(proxy, "parts")
    return proxy if copied is inner else stand_in(copied, members)
