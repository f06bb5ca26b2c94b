"""Weight files beside an adapter or a model are loaded, refused or named."""

import os
import re
import shutil

import pytest
import reference
import torch
from factors import tiers
from harness import json_of, log_of, loss_on, parameters, saved
from loading import tuned
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

import seetune

OLD_NAMES = {"model.visual.": "visual.", "model.language_model.": "model."}
LLAVA_NAMES = {
    "model.multi_modal_projector.linear_1.": "model.mm_projector.0.",
    "model.multi_modal_projector.linear_2.": "model.mm_projector.2.",
    "model.language_model.": "model.",
}


def renamed(tensors, names):
    for new, old in names.items():
        tensors = {key.replace(f"base_model.model.{new}", f"base_model.model.{old}"): t for key, t in tensors.items()}
    return tensors


def other_tools_run(base, folder, file, trains="merger", targets=("q_proj",), frozen_too=False, names=None):
    """As those tools save: PEFT's folder, and PEFT's parameter names in a second file. Returns the trained model."""
    torch.manual_seed(0)
    model = get_peft_model(reference.load(base), LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False))
    others = {name: parameter for name, parameter in model.named_parameters() if "lora_" not in name}
    trained = {name: parameter for name, parameter in others.items() if re.search(trains, name)}
    for parameter in trained.values():
        parameter.data = parameter.data + 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    save_file(renamed(saved(folder), names or {}), folder / "adapter_model.safetensors")
    tensors = renamed({name: p.data for name, p in (others if frozen_too else trained).items()}, names or {})
    (torch.save if file.endswith(".bin") else save_file)(tensors, folder / file)
    return model


RUNS = {
    "Qwen-VL-Series-Finetune": ("qwen2_5_vl", "non_lora_state_dict.bin", {"trains": "visual"}),
    "ms-swift": ("qwen2_5_vl", "vit.safetensors", {"trains": "visual"}),
    "LLaVA": (
        "llava",
        "non_lora_trainables.bin",
        {"trains": "projector", "targets": ["up_proj"], "names": LLAVA_NAMES},
    ),
    "older transformers": ("qwen2_5_vl", "non_lora_state_dict.bin", {"names": OLD_NAMES}),
    "under LoRA": ("qwen2_5_vl", "non_lora_state_dict.bin", {"targets": ["q_proj", "mlp.0"], "names": OLD_NAMES}),
    "a tied embedding": ("qwen2_5_vl", "non_lora_state_dict.bin", {"trains": "embed_tokens"}),
    "the whole model": ("qwen2_5_vl", "non_lora_state_dict.bin", {"trains": "mlp.0.weight", "frozen_too": True}),
}


@pytest.mark.parametrize("run", tiers(quick=["LLaVA", "under LoRA", "a tied embedding", "the whole model"], full=RUNS))
def test_they_are_merged_trained_on_and_carried_into_the_next_adapter(job, mixed_rows, tmp_path, run):
    family, file, options = RUNS[run]
    settings = job(family, max_steps=1, learning_rate=0, per_device_train_batch_size=len(mixed_rows))
    base, adapter = settings["model_name_or_path"], tmp_path / "adapter"
    model = other_tools_run(base, adapter, file, **options)
    loss, wanted = loss_on(model, base, mixed_rows), parameters(model.merge_and_unload())

    ours = tuned(base, adapter)
    ours.merge()
    torch.testing.assert_close(parameters(ours.stock), wanted)

    output = seetune.train(settings, adapter_name_or_path=adapter).output_dir
    assert log_of(output)[0]["loss"] == pytest.approx(loss, rel=1e-5)
    assert loss_on(reference.load(base, output), base, mixed_rows) == pytest.approx(loss, rel=1e-5)
    if options.get("frozen_too"):
        assert json_of(output, "adapter_config.json")["modules_to_save"] == ["model.visual.merger.mlp.0"]


@pytest.fixture
def adapter(checkpoint, tmp_path):
    folder = tmp_path / "adapter"
    other_tools_run(checkpoint("qwen2_5_vl"), folder, "non_lora_state_dict.bin")
    return folder


def test_eval_and_export_load_them(job, mixed_rows, tmp_path, capsys):
    settings, adapter = job(), tmp_path / "adapter"
    base = settings["model_name_or_path"]
    model = other_tools_run(base, adapter, "vit.safetensors")
    result = seetune.eval(adapter, eval_dataset=settings["dataset"], max_new_tokens=1)
    assert result.tuned["loss"] == pytest.approx(loss_on(model, base, mixed_rows), rel=1e-5)
    exported = reference.load(seetune.export(adapter, tmp_path / "out", infer_dtype="float32").folder)
    torch.testing.assert_close(parameters(exported), parameters(model.merge_and_unload()))
    assert capsys.readouterr().err.count("vit.safetensors") == 2


