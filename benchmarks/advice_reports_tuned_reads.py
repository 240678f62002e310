"""Public reports of reads and loaders, on which the rules were tuned."""

import functools
import io
import itertools
import json
import os
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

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


@report("https://github.com/huggingface/transformers/issues/18289", "input_bound")
def batches_from_python_lists(clock, fixed):
    params, train_step = weights(), jax.jit(descend)
    column = rows(128) if fixed else rows(128).tolist()

    def loader():
        for _ in clock:
            yield jnp.array(column)  # Blamed.

    for batch in loader():
        params, _ = train_step(params, batch)


@report("https://github.com/novaia/ntg/pull/2", "host_sync")
def loss_logged_before_the_next_batch(clock, fixed):
    """The thread proposes this fix, and does not say what it gave."""
    params, x, train_step, losses = weights(256), rows(1024, 256), jax.jit(descend), []

    def load():
        time.sleep(0.008)  # Storage.
        return x

    batch = load()
    for _ in clock:
        params, loss = train_step(params, batch)
        batch = load() if fixed else None
        losses.append(float(loss))  # Blamed.
        batch = batch if fixed else load()


@report("https://github.com/pyro-ppl/numpyro/pull/2247", "host_sync")
def progress_bar_reads_every_loss(clock, fixed):
    params, x, train_step, losses = weights(4, 1), jnp.asarray(rows(100, 4)), jax.jit(descend), []
    for number in clock:
        params, loss = train_step(params, x)
        losses.append(loss if fixed else jax.device_get(loss))  # Blamed.
        if number % 1000 == 999:
            np.mean(jax.device_get(losses))
            losses.clear()


@report("https://github.com/AI-Hypercomputer/maxtext/pull/1956", "host_sync")
def blocking_to_time_each_step(clock, fixed):
    params, x, train_step, earlier = weights(256), rows(512, 256), jax.jit(descend), 0.0

    def write(loss):
        json.dumps({"loss": float(loss)})
        time.sleep(0.004)  # A bucket.

    for _ in clock:
        params, loss = train_step(params, x)
        if not fixed:
            jax.block_until_ready(params)  # Blamed.
        write(earlier if fixed else loss)
        earlier = loss


@report("https://github.com/poets-ai/elegy/issues/141", "host_sync")
def live_display_redrawn_too_often(clock, fixed):
    """Of the thread's proposals, the fix is a longer interval. It does not say what that gave."""
    params, x, train_step, screen = weights(512), rows(768, 512), jax.jit(descend), io.StringIO()
    interval, drawn = 1.0 if fixed else 0.05, 0.0

    def next_batch():
        time.sleep(0.02)  # Storage.
        return x

    def show(number, logs):
        nonlocal drawn
        if (now := time.perf_counter()) - drawn >= interval:
            words = [f"{name}: {value:.4f}" for name, value in logs.items()]  # Blamed.
            print(number, *words, end="\r", file=screen)
            drawn = now

    for number in clock:
        params, loss = train_step(params, next_batch())
        show(number, {"loss": loss})  # Blamed.


@report("https://github.com/BirkhoffG/jax-dataloader/issues/22", "input_bound", "eager_ops")
def loader_indexes_with_jax_arrays(clock, fixed):
    """The thread says only that the main branch cured it, whose loader indexes with NumPy."""
    arrays = rows(8192), rows(8192, 1), rows(8192, 4)
    arrays = arrays if fixed else tuple(map(jnp.asarray, arrays))

    def loader(key):
        while True:
            key, draw = jax.random.split(key)
            order = jax.random.permutation(draw, 8192)
            order = np.asarray(order) if fixed else order
            for start in range(0, 8192, 256):
                chosen = order[start : start + 256]  # Blamed.
                yield tuple(each[chosen] for each in arrays)  # Blamed.

    @jax.jit
    def train_step(params, x, importance, targets):
        def misfit(params):
            return jnp.mean(importance * (forward(params, x)[:, :4] - targets) ** 2)

        return jax.tree.map(lambda w, g: w - 0.01 * g, params, jax.grad(misfit)(params))

    params, batches = weights(), loader(jax.random.key(0))
    for _ in clock:
        batch = next(batches)  # Blamed.
        params = train_step(params, *batch)


