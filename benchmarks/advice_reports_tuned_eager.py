"""Public reports of operations outside jit, on which the rules were tuned."""

import collections
import functools
import os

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


@report("https://github.com/google-deepmind/optax/issues/319", "eager_ops")
def jit_around_the_loss_alone(clock, fixed):
    params, x, adam = weights(64, 8), rows(64, 64), optax.adam(1e-3)
    gradient, moments = jax.jit(jax.value_and_grad(loss_of)), adam.init(params)

    def train_step(params, moments, x):
        _, grads = gradient(params, x)
        updates, moments = adam.update(grads, moments)  # Blamed.
        return optax.apply_updates(params, updates), moments

    train_step = jax.jit(train_step) if fixed else train_step
    for _ in clock:
        params, moments = train_step(params, moments, x)


@report("https://github.com/d2l-ai/d2l-en/pull/2341", "eager_ops", "input_bound")
def collating_with_jnp_stack(clock, fixed):
    params, examples, train_step = weights(), list(rows()), jax.jit(descend)

    def loader():
        for _ in clock:
            yield np.stack(examples) if fixed else jnp.stack(examples)  # Blamed.

    for batch in loader():
        params, _ = train_step(params, batch)


@report("https://github.com/google/learn-oss-with-google/pull/5", "eager_ops")
def update_outside_pmap(clock, fixed):
    def gradient(params, x):
        return jax.lax.pmean(jax.grad(loss_of)(params, x), "devices")

    def update(params, grads):
        return jax.tree.map(lambda w, g: w - 0.01 * g, params, grads)  # Blamed.

    apart = jax.pmap(gradient, "devices")
    whole = jax.pmap(lambda params, x: update(params, gradient(params, x)), "devices")
    params, x = [layer[None] for layer in weights(32, 40)], rows(32, 32)[None]
    for _ in clock:
        params = whole(params, x) if fixed else update(params, apart(params, x))


@report("https://github.com/pyro-ppl/numpyro/issues/2008", "eager_ops")
def variational_update_with_no_jit(clock, fixed):
    x, adam = jnp.asarray(rows(200, 8)), optax.adam(1e-2)

    def evidence(guide, key):
        slopes = guide["mean"] + jnp.exp(guide["scale"]) * jax.random.normal(key, (7,))
        misfit = jnp.sum((x[:, 1:] @ slopes - x[:, 0]) ** 2)
        return misfit + jnp.sum(slopes**2) - 2 * jnp.sum(guide["scale"])

    def update(guide, moments, key):
        key, draw = jax.random.split(key)
        grads = jax.grad(evidence)(guide, draw)  # Blamed.
        updates, moments = adam.update(grads, moments)
        return optax.apply_updates(guide, updates), moments, key

    guide = {"mean": jnp.zeros(7), "scale": jnp.zeros(7)}
    state, update = (
        (guide, adam.init(guide), jax.random.key(0)),
        jax.jit(update) if fixed else update,
    )
    for _ in clock:
        state = update(*state)  # Blamed.


