"""`seetune export --format gguf`, from a run to its folder."""

import resource
import shutil

import faults
import pytest
import toys
from gguf import GGUFReader
from gguf_toys import converted, needs_server, served, text_toy
from harness import command

import seetune
from seetune.core.errors import ConfigError, ResourceError

ONE_STEP = {"max_steps": 1, "learning_rate": 1e-2, "use_cpu": True, "save_strategy": "no", "plot_loss": False}
QUESTION = [{"role": "user", "content": "Who?"}]


def trained(base, folder, **settings):
    rows = toys.write_rows(folder / "rows.jsonl", [toys.chat("Who?", "A <new> one")])
    own = {"model_name_or_path": str(base), "dataset": str(rows), "output_dir": str(folder / "run")}
    return seetune.train(ONE_STEP | own | settings).output_dir


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its vocabulary has grown beyond the rows of its base, whose head is tied."""
    folder = tmp_path_factory.mktemp("gguf")
    base = text_toy("qwen3", folder / "base", vocab_size=270)
    (base / "README.md").write_text("---\nlicense: other\nlicense_name: toy\n---\n")
    run = trained(base, folder, add_special_tokens="<new>")
    seetune.eval(run, eval_dataset=str(folder / "rows.jsonl"), max_new_tokens=2)
    return run


@pytest.fixture(scope="module")
def exported(run):
    done = command("export", run, "--to", run.parent / "out", "--format", "gguf")
    assert done.returncode == 0, done.stderr
    return run.parent / "out", done


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def test_the_folder_has_only_the_files_of_llama_cpp(exported, run):
    folder, done = exported
    assert names_in(folder) == {"model.gguf", "Modelfile", "README.md", "seetune_export.json", "seetune_files.json"}
    assert "in f16" in done.stdout
    assert "Verified at level" in done.stdout
    assert not any(str(run.parent).encode() in path.read_bytes() for path in folder.iterdir())
    fields = GGUFReader(folder / "model.gguf").fields
    assert [fields[f"general.{key}"].contents() for key in ("name", "license", "license.name")] == [
        "out",
        "other",
        "toy",
    ]
    assert "<new>" in fields["tokenizer.ggml.tokens"].contents()


def test_the_card_does_not_give_the_runs_scores_as_those_of_the_files(exported):
    card = (exported[0] / "README.md").read_text()
    assert "## Results on" in card
    assert "They were not measured on these GGUF files." in card


@needs_server
def test_a_request_without_parameters_gets_the_greedy_answer(exported):
    """A grammar keeps the toy to whole characters, without which the server fails."""
    request = {"messages": QUESTION, "max_tokens": 12, "grammar": "root ::= [a-z]{12}"}
    with served(exported[0] / "model.gguf") as server:
        unasked, greedy, sampled = (
            server.ask("/v1/chat/completions", request | own)["choices"][0]["message"]["content"]
            for own in ({}, {"top_k": 1}, {"temperature": 1.0, "seed": 0})
        )
    assert unasked == greedy != sampled


@needs_server
def test_a_run_that_samples_gives_the_server_its_settings(tmp_path):
    own = {"temperature": 0.5, "top_k": 7, "top_p": 0.75}
    file = converted(text_toy("qwen2", tmp_path / "base"), tmp_path / "out", **own, repetition_penalty=1.25)
    with served(file) as server:
        request = {"prompt": "a", "n_predict": 1, "grammar": "root ::= [a-z]+"}
        used = server.ask("/completion", request)["generation_settings"]
    assert {key: used[key] for key in (*own, "min_p", "repeat_penalty")} == own | {"min_p": 0, "repeat_penalty": 1.25}
    assert used["repeat_last_n"] > 64
    assert used["samplers"][:4] == ["penalties", "temperature", "top_k", "top_p"]


def test_seetune_does_not_run_a_gguf_export(exported, run, tmp_path):
    folder, rows = exported[0], str(run.parent / "rows.jsonl")
    for use in (
        lambda: seetune.Chat(folder),
        lambda: seetune.Chat(folder / "model.gguf"),
        lambda: seetune.Chat(model_name_or_path=str(folder)).ask("Who?"),
        lambda: seetune.eval(folder, eval_dataset=rows),
        lambda: seetune.export(folder, tmp_path / "again"),
        lambda: trained(folder, tmp_path),
    ):
        with pytest.raises(ConfigError, match="is a GGUF export"):
            use()


def test_training_does_not_replace_a_gguf_export(exported, run, tmp_path):
    folder = shutil.copytree(exported[0], tmp_path / "run")
    with pytest.raises(ConfigError, match="overwrite_output_dir"):
        trained(run.parent / "base", tmp_path)
    assert names_in(folder) == names_in(exported[0])


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("qwen_vl", "llama.cpp cannot run models of the type qwen\\."),
        ("kimi_vl", "seetune has no GGUF table for models of the type kimi_vl,"),
        ("internvl", "seetune has no GGUF table for models of the type internvl,"),
    ],
)
def test_other_families_are_refused_before_their_weights_load(family, message, checkpoint, tmp_path):
    base = checkpoint(family)
    with faults.no_loading(), pytest.raises(ConfigError, match=message):
        seetune.export({"model_name_or_path": str(base)}, tmp_path / "out", "gguf")
    assert not names_in(tmp_path / "out")


def test_unknown_types_and_formats_are_refused_before_the_weights_load(run, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    for settings, message in (
        ({"format": "gguf", "gguf_type": "Q4_K_M"}, "gguf_type: q4_k_m needs .*llama-quantize"),
        ({"format": "gguf", "gguf_type": "int4"}, "gguf_type"),
        ({"format": "onnx"}, "safetensors or gguf"),
    ):
        with faults.no_loading(), pytest.raises(ConfigError, match=message):
            seetune.export(run, tmp_path / "out", **settings)


@pytest.mark.full
def test_an_export_replaces_one_of_either_format_and_nothing_else(exported, run, tmp_path, capfd):
    folder = shutil.copytree(exported[0], tmp_path / "out")
    of_gguf = names_in(folder)
    assert seetune.export(run, folder, gguf_type="q8_0").verified is None
    assert "gguf_type: no effect" in capfd.readouterr().err
    assert not {"model.gguf", "Modelfile"} & names_in(folder)
    result = seetune.export(run, folder, format="gguf", gguf_type="q8_0")
    assert (result.format, result.dtype, names_in(folder)) == ("gguf", "q8_0", of_gguf)
    (folder / "model.gguf").write_bytes(b"mine")
    with pytest.raises(ConfigError, match=r"holds model\.gguf, which has changed"):
        seetune.export(run, folder, format="gguf")


@pytest.mark.full
def test_a_failed_export_leaves_the_earlier_one(run, exported, tmp_path):
    """The merged weights fit under the limit on a file's size, and model.gguf in f32 does not."""
    folder = shutil.copytree(exported[0], tmp_path / "out")
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    (folder / ".seetune-partial/merged").mkdir(parents=True)  # of an export that was killed
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(1.5 * len(before["model.gguf"])), limits[1]))
    try:
        with pytest.raises(ResourceError, match=r"Cannot write \S+model\.gguf"):
            seetune.export(run, folder, "gguf", gguf_type="f32", infer_dtype="bfloat16")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.full
