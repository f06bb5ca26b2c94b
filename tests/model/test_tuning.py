"""What trains, at which rate, and what is saved of it."""

import math
import re
from pathlib import Path

import faults
import pytest
import reference
import torch
import toys
import zoo
from factors import tiers
from harness import PLAIN_SGD, assert_identical, assert_same_update, json_of, log_of, modes, parameters, saved
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoProcessor, get_scheduler

import seetune


def changed(base, output):
    before, after = parameters(reference.load(base)), parameters(reference.load(output))
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_target": "q_proj,v_porj"}, "lora_target: 'v_porj' matches no linear layer. Did you mean 'v_proj'?"),
        ({"lora_target": "q_proj,qkv"}, "'qkv' is in the vision part, which does not train with LoRA"),
        ({"lora_target": "q_proj", "freeze_vision_tower": False}, "reaches no layer of the vision part"),
        ({"lora_target": "lm_head"}, "Name it under additional_target"),
        ({"additional_target": "mreger"}, "additional_target: 'mreger' matches no module. Did you mean 'merger'?"),
        ({"finetuning_type": "freeze", "freeze_trainable_layers": 3}, "a model of 2 language layers"),
        ({"template": "llama3"}, "template: llama3 is not for Qwen2.5-VL"),
        ({"image_size": 448}, "Use image_max_pixels"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "lr_scheduler_kwargs do not fit"),
        ({"rows": [toys.chat("Hi", "Hello")], "train_vision": "lora"}, "no training row has media"),
    ],
)
def test_a_mistake_is_found_before_any_weight_is_read(job, settings, message):
    with faults.no_loading(), pytest.raises(seetune.ConfigError, match=re.escape(message)):
        seetune.train(job(**settings))


def test_a_name_shared_by_vision_encoder_and_language_model_stays_in_its_part(job):
    output = seetune.train(job(lora_target="gate_proj", max_steps=1)).output_dir
    layers = {name.split(".lora_")[0] for name in saved(output)}
    assert layers == {f"base_model.model.model.language_model.layers.{number}.mlp.gate_proj" for number in (0, 1)}


def test_additional_target_trains_in_full_whatever_is_frozen(job, capsys):
    settings = job(additional_target="merger", max_steps=2, learning_rate=0.01)
    seetune.train(settings)
    base = reference.load(settings["model_name_or_path"])
    tuned = reference.load(settings["model_name_or_path"], settings["output_dir"]).merge_and_unload()
    for (name, before), after in zip(
        base.model.visual.named_parameters(), tuned.model.visual.parameters(), strict=True
    ):
        assert torch.equal(before, after) != name.startswith("merger")
    assert re.search(r"vision +frozen.*\n.*projector +full.*\n.*language +LoRA on 14 layers", capsys.readouterr().err)


@pytest.mark.parametrize(("layers", "number"), [(1, 1), (-1, 0)])
def test_freeze_trains_the_named_modules_of_the_named_layers(job, layers, number):
    settings = job("qwen2_vl", finetuning_type="freeze", freeze_trainable_layers=layers, max_steps=1)
    seetune.train(settings, freeze_trainable_modules="mlp", freeze_extra_modules="lm_head")
    mlp = {f"model.language_model.layers.{number}.mlp.{name}_proj.weight" for name in ("gate", "up", "down")}
    assert changed(settings["model_name_or_path"], settings["output_dir"]) == mlp | {"lm_head.weight"}


def test_adamw_with_warm_up_decay_and_clipping_is_pytorchs(job, mixed_rows):
    settings = job("smolvlm", finetuning_type="full", disable_shuffling=True, per_device_train_batch_size=3)
    settings |= {"learning_rate": 1e-2, "weight_decay": 0.5, "adam_beta2": 0.9, "adam_epsilon": 1e-4}
    seetune.train(settings, lr_scheduler_type="cosine", warmup_ratio=0.3, num_train_epochs=1, max_grad_norm=0.5)

    model = reference.load(settings["model_name_or_path"])
    processor, start = AutoProcessor.from_pretrained(settings["model_name_or_path"]), parameters(model)
    trained = {name: p for name, p in model.named_parameters() if reference.part_of(name) == "language"}
    groups = [{"params": [p], "weight_decay": 0 if "norm" in name else 0.5} for name, p in trained.items()]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, betas=(0.9, 0.9), eps=1e-4)
    schedule, rates = get_scheduler("cosine", optimizer, math.ceil(0.3 * 4), 4), []
    for first in range(0, len(mixed_rows), 3):
        reference.step_loss(model, processor, mixed_rows[first : first + 3]).backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), 0.5)
        rates += schedule.get_last_lr()[:1]
        optimizer.step()
        schedule.step()
        model.zero_grad()
    assert [line["lr"] for line in log_of(settings["output_dir"])] == pytest.approx(rates)
    got = parameters(reference.load(settings["output_dir"]))
    assert_same_update(start, {name: got[name] for name in trained}, {name: p.detach() for name, p in trained.items()})


def test_lora_plus_speeds_up_the_b_matrices_only(job, tmp_path):
    settings = job(**PLAIN_SGD, max_steps=1)
    plain = saved(seetune.train(settings).output_dir)
    faster = saved(seetune.train(settings, loraplus_lr_ratio=16, output_dir=tmp_path / "plus").output_dir)
    torch.testing.assert_close(faster, {name: t * (16 if "lora_B" in name else 1) for name, t in plain.items()})


@pytest.mark.parametrize("use_dora", tiers(quick=[True], full=[False]))
def test_continuing_an_adapter_equals_training_on(job, tmp_path, use_dora):
    settings = job(**PLAIN_SGD, **modes("lora", "full", "lora"), use_dora=use_dora, num_train_epochs=1)
    first = seetune.train(settings).output_dir
    second = seetune.train(settings, adapter_name_or_path=first, output_dir=tmp_path / "second").output_dir
    assert_identical(second, seetune.train(settings, num_train_epochs=2, output_dir=tmp_path / "both").output_dir)


@pytest.fixture
def peft_adapter(checkpoint, tmp_path):
    """Made by stock PEFT, which unties the embedding from the head."""
    config = LoraConfig(
        r=3, target_modules=["q_proj", "qkv"], modules_to_save=["embed_tokens"], init_lora_weights=False
    )
    model = get_peft_model(reference.load(checkpoint("qwen2_5_vl")), config)
    model.get_input_embeddings().weight.data *= 1.5
    model.save_pretrained(tmp_path / "peft")
    return tmp_path / "peft"


@pytest.mark.parametrize("create_new_adapter", [False, True])
def test_a_stock_adapter_is_the_starting_point(job, mixed_rows, peft_adapter, create_new_adapter):
    settings = job(adapter_name_or_path=peft_adapter, create_new_adapter=create_new_adapter, max_steps=1)
    seetune.train(settings, per_device_train_batch_size=len(mixed_rows))
    base, output = settings["model_name_or_path"], settings["output_dir"]
    wanted = reference.step_loss(reference.load(base, peft_adapter), AutoProcessor.from_pretrained(base), mixed_rows)
    assert log_of(output)[0]["loss"] == pytest.approx(wanted.item(), rel=1e-5)
    assert json_of(output, "adapter_config.json")["r"] == (8 if create_new_adapter else 3)
    if not create_new_adapter:  # what does not train is carried along as it was
        before, after = saved(peft_adapter), saved(output)
        assert {name for name in before if not torch.equal(before[name], after[name])} == {
            n for n in before if "q_proj" in n
        }


def test_an_adapter_that_does_not_fit_is_refused(job, peft_adapter):
    with pytest.raises(seetune.ConfigError, match="does not fit this model"):
        seetune.train(job("smolvlm", adapter_name_or_path=peft_adapter))
    tensors = saved(peft_adapter)
    del tensors[next(name for name in tensors if "lora_B" in name)]
    save_file(tensors, peft_adapter / "adapter_model.safetensors")
    with pytest.raises(seetune.ConfigError, match="only one of the two has .*lora_B"):
        seetune.train(job(adapter_name_or_path=peft_adapter))


