"""Sampling on sharded weights: gathered once in a step if there is room, and else in lockstep."""

import json
import re
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path

import faults
import pytest
import torch
from harness import ALL_FULL, assert_identical, assert_same_update, json_of, log_of, modes, saved
from measuring import write_peak
from ranks import ENGINES, start, train_on
from sampling_runs import GRPO, drawn_tokens, samples, sized_toy
from watching import after_pass, before_pass, loop_runs

import seetune

GB = 2**30
SHARDED = ("fsdp2", "fsdp3", "fsdp3-offload", "deepspeed3", "deepspeed3-offload")
LONGEST = 12
WITH_TEXT_ONLY = (3, 4, 5, 6)


@pytest.fixture
def sharded(job, mixed_rows):
    """Three steps. The ranks have pictures and text, then text and pictures, and at last the second has no row."""
    rows = [mixed_rows[number] for number in (0, 2, 1, 3, 4, 5, 8, 9, 10)]
    sizes = {"num_generations": 3, "max_completion_length": LONGEST, "per_device_train_batch_size": 2}
    return partial(job, rows=rows, **GRPO | sizes | {"learning_rate": 0.05})


def text_ends_early():
    """The rows without pictures stop at their second token."""

    def stop(model, batch, prediction):
        if loop_runs() and samples(batch):
            for logits, origin, _ in zip(prediction.logits, batch.rows, batch.segments.cache.running, strict=False):
                if origin.row in WITH_TEXT_ONLY:
                    logits[model.family.stop_id] = 1e4

    return after_pass(stop)


def collectives_so_far():
    return sum(group._get_sequence_number_for_group() for group in torch.distributed.distributed_c10d._world.pg_map)


@contextmanager
def counting(has_room, rank):
    """Writes, for each step's sampling, the collectives that have run before each of its passes."""
    passes = []
    with ExitStack() as stack:
        if not has_room:
            stack.enter_context(faults.without_free_memory())
        note = before_pass(
            lambda _, batch: (loop_runs() and passes.append((samples(batch), collectives_so_far()))) or None
        )
        with note, text_ends_early():
            yield
    steps = [[count for _, count in run] for sampling, run in groupby(passes, lambda one: one[0]) if sampling]
    Path(f"passes{rank}").write_text(json.dumps(steps))


WAYS = [(engine, has_room) for engine in SHARDED for has_room in (True, False)]


@pytest.mark.parametrize(
    ("engine", "has_room"),
    [way if way == ("fsdp3", True) else pytest.param(*way, marks=pytest.mark.full) for way in WAYS],
)
def test_both_ways_give_the_update_of_one_process(sharded, tmp_path, engine, has_room):
    settings = sharded(**ALL_FULL)
    alone = {"output_dir": tmp_path / "alone", "per_device_train_batch_size": 4}
    with text_ends_early():
        seetune.train(settings | alone)
    output = train_on(2, during=partial(counting, has_room))(settings | ENGINES[engine])

    assert ("weights gathered once" if has_room else "in lockstep") in " ".join(output.split())
    assert drawn_tokens(settings["output_dir"]) == drawn_tokens(tmp_path / "alone")
    assert_same_update(*map(saved, (settings["model_name_or_path"], settings["output_dir"], tmp_path / "alone")))
    first, second = (json_of(tmp_path, f"passes{rank}") for rank in range(2))
    if has_room:
        assert [list(map(len, steps)) for steps in (first, second)] == [[LONGEST, 2, LONGEST], [2, LONGEST]]
        assert all(len(set(counts)) == 1 for counts in first + second)
    else:
        assert list(map(len, first)) == list(map(len, second))
        assert all(len(set(counts)) == len(counts) > 1 for counts in first)


