"""Prints all that it can find out about how it is run, and about its jitted functions."""

import copy
import functools
import inspect
import logging
import multiprocessing
import os
import pickle
import random
import sys
import threading
import typing
import warnings
import weakref

import cloudpickle
import jax
import jax.export
import numpy as np
import toy
from jax import jit

print(sys.argv, sys.path[0], __name__, __file__, __spec__ and __spec__.name, __package__)
print(sorted(name for name in globals() if name.startswith("__")), sys.stdout.errors)
print(sys.modules["__main__"].__dict__ is globals(), type(jax.__loader__), len(sys.meta_path))
RATE: float = 0.1
print(typing.get_type_hints(sys.modules["__main__"]))
environment = dict(os.environ)
random.seed(0)
np.random.seed(0)


class Trainer:
    @functools.partial(jit, static_argnames=["self", "train"])
    def step(self, params, x, y, train):
        """Also the eval."""
        print("tracing", train)
        return toy.update(params, x, y) if train else (params, toy.loss_of(params, x, y))


@jax.pmap
def doubled(x):
    return 2 * x


trainer, (x, y) = Trainer(), next(toy.batches(1))
# JAX lets go of a NumPy argument at a time of its own, so a weak reference to one would vary.
params = jax.tree.map(jax.numpy.array, toy.weights())
for number in range(14):
    before = weakref.ref(params["w"])
    params, loss = trainer.step(params, x, y, train=True)
    print("loss", float(loss), before() is None)
    if number % 4 == 0:
        trainer.step(params, x, y, train=False)
    if number == 8:
        jax.eval_shape(lambda params: trainer.step(params, x, y, train=True), params)
print(random.random(), np.random.rand(), dict(os.environ) == environment, warnings.filters)
print(logging.root.handlers, logging.root.level, sys.path, len(sys.meta_path))
print([thread.name for thread in threading.enumerate()], threading.active_count())

function = jax.jit(toy.loss_of)
function.note = "kept"
print(function.__name__, function.__module__, function.note, Trainer.step.__doc__)
print(inspect.signature(function), function.__class__, isinstance(function, jax.stages.Wrapped))
print(function.lower(params, x, y).as_text(), function.trace(params, x, y).jaxpr)
compiled = function.lower(params, x, y).compile()
print(isinstance(compiled, jax.stages.Compiled), compiled(params, x, y))
print(
    function.eval_shape(params, x, y), jax.export.export(function)(params, x, y).call(params, x, y)
)
for copied in (copy.deepcopy(function), pickle.loads(cloudpickle.dumps(function))):
    print(copied(params, x, y), b"flax_profiling" in cloudpickle.dumps(copied))
print(pickle.loads(cloudpickle.dumps(jax.grad(lambda x: x * x)))(2.0))
print([pickle.loads(pickle.dumps(each)) is each for each in (doubled, jit, jax.grad)])
print(type(function), type(compiled), type(jax.grad(abs)))
chosen = jax.jit(lambda x, twice: x.repeat(2) if twice else x, static_argnames="twice")
print(jax.eval_shape(chosen, x, twice=True), jax.eval_shape(fun=chosen, x=x, twice=False))
split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ["data"]), jax.P("data"))
print(jax.eval_shape(jax.jit(lambda: x, out_shardings=split)).sharding)
function.clear_cache()

sys.stdout.flush()
child = multiprocessing.get_context("fork").Process(target=print, args=["child"])
child.start()
child.join()
os.chdir("/")
