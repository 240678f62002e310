"""Public reports of work on the host and garbage collection, on which the rules were tuned."""

import collections
import copy
import functools
import gc
import random

import equinox as eqx
import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import optax
from advice_reports import report
from advice_reports_model import descend, forward, loss_of, rows, weights
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState


@report("https://github.com/google/flax/issues/4045", "host_bound")
def nnx_jit_walks_the_model(clock, fixed):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(*(nnx.Linear(32, 32, rngs=rngs) for _ in range(12)))
    optimizer, x = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param), rows(32, 32)

    def update(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - x) ** 2))(model)
        optimizer.update(model, grads)
        return loss

    graph, state = nnx.split((model, optimizer))

    @jax.jit
    def of_the_state(state, x):
        both = nnx.merge(graph, state)
        return update(*both, x), nnx.state(both)

    train_step = nnx.jit(update)
    for _ in clock:
        if fixed:
            _, state = of_the_state(state, x)
        else:
            train_step(model, optimizer, x)  # Blamed.


@report("https://github.com/patrick-kidger/equinox/issues/252", "host_bound")
def prior_that_is_costly_to_unflatten(clock, fixed):
    @jax.tree_util.register_pytree_node_class
    class Gaussian:
        """Like the thread's distribution, it runs its constructor whenever it is unflattened."""

        def __init__(self, mean, scale):
            self.mean, self.scale = mean, scale
            if isinstance(mean, jax.Array):
                self.shape = jax.eval_shape(lambda: mean + scale * jnp.zeros(mean.shape)).shape

        def tree_flatten(self):
            return (self.mean, self.scale), None

        @classmethod
        def tree_unflatten(cls, _, leaves):
            return cls(*leaves)  # Blamed.

    class Parameter(eqx.Module):
        value: jax.Array
        prior: Gaussian = eqx.field(static=fixed)  # Blamed.

    def energy(model, x):
        penalty = sum(jnp.mean(((p.value - p.prior.mean) / p.prior.scale) ** 2) for p in model)
        return loss_of([p.value for p in model], x) + 1e-3 * penalty

    @eqx.filter_jit
    def train_step(model, moments, x):
        loss, grads = eqx.filter_value_and_grad(energy)(model, x)
        updates, moments = adam.update(grads, moments)
        return eqx.apply_updates(model, updates), moments, loss

    model = [Parameter(w, Gaussian(jnp.zeros(32), jnp.ones(32))) for w in weights(32)]
    adam, x = optax.adam(1e-3), jnp.asarray(rows(64, 32))
    moments = adam.init(eqx.filter(model, eqx.is_array))
    for _ in clock:
        model, moments, _ = train_step(model, moments, x)  # Blamed.


@report("https://github.com/AI-Hypercomputer/maxtext/pull/5088", "host_bound")
def model_split_for_each_micro_batch(clock, fixed):
    """Of the thread's changes, this is the one that keeps the state in place of splitting anew."""
    rngs, adam = nnx.Rngs(0), optax.adam(1e-3)
    blocks = [(nnx.RMSNorm(32, rngs=rngs), nnx.Linear(32, 32, rngs=rngs)) for _ in range(12)]
    model = nnx.Sequential(*(nnx.Sequential(*block) for block in blocks))
    graph, kept = nnx.split(model)

    @jax.jit
    def accumulate(params, total, x):
        grads = jax.grad(lambda params: jnp.mean((nnx.merge(graph, params)(x) - x) ** 2))(params)
        return grads if total is None else jax.tree.map(jnp.add, total, grads)

    @jax.jit
    def improve(params, moments, total):
        updates, moments = adam.update(total, moments)
        return optax.apply_updates(params, updates), moments

    moments, parts = adam.init(kept), rows(8 * 16, 32).reshape(8, 16, 32)
    for _ in clock:
        total = None
        for part in parts:
            params = kept if fixed else nnx.split(model)[1]  # Blamed.
            total = accumulate(params, total, part)
        params = kept if fixed else nnx.split(model)[1]  # Blamed.
        kept, moments = improve(params, moments, total)
        nnx.update(model, kept)


