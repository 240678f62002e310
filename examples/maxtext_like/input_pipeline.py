"""Batches of bytes. Each depends on its step alone, so a resumed job sees the same data."""

import itertools
import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from settings import Config, ConfigError

_HELD_OUT_FRACTION = 0.05


class Dataset:
    """Random windows of a corpus, as global arrays of shape [batch, max_target_length + 1]."""

    def __init__(self, config: Config, sharding: jax.sharding.NamedSharding) -> None:
        self._config = config
        self._sharding = sharding
        self.batch_size = config.per_device_batch_size * sharding.mesh.size
        self._window = config.max_target_length + 1
        corpus = np.frombuffer(load_corpus(config), np.uint8)
        if len(corpus) < 2 * self._window:
            raise ConfigError(
                f"the dataset has {len(corpus)} bytes and needs {2 * self._window}; "
                "give more text or a smaller max_target_length"
            )
        held_out = max(self._window, int(len(corpus) * _HELD_OUT_FRACTION))
        self._train, self._held_out = corpus[:-held_out], corpus[-held_out:]

    def batches(self, completed_steps: int) -> Iterator[jax.Array]:
        return (self._batch(self._train, step) for step in itertools.count(completed_steps))

    def eval_batches(self) -> Iterator[jax.Array]:
        return (self._batch(self._held_out, step) for step in range(self._config.eval_steps))

    def _batch(self, corpus: np.ndarray, step: int) -> jax.Array:
        # Every process draws the same starts, then cuts out only its own devices' rows.
        rng = np.random.default_rng([self._config.data_shuffle_seed, step])
        windows = np.lib.stride_tricks.sliding_window_view(corpus, self._window)
        starts = rng.integers(len(windows), size=self.batch_size)
        return jax.make_array_from_callback(
            (self.batch_size, self._window),
            self._sharding,
            lambda index: windows[starts[index[0] if index else ...]].astype(np.int32),
        )


def load_corpus(config: Config) -> bytes:
    if config.dataset_type == "synthetic":
        # Made-up words in random order: unlike pure noise, there is something to learn.
        rng = np.random.default_rng(config.data_shuffle_seed)
        words = rng.integers(256, size=(64, 8), dtype=np.uint8)
        count = max(2**15, config.max_target_length)
        return words[rng.integers(len(words), size=count)].tobytes()
    return b"\n".join(read_text(path) for path in _text_files(config.dataset_path))


def _text_files(dataset_path: str) -> list[Path]:
    if not dataset_path:
        return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    root = Path(os.path.expanduser(dataset_path))
    if not root.exists():
        raise ConfigError(f"dataset_path {dataset_path!r} is not a local file or folder")
    if not root.is_dir():
        return [root]
    return sorted(
        path
        for path in root.rglob("*")
        if path.is_file() and not any(part.startswith(".") for part in path.relative_to(root).parts)
    )


def read_text(path: Path) -> bytes:
    """The file as UTF-8, with Unix line ends and no byte-order mark."""
    try:
        return path.read_text("utf-8-sig").encode()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not plain text; unpack it, or save it as UTF-8") from None
