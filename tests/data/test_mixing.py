"""Several data sets in one run, and rows and sets so many that comparing each with each would not end."""

import sys
import tracemalloc
from functools import partial
from itertools import cycle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading import corpus_of
from toys import chat, noise

from seetune.data.mixing import mix

STRATEGIES = "interleave_under", "interleave_over", "interleave_once"


def one_by_one(sets, strategy, shares, seed, most=10**4):
    random, taken, epoch = np.random.default_rng(seed), [0] * len(sets), []
    draws = random.choice(len(sets), most, p=np.array(shares) / sum(shares)) if shares else cycle(range(len(sets)))
    enough = any if strategy == "interleave_under" else all
    for number in draws:
        if strategy != "interleave_once" or taken[number] < len(sets[number]):
            epoch.append(sets[number][taken[number] % len(sets[number])])
        taken[number] += 1
        if enough(n >= len(ids) for n, ids in zip(taken, sets, strict=True)) and (shares or number == len(sets) - 1):
            return epoch
    raise AssertionError("too few draws")


@given(
    sizes_and_shares=st.lists(st.tuples(st.integers(1, 9), st.integers(1, 5)), min_size=2, max_size=5),
    strategy=st.sampled_from(STRATEGIES),
    at_random=st.booleans(),
    seed=st.integers(0, 99),
)
def test_interleaving_takes_the_rows_one_by_one(sizes_and_shares, strategy, at_random, seed):
    sets = [100 * number + np.arange(size) for number, (size, _) in enumerate(sizes_and_shares)]
    shares = [share for _, share in sizes_and_shares] if at_random else []
    assert mix(sets, strategy, shares, seed).tolist() == one_by_one(sets, strategy, shares, seed)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_so_it_does_with_more_rows_than_are_drawn_at_once(strategy):
    sets = [np.arange(50_000), 50_000 + np.arange(40_000)]
    assert mix(sets, strategy, [3, 2], 0).tolist() == one_by_one(sets, strategy, [3, 2], 0, most=200_000)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_many_small_sets_take_little_memory(strategy):
    sets = list(np.arange(400).reshape(-1, 2))
    tracemalloc.start()
    epoch = mix(sets, strategy, [], 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(epoch), peak < 2**20) == (400, True)


@pytest.mark.parametrize("each", [False, True])
def test_a_set_that_is_named_twice_loses_no_row(job, each):
    settings = job(rows=[chat("Q", str(number)) for number in range(10)], eval_on_each_dataset=each)
    twice = [settings["dataset"]] * 2
    corpus = corpus_of(settings | {"dataset": twice, "val_size": 0.4})
    assert (len(corpus.train), len(corpus.held_out())) == (12, 8)
    assert sum(account.held_out for account in corpus.accounts) == 8
    assert len(corpus_of(settings | {"eval_dataset": twice}).held_out()) == 20


def lines_run(work):
    """Of seetune's own code."""
    count = 0

    def trace(frame, *_):
        nonlocal count
        if not frame.f_globals.get("__name__", "").startswith("seetune"):
            return None
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


def with_pictures(n):
    boxes = {"bbox": [[1, 1, 5, 5]] * n, "image_id": list(range(n))}
    return chat("<image>" * n, "<bbox>" * n, images=[f"{number}.png" for number in range(n)], objects=boxes)


@pytest.mark.parametrize(
    ("row_of", "stage"),
    [
        (with_pictures, "sft"),
        (lambda n: with_pictures(n) | {"rejected_response": "<bbox>" * n + "."}, "dpo"),
        (lambda n: chat("<image>", "A", *["Q", "A"] * 2 * n, images=["0.png"]), "sft"),
    ],
    ids=["pictures", "a pair's pictures", "turns"],
)
def test_a_rows_work_grows_with_its_size_and_no_faster(job, tmp_path, row_of, stage):
    for number in range(220):
        noise(tmp_path / f"{number}.png", 8, 8)

    def read(size):
        assert len(corpus_of(job(rows=[row_of(size)], cutoff_len=10**6, stage=stage)).train) == 1

    read(220)  # what happens only once in a process is not counted
    least, some, most = (lines_run(partial(read, size)) for size in (2, 22, 202))
    assert 0 < most - least < 11 * (some - least)