@report("https://github.com/patrick-kidger/equinox/issues/192", "host_bound")
def whole_model_through_filter_pmap(clock, fixed):
    """The fix is the thread's faster loop, which gives `jax.pmap` the arrays alone."""

    def update(model, moments, x):
        def misfit(model):
            return jnp.mean((jax.vmap(model)(x) - x) ** 2)

        grads = jax.lax.pmean(eqx.filter_grad(misfit)(model), "devices")
        updates, moments = adam.update(grads, moments)
        return eqx.apply_updates(model, updates), moments

    def of_the_arrays(arrays, moments, x):
        model, moments = update(eqx.combine(arrays, static), moments, x)
        return eqx.filter(model, eqx.is_array), moments

    def block(key):
        return eqx.nn.Sequential([eqx.nn.LayerNorm(32), eqx.nn.MLP(32, 32, 64, 1, key=key)])

    model = eqx.nn.Sequential([block(key) for key in jax.random.split(jax.random.key(0), 12)])
    (arrays, static), adam = eqx.partition(model, eqx.is_array), optax.adam(1e-3)
    arrays, moments, x = jax.tree.map(lambda w: w[None], (arrays, adam.init(arrays), rows(32, 32)))
    if fixed:
        model, train_step = arrays, jax.pmap(of_the_arrays, "devices")
    else:
        model = eqx.combine(arrays, static)
        train_step = eqx.filter_pmap(update, axis_name="devices")  # Blamed.
    for _ in clock:
        model, moments = train_step(model, moments, x)  # Blamed.


@report("https://github.com/instadeepai/Mava/pull/721", "host_bound", "eager_ops")
def actions_chosen_agent_by_agent(clock, fixed):
    network = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(64), nn.relu, nn.Dense(5)])

    def sample(params, seen, key, legal):
        logits = jnp.where(legal, network.apply(params, seen), -1e9)
        action = jax.random.categorical(key, logits)[0]
        return action, jax.nn.log_softmax(logits)[0, action]

    def choose(params, observations, key):
        chosen = {}
        for agent, (seen, legal) in observations.items():
            seen, legal = jnp.expand_dims(seen, 0), jnp.expand_dims(legal, 0)
            key, own = jax.random.split(key)  # Blamed.
            pair = sample(params, seen, own, legal)  # Blamed.
            chosen[agent] = pair if fixed else [np.array(each) for each in pair]
        return chosen, key

    @jax.jit
    def learn(state, seen, actions, before, rewards):
        def surrogate(params):
            now = -optax.softmax_cross_entropy_with_integer_labels(
                network.apply(params, seen), actions
            )
            ratio = jnp.exp(now - before)
            return -jnp.minimum(ratio * rewards, ratio.clip(0.8, 1.2) * rewards).mean()

        return state.apply_gradients(grads=jax.grad(surrogate)(state.params))

    choose, sample = (jax.jit(choose), sample) if fixed else (choose, jax.jit(sample))
    places, legal, key = rows(3, 16), np.ones(5, bool), jax.random.PRNGKey(0)
    state = TrainState.create(apply_fn=None, params=network.init(key, places), tx=optax.adam(1e-3))
    for _ in clock:
        memory = []
        for _ in range(20):
            observations = {agent: (seen, legal) for agent, seen in enumerate(places)}
            chosen, key = choose(state.params, observations, key)  # Blamed.
            places = places.copy()
            for agent, (action, chance) in chosen.items():
                places[agent] = np.sin(places[agent] + int(action))
                memory.append((observations[agent][0], action, chance, places[agent].mean()))
        state = learn(state, *map(np.array, zip(*memory, strict=True)))


@report("https://github.com/google/tunix/pull/2086", "gc_pauses")
def full_collection_twice_in_each_round(clock, fixed):
    """A step here is one round of RL, with 48 updates."""

    def score_with_the_actor(actor, samples):
        scores = jax.block_until_ready(score(actor, samples))
        if not fixed:
            gc.collect()  # Blamed.
        return scores

    def hand_to_the_sampler(actor):
        copied = jax.block_until_ready(copy(actor))
        if not fixed:
            gc.collect()  # Blamed.
        return copied

    @jax.jit
    def train_step(actor, samples, before):
        def surrogate(actor):
            ratio = jnp.exp(score(actor, samples) - before)
            return -jnp.mean(ratio.clip(0.8, 1.2) * samples[:, 0])

        return jax.tree.map(lambda w, g: w - 1e-3 * g, actor, jax.grad(surrogate)(actor))

    score = jax.jit(lambda actor, samples: jax.nn.log_softmax(forward(actor, samples))[:, 0])
    sample, copy = jax.jit(forward), jax.jit(lambda actor: jax.tree.map(jnp.copy, actor))
    actor, sampler, prompts = weights(), weights(), jnp.asarray(rows(2048))
    for _ in clock:
        samples = sample(sampler, prompts)
        before = score_with_the_actor(actor, samples)  # Blamed.
        for _ in range(48):
            actor = train_step(actor, samples, before)
        sampler = hand_to_the_sampler(actor)  # Blamed.


@report("https://github.com/coax-dev/coax/pull/25", "host_bound", "input_bound")
def transitions_sampled_from_a_deque(clock, fixed):
    transitions = list(rows(1000)) * 1000
    memory = transitions if fixed else collections.deque(transitions)  # Blamed.

    def sample():
        chosen = chooser.sample(memory, 512)  # Blamed.
        return np.array(chosen)

    params, train_step, chooser = weights(depth=8), jax.jit(descend), random.Random(0)
    for _ in clock:
        batch = sample()  # Blamed.
        params, _ = train_step(params, batch)