@report("https://github.com/keras-team/keras/pull/18991", "input_bound")
def batches_copied_on_their_way_to_numpy(clock, fixed):
    """Of the thread's two changes, this is the one that it times alone: the copy is dropped."""

    class Tensor:
        """Another framework's tensor, which can share its memory."""

        def __init__(self, values):
            self.values = values

        def __array__(self, dtype=None, copy=None):
            return self.values.copy() if copy else self.values

    def loader():
        convert = np.asarray if fixed else np.array
        while True:
            for batch in dataset:
                yield jax.tree.map(convert, batch)  # Blamed.

    @jax.jit
    def train_step(state, images, targets):
        def misfit(params):
            return jnp.mean((network.apply(params, images).mean(axis=(1, 2)) - targets) ** 2)

        return state.apply_gradients(grads=jax.grad(misfit)(state.params))

    images = rows(32, 224 * 224 * 3).reshape(32, 224, 224, 3)
    network = nn.Sequential([nn.Conv(8, (3, 3), strides=8), nn.relu, nn.Dense(4)])
    params = network.init(jax.random.key(0), images[:1])
    state = TrainState.create(apply_fn=None, params=params, tx=optax.adam(1e-3))
    dataset, batches = [(Tensor(images + each), Tensor(rows(32, 4))) for each in (0, 1)], loader()
    for _ in clock:
        batch = next(batches)  # Blamed.
        state = train_step(state, *batch)
        state.step.block_until_ready()  # Keras's callbacks read each step's logs.


@report("https://github.com/google/flax/pull/1941", "input_bound", "eager_ops")
def each_example_one_hot_on_the_device(clock, fixed):
    alphabet, numbers = "_$0123456789+= ", np.random.default_rng(0)

    def encode(text, length):
        tokens = np.array([alphabet.index(letter) for letter in (text + "$").ljust(length, "_")])
        if fixed:
            return (tokens[:, None] == np.arange(len(alphabet))).astype(np.float32)
        return jax.nn.one_hot(tokens, len(alphabet), dtype=jnp.float32)  # Blamed.

    def make_batch():
        pairs = numbers.integers(0, (100, 1000), (128, 2))
        texts = [(f"{a}+{b}", 8) for a, b in pairs], [(f"={a + b}", 6) for a, b in pairs]
        return [np.array([encode(*text) for text in side]) for side in texts]  # Blamed.

    class Adder(nn.Module):
        @nn.compact
        def __call__(self, question, answer):
            carry, _ = nn.RNN(nn.LSTMCell(32), return_carry=True)(question)
            outputs = nn.RNN(nn.LSTMCell(32))(answer[:, :-1], initial_carry=carry)
            return optax.softmax_cross_entropy(nn.Dense(len(alphabet))(outputs), answer[:, 1:])

    @jax.jit
    def train_step(state, batch):
        grads = jax.grad(lambda params: Adder().apply(params, *batch).mean())(state.params)
        return state.apply_gradients(grads=grads)

    shapes = jax.eval_shape(Adder().init, jax.random.key(0), *make_batch())
    params = jax.tree.map(lambda each: jnp.asarray(numbers.normal(0, 0.1, each.shape)), shapes)
    state = TrainState.create(apply_fn=None, params=params, tx=optax.adam(3e-3))
    for _ in clock:
        batch = make_batch()  # Blamed.
        state = train_step(state, batch)


