"""Work that is done once: shared prefixes, repeated images and cached features. None of it changes the update."""

import shutil
from pathlib import Path

import pytest
import reference
import torch
import toys
from factors import in_turn, tiers
from harness import ALL_FULL, assert_identical, assert_matches_reference, json_of, modes
from ranks import ENGINES, train_on
from toys import FAMILIES, KNOWN, alike_rows, chat
from watching import before_pass, watching

import seetune

FROZEN_VISION = {"projector": modes("frozen", "full", "lora"), "language": modes("frozen", "frozen", "lora")}


@pytest.fixture
def images(tmp_path):
    return [str(toys.noise(tmp_path / f"{name}.png", 90, 60)) for name in "abcd"]


def log_hits(rank):
    def note(model, batch):
        if model.training:
            with Path(f"hits{rank}").open("a") as file:
                file.write("hit " if batch.cached is not None else "miss " if batch.fresh else "text ")

    return before_pass(note)


@pytest.mark.parametrize(
    ("family", "kernel"),
    tiers(
        quick=[("qwen2_5_vl", "eager"), ("qwen3_vl", "auto"), ("qwen3_5", "auto"), ("kimi_vl", "auto")],
        full=[
            *((family, "auto") for family in FAMILIES),
            *((family, "eager") for family in ("qwen3_5", "kimi_vl", "llava")),
        ],
    ),
)
def test_shared_prefixes_and_images(job, images, family, kernel):
    rows = alike_rows(images)
    with watching() as batches:
        assert_matches_reference(job(family, rows, flash_attn=kernel, pack_tokens=9999, **ALL_FULL), rows)
    if family in KNOWN:
        assert [batch.fresh for batch in batches] == [2, 2]
        most = 0.95 if family.startswith("qwen3_5") else 0.9
        assert [len(batch.input_ids) < most * batch.tokens for batch in batches] == [True, True]


@pytest.mark.full
@pytest.mark.parametrize("engine", ["fsdp3", "deepspeed3"])
def test_shared_prefixes_on_two_ranks(job, images, engine):
    rows = alike_rows(images)
    settings = job(rows=rows, per_device_train_batch_size=2, recompute_layers=3, **ALL_FULL, **ENGINES[engine])
    assert_matches_reference(settings, rows, train_on(2))


def test_the_same_frames_at_another_rate_are_not_a_shared_prefix(job, images):
    """Only Qwen2.5-VL's positions tell them apart."""
    settings = job(rows=[chat("<video>", "A", videos=[images], fps=rate) for rate in (1, 4)], max_steps=1)
    with watching() as batches:
        seetune.train(settings)
    (batch,) = batches
    assert (batch.fresh, len(batch.media_slots)) == (1, 1.5 * batch.media[0].tokens)


@pytest.mark.parametrize(
    ("family", "trains"),
    tiers(quick=[("qwen2_5_vl", "language"), ("qwen3_vl", "projector")], full=in_turn(KNOWN, FROZEN_VISION)),
)
def test_cached_features(job, images, tmp_path, monkeypatch, family, trains):
    monkeypatch.setenv("SEETUNE_CACHE", str(tmp_path / "cache"))
    a, b, c, _ = images
    rows = [chat("<image>" * len(own) + "Q", "A", images=own) for own in ([a], [b], [], [c, a], [b], [], [c], [a])]
    settings = job(family, rows, **FROZEN_VISION[trains])
    with watching() as batches:
        assert_matches_reference(settings, rows, step_rows=2)
    assert [(batch.fresh, len(batch.media)) for batch in batches[-4:]] == [(2, 2), (1, 2), (0, 1), (0, 2)]
    assert not any(tmp_path.glob("cache/features/*/*"))


@pytest.mark.parametrize(
    ("engine", "trains"),
    tiers(quick=[("fsdp3", "projector")], full=in_turn(("ddp", "deepspeed3", "fsdp3", "deepspeed2"), FROZEN_VISION)),
)
def test_one_rank_hits_the_cache_while_the_other_misses(job, images, tmp_path, engine, trains):
    a, b, c, d = images
    rows = [chat("<image>Q", "A", images=[image]) for image in (a, b, a, c, d, b)]
    settings = job(rows=rows, per_device_train_batch_size=1, **FROZEN_VISION[trains], **ENGINES[engine])
    assert_matches_reference(settings, rows, train_on(2, during=log_hits), step_rows=2)
    steps = zip(*((tmp_path / f"hits{rank}").read_text().split()[-3:] for rank in range(2)), strict=True)
    assert [sorted(step) for step in steps] == [["miss", "miss"], ["hit", "miss"], ["hit", "miss"]]


def test_nothing_is_kept_that_will_not_be_used_again(job, images):
    settings = job(rows=[chat("<image>Q", "A", images=[image]) for image in images], per_device_train_batch_size=2)
    for changes, kept in (({"num_train_epochs": 1}, 0), ({"num_train_epochs": 1.5}, 2), (ALL_FULL, 0)):
        with watching() as batches:
            seetune.train(settings | changes, overwrite_output_dir=True)
        assert sum(map(bool, (name for batch in batches for name in batch.keep_as))) == kept


