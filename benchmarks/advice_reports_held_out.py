"""Public reports for which no rule was changed. One that leads to a change moves to the tuned."""

import functools
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
from advice_reports import report
from advice_reports_model import descend, forward, loss_of, rows, weights
from jax.sharding import Mesh, NamedSharding, PartitionSpec


@report("https://github.com/Astera-org/simplexity/issues/44", "eager_ops")
def inner_step_left_uncompiled(clock, fixed):
    """The thread proposes this fix, and does not say what it gave."""
    params, x, optimizer = weights(), jnp.asarray(rows()), optax.adam(1e-3)

    def inner_step(params, moments, x):
        loss, grads = jax.value_and_grad(loss_of)(params, x)  # Blamed.
        updates, moments = optimizer.update(grads, moments)  # Blamed.
        return optax.apply_updates(params, updates), moments, loss  # Blamed.

    step, moments = jax.jit(inner_step) if fixed else inner_step, optimizer.init(params)
    for _ in clock:
        params, moments, _ = step(params, moments, x)  # Blamed.


@report("https://github.com/pyro-ppl/numpyro/pull/47", "host_bound")
def tiny_variational_steps_looped_in_python(clock, fixed):
    """One count of the clock is 200 steps, with or without the fix."""
    data, optimizer = jnp.asarray(rows(100, 1)), optax.adam(1e-2)

    def negative_elbo(guide, noise, data):
        latent = guide["mean"] + jnp.exp(guide["log_scale"]) * noise
        return (jnp.sum((data - latent) ** 2) + latent**2) / 2 - guide["log_scale"]

    @jax.jit
    def step(state, data):
        guide, moments, key = state
        key, draw = jax.random.split(key)
        grads = jax.grad(negative_elbo)(guide, jax.random.normal(draw), data)
        updates, moments = optimizer.update(grads, moments)
        return optax.apply_updates(guide, updates), moments, key

    @jax.jit
    def many_steps(state, data):
        return jax.lax.fori_loop(0, 200, lambda _, state: step(state, data), state)

    guide = {"mean": jnp.zeros(()), "log_scale": jnp.zeros(())}
    state = guide, optimizer.init(guide), jax.random.PRNGKey(0)
    for _ in clock:
        if fixed:
            state = many_steps(state, data)
        else:
            for _ in range(200):  # Blamed.
                state = step(state, data)  # Blamed.


@report("https://github.com/jax-ml/jax/issues/1033", "recompile")
def step_number_folded_in_as_a_static(clock, fixed):
    """JAX has the fix now, so the static argument is put back by a wrapper."""
    fold_in = jax.jit(jax.random.fold_in, static_argnums=() if fixed else 1)  # Blamed.

    @jax.jit
    def train_step(params, x, key):
        return descend(params, x + 0.1 * jax.random.normal(key, x.shape))

    params, x, root = weights(), jnp.asarray(rows()), jax.random.key(0)
    jax.clear_caches()  # An earlier run has compiled the same numbers.
    for number in clock:
        key = fold_in(root, number)  # Blamed.
        params, _ = train_step(params, x, key)


@report("https://github.com/marin-community/levanter/issues/226")
def dropout_key_for_each_example(clock, fixed):
    """The cause is slow work on the device, which is none of the kinds."""

    def loss(params, x, key):
        hidden = x
        for layer, draw in zip(params, jax.random.split(key, len(params)), strict=True):
            keep = jax.random.bernoulli(draw, 0.9, hidden.shape)  # Blamed.
            hidden = jnp.tanh(hidden @ layer) * keep / 0.9
        return jnp.mean((hidden - x) ** 2)

    def batch_loss(params, x, key):
        if fixed:
            return loss(params, x, key)
        keys = jax.random.split(key, len(x))
        return jnp.mean(jax.vmap(loss, (None, 0, 0))(params, x, keys))  # Blamed.

    @jax.jit
    def train_step(params, x, key):
        key, draw = jax.random.split(key)
        grads = jax.grad(batch_loss)(params, x, draw)
        return jax.tree.map(lambda w, g: w - 0.01 * g, params, grads), key

    params, x, key = weights(64), jnp.asarray(rows(512, 64)), jax.random.key(0, impl="unsafe_rbg")
    for _ in clock:
        params, key = train_step(params, x, key)


@report("https://github.com/goodfire-ai/spd/pull/903", "not_donated")
def old_and_new_components_both_resident(clock, fixed):
    """The thread gained by the larger batch that then fitted. Here the batch stays the same."""
    frozen, x, optimizer = weights(512, 1), jnp.asarray(rows(8, 512)), optax.adam(1e-4)

    def loss(parts, frozen, x):
        return jnp.mean((x @ parts[0] @ parts[1] - forward(frozen, x)) ** 2)

    @functools.partial(jax.jit, donate_argnums=(1, 2) if fixed else ())  # Blamed.
    def train_step(frozen, parts, moments, x):
        updates, moments = optimizer.update(jax.grad(loss)(parts, frozen, x), moments)
        return optax.apply_updates(parts, updates), moments

    parts = jnp.asarray(rows(512, 16384) / 512), jnp.asarray(rows(16384, 512) / 16384)
    moments = optimizer.init(parts)
    for _ in clock:
        parts, moments = train_step(frozen, parts, moments, x)  # Blamed.