@report("https://github.com/keras-team/keras/pull/21709", "host_sync", "eager_ops")
def progress_bar_averages_on_the_device(clock, fixed):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    class Bar(keras.callbacks.Callback):
        async_safe, drawn = True, 0.0

        def on_train_batch_end(self, batch, logs):
            if time.time() - self.drawn < 0.05:
                return
            self.drawn = time.time()
            screen.seek(0)
            for name, value in logs.items():
                shown = value if fixed else float(keras.ops.mean(value))  # Blamed.
                screen.write(f" - {name}: {shown:.4f}")

    layers = [keras.layers.Dense(256, "relu") for _ in range(3)]
    model, screen = keras.Sequential([keras.Input((256,)), *layers]), io.StringIO()
    model.compile("adam", "mse", metrics=["mae", "cosine_similarity"])
    x = rows(512, 256)
    model.fit(((x, x) for _ in clock), callbacks=[Bar()], verbose=0, shuffle=False)  # Blamed.


@report("https://github.com/marin-community/levanter/pull/263", "input_bound", "host_sync")
def batches_loaded_on_the_training_thread(clock, fixed):
    def read_batches():
        numbers = np.random.default_rng(0)
        while not is_over.is_set():
            time.sleep(0.006)  # The cache of tokens is in a bucket.
            starts = numbers.integers(len(tokens) - 64, size=8)
            yield jax.device_put(np.stack([tokens[at : at + 64] for at in starts]))  # Blamed.

    def in_background(batches):
        def fill():
            for batch in batches:
                ready.put(batch)

        threading.Thread(target=fill, daemon=True).start()
        while True:
            yield ready.get()

    @jax.jit
    def train_step(params, table, batch):
        return descend(params, table[batch])

    tokens, table = np.random.default_rng(0).integers(512, size=100_000), jnp.array(rows(512, 256))
    params, is_over, ready = weights(256), threading.Event(), queue.Queue(32)
    batches = in_background(read_batches()) if fixed else read_batches()
    for _ in clock:
        batch = next(batches)  # Blamed.
        params, loss = train_step(params, table, batch)
        loss.item()  # The hooks are given each loss.
    is_over.set()
    while not ready.empty():
        ready.get()


@report("https://github.com/AI-Hypercomputer/maxdiffusion/pull/81", "host_sync")
def metrics_written_after_every_step(clock, fixed):
    """The fix writes once in 100 steps, from a buffer, so that loading overlaps with computing."""
    network = nn.Sequential([nn.Conv(32, (3, 3)), nn.silu, nn.Conv(32, (3, 3)), nn.Dense(4)])

    @jax.jit
    def train_step(state, latents, key):
        key, own = jax.random.split(key)
        noise = jax.random.normal(own, latents.shape)
        loss, grads = jax.value_and_grad(
            lambda params: jnp.mean((network.apply(params, latents + noise) - noise) ** 2)
        )(state.params)
        return state.apply_gradients(grads=grads), {"loss": loss}, key

    def load():
        time.sleep(0.006)  # Storage.
        return latents.copy()

    def write(metrics):
        log.write(json.dumps({name: float(value) for name, value in metrics.items()}))  # Blamed.

    latents, key = rows(16 * 16 * 16, 4).reshape(16, 16, 16, 4), jax.random.key(0)
    state = TrainState.create(apply_fn=None, params=network.init(key, latents), tx=optax.adam(1e-4))
    log, buffered = io.StringIO(), {}
    for number in clock:
        state, metrics, key = train_step(state, load(), key)
        if not fixed:
            write(metrics)  # Blamed.
        elif number % 100 == 0:
            write(buffered)
            buffered = metrics


@report(
    "https://github.com/huggingface/transformers/pull/13012",
    "input_bound",
    "eager_ops",
    "host_sync",
)
def span_lengths_counted_on_the_device(clock, fixed):
    def span_lengths(total):
        cuts = np.sort(numbers.choice(np.arange(1, total), 3, replace=False))
        owners = np.searchsorted(cuts, np.arange(total), side="right")
        if fixed:
            return np.bincount(owners)
        return np.asarray(jax.ops.segment_sum(np.ones_like(owners), owners))  # Blamed.

    def hide_spans(text):
        lengths = np.stack([span_lengths(54), span_lengths(10)], axis=1)  # Blamed.
        return np.where(np.repeat(np.arange(8) % 2, lengths.ravel()), 0, text)

    def collate(texts):
        return np.stack([hide_spans(text) for text in texts])  # Blamed.

    @jax.jit
    def train_step(params, table, batch):
        return descend(params, table[batch])

    numbers, params, table = np.random.default_rng(0), weights(256), jnp.asarray(rows(512, 256))
    corpus = numbers.integers(1, 512, (4096, 64))
    for _ in clock:
        batch = collate(corpus[numbers.integers(len(corpus), size=16)])  # Blamed.
        params, _ = train_step(params, table, batch)