@report("https://github.com/vwxyzjn/lm-human-preference-details/pull/18", "eager_ops", "host_sync")
def schedule_on_the_states_counter(clock, fixed):
    def schedule(step):
        return 1e-3 * (1.0 - (step // 4) / 100_000)  # Blamed.

    @jax.jit
    def train_step(params, count, x):
        return descend(params, x)[0], count + 1

    params, count, x, rates = weights(), jnp.int32(0), rows(), []
    for number in clock:
        params, count = train_step(params, count, x)
        rates.append(float(schedule(number if fixed else count - 1)))  # Blamed.


@report("https://github.com/google/brax/issues/193", "eager_ops")
def simulator_step_with_no_jit(clock, fixed):
    def simulate(place, speed, push):
        gaps = place[:, None] - place[None]
        lengths = jnp.linalg.norm(gaps, axis=-1, keepdims=True) + 1.0
        speed = 0.9 * speed + 0.01 * (push - jnp.sum(gaps / lengths**3, axis=1) - place)
        return jnp.clip(place + 0.01 * speed, -5, 5), jnp.where(place > 5, -speed, speed)

    simulate = jax.jit(simulate) if fixed else simulate
    params, act, train_step = weights(16), jax.jit(forward), jax.jit(descend)
    place, speed = jnp.asarray(rows(16, 16)), jnp.zeros((16, 16))
    for _ in clock:
        for _ in range(16):
            place, speed = simulate(place, speed, act(params, place))  # Blamed.
        params, _ = train_step(params, place)


@report("https://github.com/danielward27/flowjax/issues/35", "eager_ops")
def validation_loss_with_no_jit(clock, fixed):
    def surprise(flow, x):
        volume = 0.0
        for conditioner in flow:
            kept, moved = jnp.split(x, 2, axis=1)
            shift, scale = jnp.split(jax.vmap(conditioner)(kept), 2, axis=1)
            x = jnp.concatenate([moved * jnp.exp(jnp.tanh(scale)) + shift, kept], axis=1)
            volume += jnp.tanh(scale).sum(axis=1)
        return jnp.mean(0.5 * jnp.sum(x**2, axis=1) - volume)

    @eqx.filter_jit
    def train_step(flow, moments, x):
        loss, grads = eqx.filter_value_and_grad(surprise)(flow, x)
        updates, moments = adam.update(grads, moments)
        return eqx.apply_updates(flow, updates), moments, loss

    flow = [eqx.nn.MLP(4, 8, 40, 2, key=key) for key in jax.random.split(jax.random.key(0), 5)]
    adam, batches, losses = optax.adam(5e-4), rows(12 * 256, 8).reshape(12, 256, 8), []
    moments = adam.init(eqx.filter(flow, eqx.is_array))
    validate = eqx.filter_jit(surprise) if fixed else surprise
    for number in clock:
        flow, moments, loss = train_step(flow, moments, batches[number % 8])
        losses.append(loss.item())
        if number % 8 == 0:
            for batch in batches[8:]:
                losses.append(validate(flow, batch).item())  # Blamed.


@report("https://github.com/keras-team/keras/issues/18648", "eager_ops")
def keras_fit_with_jit_compile_off(clock, fixed):
    """The thread is mostly about TensorFlow. This is the slow row of its table for JAX."""
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    hidden = [keras.layers.Dense(64, activation="tanh") for _ in range(3)]
    model, x = keras.Sequential([*hidden, keras.layers.Dense(1)]), rows(1024, 1)
    model.compile("adam", "mse", jit_compile=fixed)  # Blamed.
    y = np.sin(6 * x)
    # Keras reads batches ahead, which would start the clock before the first compile.
    model.fit(x, y, batch_size=len(x), verbose=0)  # Blamed.
    model.fit(((x, y) for _ in clock), shuffle=False, verbose=0)  # Blamed.


@report("https://github.com/google/budoux/pull/95", "eager_ops")
def boosting_round_with_no_jit(clock, fixed):
    def reweigh(importance, wrong):
        rates = importance.dot(wrong)  # Blamed.
        errors = 0.5 - jnp.abs(rates - 0.5)
        best = errors.argmin() if fixed else int(errors.argmin())
        is_upright, error = rates[best] < 0.5, errors[best]
        vote = jnp.log((1 - error) / (error + 1e-12))
        missed = wrong[:, best]
        if fixed:
            missed = missed == is_upright
        elif not is_upright:
            missed = ~missed
        importance = importance * jnp.exp(vote * missed)
        return importance / importance.sum(), vote, best, is_upright

    reweigh = jax.jit(reweigh) if fixed else reweigh
    features, labels = jnp.asarray(rows(4096, 1024) < 0.1), jnp.asarray(rows(4096, 1) < 0.5)
    wrong, importance = features ^ labels, jnp.ones(4096) / 4096
    votes = collections.defaultdict(float)
    for _ in clock:
        importance, vote, best, is_upright = reweigh(importance, wrong)  # Blamed.
        votes[int(best)] += vote if is_upright else -vote


@report("https://github.com/jax-ml/jax/issues/4861", "eager_ops")
def dqn_targets_and_actions_outside_jit(clock, fixed):
    """The fix is the thread's advice to compile the whole update and the choice of action."""
    network = nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(128), nn.relu, nn.Dense(2)])

    @jax.jit
    def regress(state, seen, actions, targets):
        def misfit(params):
            values = jnp.take_along_axis(network.apply(params, seen), actions, axis=1)
            return optax.huber_loss(values, targets).mean()

        return state.apply_gradients(grads=jax.grad(misfit)(state.params))

    def learn(state, frozen, seen, actions, rewards, following, alive):
        best = jnp.max(network.apply(frozen, following), axis=1, keepdims=True)  # Blamed.
        return regress(state, seen, actions, rewards + 0.98 * best * alive)

    def act(params, observation):
        return network.apply(params, observation).argmax()  # Blamed.

    learn, act = (jax.jit(learn), jax.jit(act)) if fixed else (learn, act)
    seen, rewards, numbers = rows(4096, 4), rows(4096, 1), np.random.default_rng(0)
    memory = seen, np.zeros((4096, 1), np.int32), rewards, seen[::-1], rewards > 0.05
    frozen = network.init(jax.random.key(0), seen[0])
    state = TrainState.create(apply_fn=None, params=frozen, tx=optax.adam(5e-4))
    for number in clock:
        memory[1][number % 4096] = int(act(state.params, seen[number % 4096]))
        chosen = numbers.integers(4096, size=32)
        state = learn(state, frozen, *(each[chosen] for each in memory))  # Blamed.
        frozen = state.params if number % 20 == 0 else frozen