def test_an_update_that_f16_would_lose_is_exported_in_f32(tmp_path, capfd):
    run = trained(text_toy("qwen2", tmp_path / "base"), tmp_path, learning_rate=1e-6)
    assert seetune.export(run, tmp_path / "out", "gguf").dtype == "f32"
    assert seetune.export(run, tmp_path / "out", "gguf", gguf_type="f16").dtype == "f16"
    assert "gguf_type=f32 keeps all of it" in " ".join(capfd.readouterr().err.split())


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama-quantize is not installed")
@pytest.mark.parametrize("gguf_type", ["q4_k_m", "q2_k"])
def test_k_quants(gguf_type, tmp_path, capfd):
    """The rows of the two down projections are no multiple of 256."""
    base = text_toy("qwen2", tmp_path / "base", hidden_size=256, intermediate_size=96)
    result = seetune.export({"model_name_or_path": str(base)}, tmp_path / "out", "gguf", gguf_type=gguf_type)
    assert "2 of them fell back" in " ".join(capfd.readouterr().err.split())
    types = {one.name: one.tensor_type.name for one in GGUFReader(result.folder / "model.gguf").tensors}
    assert types["blk.0.ffn_up.weight"] == gguf_type[:4].upper()
    assert str(tmp_path).encode() not in (result.folder / "model.gguf").read_bytes()