@report("https://github.com/tillahoffmann/jax-mps/pull/180", "host_sync", "host_bound")
def running_loss_read_after_each_nnx_step(clock, fixed):
    """The read exposes NNX's walk over the model. Sparing that walk gains more than this fix."""

    class Residual(nnx.Module):
        def __init__(self, rngs):
            self.mix = nnx.Conv(16, 16, (3, 3), use_bias=False, rngs=rngs)
            self.norm = nnx.BatchNorm(16, rngs=rngs)

        def __call__(self, x):
            return nnx.relu(x + self.norm(self.mix(x)))

    @nnx.jit
    def train_step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - x) ** 2))(model)
        optimizer.update(model, grads)
        return loss

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(*(Residual(rngs) for _ in range(6)))
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    images, losses = jnp.asarray(rows(8 * 16 * 16, 16).reshape(8, 16, 16, 16)), []
    for number in clock:
        loss = train_step(model, optimizer, images)
        losses.append(loss if fixed else loss.item())  # Blamed.
        if number % 195 == 194:
            np.mean(jax.device_get(losses))  # The mean is printed after each epoch.
            losses.clear()


@report(
    "https://github.com/huggingface/transformers/pull/14864",
    "input_bound",
    "eager_ops",
    "host_sync",
)
def dataset_looked_up_with_jax_indices(clock, fixed):
    def look_up(indices):
        """Like the thread's dataset, it takes the indices one by one."""
        return np.stack([examples[int(index)] for index in indices])  # Blamed.

    def loader(key):
        for epoch in itertools.count():
            if fixed:
                order = np.random.default_rng(epoch).permutation(len(examples))
            else:
                order = jax.random.permutation(jax.random.fold_in(key, epoch), len(examples))
            for start in range(0, len(examples), 256):
                yield look_up(order[start : start + 256])  # Blamed.

    examples, batches = list(rows(16384, 256)), loader(jax.random.key(0))
    params, train_step = weights(256, 4), jax.jit(descend)
    for _ in clock:
        batch = next(batches)  # Blamed.
        params, _ = train_step(params, batch)


@report("https://github.com/p-doom/jasmine/issues/158", "host_sync", "input_bound")
def bubble_while_the_loss_is_fetched(clock, fixed):
    """The thread links to its fix, which logs one step late. It does not say what that gave."""

    def clips():
        while True:
            time.sleep(0.005)  # Blamed.
            yield frames

    params, train_step, frames = weights(256), jax.jit(descend), rows(1280, 256)
    batches, history, waiting = clips(), [], 0.0
    for _ in clock:
        batch = next(batches)  # Blamed.
        params, loss = train_step(params, batch)
        if fixed:
            loss, waiting = waiting, loss
        history.append(float(loss))  # Blamed.


@report("https://github.com/p-doom/jasmine/issues/53", "input_bound")
def video_clips_read_with_no_prefetch(clock, fixed):
    """The thread names prefetching as its fix, and gives no gain. Grain does the prefetching."""
    import grain

    def read(index):
        time.sleep(0.003)  # Blamed.
        return videos[index]

    videos = rows(64 * 256, 256).reshape(64, 256, 256)
    ahead = grain.ReadOptions(*((4, 16) if fixed else (0, 0)))  # Blamed.
    clips = grain.MapDataset.range(len(videos)).shuffle(seed=0).repeat().map(read)
    batches = iter(clips.to_iter_dataset(ahead).batch(4))  # Blamed.
    params, train_step = weights(256), jax.jit(descend)
    for _ in clock:
        batch = next(batches)  # Blamed.
        params, _ = train_step(params, batch)
    batches.close()


