"""Public reports for which no rule was changed. One that leads to a change moves to the tuned."""

import copy
import functools
import time

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import optax
from advice_reports import report
from advice_reports_model import descend, forward, loss_of, rows, weights


def _adam(params):
    """The first state of a run with Adam, and the function that advances it."""
    optimizer = optax.adam(1e-3)

    def update(state, x):
        params, moments = state
        loss, grads = jax.value_and_grad(loss_of)(params, x)
        changes, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(params, changes), moments), loss

    return (params, optimizer.init(params)), update


@report("https://github.com/apax-hub/apax/pull/220", "host_bound")
def small_structures_sent_batch_by_batch(clock, fixed):
    state, update = _adam(weights(8))
    group = rows(32 * 4, 8).reshape(32, 4, 8)
    train_step = jax.jit(update)
    train_steps = jax.jit(functools.partial(jax.lax.scan, update))
    for _ in clock:
        if fixed:
            state, _ = train_steps(state, group)
        else:
            for batch in group:  # Blamed.
                state, _ = train_step(state, batch)  # Blamed.


@report("https://github.com/gradhep/neos/issues/2", "eager_ops")
def analysis_optimized_with_no_jit(clock, fixed):
    """The objective is the significance of soft histograms, in place of a fitted CLs value."""
    params, events, edges = weights(8), jnp.asarray(rows(512, 8)), jnp.linspace(-1, 1, 5)

    def counts(params, x):
        below = jax.nn.sigmoid((edges - forward(params, x)[:, :1]) / 0.2)
        return jnp.diff(below.sum(0))

    def objective(params, events):
        signal, background = counts(params, events[:256] + 0.5), counts(params, events[256:])
        return -jnp.log(jnp.sum(signal**2 / (background + 1)))

    def update(params, events):
        grads = jax.grad(objective)(params, events)  # Blamed.
        return jax.tree.map(lambda w, g: w - 1e-3 * g, params, grads)

    train_step = jax.jit(update) if fixed else update
    for _ in clock:
        params = train_step(params, events)  # Blamed.


@report("https://github.com/rail-berkeley/serl/pull/30", "host_sync", "input_bound", "host_bound")
def learner_waits_after_each_update(clock, fixed):
    """A sleep stands for the time that the replay buffer takes to give a batch."""
    params, x, train_step, published = weights(256), rows(768, 256), jax.jit(descend), {}

    def sample():
        time.sleep(0.004)
        return x

    for number in clock:
        params, _ = train_step(params, sample())
        if not fixed:
            jax.block_until_ready(params)  # Blamed.
        if number % 30 == 29:
            published["actor"] = jax.block_until_ready(params)


@report("https://github.com/p-doom/jasmine/pull/152", "host_sync", "host_bound")
def nan_checks_left_switched_on(clock, fixed):
    """A review proposes the fix, with no timing. The flag is set for the loop, not the process."""
    state, update = _adam(weights(64, 8))
    x, train_step = jnp.asarray(rows(64, 64)), jax.jit(update)
    with jax.debug_nans(not fixed):  # Blamed.
        for _ in clock:
            state, _ = train_step(state, x)  # Blamed.


@report("https://github.com/cgarciae/treex/issues/49", "host_callback")
def batches_pulled_in_by_a_callback(clock, fixed):
    """It has `io_callback` for the thread's `host_callback`, which JAX has since removed."""
    params, batches = weights(64), rows(64 * 128, 64).reshape(64, 128, 64)
    numbers, shape = np.random.default_rng(0), jax.ShapeDtypeStruct((128, 64), "f4")

    def load():
        return batches[numbers.integers(64)]

    @jax.jit
    def load_and_train(params):
        x = jax.experimental.io_callback(load, shape, ordered=True)  # Blamed.
        return descend(params, x)

    train_step = jax.jit(descend)
    for _ in clock:
        if fixed:
            params, _ = train_step(params, load())
        else:
            params, _ = load_and_train(params)  # Blamed.


@report(
    "https://github.com/AI-Hypercomputer/maxtext/pull/3840",
    "host_sync",
    "input_bound",
    "host_bound",
)
def evaluation_metrics_read_at_once(clock, fixed):
    """This is the lesser of the thread's two faults. The other only inflates a logged time."""
    params, x, held_back = weights(256), rows(768, 256), jnp.asarray(rows(64, 256))
    train_step, eval_step, earlier, log = jax.jit(descend), jax.jit(loss_of), 0.0, []

    def load():
        time.sleep(0.004)  # Storage.
        return x

    for _ in clock:
        params, _ = train_step(params, load())
        score = eval_step(params, held_back)
        log.append(float(earlier if fixed else score))  # Blamed.
        earlier = score


@report("https://github.com/google-deepmind/mujoco_playground/pull/129", "eval", "host_bound")
def separate_rollouts_only_for_the_score(clock, fixed):
    """The thread adds a switch to report the training loss instead, and gives no timing for it."""
    params, x, starts = weights(), jnp.asarray(rows()), jnp.asarray(rows(128))
    train_step, log = jax.jit(descend), []

    @jax.jit
    def evaluate(params, starts):
        def act(observation, _):
            observation = 0.9 * observation + 0.1 * forward(params, observation)
            return observation, -jnp.mean(observation**2)

        return jax.lax.scan(act, starts, length=250)[1].sum()

    evaluate(params, starts)
    for number in clock:
        params, loss = train_step(params, x)
        if number % 50 == 49:
            log.append(float(loss if fixed else evaluate(params, starts)))  # Blamed.


@report("https://github.com/Artur-Galstyan/jaxonloader/issues/6", "input_bound")
def images_normalized_at_each_lookup(clock, fixed):
    """The thread times a PyTorch loader alone. Here a NumPy one feeds a training step."""
    params, train_step, numbers = weights(64), jax.jit(descend), np.random.default_rng(0)
    images = numbers.integers(0, 256, (4096, 64), np.uint8)

    def transform(image):
        scaled = image.astype("f4") / 255
        return (scaled - 0.13) / 0.31

    def loader():
        for _ in clock:
            chosen = images[numbers.integers(4096, size=256)]
            yield chosen if fixed else np.stack([transform(each) for each in chosen])  # Blamed.

    if fixed:
        images = transform(images)
    for batch in loader():  # Blamed.
        params, _ = train_step(params, batch)


@report("https://github.com/mlcommons/algorithmic-efficiency/pull/144", "recompile")
def pmap_wrapped_anew_in_each_update(clock, fixed):
    params, x = [each[None] for each in weights()], jnp.asarray(rows())[None]

    def update(params, x, rate):
        grads = jax.lax.pmean(jax.grad(loss_of)(params, x), "devices")
        return jax.tree.map(lambda w, g: w - rate * g, params, grads)

    train_step = jax.pmap(functools.partial(update, rate=0.01), "devices")
    for _ in clock:
        if not fixed:
            train_step = jax.pmap(functools.partial(update, rate=0.01), "devices")  # Blamed.
        params = train_step(params, x)  # Blamed.


@report("https://github.com/deepqmc/deepqmc/pull/107", "host_bound", "eager_ops")
def state_deep_copied_in_each_step(clock, fixed):
    """The thread removes the copies as needless, and does not say what that gave."""
    state, update = _adam(weights(64, 8))
    x, train_step, latest = jnp.asarray(rows(64, 64)), jax.jit(update), {}
    for _ in clock:
        state, _ = train_step(state, x)
        latest["state"] = state if fixed else copy.deepcopy(state)  # Blamed.
