"""GPU and TPU traces: real ones against xprof's figures, and built ones for the other shapes."""

import json

import pytest

from flax_profiling._profile.trace import TraceError, summarize_trace
from support.paths import SHARED
from support.trace_builder import Space, module_times, op_times, split

SHARED_TRACES = SHARED / "traces"
COMM = "Stream #9(Compute)"


@pytest.mark.skipif(not SHARED_TRACES.is_dir(), reason="../shared/traces is absent")
@pytest.mark.parametrize(
    ("name", "platform", "devices"),
    [
        ("tpu_v6e", "tpu", 4),
        ("mi300_gemm", "gpu", 1),
        ("mi300_conv", "gpu", 8),
        ("mi300_elementwise", "gpu", 1),
    ],
)
def test_top_ten_ops_match_xprof(name, platform, devices):
    expected = json.loads((SHARED_TRACES / "top_ops.json").read_text())[f"{name}.xplane.pb"]
    summary = summarize_trace([SHARED_TRACES / f"{name}.xplane.pb"])
    top = [{key: op[key] for key in expected[0]} for op in summary["ops"][:10]]
    assert top == [op | {"total_us": pytest.approx(op["total_us"], rel=0.01)} for op in expected]
    assert (summary["platform"], summary["devices"]) == (platform, devices)
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary


def test_kernels_without_hlo_names_are_the_ops(tmp_path):
    space = Space()
    gpu = space.gpu()
    gpu.kernel("ampere_sgemm_128x64_nn", 0, 30)
    gpu.kernel("ampere_sgemm_128x64_nn", 30, 30)
    gpu.kernel("void softmax<float>(float*)", 70, 10, tf_op="XlaModule:")
    gpu.kernel("ncclDevKernel_AllReduce_Sum_f32_RING_LL", 80, 20, stream=COMM)
    gpu.add("Stream #8(MemcpyH2D)", "MemcpyH2D", 100, 5, memcpy_details="size:4")
    gpu.add("Stream #8(MemcpyH2D)", "Memset 0", 105, 1, Memset_details="num_bytes:4")
    summary = space.summary(tmp_path)
    assert summary["ops"][0] == {
        "name": "ampere_sgemm_128x64_nn",
        "program": "",
        "total_us": 60,
        "count": 2,
        "category": "compute",
    }
    assert [op["total_us"] for op in summary["ops"]] == [60, 20, 10, 5, 1]
    assert summary["split_us"] == split(compute=70, collectives=20, copies=6, idle=10)
    assert summary["modules"] == []


def test_only_the_streams_count(tmp_path):
    space = Space()
    gpu = space.gpu()
    gpu.kernel("gemm", 10, 10, hlo_op="dot.1", program_id=3)
    gpu.add("XLA Ops", "dot.1", 10, 10, line_id=0xDEADBEEF + 5, hlo_op="dot.1", program_id=3)
    gpu.kernel("gemm", 10, 10, stream="Stream #7 launches", line_id=0xDEADBEEF + 1 - 2**32)
    for line in ("Steps", "XLA Modules", "Framework Name Scope", "CUPTI overhead", "_counters_"):
        gpu.add(line, "other", 0, 100)
    gpu.add("Stream #7(Compute)", "MemoryAlloc", 50, 5, memalloc_details="kind:device")
    space.gpu(1)
    space.plane("/host:CPU").add("Host Threads/1", "cuLaunchKernel", 0, 9, hlo_op="dot.1")
    summary = space.summary(tmp_path)
    assert op_times(summary) == {"dot.1": 10}
    assert (summary["split_us"], summary["devices"]) == (split(compute=10), 1)


def test_an_op_of_several_kernels_counts_once_a_run(tmp_path):
    space = Space()
    op = {"hlo_op": "while.2::custom-call.1", "program_id": 5}
    for start in (0, 20):
        space.gpu().add("Stream #7(Compute)", "Memset 0", start, 1, Memset_details="", **op)
        space.gpu().kernel("sm90_gemm", start + 1, 9, **op)
    summary = space.summary(tmp_path)
    assert summary["ops"] == [
        {"name": "custom-call.1", "program": "5", "total_us": 20, "count": 2, "category": "compute"}
    ]
    assert summary["split_us"] == split(compute=18, copies=2, idle=10)


