"""Every engine, on real ranks, against the single-process reference trainer."""

import ctypes
import math
import os
import re
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import faults
import numpy as np
import pytest
import reference
import torch
import toys
from factors import in_turn, tiers
from harness import ALL_FULL, assert_identical, assert_matches_reference, json_of, log_of, modes
from ranks import ENGINES, start, train_on
from torch.nn.modules.module import register_module_forward_pre_hook
from toys import chat
from watching import before_pass

import seetune

WORDS = 4000
CHOICES = {
    "all": ALL_FULL,
    "projector": modes("frozen", "full", "frozen"),
    "language": modes("frozen", "frozen", "full"),
    "lora": modes("lora", "full", "lora"),
}


def sizes(count, step_rows):
    return {"per_device_train_batch_size": 1, "gradient_accumulation_steps": step_rows // count}


@pytest.mark.parametrize(
    ("engine", "count", "choice"),
    tiers(
        quick=[
            *((engine, 2, "all") for engine in ("ddp", "fsdp3-offload", "deepspeed0", "deepspeed3")),
            *(("zero1", 3, "lora"), ("deepspeed2", 2, "projector"), ("fsdp2", 2, "lora")),
        ],
        full=[
            *((engine, 3, "all") for engine in ENGINES),
            *in_turn(ENGINES, [2], ("lora", "projector", "language")),
            *(
                ("fsdp3", 3, "language"),
                ("deepspeed3", 3, "language"),
                ("deepspeed3", 2, "lora"),
                ("fsdp3", 2, "projector"),
            ),
        ],
    ),
)
def test_updates_equal_the_reference(job, tmp_path, engine, count, choice):
    # The steps: one image among text, so a text-only rank; all text; mixed; and one row, so ranks with none.
    step_rows = 2 * count
    images = [2] + [0] * (2 * step_rows - 1) + [1, 0, 3, 1, 0, 1][:step_rows] + [1]
    rows = toys.drawn_rows(tmp_path, images)
    evaluation = toys.write_rows(tmp_path / "one.jsonl", rows[:1])
    settings = job(rows=rows, eval_dataset=str(evaluation), max_grad_norm=0.5, **CHOICES[choice], **ENGINES[engine])
    settings |= sizes(count, step_rows)

    model, processor = assert_matches_reference(settings, rows, train_on(count), step_rows)

    assert model.config.tie_word_embeddings
    wanted = reference.step_loss(model, processor, rows[:1]).item()
    assert json_of(settings["output_dir"], "eval_results.json")["eval_loss"] == pytest.approx(wanted, rel=1e-5)
    run = json_of(settings["output_dir"], "run.json")
    assert (run["engine"], run["zero_stage"]) == (settings["engine"], settings["zero_stage"])
    assert [rank["rank"] for rank in run["ranks"]] == list(range(count))


@pytest.mark.full
@pytest.mark.parametrize("seed", range(0, len(ENGINES), 2))
def test_drawn_mixes(job, tmp_path, seed):
    random = np.random.default_rng(seed)
    count, accumulation = int(random.integers(2, 4)), int(random.integers(1, 4))
    chosen = random.choice(["frozen", "lora", "full"], 3).tolist()
    chosen[random.integers(3)] = str(random.choice(["lora", "full"]))
    rows = toys.drawn_rows(tmp_path, [*random.choice([0, 0, 1, 2], random.integers(1, 14)), 1], seed)
    settings = job(
        str(random.choice(toys.FIRST)), rows, **modes(*chosen), **list(ENGINES.values())[seed % len(ENGINES)]
    )
    settings |= sizes(count, count * accumulation) | {
        "pack_tokens": int(random.integers(1, 500)),
        "loss_average": str(random.choice(["token", "sample"])),
        "recompute_layers": int(random.integers(5)),
    }
    assert_matches_reference(settings, rows, train_on(count), count * accumulation)


@pytest.mark.full
@pytest.mark.parametrize("engine", ["fsdp3", "deepspeed3"])
def test_ranks_draw_the_adapter_that_one_process_draws(job, tmp_path, engine):
    """The reference trainer starts from whichever adapter the run drew, so it cannot tell."""
    settings = job(learning_rate=0, max_steps=1, **modes("lora", "lora", "lora"))
    alone = seetune.train(settings, output_dir=tmp_path / "alone").output_dir
    train_on(2)(settings | ENGINES[engine])
    assert_identical(settings["output_dir"], alone)


def nan_in_row_6(kind, rank):
    return faults.on_row(6, faults.nan_gradient if kind == "gradient" else faults.nan_loss(6))


@pytest.mark.parametrize(
    ("engine", "kind"),
    tiers(
        quick=[("ddp", "loss"), ("fsdp3", "gradient"), ("deepspeed2-offload", "gradient")],
        full=in_turn(ENGINES, ("gradient", "loss")),
    ),
)
def test_a_nan_on_one_rank_is_a_skipped_step(job, mixed_rows, engine, kind):
    settings = job(**ALL_FULL, **ENGINES[engine], **sizes(2, 4))
    assert_matches_reference(settings, mixed_rows, train_on(2, during=partial(nan_in_row_6, kind)), leave_out=[2])
    line = log_of(settings["output_dir"])[1]
    assert not math.isfinite(line["grad_norm"])
    assert sorted(row["row"] for row in line["rows"]) == ([6] if kind == "loss" else [5, 6, 7, 8])


@pytest.mark.parametrize(
    ("engine", "choice"),
    tiers(quick=[("alone", "lora"), ("fsdp2", "all")], full=in_turn(ENGINES, ("all", "lora"))),
)
def test_the_rehearsal_leaves_no_trace(job, tmp_path, engine, choice):
    """A resumed run has one more, between two steps that the unbroken run takes one after the other."""
    settings = job(max_steps=3, lora_dropout=0.2, learning_rate=0.01, weight_decay=0.1, **CHOICES[choice])
    settings |= ENGINES.get(engine, {}) | sizes(2, 2) | {"save_strategy": "steps", "save_steps": 2}
    train = train_on(2) if engine in ENGINES else seetune.train
    train(settings)
    resumed = {"resume_from_checkpoint": f"{settings['output_dir']}/checkpoint-2", "output_dir": str(tmp_path / "b")}
    train(settings | resumed)
    assert json_of(tmp_path / "b", "run.json")["first_step"] == 2
    assert_identical(settings["output_dir"], tmp_path / "b")


@contextmanager
def noting_loss_chunks(rank):
    def note(model, batch):
        Path(f"chunks{rank}").write_text(str(math.ceil(len(batch.targets) * WORDS / model._chunk_logits)))

    with faults.without_free_memory(), before_pass(note):
        yield


@pytest.mark.full
@pytest.mark.parametrize("engine", ["fsdp3", "deepspeed3"])
def test_ranks_with_unequal_numbers_of_loss_chunks(job, tmp_path, engine):
    """With so many words the logits take most memory, so the leanest plan has them in small chunks."""
    config, processor = toys.qwen_parts("qwen2_5_vl", toys.byte_tokenizer(toys.QWEN_SPECIALS))
    config.text_config.vocab_size = WORDS
    model, rows = toys.save_checkpoint(tmp_path / "model", config, processor), [chat("Q", "A" * 70), chat("Q", "B")]
    settings = job(rows=rows, model_name_or_path=model, cutoff_len=999, **CHOICES["language"], **ENGINES[engine])
    assert_matches_reference(settings | sizes(2, 2), rows, train_on(2, during=noting_loss_chunks), step_rows=2)
    assert (tmp_path / "chunks0").read_text() != (tmp_path / "chunks1").read_text()


@contextmanager
def lowered(rank):
    def check_rotary_tables(module, arguments):
        assert all(buffer.dtype == torch.float32 for buffer in module.buffers(recurse=False))

    with faults.cpu_with_bfloat16(), register_module_forward_pre_hook(check_rotary_tables):
        yield


@pytest.mark.parametrize("engine", tiers(quick=["deepspeed3", "fsdp3"], full=ENGINES))
def test_bf16(job, mixed_rows, engine):
    settings = job(bf16=True, **modes("frozen", "full", "full"), **ENGINES[engine], **sizes(2, 4))
    assert_matches_reference(settings, mixed_rows, train_on(2, during=lowered), tolerance=5e-2)


@pytest.mark.full
def test_deepspeeds_masters_start_unrounded(job, checkpoint):
    settings = job(bf16=True, learning_rate=0, max_steps=1, **ALL_FULL, **ENGINES["deepspeed3"])
    settings["model_name_or_path"] = checkpoint("qwen2_5_vl", torch.float32)
    train_on(2, during=lowered)(settings)
    assert_identical(settings["output_dir"], settings["model_name_or_path"])


def other_rate(rank):
    return {"learning_rate": 1e-3} if rank else None


def other_rows(path, rank):
    if rank:
        os.chdir(path)


def test_ranks_name_a_difference_in_settings(job):
    running = start(job(), 2, other_rate)
    assert running.finish() == [2, 2]
    assert running.output.count("learning_rate: 5e-05 on rank 0, 0.001 on rank 1") == 1


def test_a_bad_row_on_one_node_names_that_rank(job, tmp_path):
    toys.write_rows(tmp_path / "node1/rows.jsonl", [toys.chat("<image>", "A", images=["absent.png"])])
    running = start(job(dataset="rows.jsonl"), 2, partial(other_rows, tmp_path / "node1"))
    assert running.finish() == [2, 2]
    assert re.search(r"On rank 1 \(.*\): missing_media: 1 row\n  rows.jsonl row 1", running.output)


def test_ranks_name_a_difference_in_data(job, mixed_rows, tmp_path):
    toys.write_rows(tmp_path / "node1/rows.jsonl", [*mixed_rows[:-1], toys.chat("Other?", "Yes.")])
    running = start(job(dataset="rows.jsonl"), 2, partial(other_rows, tmp_path / "node1"))
    assert running.finish() == [2, 2]
    assert "rank 1 differs from rank 0:\n  the data: " in running.output


@contextmanager
def record_memory(rank):
    """Private memory once the engine stands, less what the process had before it loaded the model."""
    sizes = []

    def private():
        return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    def before(load):
        sizes.append(private())
        return load()

    def after(*_):
        ctypes.CDLL(None).malloc_trim(0)
        sizes.append(private())

    with faults.around_loading(before), before_pass(after):
        yield
    Path(f"memory{rank}").write_text(str(sizes[1] - sizes[0]))


@pytest.mark.full
@pytest.mark.parametrize("engine", ["fsdp3", "deepspeed3"])
def test_at_stage_3_a_rank_holds_only_its_share(job, tmp_path, engine):
    parts = toys.qwen_parts("qwen2_vl", toys.byte_tokenizer(toys.QWEN_SPECIALS), width=1024, layers=12)
    model = toys.save_checkpoint(tmp_path / "model", *parts, torch.float32)
    size = (model / "model.safetensors").stat().st_size
    settings = job(rows=[toys.chat("Q", "A")], model_name_or_path=str(model), max_steps=1, lora_rank=1)
    train_on(4, record_memory)(settings | ENGINES[engine])
    assert max(int((tmp_path / f"memory{rank}").read_text()) for rank in range(4)) < 0.4 * size
