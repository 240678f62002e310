"""Memory that grows until the job ends."""

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from advice_jobs import plant

SECONDS = 2.4


def growth(job, batches):
    """Yields the batches, and notes how much the process grew while it did."""
    process = psutil.Process()
    before = None
    for batch in batches:
        yield batch
        if before is None and job.stopwatch.began:
            before = process.memory_info().rss
    jax.block_until_ready(jax.live_arrays())  # A queued step has not yet written its results.
    job.bytes = process.memory_info().rss - before


def train(job, update, model, batches, keep=lambda metrics: None):
    train_step, state = jax.jit(update, donate_argnums=0), model.state()
    with job.run() as run:
        for batch in run.batches(growth(job, batches)):
            with run.step() as step:
                state, metrics = train_step(state, batch)
                step.report({"loss": metrics["loss"]}, state=state)
            keep(metrics)


@plant("memory_growth", SECONDS)
def predictions_kept_in_a_list(job, fixed):
    model, copies = job.model(), job.random.randint(2, 4)
    history = []

    def update(state, batch):
        state, metrics = model.update(state, batch)
        return state, {**metrics, "logits": jnp.tile(batch @ state[0][0], copies)}

    def keep(metrics):
        history.append(metrics["loss"] if fixed else metrics)  # Blamed.

    train(job, update, model, job.batches(model.batch), keep)


@plant("memory_growth", SECONDS)
def loader_with_an_endless_cache(job, fixed):
    model, copies = job.model(), job.random.randint(2, 4)

    class Loader:
        def __init__(self):
            self.decoded = {}

        def __iter__(self):
            for number, batch in enumerate(job.batches(model.batch)):
                self.decoded[number % 4 if fixed else number] = np.tile(batch, copies)  # Blamed.
                yield batch

    loader = Loader()
    train(job, model.update, model, loader)


@plant("memory_growth", SECONDS)
def raw_records_kept_by_name(job, fixed):
    model, size = job.model(), job.random.randint(1_000_000, 2_000_000)
    logs = {"losses": [], "records": []}

    def keep(metrics):
        logs["records"] += [] if fixed else [b"x" * size]  # Blamed.
        logs["losses"].append(metrics["loss"])

    train(job, model.update, model, job.batches(model.batch), keep)
