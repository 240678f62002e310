"""What waits for a disk or a sink is bounded, and each record is delivered or counted."""

import math

from flax_profiling._job.log.backlog import Backlog


def test_the_oldest_batches_make_room_but_never_one_that_is_being_written():
    backlog = Backlog(limit=10)
    backlog.add("first", 6, records=1)
    assert backlog.take(math.inf) == ["first"]
    assert [backlog.add(name, 6, records=3) for name in ("second", "third")] == [0, 3]
    assert (backlog.waiting, backlog.dropped) == (4, 3)
    assert backlog.take(math.inf) == ["first"]
    backlog.done()
    assert backlog.take(math.inf) == ["third"]


def test_a_batch_over_the_limit_is_kept_and_can_be_done_in_parts():
    backlog = Backlog(limit=10)
    assert backlog.add("large", 99, records=2) == 0
    assert backlog.take(1) == ["large"]
    backlog.add("small", 1, records=1)
    backlog.done(1)
    assert (backlog.take(1), backlog.waiting) == (["large"], 2)
    backlog.done(1)
    assert (backlog.take(1), backlog.waiting) == (["small"], 1)
