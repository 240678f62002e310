"""Metrics in the forms that people return them, and on the devices where they leave them."""

import math

import equinox as eqx
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from clu import metrics as clu_metrics
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import flax_profiling as fp
from flax_profiling._run.recording import completion
from support import processes
from support.helpers import ListSink, findings, fit, strict_json_lines, summary, warnings_in

Mean = clu_metrics.Average


def rows_of(directory):
    rows = fp.load_job(directory).metrics()
    return [
        {k: v for k, v in row.items() if not k.startswith(("perf/", "memory/"))} for row in rows
    ]


def stored(folder, *reports, updates=1, callbacks=()):
    """The rows of a run whose calls report these, and its folder."""
    with fp.Run(output_dir=folder, callbacks=callbacks) as run:
        for metrics in run.batches(reports):
            with run.step(updates=updates) as step:
                step.report(metrics)
    return rows_of(run.info.directory), run.info.directory


def test_small_arrays_lists_and_tuples_get_a_key_for_each_element(tmp_path, caplog):
    metrics = {
        "vector": jnp.array([1, 2], jnp.bfloat16),
        "matrix": np.arange(4).reshape(2, 2),
        "column": jnp.array([[True], [False]]),
        "list": [jnp.float32(5), (6, {"x": 7})],
        "most": jnp.arange(64),
    }
    expected = {"vector/0": 1, "vector/1": 2, "column/0": 1, "column/1": 0}
    expected |= {"matrix/0/0": 0, "matrix/0/1": 1, "matrix/1/0": 2, "matrix/1/1": 3}
    expected |= {"list/0": 5, "list/1/0": 6, "list/1/1/x": 7}
    expected |= {f"most/{index}": index for index in range(64)}
    plain = [{"a": jnp.ones(size)} for size in (1, 1, 1, 2)]
    rows, _ = stored(tmp_path, metrics, *plain)
    assert rows[0] == {"step": 1, **expected}
    assert rows[3:] == [{"step": 4, "a": 1}, {"step": 5, "a/0": 1, "a/1": 1}]
    assert warnings_in(caplog) == []


def test_a_mapped_module_gives_its_weights_and_nothing_static(tmp_path, caplog):
    @flax.struct.dataclass
    class Scores:
        loss: jax.Array
        width: int = flax.struct.field(pytree_node=False, default=8)

    mlp = eqx.nn.MLP(2, 1, 4, 1, use_final_bias=False, key=jax.random.key(0))
    layer = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    trees = {"eqx": mlp, "nnx": layer, "state": nnx.state(layer), "own": Scores(jnp.ones(5))}
    sizes = jax.tree.map(lambda leaf: getattr(leaf, "size", leaf), trees)
    [row], _ = stored(tmp_path, sizes)
    assert row == {
        "step": 1,
        "eqx/layers/0/weight": 8,
        "eqx/layers/0/bias": 4,
        "eqx/layers/1/weight": 4,
        "nnx/kernel": 6,
        "nnx/bias": 3,
        "state/kernel": 6,
        "state/bias": 3,
        "own/loss": 5,
    }
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("form", [list, np.array, jnp.array])
@pytest.mark.parametrize("size", [3, 100])
def test_a_nan_in_any_element_stops_the_job_at_its_step(tmp_path, caplog, form, size):
    good, bad = form([1.0] * size), form([1.0] * (size - 1) + [math.nan])
    reports = [{"loss": bad if step == 25 else good} for step in range(1, 41)]
    _, job = stored(tmp_path, *reports, callbacks=[fp.HealthCallback()])
    assert [finding["step"] for finding in findings(job, "nonfinite")] == [25]
    assert summary(job)["history"][0]["stop_reason"] == "nonfinite"
    assert "no metric is called" not in caplog.text
    assert ("Histogram" in caplog.text) == (size > 64 and form is not list)


def test_each_update_of_a_call_has_its_own_row(tmp_path):
    def report(first):
        steps = jnp.arange(first, first + 3.0)
        pairs = jnp.stack([steps, -steps], 1)
        mean = Mean(total=2 * steps, count=jnp.full(3, 2))
        return {"loss": steps, "pair": pairs, "mean": mean, "rate": 0.5, "other": jnp.ones(2)}

    sink = ListSink()
    callbacks = [fp.MetricsCallback(sinks=[sink])]
    rows, job = stored(tmp_path, report(1), report(4), updates=3, callbacks=callbacks)
    last = {"rate": 0.5, "other/0": 1, "other/1": 1}
    assert rows == [
        {"step": n, "loss": n, "pair/0": n, "pair/1": -n, "mean": n, **({} if n % 3 else last)}
        for n in range(1, 7)
    ]
    assert sink.series["loss"] == [(n, n) for n in range(1, 7)]
    events = strict_json_lines(f"{job}/run-0/events-0001.jsonl")
    assert [(e["step"], e["updates"]) for e in events if e["type"] == "step"] == [(3, 3), (6, 3)]


@pytest.mark.parametrize("shape", [(100,), (100, 70)])
def test_a_nan_inside_a_call_is_found_at_its_update(tmp_path, shape):
    good = jnp.ones(shape)
    reports = {"loss": good}, {"loss": good.at[41].set(jnp.nan)}
    _, job = stored(tmp_path, *reports, updates=100, callbacks=[fp.HealthCallback()])
    assert [finding["step"] for finding in findings(job, "nonfinite")] == [142]


