"""The deadlines, on a clock that the test sets. test_watchdog.py has real processes that hang."""

import re
from dataclasses import replace

import pytest

from seetune.distributed.heartbeats import Beat
from seetune.distributed.stall_detector import StallDetector

TIMEOUT = 300
STILL = Beat("host", 0, 0, position=5, phase="training", slow=False, step=2, rows="row 4", stack="", waiting=False)


def healthy(now):
    return replace(STILL, pulse=now, progress=now)


def stuck(**fields):
    return lambda now: replace(STILL, pulse=now, **fields)


def silent(**fields):
    return lambda _: replace(STILL, **fields)


def first_alarm(*ranks, timeout=TIMEOUT):
    """Its second, and its message. Each rank is a function from the time to its beat, or None if it is absent."""
    detector = StallDetector(len(ranks), timeout)
    for now in range(20 * TIMEOUT):
        detector.hear({rank: beat_at(now) for rank, beat_at in enumerate(ranks) if beat_at}, now)
        if failure := detector.failure(now):
            return now, failure.message
    return None, ""


def blamed(message):
    return [int(rank) for rank in re.findall(r"^rank (\d+) on", message, re.MULTILINE)]


def test_one_rank_that_progresses_is_enough():
    assert first_alarm(healthy, stuck(waiting=True)) == (None, "")


@pytest.mark.parametrize(("slow", "second"), [(False, 301), (True, 311)])
def test_a_silent_rank_is_named_though_the_others_progress(slow, second):
    when, message = first_alarm(healthy, silent(slow=slow))
    assert (when, blamed(message)) == (second, [1])
    assert f"has been silent for {second} s" in message


@pytest.mark.parametrize(
    ("ranks", "culprits"),
    [
        ((stuck(waiting=True, position=4), stuck()), [1]),
        ((stuck(position=4), stuck()), [0]),
        ((stuck(waiting=True), stuck(waiting=True, position=4)), [1]),
        ((stuck(), stuck()), [0, 1]),
    ],
)
def test_the_hindmost_rank_outside_a_collective_is_blamed_for_a_stall(ranks, culprits):
    when, message = first_alarm(*ranks)
    assert (when, blamed(message)) == (TIMEOUT, culprits)
    assert "has made no progress for 300 s" in message
    assert message.endswith("All ranks are stuck at once.") == (len(culprits) == 2)


def test_a_rank_that_fell_silent_during_a_stall_is_its_cause():
    when, message = first_alarm(stuck(position=4), lambda now: replace(STILL, pulse=min(now, 100)))
    assert (when, blamed(message)) == (TIMEOUT, [1])
    assert "has been silent for 200 s" in message


def test_only_four_of_many_ranks_are_described():
    _, message = first_alarm(stuck(waiting=True), *[stuck()] * 6)
    assert blamed(message) == [1, 2, 3, 4]
    assert message.endswith("The same holds for rank 5, rank 6.")


@pytest.mark.parametrize(("timeout", "second"), [(300, 3000), (2, 120)])
def test_slow_phases_have_a_deadline_too(timeout, second):
    assert first_alarm(stuck(slow=True), stuck(waiting=True), timeout=timeout)[0] == second


def test_a_rank_that_never_joins_is_named():
    when, message = first_alarm(healthy, None, healthy)
    assert when == TIMEOUT + 10
    assert message.startswith("rank 1 never joined")


@pytest.mark.parametrize(("refused", "patience"), [(True, 3), (False, TIMEOUT)])
def test_a_store_that_does_not_answer_is_rank_0s_fault(refused, patience):
    detector = StallDetector(2, TIMEOUT)
    assert detector.unreachable("node0", patience, refused) is None
    assert detector.unreachable("node0", patience + 1, refused).message.startswith("rank 0 cannot be reached")
