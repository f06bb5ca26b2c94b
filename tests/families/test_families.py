"""The suite that every family passes. The whole matrix of parts is in test_gradients.py."""

import re
import shutil

import faults
import pytest
import reference
import torch
import toys
from factors import in_turn, tiers
from harness import (
    ALL_FULL,
    assert_identical,
    assert_matches_reference,
    json_of,
    log_of,
    modes,
    saved,
    stored_tensors,
)
from ranks import ENGINES, train_on
from safetensors.torch import save_file
from toys import FAMILIES, KNOWN, chat
from watching import after_pass

import seetune

EXPERTS = ("qwen3_vl_moe", "qwen3_5_moe", "kimi_vl")


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_and_labels_are_those_of_the_models_own_template_and_processor(job, tmp_path, family):
    sizes = [(1, 1), (100, 60), (31, 333), (640, 480)]
    images = [str(toys.noise(tmp_path / f"{number}.png", *size)) for number, size in enumerate(sizes)]
    rows = [
        chat("Why?", "Because.", " And\nthen? ", " 猫 "),
        chat("<image>This, <image> and", "A", "<image><image>", "B", images=images),
        {
            "messages": [{"role": "system", "content": "Be brief."}, *chat("<image>", "C")["messages"]],
            "images": images[1:2],
        },
    ]
    settings = job(family, rows)
    processor = reference.processor_of(settings["model_name_or_path"])
    for shown, row in zip(seetune.show(settings), rows, strict=True):
        inputs, labels = reference.encode(processor, row)
        assert shown.input_ids == inputs["input_ids"][0].tolist()
        assert shown.labels == labels[0].tolist()


@pytest.mark.parametrize(
    "family",
    tiers(quick=["qwen_vl", "qwen3_vl_moe", "qwen3_5", "kimi_vl", "smolvlm", "llava", "gemma3"], full=FAMILIES),
)
def test_packed_rows_train_as_they_do_alone(job, mixed_rows, family, capsys):
    assert_matches_reference(job(family, **ALL_FULL, pack_tokens=100_000), mixed_rows)
    said = " ".join(capsys.readouterr().err.split())
    assert "up to 100,000 tokens" in said
    assert not re.search("differs from the|does not run here", said)


@pytest.mark.parametrize(
    "family", tiers(quick=["qwen_vl", "qwen2_vl", "qwen3_5_moe", "kimi_vl", "llava"], full=FAMILIES)
)
def test_saving_keeps_every_name_and_value_and_loads_again(job, checkpoint, tmp_path, family):
    base = checkpoint(family)
    settings = job(family, **ALL_FULL, learning_rate=0, max_steps=1)
    output = seetune.train(settings).output_dir
    before, after = stored_tensors(base), stored_tensors(output)
    assert before.keys() == after.keys()
    assert [name for name in before if not torch.equal(before[name], after[name])] == []
    again = seetune.show(settings, model_name_or_path=output)
    assert [row.input_ids for row in again] == [row.input_ids for row in seetune.show(settings)]


@pytest.mark.parametrize(
    ("family", "engine"),
    tiers(
        quick=[("qwen3_vl", "fsdp3"), ("llava", "ddp")],
        full=[
            *in_turn(FAMILIES, ("fsdp3", "deepspeed3")),  # test_using.py has each family on the other one
            *in_turn((*EXPERTS, "qwen_vl", "gemma3"), ("deepspeed2", "ddp")),
        ],
    ),
)
def test_on_two_ranks(job, mixed_rows, family, engine):
    settings = job(family, **ALL_FULL, **ENGINES[engine], recompute_layers=3, per_device_train_batch_size=2)
    assert_matches_reference(settings, mixed_rows, train_on(2))


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "engine"),
    [*((family, None) for family in KNOWN), *(("qwen2_5_vl", engine) for engine in ("ddp", "fsdp3", "deepspeed3"))],
)
def test_the_frugal_plan(job, tmp_path, family, engine):
    """It is the leanest plan only if the inputs of the layers are large enough, hence the size of the picture."""
    image = str(toys.noise(tmp_path / "a.png", 448, 448))
    rows = [chat("<image>" + "Q" * 200, "A" * 30, images=[image]), chat("Q", "A")] * 2
    settings = job(family, rows, **ALL_FULL, **ENGINES.get(engine, {}), per_device_train_batch_size=1 if engine else 2)
    run = train_on(2, during=faults.without_free_memory) if engine else seetune.train
    with faults.without_free_memory():
        assert_matches_reference(settings | {"cutoff_len": 9999, "pack_tokens": 1}, rows, run, step_rows=2)
    assert json_of(settings["output_dir"], "run.json")["frugal"]


@pytest.mark.parametrize("family", tiers(quick=[("qwen_vl",), ("kimi_vl",)], full=[(family,) for family in FAMILIES]))
def test_an_answer_starts_from_the_stock_logits(checkpoint, tmp_path, family):
    base, image, logits = checkpoint(family), str(toys.noise(tmp_path / "a.png", 90, 60)), []
    inputs, labels = reference.encode(reference.processor_of(base), chat("<image>What?", "It.", images=[image]))
    wanted = reference.load(base)(**inputs).logits[0, int((labels[0] == -100).nonzero()[-1])]
    talk = seetune.Chat(base, max_new_tokens=1, use_cpu=True)

    def note(_model, _batch, prediction):
        if prediction.logits is not None:  # the generic family's proof makes passes too
            logits.append(prediction.logits.clone())

    with after_pass(note):
        talk.ask("What?", image=image)
    torch.testing.assert_close(logits, [wanted[None]])


@pytest.mark.parametrize("family", tiers(quick=["qwen3_vl"], full=["qwen3_5"]))
def test_video_with_timestamps(job, tmp_path, family):
    clip, image = str(toys.clip(tmp_path / "a.mp4", 25, size=(96, 64))), str(toys.noise(tmp_path / "a.png", 70, 90))
    rows = [chat("<video>and<image>", "A", "<video>", "B", videos=[clip, clip], images=[image]), chat("Q", "A")]
    assert_matches_reference(job(family, rows, **ALL_FULL), rows)


@pytest.mark.full
@pytest.mark.parametrize(("family", "tokens"), [("qwen_vl", 3 * 256), ("kimi_vl", 3 * 6)])
def test_a_family_without_video_takes_its_frames_as_images(job, tmp_path, family, tokens):
    settings = job(family, [chat("<video>", "A", videos=[str(toys.clip(tmp_path / "a.mp4", 15))])], **ALL_FULL)
    assert len(re.findall(r"<imgpad>|<\|media_pad\|>", next(seetune.show(settings)).text)) == tokens
    assert seetune.train(settings, max_steps=1).metrics["skipped_steps"] == 0


@pytest.mark.parametrize("fault", ["lacks", "has no place for"])
@pytest.mark.parametrize("family", ["kimi_vl", "qwen3_5"])
def test_a_missing_or_unexpected_tensor_is_an_error(job, checkpoint, tmp_path, family, fault):
    folder = shutil.copytree(checkpoint(family), tmp_path / "model")
    tensors = stored_tensors(folder)
    name = next(name for name in tensors if reference.part_of(name) == "projector")
    tensors = (
        {n: t for n, t in tensors.items() if n != name} if fault == "lacks" else tensors | {"stray": torch.ones(1)}
    )
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(seetune.ConfigError, match=f"{fault} 1 tensor"):
        seetune.train(job(model_name_or_path=folder))


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "renamed"),
    [
        ("qwen2_5_vl", {"model.model.language_model.": "model.model.", "model.model.visual.": "model.visual."}),
        (
            "llava",
            {
                "model.model.language_model.": "model.language_model.model.",
                "model.model.vision_tower.": "model.vision_tower.vision_model.",
                "model.model.multi_modal": "model.multi_modal",
            },
        ),
    ],
)
def test_an_adapter_in_an_older_key_layout_loads(job, mixed_rows, tmp_path, family, renamed):
    settings = job(family, learning_rate=0.01, max_steps=2, **modes("lora", "full", "lora"))
    current = seetune.train(settings).output_dir
    old, tensors = shutil.copytree(current, tmp_path / "old"), saved(current)
    for new_prefix, old_prefix in renamed.items():
        tensors = {name.replace(new_prefix, old_prefix): tensor for name, tensor in tensors.items()}
    assert not tensors.keys() & saved(current).keys()
    save_file(tensors, old / "adapter_model.safetensors")
    seetune.train(settings, adapter_name_or_path=old, learning_rate=0, output_dir=tmp_path / "new")
    assert_identical(tmp_path / "new", current)


class TestExperts:
    @pytest.mark.parametrize(
        ("family", "engine"),
        tiers(
            quick=[("qwen3_vl_moe", "fsdp3")],
            full=[
                ("kimi_vl", "deepspeed3"),
                ("qwen3_5_moe", "ddp"),
                ("qwen3_5_moe", "deepspeed3"),
                ("kimi_vl", "fsdp3"),
            ],
        ),
    )
    def test_lora_reaches_them_though_most_are_idle(self, job, family, engine):
        rows = [chat(question, "b") for question in "abcdefg"]
        settings = job(family, rows, lora_target="all,experts", **modes("frozen", "frozen", "lora"))
        settings |= ENGINES[engine] | {"recompute_layers": 1, "per_device_train_batch_size": 1}
        model, _ = assert_matches_reference(settings, rows, train_on(2), step_rows=2)
        adapters = [p for name, p in model.named_parameters() if ".experts." in name and "lora_B" in name]
        assert adapters
        assert all(matrix.any() for matrix in adapters)

    @pytest.mark.parametrize("family", tiers(quick=["qwen3_vl_moe"], full=["qwen3_5_moe"]))
    def test_the_router_loss_is_the_stock_one(self, job, mixed_rows, family):
        def with_router_loss(model, processor, rows):
            (row,) = rows
            inputs, _ = reference.encode(processor, row)
            return (
                reference.step_loss(model, processor, rows) + 0.5 * model(**inputs, output_router_logits=True).aux_loss
            )

        settings = job(family, mixed_rows[:3], moe_aux_loss_coef=0.5, **ALL_FULL)
        assert_matches_reference(settings, mixed_rows[:3], step_rows=1, loss_of=with_router_loss)

    @pytest.mark.full
    @pytest.mark.parametrize("engine", ["fsdp3", "deepspeed3"])
    def test_the_router_loss_on_sharded_ranks(self, job, mixed_rows, tmp_path, engine):
        settings = job("kimi_vl", moe_aux_loss_coef=0.5, pack_tokens=1, max_steps=1, **ALL_FULL)
        alone = seetune.train(settings, per_device_train_batch_size=4, output_dir=tmp_path / "alone").output_dir
        plain = seetune.train(
            settings, moe_aux_loss_coef=0, per_device_train_batch_size=4, output_dir=tmp_path / "plain"
        )
        train_on(2)(settings | ENGINES[engine] | {"per_device_train_batch_size": 2})
        (sharded,), (wanted,) = log_of(settings["output_dir"]), log_of(alone)
        assert wanted["loss"] > plain.metrics["train_loss"] + 0.5
        assert (sharded["loss"], sharded["grad_norm"]) == pytest.approx((wanted["loss"], wanted["grad_norm"]), rel=1e-4)

    def test_transposed_experts_and_unused_tensors_are_saved_as_they_came(self, job, checkpoint, tmp_path):
        for family, extra in (("qwen3_vl_moe", {}), ("qwen3_5_moe", {"mtp.fc.weight": torch.rand(3, 2)})):
            folder = shutil.copytree(checkpoint(family), tmp_path / family)
            before = {n: t.mT.contiguous() if n.endswith("_proj") else t for n, t in stored_tensors(folder).items()}
            save_file(before | extra, folder / "model.safetensors")
            settings = job(model_name_or_path=folder, output_dir=folder / "run", learning_rate=0, max_steps=1)
            after = stored_tensors(seetune.train(settings, finetuning_type="full").output_dir)
            torch.testing.assert_close(after, before | extra, atol=0, rtol=0, check_dtype=False)
