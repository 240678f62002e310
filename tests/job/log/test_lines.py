"""Whichever encoder writes a line, it is strict JSON in ASCII and reads back exactly."""

import json
import math

import numpy as np
import pytest

from flax_profiling._job.log.lines import Row, line_of, metric_lines
from flax_profiling._job.log.reader import parse_block


def parsed(line):
    record = json.loads(line.decode("ascii"), parse_constant=pytest.fail)
    assert line.count(b"\n") == 1 and parse_block(line[:-1]) == [record]
    return record


@pytest.mark.parametrize("key", ["loss", "null", 'a"n', "größe\u2028", "\udcff", "two\nlines"])
@pytest.mark.parametrize(
    ("value", "stored"),
    [
        (float(np.float32(0.1)), 0.10000000149011612),
        (5e-324, 5e-324),
        (np.float64(1e300), 1e300),
        (math.nan, "NaN"),
        (-math.inf, "-Infinity"),
    ],
)
def test_a_metric_reads_back_exactly(key, value, stored):
    line = metric_lines([Row(1, 10.5, {key: value}), Row(2, 11.5, {key: 2.0})])
    record = parsed(line)
    assert (record["keys"], record["values"]) == ([key], [[stored], [2.0]])


@pytest.mark.parametrize(("step", "time"), [(3, 1.5), (2**70, 1.5), (3, np.float64(1.5))])
def test_any_step_is_written(step, time):
    event = {"type": "step", "step": step, "time": time, "before_us": [4, 3, 2, 1]}
    assert parsed(line_of(event)) == event
