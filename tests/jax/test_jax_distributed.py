"""Fails when the coordination service moves, or tells of a preemption in another way."""

import os
import signal
import time

import jax

from flax_profiling._jax import distributed
from support import processes


def exchange_and_preempt():
    client, index = distributed.coordination_client(), jax.process_index()
    client.key_value_set(f"canary/{index}", str(index))
    before = distributed.preemption_is_noticed()
    client.wait_at_barrier("canary", 60_000)
    other = client.key_value_try_get(f"canary/{1 - index}")
    assert client.blocking_key_value_get("canary/0", 60_000) == "0"
    assert sorted(client.key_value_dir_get("canary/")) == [("canary/0", "0"), ("canary/1", "1")]
    client.key_value_delete("absent/")
    if index == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    deadline = time.monotonic() + 60
    while not distributed.preemption_is_noticed() and time.monotonic() < deadline:
        time.sleep(0.01)
    return other, before, distributed.preemption_is_noticed()


def test_processes_share_values_and_hear_of_a_preemption():
    assert processes.run(exchange_and_preempt, count=2) == [["1", False, True], ["0", False, True]]


def test_a_lone_process_has_no_service():
    assert distributed.coordination_client() is None
    assert not distributed.preemption_is_noticed()