def test_a_model_with_a_missing_tensor_is_refused(job, tmp_path):
    folder = zoo.make_checkpoint("qwen2_vl", tmp_path / "model")
    tensors = saved(folder)
    del tensors["visual.merger.ln_q.bias"]
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(seetune.ConfigError, match="lacks 1 tensors, such as .*ln_q.bias"):
        seetune.train(job(model_name_or_path=folder))


@pytest.mark.parametrize(
    ("family", "limit"), [("qwen2_vl", {"image_max_pixels": 4000}), ("smolvlm", {"image_size": 16})]
)
def test_the_saved_processor_gives_the_tokens_of_training(job, mixed_rows, family, limit):
    settings = job(family, max_steps=1, **limit)
    output = seetune.train(settings).output_dir
    inputs, _ = reference.encode(AutoProcessor.from_pretrained(output), mixed_rows[2])
    assert inputs["input_ids"][0].tolist() == next(seetune.show(settings, row=3)).input_ids
    assert len(inputs["input_ids"][0]) < len(next(seetune.show(job(family), row=3)).input_ids)


def test_the_output_folder(job, tmp_path):
    settings = job(finetuning_type="full", val_size=2, eval_strategy="epoch", num_train_epochs=2, plot_loss=True)
    result = seetune.train(settings, hf_hub_token="hf_secret", default_system="Costs \\${5}")
    output = Path(settings["output_dir"])
    assert {path.name for path in output.iterdir()} >= {
        *("model.safetensors", "config.json", "tokenizer.json", "processor_config.json", "chat_template.jinja"),
        *("trainer_log.jsonl", "trainer_state.json", "train_results.json", "eval_results.json", "all_results.json"),
        *("training_loss.png", "training_eval_loss.png", "run.json", "seetune_config.yaml", "data_accounts.json"),
    }
    assert saved(output).keys() == saved(settings["model_name_or_path"]).keys()
    assert result.metrics == json_of(output, "train_results.json") | json_of(output, "eval_results.json")
    assert log_of(output)[0].keys() >= {
        *("current_steps", "total_steps", "loss", "lr", "grad_norm", "epoch", "percentage", "elapsed_time"),
    }
    assert [line["current_steps"] for line in log_of(output) if "eval_loss" in line] == [2, 4]
    assert json_of(output, "trainer_state.json")["global_step"] == 4
    run = json_of(output, "run.json")
    assert (run["format_version"], run["engine"], run["zero_stage"], run["first_step"]) == (2, "torch", 0, 0)
    assert not any(b"hf_secret" in path.read_bytes() for path in output.iterdir())
    assert_identical(output, seetune.train(output / "seetune_config.yaml", output_dir=tmp_path / "again").output_dir)


def test_evaluation_alone_trains_nothing(job, mixed_rows):
    settings = job(do_train=False)
    base = settings["model_name_or_path"]
    result = seetune.train(settings, eval_dataset=settings["dataset"], dataset=None)
    wanted = reference.step_loss(reference.load(base), AutoProcessor.from_pretrained(base), mixed_rows)
    assert result.metrics == {"eval_loss": pytest.approx(wanted.item(), rel=1e-5)}
    assert not list(result.output_dir.glob("*.safetensors"))


@pytest.mark.parametrize(("family", "template"), [("qwen2_5_vl", "qwen2_5_vl"), ("smolvlm", None)])
def test_the_saved_model_stops_at_the_end_token_that_it_learned(job, family, template):
    row = toys.chat("Q", "Yes")
    settings = job(family, [row], finetuning_type="full", learning_rate=0.02, max_steps=30, template=template)
    output = seetune.train(settings).output_dir
    processor = AutoProcessor.from_pretrained(output)
    inputs, labels = reference.encode(processor, row)
    prompt = inputs["input_ids"][:, : int((labels < 0).sum())]
    generated = reference.load(output).generate(input_ids=prompt, do_sample=False, max_new_tokens=20)
    assert generated.tolist() == inputs["input_ids"][:, :-1].tolist()
