import importlib.util
import subprocess
import sys

import numpy as np
import pytest

import flax_profiling as fp
from support.helpers import findings, fit, media_and_a_finding, tensorboard_scalars

pytest_plugins = ["support.trackers"]


def test_the_config_is_flat_and_the_writer_stays_open(clu_writers, tmp_path):
    writer = clu_writers.KeepingWriter()
    config = {"optimizer": {"rate": 0.1, "betas": [0.9, 0.99]}, "seed": None}
    callbacks = [fp.MetricsCallback(sinks=[fp.CluSink(writer)])]
    with fp.Run(output_dir=tmp_path, config=config, callbacks=callbacks):
        pass

    assert writer.hparams == {
        "optimizer.rate": 0.1,
        "optimizer.betas": "[0.9, 0.99]",
        "seed": "null",
    }
    assert not writer.closed


def test_a_write_that_fails_once_repeats_no_earlier_step(clu_writers, tmp_path):
    class Flaky(clu_writers.KeepingWriter):
        failed = False

        def write_scalars(self, step, scalars):
            if step == 3 and not self.failed:
                self.failed = True
                raise OSError("busy")
            super().write_scalars(step, scalars)

    class Patient(fp.CluSink):
        _retry_seconds = 60.0

    writer = Flaky()
    result = fit(tmp_path, fp.MetricsCallback(sinks=[Patient(writer)], every=5), max_steps=5)

    assert writer.failed and [step for step, _ in writer.rows] == [1, 2, 3, 4, 5]
    assert not findings(result, "delivery_failed")


def test_what_is_not_a_writer_is_refused():
    with pytest.raises(TypeError, match="must be a CLU MetricWriter.*create_default_writer"):
        fp.CluSink("/tmp/logs")


@pytest.mark.skipif(
    importlib.util.find_spec("tensorflow") is None, reason="CLU's SummaryWriter needs TensorFlow"
)
def test_clus_default_writer_makes_tensorboard_files(tmp_path):
    program = """
import sys
from clu import metric_writers
import flax_profiling as fp

sink = fp.CluSink(metric_writers.create_default_writer("logs"))
config = {"optimizer": {"betas": [0.9, 0.99]}, "seed": None, "remat": True}
with fp.Run(config=config, callbacks=[fp.MetricsCallback(sinks=[sink])]) as run:
    for loss in run.batches([0.5, 0.25]):
        with run.step() as step:
            step.report({"loss": loss})
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, timeout=240)

    assert tensorboard_scalars(tmp_path / "logs")["loss"] == [(1, 0.5), (2, 0.25)]


def test_media_and_findings_go_through_the_writers_own_methods(clu_writers, tmp_path):
    shown = {}

    class Showing(clu_writers.KeepingWriter):
        def write_texts(self, step, texts):
            shown.update({key: (step, text) for key, text in texts.items()})

        def write_images(self, step, images):
            shown.update({key: (step, image.tolist()) for key, image in images.items()})

        def write_histograms(self, step, arrays, num_buckets=None):
            super().write_histograms(step, arrays, num_buckets)
            for key, array in arrays.items():
                counts, edges = np.histogram(array, num_buckets[key])
                shown[key] = step, counts.tolist(), edges[-1]

    sink = fp.CluSink(clu_writers.AsyncWriter(Showing()))
    fit(tmp_path, fp.MetricsCallback(sinks=[sink]), media_and_a_finding(), max_steps=3)
    assert shown == {
        "findings/odd": (2, "It is odd. Look."),
        "a/sample": (2, "<b>"),
        "a/map": (2, [[[[10], [20]]]]),
        "a/w": (2, [2] * 64, 127),
    }
