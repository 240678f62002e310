"""Damages one file of the newest checkpoint at random, and checks what a restart then gets.

It must get the exact state, or else the checkpoint before with a finding, and lose no file.
"""

import argparse
import logging
import random
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import flax_profiling as fp

KINDS = ("bit", "zeroed block", "random block", "truncation", "missing file")
BLOCK = 4096


def state_at(step: int) -> dict:
    keys = jax.random.split(jax.random.key(step), 3)
    return {
        "weights": jax.random.normal(keys[0], (512, 512)),
        "moments": jax.random.normal(keys[1], (300, 400), jnp.bfloat16),
        "bias": jax.random.normal(keys[2], (512,)),
        "key": jax.random.PRNGKey(step),
        "host": np.arange(2000.0) * step,
        "step": step,
        "phase": f"after {step}",
    }


class Loader:
    position = 0

    def __iter__(self) -> "Loader":
        return self

    def __next__(self) -> int:
        self.position += 1
        return self.position

    def get_state(self) -> int:
        return self.position

    def set_state(self, position: int) -> None:
        self.position = position


def fit(folder: Path, last: int) -> fp.FitResult:
    callbacks = [fp.CheckpointCallback(every=1)]
    trainer = fp.Trainer(
        lambda _, batch: (state_at(batch), {}), name="job", output_dir=folder, callbacks=callbacks
    )
    return trainer.fit(state_at(0), Loader(), max_steps=last)


def damage(checkpoint: Path, kind: str, chance: random.Random) -> None:
    files = sorted(path for path in checkpoint.rglob("*") if path.is_file())
    # Half of the trials choose by size, as a disk would, and half give small files their turn.
    weights = [path.stat().st_size for path in files] if chance.random() < 0.5 else None
    (file,) = chance.choices(files, weights)
    data = bytearray(file.read_bytes())
    at = chance.randrange(len(data))
    block = slice(at - at % BLOCK, at - at % BLOCK + BLOCK)
    if kind == "bit":
        data[at] ^= 1 << chance.randrange(8)
    elif kind == "truncation":
        del data[at:]
    else:
        data[block] = (bytes if kind == "zeroed block" else chance.randbytes)(len(data[block]))
    file.write_bytes(data)
    if kind == "missing file":
        file.unlink()


def files_in(folder: Path) -> dict[Path, bytes]:
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def outcome(folder: Path) -> str:
    before = files_in(folder / "job/checkpoints/2")
    try:
        result = fit(folder, 1)  # It restores, and trains no further.
    except Exception as error:
        return f"WRONG: {error!r}"
    findings = fp.load_job(result.directory).summary()["findings"]
    named = [each["step"] for each in findings if each["kind"] == "checkpoint_damaged"]
    pairs = zip(*map(jax.tree.leaves, (result.state, state_at(result.step))), strict=True)
    exact = all(np.asarray(a).tobytes() == np.asarray(b).tobytes() for a, b in pairs)
    (kept,) = folder.glob("job/checkpoints/2*")
    if not exact or files_in(kept) != before or (result.step, named) not in [(2, []), (1, [2])]:
        return f"WRONG: step {result.step}, exact {exact}, named {named}"
    return "the one before, with a finding" if named else "the exact state"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable(logging.CRITICAL)
    chance, counts = random.Random(options.seed), Counter[tuple[str, str]]()
    with tempfile.TemporaryDirectory() as root:
        fit(Path(root, "whole"), 2)
        for trial in range(options.trials):
            copy = shutil.copytree(Path(root, "whole"), Path(root, "copy"))
            damage(copy / "job/checkpoints/2", kind := KINDS[trial % len(KINDS)], chance)
            counts[kind, outcome(copy)] += 1
            shutil.rmtree(copy)
    for (kind, result), count in sorted(counts.items()):
        print(f"{count:4}  {kind:13} {result}")
    return any(result.startswith("WRONG") for _, result in counts)


if __name__ == "__main__":
    sys.exit(main())
