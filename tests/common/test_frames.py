"""Looking at another thread's stack must neither hang nor crash the process."""

import faulthandler
import gc
import itertools
import sys
import threading

import pytest

import flax_profiling as fp
from flax_profiling._callbacks.health.collector import Collector
from flax_profiling._callbacks.health.host.burst import Burst, Target
from flax_profiling._callbacks.health.program.callback_cost import CallbackCost
from flax_profiling._common import frames
from flax_profiling._engine import stacks
from support import processes


def read_while_a_thread_ends(read, at_collection):
    """As JAX's own callback can, this one lets another thread run during a collection."""
    arrived, leave, collections = threading.Event(), threading.Event(), itertools.count()

    def descend(depth):
        if depth:
            return descend(depth - 1)
        arrived.set()
        return leave.wait()

    def on_collection(phase, _):
        is_ours = phase == "start" and threading.current_thread() is threading.main_thread()
        if is_ours and next(collections) == at_collection:
            leave.set()
            thread.join(0.1)  # It cannot end while `threading.enumerate` has the lock.

    thread, usual = threading.Thread(target=descend, args=(500,)), gc.get_threshold()
    thread.start()
    arrived.wait()
    gc.set_threshold(1)
    gc.callbacks.append(on_collection)
    read(thread.ident)
    gc.callbacks.remove(on_collection)
    gc.set_threshold(*usual)
    was_inside = leave.is_set()
    leave.set()
    thread.join()
    return was_inside


def read_in_every_way(folder):
    faulthandler.enable()
    faulthandler.dump_traceback_later(60, exit=True)
    with fp.Run(output_dir=folder) as run:
        target = Target(run, Collector(run.now))
        burst, cost = Burst(target), CallbackCost()
        burst.stop()

    def sample(thread):
        target.thread = thread
        burst._look()

    readers = [stacks.place, stacks.all_stacks, sample, lambda thread: cost.look()]
    moments = [*range(20), 50, 100]
    return [sum(read_while_a_thread_ends(read, at) for at in moments) for read in readers]


def test_a_thread_may_end_during_a_collection_while_its_stack_is_read(tmp_path):
    [interrupted_reads] = processes.run(read_in_every_way, tmp_path)
    assert all(interrupted_reads)


def test_a_stack_is_read_from_the_inside_out():
    def inner():
        top = frames.top_frames()[threading.get_ident()]
        return [each.f_code for each in frames.outwards(top)]

    stack = inner()
    assert stack[stack.index(inner.__code__) + 1] is sys._getframe().f_code


@pytest.mark.parametrize("is_on", [True, False])
def test_the_collector_is_left_as_it_was_even_by_a_read_that_fails(is_on):
    try:
        gc.enable() if is_on else gc.disable()
        assert frames.top_frames() and gc.isenabled() == is_on
        with pytest.raises(AttributeError):
            frames.locals_of("no frame")
        assert gc.isenabled() == is_on
    finally:
        gc.enable()
