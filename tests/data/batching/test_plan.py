"""The plan: which rows make a step, and how they are spread."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from seetune.config.schema import RunConfig
from seetune.data.batching.load_balancing import Sizes, spread
from seetune.data.batching.plan import Plan

LENGTHS = st.lists(st.integers(2, 300), min_size=1, max_size=60).map(np.array)


def sizes_of(lengths, costs, first_media=0, prefix_tokens=0):
    zeros = np.zeros_like(lengths)
    return Sizes(lengths, costs, zeros + first_media, zeros, zeros + prefix_tokens)


def plan(lengths, ranks, first_media=0, **settings):
    settings["model_name_or_path"] = "model"
    sizes = sizes_of(lengths, lengths * (1.0 + np.arange(len(lengths)) % 3), first_media)
    return Plan(np.arange(len(lengths)), sizes, RunConfig.from_keys(settings), ranks), sizes


@given(LENGTHS, st.integers(1, 5), st.integers(1, 700))
def test_every_row_is_in_one_pack_and_ranks_have_equally_many(lengths, ranks, budget):
    layout = spread(range(len(lengths)), sizes_of(lengths, lengths**2.0), ranks, budget)
    packs = [pack for rank in layout for pack in rank]
    assert sorted(row for pack in packs for row in pack) == list(range(len(lengths)))
    assert [len(rank) for rank in layout] == [len(layout[0])] * ranks
    assert all(len(pack) == 1 or lengths[pack].sum() <= budget for pack in packs)


@given(LENGTHS)
def test_a_steps_rows_depend_only_on_its_size(lengths):
    one, _ = plan(lengths, 1, per_device_train_batch_size=6)
    other, _ = plan(lengths, 3, per_device_train_batch_size=1, gradient_accumulation_steps=2, pack_tokens=9)
    steps = [one.rows(step).tolist() for step in range(1, one.total_steps + 1)]
    assert steps == [other.rows(step).tolist() for step in range(1, other.total_steps + 1)]
    for first in range(0, len(steps), one.steps_per_epoch):
        assert sorted(np.concatenate(steps[first : first + one.steps_per_epoch])) == list(range(len(lengths)))


@given(LENGTHS, st.integers(1, 3))
def test_the_costliest_pack_is_found(lengths, ranks):
    whole, sizes = plan(lengths, ranks, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    packs = [pack for step in range(1, whole.total_steps + 1) for rank in whole.layout(step, 400) for pack in rank]
    assert sizes.cost[whole.heaviest_pack(sizes.cost, 400)].sum() == max(sizes.cost[pack].sum() for pack in packs)


@given(LENGTHS)
def test_packing_makes_steps_of_full_packs(lengths):
    packed, _ = plan(lengths, 1, packing=True, cutoff_len=300, per_device_train_batch_size=1, num_train_epochs=1)
    steps = [packed.rows(step) for step in range(1, packed.total_steps + 1)]
    assert sorted(np.concatenate(steps)) == list(range(len(lengths)))
    assert all(lengths[rows].sum() <= 300 for rows in steps)
    assert sum(lengths[rows].sum() <= 150 for rows in steps) <= 1


def test_ranks_are_balanced_by_cost_not_by_count():
    sizes = sizes_of(np.full(5, 10), np.array([1.0, 1, 4, 1, 1]))
    assert spread(range(5), sizes, ranks=2, pack_tokens=100) == [[[0, 1, 3, 4]], [[2]]]


def test_epochs_differ_and_may_be_fractional():
    shuffled, _ = plan(np.full(40, 5), 1, num_train_epochs=1.5)
    assert shuffled.total_steps == 8
    assert shuffled.rows(1).tolist() != shuffled.rows(6).tolist()


def test_rows_with_one_image_stay_together_and_count_their_prefix_once():
    sizes = sizes_of(np.full(8, 100), np.full(8, 100.0), np.arange(8) % 2 + 1, prefix_tokens=90)
    assert sorted(spread(range(8), sizes, ranks=2, pack_tokens=130)) == [[[0, 2, 4, 6]], [[1, 3, 5, 7]]]
    many = sizes_of(np.full(100, 100), np.full(100, 100.0), 1, prefix_tokens=90)
    assert all(len(pack) > 40 for (pack,) in spread(range(100), many, ranks=2, pack_tokens=10_000))


@given(st.lists(st.integers(0, 6), min_size=1, max_size=40).map(np.array), st.booleans())
def test_group_by_media_makes_neighbours_of_all_rows_with_one_image(media, in_order):
    grouped, _ = plan(np.full(len(media), 5), 1, media, group_by_media=True, disable_shuffling=in_order)
    rows = np.concatenate([grouped.rows(step) for step in range(1, grouped.steps_per_epoch + 1)])
    assert sorted(rows) == list(range(len(media)))
    assert all(np.ptp(np.flatnonzero(media[rows] == key)) + 1 == (media == key).sum() for key in set(media) - {0})