@pytest.mark.full
@pytest.mark.parametrize("engine", ["fsdp2", "fsdp3", "deepspeed3"])
def test_the_sampler_has_the_weights_of_the_last_update_and_of_a_checkpoint(sharded, tmp_path, engine):
    """In bfloat16, so that a stale cast would show, and with evaluations, which leave weights gathered."""
    settings = sharded(**ALL_FULL, **ENGINES[engine], bf16=True, save_strategy="steps", save_steps=1)
    settings |= {"eval_dataset": settings["dataset"], "eval_strategy": "steps", "eval_steps": 1}
    train_on(2)(settings)
    resumed = {
        "output_dir": str(tmp_path / "resumed"),
        "resume_from_checkpoint": f"{settings['output_dir']}/checkpoint-1",
    }
    train_on(2)(settings | resumed)
    assert_identical(settings["output_dir"], tmp_path / "resumed")
    name = "sampling/sampling_logp_difference/mean"
    gaps = [line[name] for line in log_of(settings["output_dir"]) if name in line]
    assert len(gaps) == 3
    assert max(gaps[1:]) < 2 * gaps[0]


@contextmanager
def checking_shards(_rank):
    """Looks at the first pass after sampling. From then on, DeepSpeed keeps some weights for their next use."""
    sampled = [False]

    def require_shards(model, batch):
        sampled.append(samples(batch))
        if sampled[-2:] == [True, False]:
            layer = model.blocks()[-1]
            weight = max(layer.parameters(), key=lambda one: getattr(one, "ds_numel", one.numel()))
            assert hasattr(weight, "to_local") or not weight.numel()

    with before_pass(require_shards):
        yield
    assert any(sampled)


@pytest.mark.full
@pytest.mark.parametrize("engine", ["fsdp3", "deepspeed3"])
def test_the_weights_are_sharded_again_when_sampling_ends(sharded, engine):
    settings = sharded(**ENGINES[engine], **modes("frozen", "frozen", "lora"), beta=0.1)
    assert "weights gathered once" in " ".join(train_on(2, during=checking_shards)(settings).split())


@pytest.mark.full
def test_the_budget_decides_whether_the_weights_are_gathered_and_is_kept(sharded, mixed_rows, tmp_path):
    settings = sharded(rows=mixed_rows[3:7], model_name_or_path=sized_toy(256, 12), **ENGINES["fsdp3"])
    settings |= {"max_completion_length": 3, "recompute_layers": 99, "pack_tokens": 1}
    roomy = seetune.estimate(settings, gpus=2)
    for budget, way in ((1.1 * roomy.bytes["total"], "weights gathered once"), (1.1 * roomy.least_bytes, "lockstep")):
        changes = {"memory_budget": budget / GB, "overwrite_output_dir": True}
        assert way in " ".join(train_on(2, write_peak)(settings | changes).split())
        peak = max(int((tmp_path / f"peak{rank}").read_text()) for rank in range(2))
        estimated = seetune.estimate(settings | changes, gpus=2).bytes["total"]
        print(way, estimated / peak)
        assert estimated == pytest.approx(peak, rel=0.1)
        assert peak <= budget


def failing(fault, rank):
    def act(_, batch, prediction):
        if rank == 1 and loop_runs() and samples(batch):
            if fault == "memory":
                faults.out_of_memory()
            prediction.logits.fill_(torch.nan)

    return after_pass(act)


@pytest.mark.full
@pytest.mark.parametrize("engine", ["fsdp3", "deepspeed3"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [("memory", "rank 1 ran out of memory while sampling"), ("nan", r"(?s)2 non-finite steps.*rank 1:")],
)
def test_an_error_while_one_rank_samples_ends_both(sharded, engine, fault, message):
    running = start(sharded(**ENGINES[engine], max_nonfinite_steps=2), 2, partial(failing, fault))
    wanted = seetune.ResourceError if fault == "memory" else seetune.NonFiniteError
    assert running.finish(patience=100) == [wanted.exit_code] * 2
    assert re.search(message, running.output)


def slow_tokens(rank):
    return before_pass(lambda _, batch: time.sleep(1) if rank == 0 and loop_runs() and samples(batch) else None)


@pytest.mark.full
def test_a_rank_that_waits_for_a_slow_sampler_raises_no_alarm(sharded):
    settings = sharded(**ENGINES["fsdp3"], max_steps=1, stall_timeout=LONGEST / 2)
    assert "Saved to" in train_on(2, during=slow_tokens)(settings)