def test_communication_counts_in_the_split_only_where_compute_does_not_hide_it(tmp_path):
    space = Space()
    space.gpu().kernel("gemm", 0, 50, origin=1000, hlo_op="dot", program_id=1)
    space.gpu().kernel("rcclGenericKernel", 0, 40, stream=COMM, origin=1030, hlo_op="psum.3")
    space.gpu().add("Stream #3", "MemcpyP2P", 1060, 20, hlo_op="collective-permute-start.1")
    space.gpu().add("Stream #4", "MemcpyD2H", 1075, 15, memcpy_details="size:4")
    summary = space.summary(tmp_path)
    assert summary["split_us"] == split(compute=50, collectives=30, copies=10)
    assert op_times(summary) == {"dot": 50, "psum.3": 40, "collective-permute-start.1": 20}


def test_a_large_kernel_outside_any_program_is_listed_beside_hlo_ops(tmp_path):
    space = Space()
    space.gpu().kernel("gemm", 0, 500, hlo_op="dot", program_id=1)
    space.gpu().kernel("torch_resize", 500, 499)
    space.gpu().kernel("tiny", 999, 1)
    summary = space.summary(tmp_path)
    assert op_times(summary) == {"dot": 500, "torch_resize": 499}
    assert summary["split_us"] == split(compute=1000)


@pytest.mark.parametrize("graph", [{"hlo_op": "command_buffer_2"}, {}])
def test_kernels_of_a_cuda_graph_are_traced_back_to_their_instructions(tmp_path, graph):
    space = Space()
    space.program("jit_step", 7, ("loop_add_fusion.1", "fusion", "jit(step)/jvp(Net)/norm/add"))
    stats = {"program_id": 7, "cuda_graph_id": 2, **graph}
    space.gpu().kernel("loop_add_fusion_1", 0, 10, **stats)
    space.gpu().kernel("nvjet_hsh_128x256", 10, 30, **stats)
    summary = space.summary(tmp_path)
    assert op_times(summary) == {"nvjet_hsh_128x256": 30, "loop_add_fusion.1": 10}
    assert module_times(summary) == {"Net/norm": (10, 0)}
    [note] = summary["notes"]
    assert note.startswith("100% of the ops' time ran in CUDA graphs")


def test_a_graph_that_is_an_instruction_keeps_its_name_as_in_xprof(tmp_path):
    space = Space()
    fusion = ("fusion.1", "fusion", "jit(step)/jvp(Net)/norm/add")
    space.program("jit_step", 7, ("command_buffer", "call", "", fusion))
    space.gpu().kernel("fusion_1", 0, 10, hlo_op="command_buffer", program_id=7)
    space.gpu().kernel("gemm", 10, 30, hlo_op="command_buffer", program_id=7)
    summary = space.summary(tmp_path)
    assert op_times(summary) == {"command_buffer": 40}
    assert module_times(summary) == {"Net/norm": (10, 0)}
    [note] = summary["notes"]
    assert note.startswith("100% of the ops' time ran in CUDA graphs")


def test_a_graph_traced_whole_does_not_count_its_kernels_twice(tmp_path):
    space = Space()
    space.gpu().add("Stream #7(CudaGraph)", "CudaGraphExec:2", 0, 50, cuda_graph_exec_id=2)
    space.gpu().kernel("gemm", 5, 40)
    assert op_times(space.summary(tmp_path)) == {"gemm": 40, "CudaGraphExec:2": 10}


