"""The example's managed-run commands, as MaxText's users type them."""

import os
import subprocess
import sys

import train
from pyconfig import BASE_YML
from support import google_cloud, processes
from support.helpers import findings, summary
from test_mldiagnostics_captures import CAPTURE, console_folder, files_in, registered

pytest_plugins = ["support.gcs", "support.google_cloud"]

COMMAND = (
    "run_name=demo model_name=gpt3-52k base_output_directory={bucket}/ dataset_type=synthetic "
    "steps=22 profiler=xplane managed_profiler=True log_period=5"
)


def assert_demo_arrived(cloud, bucket, group, count):
    run = cloud.run("demo")
    assert (len(cloud.runs), run["runSet"], run["runPhase"]) == (1, group, "COMPLETED")
    assert cloud.config("demo")["model_name"] == "gpt3-52k"
    learning = ("loss", "learning_rate", "gradient_norm", "total_weights")
    for metric in (*learning, "step_time", "throughput", "tflops"):
        assert [step for step, _ in cloud.series("demo", metric)] == list(range(1, 23)), metric
    assert registered(cloud, "demo") == {CAPTURE: {"host-1": "SUCCEEDED"}}
    files = [f"demo-{index}.xplane.pb" for index in range(count)]
    assert files_in(bucket, console_folder(cloud, bucket, "demo")) == files
    (capture,) = summary(f"{bucket.url}/demo")["captures"]
    assert sorted(path.rpartition("/")[2] for path in capture["files"]) == files
    assert not findings(f"{bucket.url}/demo", "delivery_failed")
    assert b"s3cret" not in cloud.sent_bytes()


def test_with_a_group(cloud, bucket):
    arguments = [*COMMAND.format(bucket=bucket.url).split(), "managed_profiler_run_group=group"]
    assert train.main([str(BASE_YML), *arguments]) == 0
    assert_demo_arrived(cloud, bucket, "group", 1)


def test_without_a_group_on_two_processes_of_one_host(cloud, bucket, tmp_path):
    command = [sys.executable, google_cloud.__file__, train.__file__, str(BASE_YML)]
    command += COMMAND.format(bucket=bucket.url).split()
    command += ["upload_all_profiler_results=True", "num_processes=2", "max_target_length=16"]
    command += [f"coordinator_address=127.0.0.1:{processes.free_port()}"]
    # Synthetic data reads no path, but the config carries it.
    command += ["dataset_path=https://me:s3cret@example.com/data"]
    env = os.environ | cloud.env | {"HF_TOKEN": "env-s3cret-0123"}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    log = tmp_path / "output"
    with log.open("ab") as output:
        children = [
            subprocess.Popen([*command, f"process_id={i}"], env=env, stdout=output, stderr=output)
            for i in range(2)
        ]
    try:
        assert [child.wait(240) for child in children] == [0, 0], log.read_text()
    finally:
        for child in children:
            child.kill()
            child.wait()
    assert_demo_arrived(cloud, bucket, "demo", 2)
    assert log.read_text().count("One profiler serves both") == 1
    assert "Traceback" not in log.read_text()