def test_a_trained_language_layer_is_not_quantized_when_the_adapter_goes_on(job, mixed_rows, tmp_path):
    settings = job(max_steps=1, learning_rate=0, quantization_bit=4, per_device_train_batch_size=len(mixed_rows))
    base, adapter = settings["model_name_or_path"], tmp_path / "adapter"
    other_tools_run(base, adapter, "non_lora_state_dict.bin", trains="layers.0.mlp.up_proj", frozen_too=True)
    output = seetune.train(settings, adapter_name_or_path=adapter).output_dir
    model = tuned(base, output, quantization_bit=4).stock.to(torch.float32)
    assert log_of(output)[0]["loss"] == pytest.approx(loss_on(model, base, mixed_rows), rel=1e-5)
    name = "model.language_model.layers.0.mlp.up_proj.weight"
    assert torch.equal(
        model.get_parameter(name), torch.load(adapter / "non_lora_state_dict.bin")[f"base_model.model.{name}"].float()
    )


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("file", ["non_lora_state_dict.bin", "adapter_model.bin"])
def test_a_pickle_with_more_than_tensors_is_refused(job, adapter, tmp_path, file):
    if file == "adapter_model.bin":
        (adapter / "adapter_model.safetensors").unlink()
    for content in ({"weight": MakesAFolder(tmp_path / "ran")}, {"step": 3}, [torch.ones(1)]):
        torch.save(content, adapter / file)
        assert re.search(f"{file} holds more than tensors", seetune.check(job(adapter_name_or_path=adapter)).refusal)
    assert not (tmp_path / "ran").exists()


BIAS = "base_model.model.model.visual.merger.mlp.0.bias"


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("mm_projector.bin", {BIAS: torch.ones(1)}, "holds mm_projector.bin, which may be trained weights"),
        ("head.pt", {}, "holds head.pt"),
        ("extra.safetensors", {}, "holds extra.safetensors"),
        ("non_lora_trainables.bin", {BIAS: torch.ones(1)}, "hold different values of .*mlp.0.bias"),
        ("non_lora_state_dict.bin", {BIAS: torch.ones(1)}, "mlp.0.bias has another shape"),
        ("non_lora_state_dict.bin", {"base_model.model.score.weight": torch.ones(1)}, "has no score.weight"),
        ("non_lora_state_dict.bin", b"", "cannot load .*non_lora_state_dict.bin"),
        ("vit.safetensors", b"torn", "cannot load .*vit.safetensors"),
    ],
)
def test_what_cannot_be_placed_is_refused(job, adapter, file, content, message):
    if isinstance(content, bytes):
        (adapter / file).write_bytes(content)
    else:
        torch.save(content, adapter / file)
    assert re.search(message, seetune.check(job(adapter_name_or_path=adapter)).refusal)


def test_a_second_set_of_weights_is_named_and_a_trainers_state_is_not(job, checkpoint, adapter, tmp_path, capsys):
    base = shutil.copytree(checkpoint("qwen2_5_vl"), tmp_path / "base")
    state = ["training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state.pth", "rng_state_3.pth", "scaler.pt"]
    for folder, strays in ((base, ["pytorch_model.bin", "vit.safetensors"]), (adapter, ["adapter_model.bin"])):
        (folder / "checkpoint-5").mkdir()
        for name in (*state, *strays, "checkpoint-5/model.safetensors"):
            (folder / name).touch()
    settings = {"model_name_or_path": str(base), "adapter_name_or_path": str(adapter)}
    for use in (
        lambda: seetune.train(job(max_steps=1, **settings)),
        lambda: seetune.chat(settings, "Hi", max_new_tokens=1),
    ):
        use()
        said = re.findall("also holds (.*?), which is not loaded", " ".join(capsys.readouterr().err.split()))
        assert list(dict.fromkeys(said)) == ["pytorch_model.bin, vit.safetensors", "adapter_model.bin"]


def test_an_adapter_in_a_models_folder_is_refused(job, checkpoint, adapter):
    shutil.copytree(checkpoint("qwen2_5_vl"), adapter, dirs_exist_ok=True)
    assert re.search("holds an adapter", seetune.check(job(model_name_or_path=adapter)).refusal)
