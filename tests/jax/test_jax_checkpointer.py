"""Fails when Orbax no longer lets us prepare, cancel or commit a save in our own way."""

import os

import numpy as np
import orbax.checkpoint as ocp
from packaging.version import Version

from flax_profiling._jax import checkpointer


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


def test_a_save_in_place_renames_no_folder(tmp_path):
    found = []
    options = ocp.AsyncOptions(
        post_finalization_callback=lambda: found.extend(os.listdir(tmp_path))
    )
    save(tmp_path / "1", list, temporary_path_class=checkpointer.IN_PLACE, async_options=options)
    assert found == ["1"]
    assert (tmp_path / "1/commit_success.txt").exists()
