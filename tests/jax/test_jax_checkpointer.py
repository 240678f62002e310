"""Fails when Orbax no longer lets us prepare, cancel or commit a save in our own way."""

import os

import numpy as np
import orbax.checkpoint as ocp
from packaging.version import Version

from flax_profiling._jax import checkpointer
from flax_profiling._job.log.checkpoints import COMMITTED, METADATA, UNFINISHED


def save(path, prepare, **options):
    with checkpointer.Checkpointer(ocp.PyTreeCheckpointHandler(), prepare, **options) as saver:
        saver.save(path, {"weights": np.ones(2)})


def test_a_new_release_has_what_we_look_for():
    release = Version(ocp.__version__)
    assert checkpointer.CAN_CANCEL or release < Version("0.12.4")
    assert checkpointer.PREPARES_IN_BACKGROUND or release < Version("0.12.13")


def test_orbax_has_us_prepare_the_destination_before_it_writes(tmp_path):
    found = []
    save(tmp_path / "1", lambda: found.append(os.listdir(tmp_path)))
    assert found == [[]] * checkpointer.PREPARES_IN_BACKGROUND
    assert os.listdir(tmp_path) == ["1"]


def names_before_the_commit(folder, **options):
    found = []
    hooks = ocp.AsyncOptions(post_finalization_callback=lambda: found.extend(os.listdir(folder)))
    save(folder / "1", list, async_options=hooks, **options)
    return found


def test_a_save_in_place_renames_no_folder(tmp_path):
    assert names_before_the_commit(tmp_path, temporary_path_class=checkpointer.IN_PLACE) == ["1"]
    assert (tmp_path / "1" / COMMITTED).exists()


def test_a_checkpoint_has_the_names_that_readers_look_for(tmp_path):
    assert names_before_the_commit(tmp_path) == [f"1{UNFINISHED}"]
    assert (tmp_path / "1" / METADATA).exists()
