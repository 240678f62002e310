"""Job folders stored by every released format still open, whole, and still resume."""

import json
import shutil

import pytest

import flax_profiling as fp
from flax_profiling._job.log.layout import FORMAT
from support import fixture_job
from support.helpers import summary, tensorboard_scalars, traced_steps

STORED = sorted(path.parent for path in fixture_job.FIXTURES.glob("*/*/expected.json"))


@pytest.fixture(params=STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def assert_holds(now, then, where="expected"):
    """A later version may add keys and reword advice, and nothing else."""
    if isinstance(then, dict):
        for key, value in then.items():
            if (where.rpartition(".")[2], key) != ("checkpoint_advice", "message"):
                assert_holds(now[key], value, f"{where}.{key}")
    elif isinstance(then, list):
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f"{where}[{index}]")
    else:
        assert now == (pytest.approx(then, abs=1e-5) if isinstance(then, float) else then), where


def test_the_current_format_has_fixtures():
    assert {path.name for path in STORED if path.parent.name == f"format-{FORMAT}"} == {
        "local",
        "bucket",
    }


def test_it_reads_as_it_did(stored):
    assert_holds(
        fixture_job.read(stored / "job"), json.loads((stored / "expected.json").read_text())
    )
    told = summary(stored / "job")
    assert [attempt["status"] for attempt in told["history"]] == ["lost", "finished"]
    assert (told["step"], told["goodput"]["lost_steps"]) == (8, 2)
    assert list(map(traced_steps, told["captures"][0]["files"])) == [[6, 7], [6, 7]]
    assert [step for step, _ in tensorboard_scalars(stored / "job/job-0")["loss"]] == [*range(1, 9)]


def test_its_totals_are_only_a_cache(stored):
    expected = json.loads((stored / "expected.json").read_text())
    for file in stored.glob("job/*/totals-*"):
        file.unlink()
    found = fixture_job.read(stored / "job")
    for key in expected["summary"].keys() & {"step_time_seconds", "step_interval_seconds"}:
        for name in ("median", "p95"):
            quantile = expected["summary"][key].pop(name)
            assert found["summary"][key][name] == pytest.approx(quantile, rel=0.01)
    assert_holds(found, expected)


def test_it_resumes_from_its_checkpoint(stored):
    result = fixture_job.train(stored, 10)
    assert result.state["weights"].tolist() == [0, 1024, 2048, 3072]
    assert (summary(result)["attempts"], summary(result)["goodput"]["lost_steps"]) == (3, 2)
    losses = [row["loss"] for row in fp.load_job(result.directory).metrics()]
    assert losses == pytest.approx([1 / step for step in range(1, 11)])