@report("https://github.com/talmolab/track-mjx/issues/25", "eval", "host_bound", "host_sync")
def rollout_rendered_while_training_waits(clock, fixed):
    """The thread proposes a subprocess, and gives no gain. Here a thread waits for the renderer."""
    params, x = weights(256), jnp.asarray(rows(512, 256))
    train_step, roll_out, video = jax.jit(descend), jax.jit(forward), None

    def evaluate(params):
        poses = np.asarray(roll_out(params, x[:8]))  # Blamed.
        for _ in poses:
            time.sleep(0.008)  # The renderer draws a frame.  # Blamed.

    with ThreadPoolExecutor(1) as pool:
        for number in clock:
            params, _ = train_step(params, x)
            if number % 20:
                continue
            if fixed:
                earlier, video = video, pool.submit(evaluate, params)
                if earlier:
                    earlier.result()
            else:
                evaluate(params)  # Blamed.


@report("https://github.com/jax-ml/jax/issues/15895", "collective_bound")
def dropout_bits_not_partitioned(clock, fixed):
    """Two CPU devices stand in for the two GPUs. The fix is JAX's default now."""
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_threefry_partitionable", fixed)  # Blamed.
    mesh = Mesh(np.array(jax.devices()), ("data",))

    def loss(params, x, key):
        hidden = x
        for layer, draw in zip(params, jax.random.split(key, len(params)), strict=True):
            keep = jax.random.bernoulli(draw, 0.9, hidden.shape)  # Blamed.
            hidden = jnp.tanh(hidden @ layer) * keep / 0.9
        return jnp.mean((hidden - x) ** 2)

    @jax.jit
    def train_step(params, x, key):
        key, draw = jax.random.split(key)
        grads = jax.grad(loss)(params, x, draw)
        return jax.tree.map(lambda w, g: w - 0.01 * g, params, grads), key

    whole = NamedSharding(mesh, PartitionSpec())
    params, key = jax.device_put((weights(64), jax.random.key(0)), whole)
    x = jax.device_put(rows(4096, 64), NamedSharding(mesh, PartitionSpec("data")))
    for _ in clock:
        params, key = train_step(params, x, key)  # Blamed.


@report("https://github.com/google/grain/issues/569", "input_bound")
def small_records_sampled_one_by_one(clock, fixed):
    """The source is an array. The fix is the reporter's own loader, which permutes and batches."""
    import grain.python as grain

    params, examples, train_step = weights(), rows(8192), jax.jit(descend)

    def plain_loader():
        for epoch in itertools.count():
            order = np.random.default_rng(epoch).permutation(len(examples))
            yield from (examples[chosen] for chosen in order.reshape(-1, 32))

    def grain_loader():
        sampler = grain.IndexSampler(len(examples), grain.NoSharding(), shuffle=True, seed=0)
        return grain.DataLoader(data_source=examples, sampler=sampler, operations=[grain.Batch(32)])

    batches = iter(plain_loader() if fixed else grain_loader())
    for _ in clock:
        batch = next(batches)  # Blamed.
        params, _ = train_step(params, batch)


@report("https://github.com/yang-song/score_sde/issues/8", "host_bound")
def denoising_steps_jitted_singly(clock, fixed):
    """One count of the clock is 50 steps. The thread does not say what the fix gives."""
    optimizer = optax.adam(1e-3)

    def step(state, x):
        params, average, moments, key = state
        key, draw = jax.random.split(key)
        noise = jax.random.normal(draw, x.shape)
        grads = jax.grad(lambda p: jnp.mean((forward(p, x + noise) - noise) ** 2))(params)
        updates, moments = optimizer.update(grads, moments)
        params = optax.apply_updates(params, updates)
        return (params, optax.incremental_update(params, average, 0.001), moments, key), None

    train = jax.jit(lambda state, batches: jax.lax.scan(step, state, batches)[0])
    params = weights(16, 6)
    groups = np.split(rows(50 * 16, 16).reshape(50, 16, 16), 1 if fixed else 50)
    state = params, params, optimizer.init(params), jax.random.PRNGKey(0)
    for _ in clock:
        for batches in groups:  # Blamed.
            state = train(state, batches)  # Blamed.


@report("https://github.com/VecherVhatuX/learning_data_science_in_prison/pull/1036", "eager_ops")
def whole_epoch_run_with_no_jit(clock, fixed):
    params, batches = weights(64), jnp.asarray(rows(8 * 64, 64).reshape(8, 64, 64))

    @jax.jit
    def compiled_epoch(params, batches):
        return jax.lax.fori_loop(0, len(batches), lambda i, p: descend(p, batches[i])[0], params)

    def plain_epoch(params, batches):
        for batch in batches:
            params, _ = descend(params, batch)  # Blamed.
        return params

    for _ in clock:
        params = (compiled_epoch if fixed else plain_epoch)(params, batches)