def test_modules_come_from_the_hlo_or_else_from_the_events(tmp_path):
    space = Space()
    backward = "jit(step)/transpose(jvp(Net))"
    matmul = ("dot.9", "dot", f"{backward}/mlp/dot_general")
    inner = [(f"m.{i}", "multiply", f"jit(step)/jvp(Net)/{s}/mul") for i, s in enumerate("abb")]
    space.program(
        "jit_step",
        7,
        ("gemm_fusion", "fusion", "jit(step)/optimizer/add", matmul),
        ("fusion.2", "fusion", "", *inner),
        ("async.1", "async-start", "", ("rs", "reduce-scatter", "")),
    )
    space.gpu().kernel("k1", 0, 30, hlo_op="gemm_fusion", hlo_module="jit_step")
    space.gpu().kernel("k2", 30, 20, hlo_op="fusion.2", program_id="7")
    space.gpu().kernel("k3", 50, 10, hlo_op="f", program_id=8, name=f"{backward}/Dense_0")
    space.gpu().kernel("k4", 60, 5, hlo_op="async.1", program_id=7)
    summary = space.summary(tmp_path)
    assert module_times(summary) == {"Net/mlp": (0, 30), "Net/b": (20, 0), "Net/Dense_0": (0, 10)}
    assert (summary["ops"][0]["program"], summary["ops"][0]["module"]) == ("7", "Net/mlp")
    assert [op.get("program_name") for op in summary["ops"][1:3]] == ["jit_step", None]
    assert summary["split_us"] == split(compute=60, collectives=5)


def test_hosts_add_up_and_the_list_is_capped(tmp_path):
    paths = []
    for host in range(2):
        space = Space()
        for index in range(60):
            space.gpu().kernel(f"kernel{index}", 100 * index, index + 1)
        space.plane("/host:CPU").add("python", "train", 0, 9, step_num=4 + host)
        paths.append(space.write(tmp_path / f"run-{host}.xplane.pb"))
    summary = summarize_trace([*paths, paths[0]])
    assert [op["total_us"] for op in summary["ops"]] == list(range(120, 20, -2))
    assert (summary["devices"], summary["steps"], summary["ops"][0]["count"]) == (2, [4, 5], 2)


def test_tpu_ops_nest_and_use_the_device_clock(tmp_path):
    space = Space()
    tpu = space.plane("/device:TPU:0")

    def add(name, category, tf_op, start, duration):
        expression = f"%{name} = f32[] op()"
        tpu.describe(expression, hlo_category=category, tf_op=tf_op, program_id=-1)
        clock = {"device_offset_ps": start * 10**6, "device_duration_ps": duration * 10**6}
        tpu.add("XLA Ops", expression, start + 3, duration + 1, **clock)

    add("while.1", "while", "jit(f)/jvp(Net)/while:", 0, 100)
    add("while.2", "while", "", 0, 60)
    add("fusion.1", "convolution fusion", "jit(f)/jvp(Net)/while/body/up/dot_general:", 5, 50)
    add("fusion.2", "all-reduce-scatter fusion", "", 60, 30)
    add("copy-done", "copy-done", "", 110, 10)
    tpu.add("Async XLA Ops", "%copy-start = f32[] copy-start()", 0, 120)
    tpu.add("XLA Modules", "jit_f(1)", 0, 120)
    space.plane("/device:TPU:0 SparseCore 0").add("Sparse Core Ops", "gather", 0, 500)
    summary = space.summary(tmp_path)
    assert op_times(summary) == {
        "fusion.1": 50,
        "fusion.2": 30,
        "copy-done": 10,
        "while.1": 10,
        "while.2": 10,
    }
    assert summary["split_us"] == split(compute=70, collectives=30, copies=10, idle=10)
    assert module_times(summary) == {"Net/up": (50, 0), "Net": (10, 0)}
    assert (summary["ops"][0]["program"], summary["devices"]) == (str(2**64 - 1), 1)


def test_an_accelerator_without_events_is_never_a_silent_success(tmp_path):
    space = Space()
    space.gpu()
    space.message.errors.append(b"CUPTI_ERROR_INSUFFICIENT_PRIVILEGES")
    host = space.plane("/host:CPU")
    host.add("Host Threads/1", "cuLaunchKernel", 0, 9, hlo_op="dot", correlation_id=1)
    with pytest.raises(TraceError, match="no device events.*INSUFFICIENT_PRIVILEGES.*Check that"):
        space.summary(tmp_path)

    working = Space()
    working.gpu().kernel("gemm", 0, 1)
    paths = [working.write(tmp_path / "run-0.pb"), space.write(tmp_path / "run-1.pb")]
    [note] = summarize_trace(paths)["notes"]
    assert "run-1.pb has an accelerator but no device events" in note

    host.add("tf_XLAEigen/1", "dot", 0, 9, hlo_op="dot", device_ordinal=0)
    summary = space.summary(tmp_path)
    assert summary["platform"] == "cpu" and "no device events" in summary["notes"][0]
