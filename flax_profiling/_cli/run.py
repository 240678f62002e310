"""`flax-profiling run`."""

import argparse
import os
from collections.abc import Callable

from flax_profiling._common import checks
from flax_profiling._script.launch import launch
from flax_profiling._script.options import Options
from flax_profiling._storage.address import in_bucket, resolve


def run(given: argparse.Namespace) -> Callable[[], int]:
    """Raises for what is known to be wrong already. What it returns runs the script."""
    is_module = given.as_module is not None
    # argparse ends an option's values at "--".
    words = (given.as_module or []) + given.script
    if words[:1] == ["--"]:
        words = words[1:]
    if not words:
        raise ValueError("Name what to run: flax-profiling run train.py, or run -m MODULE.")
    target, *arguments = words
    if not (is_module or os.path.exists(target)):
        hint = " Leave out the interpreter." if target.startswith("python") else ""
        raise FileNotFoundError(f"There is no script {target}.{hint} For a module, use -m.")
    output_dir = resolve(given.output_dir)
    if not in_bucket(output_dir):
        nearest = output_dir
        while not os.path.exists(nearest):
            nearest = os.path.dirname(nearest)
        if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):
            raise OSError(f"Cannot write a job into {output_dir}. Give another --output-dir.")
    name = None if given.name is None else checks.job_name(given.name)
    options = Options(target, is_module, name, output_dir, given.step_function, given.profile_steps)
    return lambda: launch(options, arguments)