@report("https://github.com/PlasmaControl/DESC/pull/1582", "host_bound")
def unused_bases_flattened_in_each_call(clock, fixed):
    class Node:
        """Each attribute is a child, unless it is text or is named in `static`."""

        def __init__(self, static=(), **fields):
            vars(self).update(fields, static=static)

    def flatten(node):
        children, rest = {}, []
        for name, value in vars(node).items():  # Blamed.
            if name == "static" or name in node.static or isinstance(value, str):  # Blamed.
                rest.append((name, value))  # Blamed.
            else:
                children[name] = value  # Blamed.
        return (children,), tuple(rest)  # Blamed.

    def unflatten(rest, children):
        return Node(**dict(rest), **children[0])

    def basis():
        tables = {f"modes_{axis}": np.arange(48).reshape(16, 3) for axis in range(8)}
        return Node(indexing="linear", radial=8, poloidal=8, toroidal=4, periods=5, **tables)

    @jax.jit
    def train_step(params, transforms, x):
        return descend(params, x * sum(each.scale for each in transforms))

    jax.tree_util.register_pytree_node(Node, flatten, unflatten)
    names, scale = ("radius", "height", "stream", "pressure"), jnp.float32(0.01)
    static = names if fixed else ()  # Blamed.
    transforms = [Node(static, scale=scale, **{n: basis() for n in names}) for _ in range(100)]
    params, x = weights(), jnp.asarray(rows(1280))
    for _ in clock:
        params, _ = train_step(params, transforms, x)  # Blamed.


@report("https://github.com/kuds/mesozoic-labs/pull/367", "host_bound", "eager_ops")
def rollout_collected_in_python(clock, fixed):
    """The thread scans the rollout and the epochs of the update. This scans only the rollout."""
    params, state, key = weights(64), jnp.asarray(rows(32, 64)), jax.random.key(0)
    train_step, horizon = jax.jit(descend), 64

    @jax.jit
    def act(params, state, key):
        return forward(params, state) + 0.1 * jax.random.normal(key, state.shape)

    @jax.jit
    def simulate(state, action):
        return 0.9 * state + 0.1 * jnp.sin(action)

    def advance(params, state, key):
        key, draw = jax.random.split(key)  # Blamed.
        return simulate(state, act(params, state, draw)), key  # Blamed.

    def stepped(params, state, key):
        visited = []
        for _ in range(horizon):  # Blamed.
            state, key = advance(params, state, key)  # Blamed.
            visited.append(state)
        return (state, key), jnp.stack(visited)  # Blamed.

    @jax.jit
    def scanned(params, state, key):
        def body(carry, _):
            carry = advance(params, *carry)
            return carry, carry[0]

        return jax.lax.scan(body, (state, key), length=horizon)

    collect = scanned if fixed else stepped
    for _ in clock:
        (state, key), visited = collect(params, state, key)  # Blamed.
        params, _ = train_step(params, visited)


@report("https://github.com/keras-team/keras/pull/23527", "host_bound")
def steps_of_one_execution_sent_singly(clock, fixed):
    """The fix is in Keras's trainer. This is the same change in a plain loop."""
    params, adam = weights(16), optax.adam(1e-3)
    state, batches = (params, adam.init(params)), list(rows(256 * 16, 16).reshape(256, 16, 16))

    @jax.jit
    def train_step(state, x):
        params, moments = state
        loss, grads = jax.value_and_grad(loss_of)(params, x)
        updates, moments = adam.update(grads, moments)
        return (optax.apply_updates(params, updates), moments), loss

    all_steps = jax.jit(lambda state, batches: jax.lax.scan(train_step, state, batches))

    def execute(state):
        if fixed:
            return all_steps(state, np.stack(batches))[0]
        for batch in batches:  # Blamed.
            state, _ = train_step(state, batch)  # Blamed.
        return state

    for _ in clock:
        state = execute(state)  # Blamed.


@report("https://github.com/marin-community/marin/pull/9224", "gc_pauses")
def collector_scans_a_large_heap(clock, fixed):
    """In the thread, many hosts pause at different steps. Here one host pauses often."""
    params, x, train_step = weights(), jnp.asarray(rows(1536)), jax.jit(descend)
    shards = [[[number], [number]] for number in range(100_000)]
    recent, losses = collections.deque(maxlen=32), []
    gc.collect()
    if fixed:
        gc.disable()
    try:
        for number in clock:
            params, loss = train_step(params, x)
            recent.append([[shard] for shard in shards[:8000]])  # Blamed.
            losses.append(float(loss))
            if fixed and number % 500 == 499:
                gc.collect()
    finally:
        gc.enable()


