"""Checkpoints that MaxText or another program wrote, and those written for Pathways."""

import os

import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest

import flax_profiling as fp
from flax_profiling._checkpoint import contents
from support.helpers import fit, summary, warnings_in


def write(folder, step, item, tree):
    """As MaxText saves: zarr3, with its loader's position as a second item."""
    handlers = {item: ocp.PyTreeCheckpointHandler(use_zarr3=True)}
    handlers["iter"] = ocp.JsonCheckpointHandler()
    with ocp.CheckpointManager(folder / "job/checkpoints", item_handlers=handlers) as manager:
        items = {item: ocp.args.PyTreeSave(tree), "iter": ocp.args.JsonSave({"next": 1})}
        manager.save(step, args=ocp.args.Composite(**items))


def train(folder, state, **options):
    def step_fn(state, _):
        return {"w": state["w"] + 1}, {}

    return fit(folder, fp.CheckpointCallback(keep=1), step_fn=step_fn, state=state, **options)


def test_maxtexts_checkpoint_of_step_30_resumes_with_31_steps_done(tmp_path, caplog):
    write(tmp_path, 30, "items", {"w": jnp.float32(31)})
    with pytest.raises(ValueError, match="MaxText's checkpoint .*30 does not fit.*v is only in"):
        train(tmp_path, {"v": jnp.zeros(())}, max_steps=33)
    result = train(tmp_path, {"w": jnp.zeros(())}, max_steps=33)
    assert (result.state["w"], summary(result)["history"][-1]["start_step"]) == (33, 31)
    assert any("is MaxText's" in warning for warning in warnings_in(caplog))
    assert sorted(os.listdir(tmp_path / "job/checkpoints")) == ["30", "33"]


def test_another_programs_checkpoint_is_not_called_damaged(tmp_path):
    write(tmp_path, 5, "params", {"w": jnp.zeros(())})
    with pytest.raises(ValueError, match="Another program wrote.*'iter', 'params'.*start_step"):
        train(tmp_path, {"w": jnp.zeros(())}, max_steps=6)


def test_on_pathways_no_ocdbt_is_written_and_either_kind_resumes(tmp_path, monkeypatch):
    for last, on_pathways in enumerate([False, True, False], 1):
        monkeypatch.setattr(contents, "_on_pathways", lambda on=on_pathways: on)
        assert train(tmp_path, {"w": jnp.zeros(())}, max_steps=last).state["w"] == last
        written = os.listdir(tmp_path / f"job/checkpoints/{last}/default")
        assert ("manifest.ocdbt" in written) != on_pathways
