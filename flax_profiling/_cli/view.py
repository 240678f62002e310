"""`flax-profiling view`, which becomes TensorBoard or xprof."""

import argparse
import importlib.util
import os
import socket
import sys

from flax_profiling._cli.listing import holds_jobs
from flax_profiling._cli.output import say
from flax_profiling._job.job import load_job
from flax_profiling._storage.backends import open_store

_HOST = "127.0.0.1"
_USUAL_PORT = 6006


def run(options: argparse.Namespace) -> int:
    store = open_store(options.job)
    # Both tools look for runs and captures at any depth.
    directory = store.url if holds_jobs(store) else load_job(options.job).directory
    wanted = [options.tool] if options.tool else ["tensorboard", "xprof"]
    tool = next(filter(importlib.util.find_spec, wanted), None)
    if tool is None:
        raise ImportError(
            f"`view` needs {' or '.join(wanted)}. "
            "Install flax-profiling with its `view` extra: flax-profiling[view]."
        )
    port = _free(options.port or _USUAL_PORT) or (None if options.port else _free(0))
    if port is None:
        raise OSError(f"Port {options.port} is taken or not allowed. Give another, or none.")
    if tool == "tensorboard":
        command = ["flax_profiling._cli.tensorboard_main", "--load_fast=false"]
    else:
        command = ["xprof.server", f"--grpc_port={_free(0)}"]
    command += [f"--logdir={directory}", f"--host={_HOST}", f"--port={port}"]
    # XPROF_WORKER_HOST would put xprof's second port on another interface.
    environment = {**os.environ, "XPROF_WORKER_HOST": _HOST}
    say(f"Starting {tool} at http://{_HOST}:{port}/. Ctrl-C stops it.")
    sys.stdout.flush()
    os.execve(sys.executable, [sys.executable, "-P", "-m", *command], environment)


def _free(port: int) -> int | None:
    try:
        with socket.create_server((_HOST, port)) as probe:
            return int(probe.getsockname()[1])
    except OSError:
        return None
