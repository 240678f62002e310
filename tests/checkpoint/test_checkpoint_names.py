"""Whatever a job is called, it resumes exactly or is refused before its first step."""

import os
import random
import string
import sys

import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest

import flax_profiling as fp
from support.helpers import fit, summary

pytest_plugins = ["support.gcs"]

CHARACTERS = string.ascii_letters + string.digits + string.punctuation + " é√日🙂"
# Refused, in a bucket or everywhere. Each gets a name of its own, so that it hides no other.
SUSPECTS = "#?/\\"
PHRASES = ["[2,4]", "[!a]", "**", "%41", "%2F", "{a,b}", "gs:", "::", ".orbax-checkpoint-tmp"]


def train(folder, name, gain, max_steps):
    """The weight at the end, or None if the job was refused before its first step."""
    steps = []

    def step_fn(state, _):
        steps.append(gain)
        return state + gain, {}

    options = {"step_fn": step_fn, "state": jnp.zeros(2), "batches": lambda _: range(9)}
    try:
        result = fit(
            folder, fp.CheckpointCallback(keep=1), name=name, max_steps=max_steps, **options
        )
    except (ValueError, OSError) as error:
        if steps or "output_dir" not in str(error):
            raise
        return None
    assert steps == [gain]
    return float(result.state[0])


def random_names(seed, count):
    pieces = [*(c for c in CHARACTERS if c not in SUSPECTS), *PHRASES]
    random.Random(seed).shuffle(pieces)
    return ["".join(pieces[start::count]) for start in range(count)]


@pytest.mark.parametrize("place", ["local", "bucket"])
def test_every_name_resumes_exactly_or_is_refused(place, tmp_path, request):
    root = request.getfixturevalue("bucket").url if place == "bucket" else tmp_path
    names = random_names(place, 2 if place == "bucket" else 4)
    refused = []
    for name in [*names, *(f"exp {c}1" for c in SUSPECTS)]:
        # The name stands in output_dir too.
        folder = f"{root}/{name}" if name in names else root
        if train(folder, name, 1, 1) is None:
            refused.append(name)
        else:
            assert train(folder, name, 10, 2) == 11, name
    must = {f"exp {c}1" for c in ("#?/\\" if place == "bucket" else "/\\")}
    # Orbax 0.11 gives TensorStore a URL, in which more punctuation has a meaning.
    may = set(names if place == "bucket" and ocp.__version__.startswith("0.11.") else ())
    assert set(refused) - may == must


def test_a_name_that_matches_another_as_a_pattern_leaves_it_alone(bucket):
    train(bucket.url, "ab", 1000, 1)
    theirs = bucket.names("ab/")
    assert [train(bucket.url, "a*", 1, last) for last in (1, 2)] == [1, 2]
    assert bucket.names("ab/") == theirs
    assert {name.split("/")[2] for name in bucket.names("a*/checkpoints/")} == {"2"}


def test_the_rights_on_objects_are_enough_and_a_semicolon_is_no_trouble(bucket):
    """roles/storage.objectUser may not read the bucket itself, as Orbax does when it deletes."""
    bucket.fail(403, kinds=["bucket"])
    assert train(bucket.url, "a;b", 1, 1) == 1
    # The remains of this job's own save of step 2, and of another program's of step 3.
    bucket.put("a;b/checkpoints.json", b'{"attempt": 1, "steps": [1, 2]}')
    for step in (2, 3):
        bucket.put(f"a;b/checkpoints/{step}/default/_METADATA", b"half")
    assert [train(bucket.url, "a;b", 1, last) for last in (2, 3)] == [2, 3]
    job = summary(f"{bucket.url}/a;b")
    assert not job["findings"] and [c["step"] for c in job["checkpoints"]] == [3]


def test_the_trial_leaves_nothing_behind(tmp_path, bucket):
    for folder in (tmp_path, bucket.url):
        with fp.Run(name="job", output_dir=folder, callbacks=[fp.CheckpointCallback()]):
            pass
    assert (os.listdir(tmp_path / "job"), bucket.names("job/checkpoints")) == (["job-0"], [])


def test_a_folder_that_cannot_rename_is_refused_before_step_1(tmp_path, monkeypatch):
    def rename(*_, **__):
        raise OSError(38, "Function not implemented")

    monkeypatch.setattr(os, "rename", rename)
    with pytest.raises(OSError, match="trial checkpoint.*not implemented.*can rename folders"):
        fit(tmp_path, fp.CheckpointCallback(), step_fn=lambda *_: sys.exit("a step ran"))
    assert not (tmp_path / "job/checkpoints").exists()


def test_a_missing_permission_is_refused_before_step_1(bucket):
    bucket.fail(403, match="checkpoints/", kinds=["upload"])
    with pytest.raises(OSError, match="trial checkpoint.*roles/storage.objectUser"):
        fit(bucket.url, fp.CheckpointCallback(), step_fn=lambda *_: sys.exit("a step ran"))
