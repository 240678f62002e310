import gzip
import itertools

import jax
import numpy as np
import pytest

import steps
from input_pipeline import Dataset, load_corpus
from model import Transformer, flops_per_token
from pyconfig import load_config
from settings import ConfigError


def dataset(*overrides):
    config = load_config(["max_target_length=16", *overrides])
    return Dataset(config, steps.batch_sharding(steps.create_mesh(config)))


@pytest.mark.parametrize("dataset_type", ["text", "synthetic"])
def test_resumed_data_continues_where_it_stopped(dataset_type):
    unbroken = list(itertools.islice(dataset(f"dataset_type={dataset_type}").batches(0), 5))
    resumed = list(itertools.islice(dataset(f"dataset_type={dataset_type}").batches(3), 2))
    np.testing.assert_array_equal(resumed, unbroken[3:])
    assert not np.array_equal(unbroken[0], unbroken[1])


def test_eval_data_is_held_out(tmp_path):
    (tmp_path / "text").write_text("a" * 950 + "b" * 50)
    data = dataset(f"dataset_path={tmp_path}")
    assert np.unique(list(itertools.islice(data.batches(0), 100))).tolist() == [ord("a")]
    assert np.unique(list(data.eval_batches())).tolist() == [ord("b")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_folder_of_text_reads_the_same_whichever_editor_saved_it(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("café\r\nthé".encode(encoding))
    (tmp_path / "b.txt").write_text("end")
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    assert load_corpus(load_config([f"dataset_path={tmp_path}"])) == "café\nthé\nend".encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "is not a local file or folder"),
        (b"short", "has 5 bytes and needs 34"),
        (gzip.compress(b"text" * 99, mtime=0), "is not plain text; unpack it"),
        (("text" * 99).encode("utf-16"), "save it as UTF-8"),
    ],
    ids=["missing", "short", "compressed", "utf-16"],
)
def test_unusable_data_is_refused(tmp_path, content, message):
    if content:
        (tmp_path / "data").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        dataset(f"dataset_path={tmp_path / 'data'}")


@pytest.mark.parametrize(
    ("name", "weights"), [("gpt3-52k", 52e3), ("gpt3-1m", 1e6), ("gpt3-85m", 85e6)]
)
def test_presets_have_the_size_in_their_name(name, weights):
    model = Transformer(load_config([f"model_name={name}"]))
    shapes = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 1), np.int32))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == pytest.approx(weights, rel=0.02)


def test_the_model_cannot_see_the_future():
    model = Transformer(load_config(["base_num_decoder_layers=1"]))
    tokens = np.array([[1, 2, 3, 4], [1, 2, 9, 4]])
    logits, _ = jax.jit(model.init_with_output)(jax.random.key(0), tokens)
    np.testing.assert_allclose(logits[0, :2], logits[1, :2], atol=1e-5)
    assert not np.allclose(logits[0, 3], logits[1, 3], atol=1e-3)


def test_flops_are_six_per_matrix_weight_plus_attention():
    config = load_config(["max_target_length=100"])
    matrix_weights = 52_464 - 5 * 48  # All but the five norms.
    assert flops_per_token(config) == 6 * matrix_weights + 6 * 2 * 100 * 48