def test_a_full_cache_says_so_and_the_rest_is_computed(job, images, capsys):
    rows = [chat("<image>Q", "A", images=[image]) for image in images]
    with watching() as batches:
        seetune.train(job(rows=rows, feature_cache_size=2.5 * 6 * 32 * 4 / 2**30))
    assert [batch.fresh for batch in batches] == [4, 2, 2]
    assert capsys.readouterr().err.count("The feature cache is full") == 1


def test_a_cache_that_is_removed_before_its_first_use_still_fills(job, images, tmp_path, monkeypatch):
    """Another run takes it for abandoned if a reference model runs for an hour."""

    def remove_if_empty(model, batch):
        if not any(tmp_path.glob("cache/features/*/*")):
            shutil.rmtree(tmp_path / "cache/features", ignore_errors=True)

    monkeypatch.setenv("SEETUNE_CACHE", str(tmp_path / "cache"))
    with before_pass(remove_if_empty), watching() as batches:
        seetune.train(job(rows=[chat("<image>Q", "A", images=[image]) for image in images]))
    assert [batch.fresh for batch in batches] == [4, 0, 0]


def test_a_picture_that_is_replaced_during_a_run_is_never_trained_on(job, images, tmp_path):
    def repaint(model, batch):
        if any(batch.keep_as):
            shutil.copy(images[1], images[2])
            Path(images[2]).replace(images[0])

    settings = job(rows=[chat("<image>Q", "A", images=images[:1])], num_train_epochs=5)
    undisturbed = seetune.train(settings, output_dir=tmp_path / "undisturbed").output_dir
    with before_pass(repaint):
        assert_identical(seetune.train(settings).output_dir, undisturbed)


def test_evaluations_reuse_their_features(job, images, checkpoint):
    rows = [chat("<image>Q", "A", images=[image]) for image in images]
    settings = job(rows=rows, eval_strategy="steps", eval_steps=1, max_steps=2, **FROZEN_VISION["projector"])
    with watching(evaluations=True) as batches:
        output = seetune.train(settings, eval_dataset=settings["dataset"], learning_rate=0.01).output_dir
    assert [batch.fresh for batch in batches[:4]] == [4, 4, 0, 0]
    base = checkpoint("qwen2_5_vl")
    wanted = reference.step_loss(reference.load(base, output), reference.processor_of(base), rows).item()
    assert json_of(output, "eval_results.json")["eval_loss"] == pytest.approx(wanted, rel=1e-5)


@pytest.mark.full
def test_a_resume_with_cached_features_is_bit_identical(job, tmp_path, monkeypatch):
    monkeypatch.setenv("SEETUNE_CACHE", str(tmp_path / "cache"))
    settings = job(per_device_train_batch_size=4, save_strategy="steps", save_steps=2, learning_rate=0.01)
    whole = seetune.train(settings).output_dir
    for step in (2, 4):
        again = seetune.train(
            settings, resume_from_checkpoint=whole / f"checkpoint-{step}", output_dir=tmp_path / f"{step}"
        )
        assert_identical(again.output_dir, whole)


@pytest.mark.full
def test_check_says_what_grouping_would_gain(job, tmp_path):
    pictures = [str(toys.noise(tmp_path / f"{number}.png", 400, 400)) for number in range(16)]
    settings = job(
        rows=[chat(f"<image>{n}", "A", images=[picture]) for n in range(4) for picture in pictures], max_steps=8
    )
    computed = []
    for grouped in (False, True):
        with watching() as batches:
            seetune.train(settings, group_by_media=grouped, overwrite_output_dir=True)
        computed.append(sum(len(batch.input_ids) for batch in batches))
    assert seetune.check(settings).group_by_media_gain == pytest.approx(computed[0] / computed[1], rel=0.2)
    assert computed[0] > 2 * computed[1]
    assert seetune.check(settings, group_by_media=True).group_by_media_gain == 1


@pytest.mark.full
def test_compiled_layers_give_the_same_update_and_compile_once(job, mixed_rows, monkeypatch):
    monkeypatch.setattr(torch._dynamo.config, "fail_on_recompile_limit_hit", True)  # else it would just stop compiling
    torch._dynamo.reset()
    assert_matches_reference(
        job(torch_compile=True, recompute_layers=1, **modes("frozen", "frozen", "lora")), mixed_rows
    )
    # Attention lays out a pack of one row differently, which is one more variant whatever the length.
    seetune.train(job(rows=[chat("Q", "A")], torch_compile=True, recompute_layers=1), overwrite_output_dir=True)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert graphs
    rows = [chat("Q" * length, "A") for length in range(40, 52)]
    seetune.train(
        job(rows=rows, torch_compile=True, recompute_layers=1, per_device_train_batch_size=1, max_steps=12),
        overwrite_output_dir=True,
    )
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs
