"""`cudaProfilerStart` and `cudaProfilerStop`, from the CUDA runtime that JAX uses."""

import ctypes
import ctypes.util
import importlib.util
from collections.abc import Iterator
from pathlib import Path

import psutil

from flax_profiling._common.errors import ProfilerError

_LIBRARY = "libcudart.so*"


class CudaProfiler:
    def __init__(self, device: int) -> None:
        self._device = device
        for path in _runtimes():
            try:
                self._runtime = ctypes.CDLL(path)
            except OSError:
                continue
            self._runtime.cudaGetErrorString.restype = ctypes.c_char_p
            return
        raise ProfilerError("the CUDA runtime (libcudart) was not found")

    def start(self) -> None:
        # Otherwise each process of a host would open a context on its first GPU.
        self._call("cudaSetDevice", self._device)
        self._call("cudaProfilerStart")

    def stop(self) -> None:
        self._call("cudaProfilerStop")

    def _call(self, name: str, *arguments: int) -> None:
        if code := getattr(self._runtime, name)(*arguments):
            reason = self._runtime.cudaGetErrorString(code).decode(errors="replace")
            raise ProfilerError(f"{name} failed with error {code}: {reason}")


def _runtimes() -> Iterator[str]:
    """The one already loaded, those of NVIDIA's wheels (off the loader's path), the system's."""
    loaded = (each.path for each in psutil.Process().memory_maps())
    yield from (path for path in loaded if Path(path).match(_LIBRARY))
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels and wheels.submodule_search_locations) or ():
        yield from map(str, sorted(Path(folder).glob(f"*/lib/{_LIBRARY}")))
    if system := ctypes.util.find_library("cudart"):
        yield system