@report("https://github.com/seohongpark/fql/pull/2", "input_bound", "host_bound")
def frames_stacked_for_each_batch(clock, fixed):
    numbers, params = np.random.default_rng(0), weights(192)
    frames = numbers.integers(0, 256, (512, 64, 64, 3), np.uint8)

    def with_history(times):
        recent = [frames[np.maximum(times - lag, 0)] for lag in (2, 1, 0)]  # Blamed.
        return np.concatenate(recent, axis=-1)  # Blamed.

    stacked = with_history(np.arange(len(frames))) if fixed else None

    def sample():
        times = numbers.integers(0, len(frames) - 1, 64)
        if fixed:
            return stacked[times], stacked[times + 1]
        return with_history(times), with_history(times + 1)  # Blamed.

    @jax.jit
    def train_step(params, now, then):
        patches = jnp.stack([now[:, ::4, ::8], then[:, ::4, ::8]]).reshape(-1, 192)
        return descend(params, patches / 255)

    for _ in clock:
        batch = sample()  # Blamed.
        params, _ = train_step(params, *batch)


@report("https://github.com/marin-community/levanter/pull/816", "input_bound", "eager_ops")
def loss_mask_built_op_by_op(clock, fixed):
    """The fix jits the making of each example. The thread also pads them a batch at a time."""
    numbers, params, length = np.random.default_rng(0), weights(), 64
    texts, table = numbers.integers(0, 100, (512, length), np.int32), jnp.asarray(rows(100))

    def example(tokens, prompt_length):
        places = jnp.arange(length)  # Blamed.
        is_answer = (places + 1 >= prompt_length) & (places < length - 1)  # Blamed.
        is_scored = is_answer & (jnp.roll(tokens, -1) > 0)  # Blamed.
        return jnp.asarray(tokens), is_scored  # Blamed.

    example = jax.jit(example) if fixed else example
    collate = jax.jit(lambda examples: jax.tree.map(lambda *parts: jnp.stack(parts), *examples))

    def loader():
        while True:
            chosen = numbers.integers(0, len(texts), 32).tolist()
            yield collate([example(texts[row], 4 + row % 16) for row in chosen])  # Blamed.

    @jax.jit
    def train_step(params, table, tokens, is_scored):
        return descend(params, table[tokens] * is_scored[..., None])

    batches = loader()
    for _ in clock:
        batch = next(batches)  # Blamed.
        params, _ = train_step(params, table, *batch)


@report("https://github.com/AI-Hypercomputer/maxtext/pull/324", "host_sync", "input_bound")
def next_batch_loaded_after_the_metrics(clock, fixed):
    """The thread's gap is 2% of a long step. The step here is short, so the gap counts for more."""

    def batches():
        stored = rows(1024, 256)
        while True:
            time.sleep(0.006)  # A read from storage.  # Blamed.
            yield stored

    params, train_step, loader, log = weights(256), jax.jit(descend), batches(), []
    x = next(loader)
    for _ in clock:
        if not fixed:
            x = next(loader)  # Blamed.
        params, loss = train_step(params, x)
        if fixed:
            x = next(loader)
        log.append(float(loss))  # Blamed.


@report("https://github.com/google/grain/issues/1084", "input_bound")
def grain_source_decodes_each_row(clock, fixed):
    """Rows that are decoded through lists stand in for the Hugging Face data set."""
    import grain

    class Table:
        def __len__(self):
            return len(stored)

        def __getitem__(self, index):
            return np.array(stored[index].tolist(), np.float32)  # Blamed.

    @jax.jit
    def train_step(params, images):
        return descend(params, images.reshape(-1, 256))

    stored, params = rows(64, 128 * 256), weights(256)
    source = grain.MapDataset.source(stored if fixed else Table())  # Blamed.
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)
    loader = iter(source.shuffle(0).repeat().batch(8).to_iter_dataset(options))
    for _ in clock:
        images = next(loader)  # Blamed.
        params, _ = train_step(params, images)