def test_a_value_that_raises_costs_only_itself(tmp_path):
    class Broken(dict):
        def items(self):
            raise KeyError("gone")

    rows, job = stored(tmp_path, {"first": 1.0, "broken": Broken(), "last": jnp.float32(2)})
    assert rows == [{"step": 1, "first": 1, "last": 2}]
    assert ["'broken'" in finding["message"] for finding in findings(job, "bad_metric")] == [True]


def test_a_marker_that_fails_costs_no_metric(tmp_path, monkeypatch):
    monkeypatch.setattr(completion, "all_ready", lambda arrays: not arrays)
    monkeypatch.setattr(completion, "flax_profiling_marker", lambda array: 1 / 0)
    result = fit(tmp_path, step_fn=lambda state, _: (state, {"rate": 0.5}), max_steps=20)
    assert rows_of(result.directory) == [{"step": n, "rate": 0.5} for n in range(1, 21)]
    [finding] = findings(result, "internal_error")
    assert "ZeroDivisionError" in finding["message"] and finding["count"] < 20


def test_no_transfer_guard_costs_a_metric_or_the_stop(tmp_path):
    # On a CPU, only an array of under 8 bits is copied to be read, as any is on an accelerator.
    update = jax.jit(lambda n: (n + 1, n.astype(jnp.int4), jnp.log(5 - n)))

    def step_fn(state, batch):
        state, small, loss = update(state)
        return state, {"small": small, "loss": loss, "spread": fp.Histogram(small)}

    state = jnp.float32(0)
    jax.config.update("jax_transfer_guard", "disallow_explicit")
    try:
        result = fit(tmp_path, fp.HealthCallback(), step_fn=step_fn, state=state, max_steps=7)
    finally:
        jax.config.update("jax_transfer_guard", "allow")
    assert [row["small"] for row in rows_of(result.directory)][:6] == list(range(6))
    assert {finding["kind"] for finding in summary(result)["findings"]} == {"nonfinite"}


def test_an_eager_vmap_over_a_scan_is_no_error(tmp_path):
    def model(xs):
        return jax.lax.scan(lambda h, x: (jnp.tanh(h + x), None), jnp.zeros(4), xs)[0] + 1

    with fp.Run(output_dir=tmp_path, callbacks=[fp.HealthCallback()]) as run:
        jax.vmap(model)(jnp.ones((8, 5, 4)))
    assert summary(run.info.directory)["findings"] == []


def test_what_an_end_hook_logs_reaches_the_sinks(tmp_path):
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 300, lambda _, x: jnp.sin(x), x).sum() * 0)

    class Last(fp.Callback):
        def on_run_end(self, run, error):
            run.log({"final": slow(jnp.ones(50_000))})

    sink = ListSink()
    fit(tmp_path, Last(), fp.MetricsCallback(sinks=[sink]), max_steps=1)
    assert sink.series["final"] == [(1, 0)]


def on_two_hosts(folder):
    """Each has two devices."""
    seen = {}

    def note(name, job):
        seen[name] = [rows_of(job), sorted({f["kind"] for f in summary(job)["findings"]})]

    def per_device(x):
        return {"loss": x, "mean": Mean(total=x, count=1), "scan": x + jnp.arange(2.0)}

    outputs = jax.pmap(per_device, devices=jax.local_devices())(jnp.array([1.0, 3.0]))
    note("pmap", stored(folder, outputs, updates=2)[1])

    mesh = jax.make_mesh((4,), ("d",), (AxisType.Explicit,))
    other = NamedSharding(Mesh(jax.devices()[2:], "d"), PartitionSpec())
    elsewhere = jax.device_put(np.float32(1), other)
    loop = jax.jit(lambda w: jax.lax.fori_loop(0, 30, lambda _, w: jnp.sin(w), w), donate_argnums=0)

    def ones(*shape):
        return jax.jit(lambda: jnp.ones(shape, out_sharding=PartitionSpec("d")))()

    with jax.set_mesh(mesh):
        step_fn = lambda w, _: (loop(w), {"rate": 0.5})  # noqa: E731
        result = fit(folder, name="mesh", step_fn=step_fn, state=ones(256, 256), max_steps=12)
        note("mesh", result.directory)
        large = ones(4, 100)
        metrics = {"loss": large.sum(), "each": ones(4), "rows": ones(8), "large": large / 0}
        metrics |= {"elsewhere": elsewhere, "spread": fp.Histogram(large)}
        job = stored(folder, metrics, metrics, metrics)[1]
    note("parts", job)
    seen["about"] = sorted({f["message"].split("'")[1] for f in findings(job, "bad_metric")})
    return seen


def test_pmap_a_mesh_and_other_hosts_devices(tmp_path):
    seen, _ = processes.run(on_two_hosts, tmp_path, count=2, devices=2)
    assert seen["pmap"] == [
        [{"step": 1, "scan": 2}, {"step": 2, "scan": 3, "loss": 2, "mean": 2}],
        [],
    ]
    assert seen["mesh"] == [[{"step": n, "rate": 0.5} for n in range(1, 13)], []]
    part = {"loss": 400, "each": 1, "large": math.inf, **{f"rows/{n}": 1 for n in range(4)}}
    assert seen["parts"] == [[{"step": n, **part} for n in (1, 2, 3)], ["bad_metric"]]
    assert seen["about"] == ["each", "elsewhere", "large", "rows", "spread"]