@report("https://github.com/google/flax/pull/655", "host_bound")
def frozen_parameters_copied_at_each_level(clock, fixed):
    """A small class stands in for `FrozenDict`. The fix is the part that skips needless copies."""

    def copied(tree):
        tree = tree.entries if isinstance(tree, Frozen) else tree  # Blamed.
        if not isinstance(tree, dict):  # Blamed.
            return tree
        return {name: copied(part) for name, part in tree.items()}  # Blamed.

    @jax.tree_util.register_pytree_node_class
    class Frozen:
        def __init__(self, entries, is_private=False):
            self.entries = entries if is_private else copied(entries)  # Blamed.

        def __getitem__(self, name):
            part = self.entries[name]
            return Frozen(part, fixed) if isinstance(part, dict) else part  # Blamed.

        def tree_flatten(self):
            return [self[name] for name in self.entries], tuple(self.entries)  # Blamed.

        @classmethod
        def tree_unflatten(cls, names, parts):
            return cls(dict(zip(names, parts, strict=True)), fixed)  # Blamed.

    def nested(width):
        def block(w):
            return {"mlp": {"hidden": {"dense": {"kernel": w}}}}

        layers = {str(place): block(w) for place, w in enumerate(weights(width, 64))}
        for name in ("layers", "stack", "encoder", "body", "model", "params"):
            layers = {name: layers}
        return layers

    @jax.jit
    def train_step(params, x):
        layers, structure = jax.tree.flatten(params)
        return jax.tree.unflatten(structure, descend(layers, x)[0])

    params, x = Frozen(nested(32)), jnp.asarray(rows(256, 32))
    for _ in clock:
        params = train_step(params, x)  # Blamed.


@report("https://github.com/ryan112358/mbi/pull/129", "host_bound")
def estimator_steps_dispatched_from_python(clock, fixed):
    """One step is a block of 100 iterations."""
    one_iteration = jax.jit(descend)

    @jax.jit
    def whole_block(params, x):
        return jax.lax.scan(lambda params, _: descend(params, x), params, length=100)

    params, x = weights(16, 11), jnp.asarray(rows(32, 16))
    for _ in clock:
        if fixed:
            params, _ = whole_block(params, x)
        else:
            for _ in range(100):  # Blamed.
                params, _ = one_iteration(params, x)  # Blamed.


@report("https://github.com/PlasmaControl/DESC/issues/1404", "host_bound", "host_sync")
def same_constraints_factorized_at_each_update(clock, fixed):
    """One gradient step stands in for the thread's inner solve."""
    constraints = np.random.default_rng(2).standard_normal((160, 256), np.float32)

    def factorize():
        left, sizes, right = np.linalg.svd(constraints)  # Blamed.
        inverse = (right[:160].T / sizes) @ left.T  # Blamed.
        return jnp.asarray(inverse), jnp.asarray(right[160:].T)  # Blamed.

    @jax.jit
    def train_step(params, inverse, null_space, targets, x):
        def misfit(params):
            first = (inverse @ targets)[:, None] + null_space @ params[0]
            return loss_of([first, *params[1:]], x)

        loss, grads = jax.value_and_grad(misfit)(params)
        return jax.tree.map(lambda w, g: w - 0.01 * g, params, grads), loss

    (first, *rest), x = weights(256), jnp.asarray(rows(768, 256))
    params, kept, targets = [first[:96], *rest], factorize(), np.ones(160, np.float32)
    for _ in clock:
        factors = kept if fixed else factorize()  # Blamed.
        params, loss = train_step(params, *factors, targets, x)
        targets = targets * (1 - 1e-3 * float(loss))  # Blamed.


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


@report("https://github.com/p-doom/jasmine/pull/152", "host_sync", "host_bound")
def nan_checks_left_switched_on(clock, fixed):
    """A review proposes the fix, with no timing. The flag is set for the loop, not the process."""
    state, update = _adam(weights(64, 8))
    x, train_step = jnp.asarray(rows(64, 64)), jax.jit(update)
    with jax.debug_nans(not fixed):  # Blamed.
        for _ in clock:
            state, _ = train_step(state, x)  # Blamed.


@report("https://github.com/deepqmc/deepqmc/pull/107", "host_bound", "eager_ops")
def state_deep_copied_in_each_step(clock, fixed):
    """The thread removes the copies as needless, and does not say what that gave."""
    state, update = _adam(weights(64, 8))
    x, train_step, latest = jnp.asarray(rows(64, 64)), jax.jit(update), {}
    for _ in clock:
        state, _ = train_step(state, x)
        latest["state"] = state if fixed else copy.deepcopy(state)  # Blamed.
