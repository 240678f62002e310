"""How an attempt differs from the one before it."""

import itertools
import time

import jax.numpy as jnp
import pytest

import flax_profiling as fp
from flax_profiling._diagnosis.probes.restart import changes
from flax_profiling._diagnosis.rules.restart import Restart
from support.facts import Facts
from support.helpers import findings, tiny_step


def attempt(tmp_path, start, stop, config=None, batches=None):
    trainer = fp.Trainer(
        tiny_step, name="job", output_dir=tmp_path, config=config, callbacks=[fp.HealthCallback()]
    )
    batches = batches or itertools.repeat(0)
    return trainer.fit(jnp.float32(start), batches, start_step=start, max_steps=stop)


def test_a_changed_config_is_named_and_more_steps_are_no_change(tmp_path):
    config = {"optimizer": {"lr": 0.1, "betas": (0.9, 0.99)}, "api_key": "hunter2hunter2"}
    attempt(tmp_path, 0, 2, {**config, "steps": 2})
    assert not findings(attempt(tmp_path, 2, 4, {**config, "steps": 4}), "config_changed")

    config = {"optimizer": {"lr": 0.001, "betas": (0.9, 0.99)}, "api_key": "other-secret-key"}
    # An attempt that never trained must not hide the change from the next.
    attempt(tmp_path, 4, 4, {**config, "steps": 4})
    [finding] = findings(attempt(tmp_path, 4, 6, {**config, "steps": 6}), "config_changed")
    assert finding["message"] == "Since attempt 2, this changed: optimizer.lr from 0.1 to 0.001."
    assert (finding["attempt"], finding["step"]) == (4, 5)


def test_versions_flags_and_devices_count_but_addresses_and_order_do_not():
    def manifest(jax, flags, devices, address):
        return {
            "config": {"schedule": f"<function cosine at {address}>"},
            "versions": {"jax": jax},
            "flags": {"XLA_FLAGS": flags},
            "devices": {"count": devices, "kind": "TPU v4"},
        }

    old = manifest("0.10.2", "--a=1 --b=2 --c", 8, "0x7f01")
    changed = changes(old, manifest("0.12.1", "--a=1 --b=3", 4, "0x7f01"))
    assert changes(old, manifest("0.10.2", "--c --b=2 --a=1", 8, "0x7f99")) == []
    assert ["{name} from {old} to {new}".format(**each) for each in changed] == [
        "the version of jax from 0.10.2 to 0.12.1",
        "--b in XLA_FLAGS from 2 to 3",
        "--c in XLA_FLAGS from set to unset",
        "the devices from 8 of TPU v4 to 4 of TPU v4",
    ]


def test_a_loader_that_skips_and_then_is_slower(tmp_path):
    def batches(done):
        for _ in range(done):
            time.sleep(0.06)
        while True:
            time.sleep(0.08 if done else 0)
            yield 0

    attempt(tmp_path, 0, 40, batches=batches)
    result = attempt(tmp_path, 40, 60, batches=batches)
    [resume] = findings(result, "slow_resume")
    assert resume["where"] == f"test_restart_findings.py:{batches.__code__.co_firstlineno + 2}"
    assert resume["seconds"] >= 2.4
    [slower] = findings(result, "slower_after_restart")
    assert slower["seconds"] >= 0.07 and slower["expected_speedup"] > 2


def restarted(start=500, interval=0.1, first_wait=0):
    earlier = {"interval": interval, "first_wait": first_wait, "changes": [], "change_count": 0}
    return Facts([Restart], noise=0, start=start).stored("earlier_attempt", attempt=1, **earlier)


def test_a_first_batch_is_slow_only_beyond_what_it_always_took():
    [finding] = restarted(first_wait=20).steps(1, data=90).end()
    assert (finding.kind, finding.cost) == ("slow_resume", pytest.approx(70))
    assert not restarted(first_wait=20).steps(1, data=25).end()
    assert not restarted(first_wait=20).span("eval", 70).steps(1, data=20).end()
    assert not restarted(start=0, first_wait=20).steps(1, data=90).end()


def test_a_slower_pace_must_last():
    stalling = restarted().steps(1)
    for _ in range(10):
        stalling.steps(4).steps(1, 0.6)
    assert [finding.speedup for finding in stalling.end()] == [pytest.approx(2)]
    assert not restarted().steps(21, 0.5).steps(30).end()
    assert not restarted().steps(51, 0.11).end()


@pytest.mark.parametrize(
    ("before", "now", "is_found"),
    [(2, 4, True), (2, 2.8, False), (0.4, 1.2, False), (12, 16, True)],
)
def test_short_steps_must_slow_down_by_more(before, now, is_found):
    assert bool(restarted(interval=before / 1000).steps(1000, now / 1000).end()) == is_found
