"""Training with `augment`: the update, the packs, the feature cache and a resume."""

import signal
from collections import Counter

import faults
import pytest
import toys
from harness import ALL_FULL, assert_identical, assert_matches_reference, json_of, learned, modes
from PIL import Image, ImageOps
from ranks import train_on
from toys import FAMILIES, chat
from watching import watching

import seetune
from seetune.data.batching.collation import decode

ALL = "hflip,vflip,crop,scale,rotate,color,blur,jpeg"
BOXES = [[1, 1, 8, 5], [2, 3, 50, 40]]
"""Their numbers get longer when they move."""


@pytest.fixture
def rows(tmp_path):
    images = [str(toys.noise(tmp_path / f"{name}.png", 112, 84)) for name in "abc"]
    boxed = [
        chat(f"<image>Find {n}.", "<bbox><bbox>", images=[images[n % 2]], objects={"bbox": BOXES}) for n in range(6)
    ]
    return [*boxed, chat("<image>What?", "Noise.", images=images[2:]), chat("Q", "A")]


@pytest.mark.parametrize(("ranks", "pack_tokens"), [(1, 9999), pytest.param(2, 150, marks=pytest.mark.full)])
def test_the_update_is_that_of_the_reference_on_the_changed_rows(job, rows, tmp_path, ranks, pack_tokens):
    settings = job(rows=rows, augment=ALL, **ALL_FULL)
    with watching() as batches:
        seetune.train(settings, num_train_epochs=1, per_device_train_batch_size=1, output_dir=tmp_path / "watched")
    media = {batch.rows[0].row: batch.media for batch in batches}
    changed = []
    for row, shown in zip(rows, seetune.show(settings), strict=True):
        files = [tmp_path / f"changed{shown.row}.png" for _ in media[shown.row]]
        for file, one in zip(files, media[shown.row], strict=True):
            decode(one, 10)[0].save(file)
        answer = learned(shown)[0].partition("<|im_end|>")[0]
        changed.append(chat(row["messages"][0]["content"], answer, images=files))
    assert len({row["messages"][1]["content"] for row in changed}) >= 6
    settings |= {"pack_tokens": pack_tokens, "per_device_train_batch_size": 4 // ranks}
    assert_matches_reference(settings, changed, train_on(ranks) if ranks > 1 else seetune.train)


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_trains_on_changed_pictures(job, rows, family):
    settings = job(family, rows, augment=ALL, max_steps=1)
    with watching() as batches:
        seetune.train(settings)
    fed = {str(media.source.change) for batch in batches for media in batch.media}
    assert fed == {shown.augmented for shown in seetune.show(settings)} - {None}
    assert sum(len(batch.targets) for batch in batches) == sum(
        label >= 0 for shown in seetune.show(settings) for label in shown.labels
    )


def test_evaluation_sees_the_held_out_rows_as_they_are(job, rows):
    settings = job(rows=rows[:6], val_size=2, split_by="row", learning_rate=0, max_steps=1, max_new_tokens=1)
    losses = []
    for augment in ("", "hflip=1,vflip=1,color"):
        output = seetune.train(settings, augment=augment, overwrite_output_dir=True).output_dir
        losses.append(json_of(output, "all_results.json"))
    assert losses[0]["train_loss"] != losses[1]["train_loss"]
    assert losses[0]["eval_loss"] == losses[1]["eval_loss"]
    assert seetune.eval(output).tuned["loss"] == pytest.approx(losses[0]["eval_loss"])


def test_no_pack_outgrows_its_plan(job, rows):
    """The rows share a picture that they no longer share once it is changed, and their numbers grow."""
    settings = job("qwen3_vl", rows[:6], augment="hflip=1,vflip=1,color", num_train_epochs=2)
    plain = max(len(row.input_ids) for row in seetune.show(settings, augment=""))
    for pack_tokens in (2 * plain + 4, 3 * plain):
        with watching() as batches:
            seetune.train(settings, pack_tokens=pack_tokens, overwrite_output_dir=True)
        assert max(len(batch.input_ids) for batch in batches) <= pack_tokens
    assert max(len(batch.rows) for batch in batches) == 2


def test_the_cache_serves_each_flipped_picture_and_keeps_no_other(job, rows, tmp_path):
    rows = [rows[6], rows[6] | {"images": rows[0]["images"]}]
    settings = job(rows=rows, augment="hflip,vflip", **modes("frozen", "frozen", "lora"))
    epochs = [list(seetune.show(settings, epoch=epoch)) for epoch in range(1, 7)]
    flipped = []
    for number, shown in enumerate(one for epoch in epochs for one in epoch):
        picture = Image.open(rows[shown.row - 1]["images"][0])
        for name, flip in (("hflip", ImageOps.mirror), ("vflip", ImageOps.flip)):
            picture = flip(picture) if name in (shown.augmented or "") else picture
        picture.save(tmp_path / f"flipped{number}.png")
        flipped.append(rows[0] | {"images": [tmp_path / f"flipped{number}.png"]})
    with watching() as batches:
        assert_matches_reference(settings | {"num_train_epochs": 6}, flipped, step_rows=2)
    uses = Counter((one.row, one.augmented) for epoch in epochs for one in epoch)
    assert 4 < sum(batch.fresh for batch in batches) == len(uses) < 12
    assert sum(bool(name) for batch in batches for name in batch.keep_as) == sum(n > 1 for n in uses.values())

    with watching() as batches:
        seetune.train(settings, augment="color", num_train_epochs=6, overwrite_output_dir=True)
    kept = [
        (bool(media.source.change), bool(name))
        for b in batches
        for media, name in zip(b.media, b.keep_as, strict=False)
    ]
    assert (True, False) in kept
    assert (True, True) not in kept


def test_a_resume_is_exact_and_notices_another_value(job, rows, tmp_path):
    settings = job(rows=rows, augment="hflip,vflip,crop", per_device_train_batch_size=3, learning_rate=1e-2)
    settings |= {"save_strategy": "steps", "save_steps": 4}
    unbroken = seetune.train(settings, output_dir=tmp_path / "unbroken").output_dir
    with faults.in_step_of(4, faults.send(signal.SIGTERM)), pytest.raises(seetune.Interrupted):
        seetune.train(settings)
    for other in ("", "hflip,vflip", "hflip,vflip,crop=0.3"):
        with pytest.raises(seetune.ConfigError, match=r"augment: .* then"):
            seetune.train(settings, augment=other)
    output = seetune.train(settings, augment="crop,vflip,flip").output_dir
    assert json_of(output, "run.json")["first_step"] > 0
    assert_identical(output, unbroken)
    later = seetune.train(settings, output_dir=tmp_path / "later", resume_from_checkpoint=unbroken / "checkpoint-4")
    assert_identical(later.output_dir, unbroken)
    assert json_of(output, "run.json")["facts"]["Augment"].startswith("hflip=0.5, vflip=0.5, crop=0.2 in 7 training")


@pytest.mark.full
def test_a_run_without_the_key_does_not_go_on_with_it(job, rows):
    settings = job(rows=rows, max_steps=1, save_strategy="steps")
    output = seetune.train(settings).output_dir
    assert "augment" not in json_of(output, "checkpoint-1/seetune_state.json")["identity"]
    with pytest.raises(seetune.ConfigError, match="augment: {} then"):
        seetune.train(settings, augment="color")


def test_both_answers_of_a_pair_see_one_picture(job, rows):
    def pair(number):
        sides = {"chosen": "[10, 20, 50, 60]", "rejected": "[10, 20, 90, 90]"}
        answers = {side: {"role": "assistant", "content": text} for side, text in sides.items()}
        return chat(f"<image>Find {number}.", images=rows[0]["images"], **answers)

    settings = job("qwen3_vl", map(pair, range(4)), stage="dpo", box_frame="thousandths", augment="hflip=1,color")
    with pytest.raises(seetune.ConfigError, match="augment does not go with pref_loss: sigmoid"):
        seetune.train(settings)
    for shown in seetune.show(settings, pref_loss="simpo"):
        assert learned(shown)[0].startswith("[950, 20, 990, 60]")
        assert learned(shown.rejected)[0].startswith("[910, 20, 990, 90]")
    with watching() as batches:
        seetune.train(settings, pref_loss="simpo", per_device_train_batch_size=1, num_train_epochs=1)
    assert [[media.source.change.hflip for media in batch.media] for batch in batches] == [[True]] * 4