@report("https://github.com/NovaSky-AI/SkyRL/pull/614", "eager_ops")
def adapter_gradients_sliced_leaf_by_leaf(clock, fixed):
    """The fix compiles both the slicing and the adding, as the thread's review suggests."""

    class Adapted(nnx.Module):
        def __init__(self):
            self.frozen = nnx.Param(weights(64, 1)[0])
            self.down = nnx.LoRAParam(jnp.asarray(rows(4 * 64, 8).reshape(4, 64, 8) / 64))
            self.up = nnx.LoRAParam(jnp.zeros((4, 8, 64)))

        def __call__(self, x, owners):
            return jnp.tanh(x @ self.frozen[...] + x @ self.down[owners] @ self.up[owners])

    graph, adapters, rest = nnx.split(nnx.List(Adapted() for _ in range(12)), nnx.LoRAParam, ...)

    @jax.jit
    @jax.grad
    def gradient(adapters, rest, x, owners):
        y = x
        for layer in nnx.merge(graph, adapters, rest):
            y = layer(y, owners)
        return jnp.mean((y - x) ** 2)

    def accumulate(total, grads, index):
        own = jax.tree.map(lambda each: each[index], grads)  # Blamed.
        return own if total is None else jax.tree.map(jnp.add, total, own)  # Blamed.

    @jax.jit
    def improve(adapters, total, index):
        return jax.tree.map(lambda w, g: w.at[index].add(-0.01 * g), adapters, total)

    accumulate = jax.jit(accumulate) if fixed else accumulate
    parts, owners = rows(4 * 4 * 32, 64).reshape(4, 4, 32, 64), np.array([0, 0, 1, 1])
    for _ in clock:
        totals = collections.defaultdict(lambda: None)
        for part in parts:
            grads = gradient(adapters, rest, part, owners)
            for index in set(owners.tolist()):
                totals[index] = accumulate(totals[index], grads, index)  # Blamed.
        for index, total in totals.items():
            adapters = improve(adapters, total, index)


@report("https://github.com/google/flax/pull/2291", "eager_ops")
def tutorial_update_with_no_jit(clock, fixed):
    def squared_error(params, x, y):
        return jnp.mean(jax.vmap(lambda x, y: jnp.sum((model.apply(params, x) - y) ** 2))(x, y))

    def nudge(params, grads):
        return jax.tree.map(lambda w, g: w - 1e-3 * g, params, grads)  # Blamed.

    model = nn.Sequential([each for _ in range(16) for each in (nn.Dense(64), nn.tanh)])
    x = jnp.asarray(rows(256, 64))
    params, gradient = model.init(jax.random.key(0), x[0]), jax.jit(jax.grad(squared_error))
    nudge = jax.jit(nudge) if fixed else nudge
    for _ in clock:
        params = nudge(params, gradient(params, x, x))  # Blamed.


@report("https://github.com/google/flax/pull/2181", "eager_ops", "host_bound")
def only_the_update_is_jitted(clock, fixed):
    network = nn.Sequential([part for _ in range(4) for part in (nn.Dense(128), nn.tanh)])

    def misfit(params, x, y):
        def of_one(row, target):
            error = network.apply(params, row) - target  # Blamed.
            return error @ error  # Blamed.

        return jax.vmap(of_one)(x, y).mean()  # Blamed.

    @jax.jit
    def improve(params, grads):
        return jax.tree.map(lambda w, g: w - 1e-3 * g, params, grads)

    x, y = jnp.asarray(rows(1024)), jnp.asarray(rows(1024)[::-1])
    params = network.init(jax.random.key(0), x[0])
    loss_and_grads = jax.value_and_grad(jax.jit(misfit) if fixed else misfit)  # Blamed.
    for _ in clock:
        _, grads = loss_and_grads(params, x, y)  # Blamed.
        params = improve(params, grads)


@report("https://github.com/energnn/energnn/pull/103", "eager_ops")
def pullback_called_outside_jit(clock, fixed):
    """Of the thread's changes, this is the one that compiles the backward pass with the update."""
    params, x = weights(64, 24), jnp.asarray(rows(256, 64))

    def network(params, state):
        for layer in params:
            state = state + 0.1 * jax.nn.gelu(state @ layer)
        return state

    @jax.jit
    def predict(params, x):
        output, pullback = jax.vjp(lambda params: network(params, x), params)
        return (output - x) / x.size, pullback

    @jax.jit
    def improve(params, grads):
        return jax.tree.map(lambda w, g: w - 0.01 * g, params, grads)

    def learn(params, pullback, error):
        (grads,) = pullback(error)  # Blamed.
        return improve(params, grads)

    learn = jax.jit(learn) if fixed else learn
    for _ in clock:
        error, pullback = predict(params, x)
        params = learn(params, pullback, error)  # Blamed.


@report("https://github.com/huggingface/transformers/pull/9127", "eager_ops", "slow_compile")
def epoch_indices_cut_with_jnp_split(clock, fixed):
    """The fix concerns the first epoch, in which a split into 300 batches is compiled."""

    def batch_indices(epoch):
        order = np.random.default_rng(epoch).permutation(300 * 1024).astype(np.int32)
        return (np if fixed else jnp).split(order, 300)  # Blamed.

    @jax.jit
    def train_step(params, examples, chosen):
        return descend(params, examples[chosen % len(examples)])

    params, examples = weights(), jnp.asarray(rows(4096))
    for number in clock:
        epoch, place = divmod(number, 300)
        if place == 0:
            batches = batch_indices(epoch)  # Blamed.
        params, _ = train_step(params, examples, batches[place])


@report("https://github.com/QuantEcon/lecture-jax/pull/263", "eager_ops", "host_sync")
def savings_policy_trained_epoch_by_epoch(clock, fixed):
    """One step is ten epochs. The thread's shorter and fewer paths are left out."""
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3))
    cost_of = jax.jit(loss_of)

    def epoch(state, x):
        params, moments, best, lowest = state
        cost, grads = jax.value_and_grad(cost_of)(params, x)  # Blamed.
        if fixed:
            best = jax.tree.map(functools.partial(jnp.where, cost < lowest), params, best)
            lowest = jnp.minimum(cost, lowest)
        elif cost < lowest:  # Blamed.
            best, lowest = params, cost
        updates, moments = optimizer.update(grads, moments)  # Blamed.
        return optax.apply_updates(params, updates), moments, best, lowest  # Blamed.

    @jax.jit
    def ten_epochs(state, x):
        return jax.lax.fori_loop(0, 10, lambda _, state: epoch(state, x), state)

    params, x = weights(64), jnp.asarray(rows(2048, 64))
    state = params, optimizer.init(params), params, jnp.float32(jnp.inf)
    for _ in clock:
        if fixed:
            state = ten_epochs(state, x)
        else:
            for _ in range(10):
                state = epoch(state, x)  # Blamed.


@report("https://github.com/google/objax/issues/212", "eager_ops")
def adam_left_out_of_the_train_op(clock, fixed):
    """This is the thread's advice on the optimizer, with Optax in place of Objax."""
    adam, energy = optax.adam(1e-3), jax.jit(jax.value_and_grad(loss_of))

    def train_op(params, moments, x):
        value, grads = energy(params, x)
        updates, moments = adam.update(grads, moments)  # Blamed.
        return optax.apply_updates(params, updates), moments, value  # Blamed.

    params, x = weights(64, 12), jnp.asarray(rows(512, 64))
    moments, train_step = adam.init(params), jax.jit(train_op) if fixed else train_op
    for _ in clock:
        params, moments, _ = train_step(params, moments, x)  # Blamed.


@report("https://github.com/blackjax-devs/blackjax/pull/711", "eager_ops")
def jitted_kernel_made_but_never_called(clock, fixed):
    """A Langevin step on a network's weights stands for the thread's NUTS step."""

    def kernel(key, params, x):
        grads = jax.grad(loss_of)(params, x)  # Blamed.
        noise = jax.random.normal(key, (len(params), *params[0].shape))  # Blamed.
        parts = zip(params, grads, noise, strict=True)  # Blamed.
        return [w - 0.01 * g + 1e-4 * n for w, g, n in parts]  # Blamed.

    compiled, keys = jax.jit(kernel), list(jax.random.split(jax.random.key(0), 1024))
    params, x = weights(32, 16), jnp.asarray(rows(1024, 32))
    for number in clock:
        params = (compiled if fixed else kernel)(keys[number % 1024], params, x)  # Blamed.


@report("https://github.com/StoneT2000/robojax/pull/3", "eager_ops", "host_bound", "input_bound")
def rollout_fields_gathered_with_no_jit(clock, fixed):
    numbers, horizon, worlds = np.random.default_rng(0), 256, 16
    scalars = "action", "reward", "value", "advantage", "target", "chance", "done", "length"
    rollout = {name: jnp.asarray(rows(horizon, worlds)) for name in scalars}
    rollout["seen"] = jnp.asarray(rows(horizon * worlds).reshape(horizon, worlds, -1))

    def gather(rollout, times, places):  # Blamed.
        return {name: field[times, places] for name, field in rollout.items()}  # Blamed.

    @jax.jit
    def train_step(params, batch):
        def surrogate(params):
            mean, value = forward(params, batch["seen"])[:, :2].T
            ratio = jnp.exp(-((batch["action"] - mean) ** 2) - batch["chance"])
            gain = ratio.clip(0.8, 1.2) * batch["advantage"]
            return jnp.mean((value - batch["target"]) ** 2 - gain)

        return jax.tree.map(lambda w, g: w - 1e-3 * g, params, jax.grad(surrogate)(params))

    params, gather = weights(), jax.jit(gather) if fixed else gather
    for _ in clock:
        times, places = (numbers.integers(0, size, 1024, "i4") for size in (horizon, worlds))
        batch = gather(rollout, times, places)  # Blamed.
        params = train_step(params, batch)


@report("https://github.com/google/jaxopt/pull/119", "eager_ops", "host_bound")
def printing_hook_keeps_the_solver_eager(clock, fixed):
    """The fix moves the hook out and jits the update. Here the steps are counted in Python."""

    class Residual(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(4):
                x = x + nn.Dense(128)(nn.relu(nn.LayerNorm()(x)))  # Blamed.
            return x

    def misfit(params, x):
        return jnp.mean((network.apply(params, x) - x) ** 2)  # Blamed.

    def show(number, loss):
        if number % 100 == 0:
            lines.append(f"{number}: {float(loss):.3f}")

    def update(params, velocity, x, hook=None):  # Blamed.
        if hook:
            hook()
        loss, grads = jax.value_and_grad(misfit)(params, x)  # Blamed.
        updates, velocity = sgd.update(grads, velocity)  # Blamed.
        return optax.apply_updates(params, updates), velocity, loss  # Blamed.

    network, sgd, x = Residual(), optax.sgd(1e-3, 0.9, nesterov=True), jnp.asarray(rows(512))
    params, compiled = network.init(jax.random.key(0), x), jax.jit(update)
    velocity, loss, lines = sgd.init(params), 0.0, []
    for number in clock:
        hook = functools.partial(show, number, loss)
        if fixed:
            hook()
            params, velocity, loss = compiled(params, velocity, x)
        else:
            params, velocity, loss = update(params, velocity, x, hook)  # Blamed.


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
