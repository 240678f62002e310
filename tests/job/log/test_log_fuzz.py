"""Whatever happens to a log, its job still opens.

`FLAX_PROFILING_FUZZ_EXAMPLES=20000` makes a long run with a new seed.
"""

import json
import math
import os
import random
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import flax_profiling as fp
from flax_profiling._job.log.layout import FORMAT
from flax_profiling._storage.pieces import piece_name
from support.helpers import At, fit

CURRENT = f'"{FORMAT}"'.encode()
EXAMPLES = int(os.environ.get("FLAX_PROFILING_FUZZ_EXAMPLES", "0"))
fuzz = settings(
    max_examples=EXAMPLES or 60,
    derandomize=not EXAMPLES,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

EXTREMES = [10**400, -(10**400), 2**63, 1e308, -1e308, math.inf, math.nan, "\ud800", "NaN", -1, 0]
WORDS = ["step", "start", "span_begin", "span_end", "attempt_end", "finding", "capture", "finished"]
values = st.sampled_from(EXTREMES + WORDS) | st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=5,
)


class Files(dict):
    def _repr_pretty_(self, printer, cycle):
        printer.text("...")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A real job of two attempts, with a rollback, spans, a capture and a finding."""

    def busy(run):
        with run.span("eval"):
            run.log({"eval/loss": math.nan, "text": "no scalar"})

    folder = tmp_path_factory.mktemp("fuzz")
    fit(folder, fp.ProfileCallback(num_steps=1), At(3, busy), max_steps=5)
    fit(folder, At(4, busy), start_step=3, max_steps=6)
    return Files({file.name: file.read_bytes() for file in (folder / "job/job-0").iterdir()})


def read(files):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job-0").mkdir()
        for name, data in files.items():
            Path(folder, "job-0", name).write_bytes(data)
        job = fp.load_job(folder)
        text = json.dumps(job.summary(), allow_nan=False)
        return json.loads(text.replace(folder, "")), job.metrics()


def check(files):
    try:
        summary, metrics = read(files)
    except ValueError as error:
        if "Upgrade flax_profiling" in str(error):
            return
        raise
    goodput = summary["goodput"]
    assert min(goodput["seconds"].values()) >= 0 and 0 <= goodput["fraction"] <= 1
    assert sum(goodput["seconds"].values()) == pytest.approx(goodput["wall_seconds"])
    assert isinstance(summary["step"], int) and isinstance(summary["status"], str)
    steps = [row["step"] for row in metrics]
    assert steps == sorted(set(steps))


def records_in(name, data):
    return list(map(json.loads, [data] if name.endswith(".json") else data.splitlines()))


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def pick(data, items):
    # Hypothesis favours the first items, and every record deserves its turn.
    return random.Random(data.draw(st.integers(0, 2**32))).choice(items)


@fuzz
@given(st.data())
def test_bytes_cut_lost_repeated_or_garbled(files, data):
    files = dict(files)
    for _ in range(data.draw(st.integers(1, 4))):
        name = pick(data, sorted(files))
        start, end = (pick(data, range(len(files[name]) + 1)) for _ in range(2))
        garbage = data.draw(st.binary(max_size=20) | st.sampled_from([b"\n", b"[" * 9999, b"]"]))
        rest = files[name][end:] if data.draw(st.booleans()) else b""
        files[name] = files[name][:start] + garbage + rest
    check(files)


@fuzz
@given(st.data())
def test_fields_missing_or_of_the_wrong_type(files, data):
    parsed = {name: records_in(name, content) for name, content in files.items()}
    for _ in range(data.draw(st.integers(1, 6))):
        holder = pick(data, parsed[pick(data, sorted(parsed))])
        key = pick(data, sorted(holder) or ["type"])
        if isinstance(holder.get(key), list) and holder[key] and data.draw(st.booleans()):
            holder[key] = list(holder[key])
            holder[key][pick(data, range(len(holder[key])))] = data.draw(values)
        elif data.draw(st.integers(0, 4)):
            holder[key] = data.draw(values)
        else:
            holder.pop(key, None)
    check({name: lines(records) for name, records in parsed.items()})


@fuzz
@given(st.data())
def test_unknown_fields_and_records_change_no_figure(files, data):
    name = pick(data, sorted(files))
    records = records_in(name, files[name])
    pick(data, records)["from_the_future"] = data.draw(st.integers() | st.text())
    if name.endswith(".jsonl"):
        records.insert(pick(data, range(len(records) + 1)), {"type": "new", "x": data.draw(values)})
    (summary, metrics), expected = read({**files, name: lines(records)}), read(files)
    assert repr(metrics) == repr(expected[1])
    for key in ("status", "step", "goodput", "step_time_seconds", "history"):
        assert summary[key] == expected[0][key]


@fuzz
@given(st.data())
def test_any_pieces_read_as_the_whole(files, data):
    name = pick(data, sorted(files))
    content = files[name]
    cuts = sorted({0, len(content), *(pick(data, range(len(content))) for _ in range(4))})
    cut = {other: whole for other, whole in files.items() if other != name}
    for index, start in enumerate(cuts[:-1]):
        end = pick(data, cuts[index + 1 :])
        cut[piece_name(name, start, end)] = content[start:end]
    assert repr(read(cut)) == repr(read(files))


def test_a_cut_at_any_byte_keeps_each_whole_step(files):
    content = files["events-0002.jsonl"]
    start = content.index(b'{"type":"step"')
    for size in range(start, content.index(b"\n", start) + 3):
        summary, _ = read({**files, "events-0002.jsonl": content[:size]})
        assert summary["step"] == (4 if size >= content.index(b"\n", start) else 3)


@pytest.mark.parametrize("name", ["manifest-0002.json", "events-0001.jsonl"])
@pytest.mark.parametrize("version", ["2.0", "10.1", "9" * 5000], ids=lambda text: text[:4])
def test_a_newer_major_version_is_refused_by_name(files, name, version):
    assert read({**files, name: files[name].replace(CURRENT, b'"1.7"')})[0]["step"] == 6
    with pytest.raises(ValueError, match=f"format {version[:4]}.*Upgrade flax_profiling"):
        read({**files, name: files[name].replace(CURRENT, f'"{version}"'.encode())})