@report("https://github.com/marin-community/marin/pull/3214", "input_bound")
def shuffle_window_rebuilt_for_each_example(clock, fixed):
    """One cached function stands for the thread's three, and NumPy does the shuffling."""
    data, size = rows(8192, 256), 2048

    def order_of(window):
        numbers = np.random.default_rng(window)  # Blamed.
        return window % 4 * size + numbers.permutation(size)  # Blamed.

    if fixed:
        order_of = functools.lru_cache(maxsize=4)(order_of)

    def batches():
        for start in itertools.count(0, 512):
            places = range(start, start + 512)
            yield data[[order_of(place // size)[place % size] for place in places]]  # Blamed.

    train_step, params, loader = jax.jit(descend), weights(256), batches()
    for _ in clock:
        x = next(loader)  # Blamed.
        params, _ = train_step(params, x)


@report(
    "https://github.com/google-deepmind/optax/issues/1298", "host_sync", "eager_ops", "host_bound"
)
def best_loss_compared_after_each_iteration(clock, fixed):
    """One step is a solve of 100 iterations, with gradient descent in place of L-BFGS."""
    iterate = jax.jit(descend)

    @jax.jit
    def solve(params, x):
        def body(carry):
            count, params, best = carry
            params, loss = descend(params, x)
            return count + 1, params, jnp.where(loss < best - 1e-9, loss, best)

        return jax.lax.while_loop(lambda carry: carry[0] < 100, body, (0, params, jnp.inf))

    params, x = weights(32), jnp.asarray(rows(32, 32))
    for _ in clock:
        if fixed:
            _, params, best = solve(params, x)
        else:
            best = np.inf
            for _ in range(100):
                params, loss = iterate(params, x)  # Blamed.
                if loss < best - 1e-9:  # Blamed.
                    best = loss


@report("https://github.com/AI-Hypercomputer/maxtext/pull/390", "host_sync", "host_bound")
def metrics_of_the_running_step_written(clock, fixed):
    """A sleep stands in for the writer. The gap is a far larger share than in the thread."""

    def write(number, loss):
        lines.append(f"{number}: {float(loss):.3f}")  # Blamed.
        time.sleep(0.004)  # Blamed.

    params, x, train_step = weights(), jnp.asarray(rows(3072)), jax.jit(descend)
    lines, waiting = [], None
    for number in clock:
        params, loss = train_step(params, x)
        due, waiting = (waiting, (number, loss)) if fixed else ((number, loss), None)
        if due:
            write(*due)  # Blamed.


@report("https://github.com/AI-Hypercomputer/maxdiffusion/pull/186", "input_bound", "host_sync")
def latents_fetched_between_the_steps(clock, fixed):
    """Of the thread's changes, this is the prefetch. A sleep stands in for the storage."""

    def records(latents):
        while True:
            time.sleep(0.004)  # Blamed.
            yield jax.device_put(latents)  # Blamed.

    params, train_step, batches = weights(), jax.jit(descend), records(rows(3072))
    batch, losses = next(batches), []
    with ThreadPoolExecutor(1) as pool:
        for _ in clock:
            coming = pool.submit(next, batches) if fixed else None
            params, loss = train_step(params, batch)
            losses.append(float(loss))  # Blamed.
            batch = coming.result() if fixed else next(batches)  # Blamed.


@report("https://github.com/markean/aimz/issues/279", "input_bound", "host_sync", "eager_ops")
def epoch_shuffled_on_the_device(clock, fixed):
    data, size = rows(32768, 32), 8192

    def loader(key):
        while True:
            key, draw = jax.random.split(key)
            if fixed:
                seed = np.asarray(jax.random.key_data(draw))
                order = np.random.default_rng(seed).permutation(len(data))
            else:
                order = np.asarray(jax.random.permutation(draw, len(data)))  # Blamed.
            for chosen in order.reshape(-1, size):
                yield data.take(chosen, axis=0)

    params, train_step, batches = weights(32), jax.jit(descend), loader(jax.random.key(0))
    for _ in clock:
        batch = next(batches)  # Blamed.
        params, _ = train_step(params, batch)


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
