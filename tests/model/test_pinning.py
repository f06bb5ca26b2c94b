"""A model opens on the weights that it was trained on, or on others that were named on purpose."""

import hashlib
import json
import os
import shutil
import time
from pathlib import Path

import huggingface_hub
import pytest
import reference
import torch
import toys
import yaml
from factors import tiers
from harness import assert_identical, json_of, saved
from safetensors.torch import save_file
from toys import chat

import seetune
from seetune.config.dialects.arguments import merge
from seetune.config.stored_yaml import to_yaml
from seetune.core import digests

ROWS = [chat("Hi", "Yo"), chat("Q", "A")]
FIRST, SECOND = "1" * 40, "2" * 40


def change_weights(folder):
    weights = {name: tensor * 1.1 for name, tensor in saved(folder).items()}
    save_file(weights, Path(folder, "model.safetensors"), metadata={"format": "pt"})


def loss_of(base, adapter=None):
    return reference.step_loss(reference.load(base, adapter), reference.processor_of(base), ROWS).item()


def tuned_loss(run, **overrides):
    return seetune.eval(run, base=False, **overrides).tuned["loss"]


@pytest.fixture
def settings(job, checkpoint, tmp_path):
    base = shutil.copytree(checkpoint("qwen2_5_vl"), tmp_path / "base")
    own = job(rows=ROWS, model_name_or_path=str(base), learning_rate=1e-2, max_steps=4, max_new_tokens=1)
    return own | {"eval_dataset": own["dataset"], "save_strategy": "steps", "save_steps": 2}


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a folder into a hub cache as the commit that `main` is at. Nothing is fetched."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def publish(name, commit, folder):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        snapshot = shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)
        return snapshot

    return publish


def test_a_hub_model_stays_at_the_commit_that_was_trained(settings, publish, tmp_path):
    first = publish("maker/model", FIRST, settings["model_name_or_path"])
    settings |= {"model_name_or_path": "maker/model", "cache_dir": str(tmp_path / "hub")}
    run = seetune.train(settings).output_dir
    change_weights(second := publish("maker/model", SECOND, first))
    wanted = pytest.approx(loss_of(first, run), rel=1e-5)

    assert json_of(run, "adapter_config.json")["revision"] == FIRST
    assert tuned_loss(run) == wanted
    file = {key: settings[key] for key in ("model_name_or_path", "cache_dir", "eval_dataset", "max_new_tokens")}
    assert tuned_loss(file, adapter_name_or_path=run) == wanted
    assert tuned_loss(run, model_revision="main") == pytest.approx(loss_of(second, run), rel=1e-5)
    branch = seetune.train(settings, resume_from_checkpoint=run / "checkpoint-2", output_dir=tmp_path / "branch")
    assert_identical(branch.output_dir, run)
    export = seetune.export(run, tmp_path / "export").folder
    assert loss_of(export) == wanted
    assert json_of(export, "seetune_export.json")["source"]["commit"] == FIRST
    shutil.rmtree(first)
    with pytest.raises(seetune.ConfigError, match=FIRST):
        tuned_loss(run)


@pytest.mark.full
def test_a_hub_adapter_under_a_run_stays_at_its_commit(settings, publish, tmp_path):
    one, other = (seetune.train(settings, seed=seed, output_dir=tmp_path / str(seed)).output_dir for seed in (1, 2))
    publish("maker/adapter", FIRST, one)
    stacked = {"adapter_name_or_path": "maker/adapter", "create_new_adapter": True, "cache_dir": tmp_path / "hub"}
    result = seetune.train(settings | stacked)
    publish("maker/adapter", SECOND, other)
    assert tuned_loss(result.output_dir) == pytest.approx(result.metrics["eval_loss"], rel=1e-5)


@pytest.mark.full
@pytest.mark.parametrize(("exported", "trained_on"), [(True, None), (False, 0)])
def test_rows_are_not_held_out_from_an_export_on_the_hub(settings, publish, tmp_path, exported, trained_on):
    base = settings["model_name_or_path"]
    if exported:
        base = seetune.export(seetune.train(settings).output_dir, tmp_path / "export").folder
    publish("maker/model", FIRST, base)
    later = toys.write_rows(tmp_path / "later.jsonl", [chat("Other", "rows")])
    hub = {"model_name_or_path": "maker/model", "cache_dir": tmp_path / "hub"}
    run = seetune.train(settings | hub, dataset=later, output_dir=tmp_path / "second").output_dir
    assert seetune.eval(run, base=False).trained_on == trained_on


def test_a_base_that_has_changed_is_refused_unless_it_is_named(settings, tmp_path, capsys):
    base, run = settings["model_name_or_path"], seetune.train(settings).output_dir
    moved = shutil.copytree(base, tmp_path / "moved")
    change_weights(base)
    file = {"model_name_or_path": base, "adapter_name_or_path": run}
    for command in (
        lambda: seetune.train(settings),
        lambda: seetune.train(settings | file, output_dir=tmp_path / "continued"),
        lambda: seetune.eval(run),
        lambda: seetune.eval(run / "checkpoint-2"),
        lambda: seetune.chat(run, "Hi"),
        lambda: seetune.export(run, tmp_path / "export"),
        lambda: seetune.export(file, tmp_path / "export"),
    ):
        with pytest.raises(seetune.ConfigError, match="base has other weights by now"):
            command()

    capsys.readouterr()
    assert tuned_loss(run, model_name_or_path=moved) == pytest.approx(loss_of(moved, run), rel=1e-5)
    seetune.train(settings, model_name_or_path=moved)
    assert "another model" not in capsys.readouterr().err
    assert tuned_loss(run, model_name_or_path=base) == pytest.approx(loss_of(base, run), rel=1e-5)
    assert "was trained on another model" in capsys.readouterr().err
    assert "With another model_name_or_path" in (run / "report.html").read_text()
    shutil.rmtree(base)
    with pytest.raises(seetune.ConfigError, match="base, which is gone. Add model_name_or_path="):
        tuned_loss(run)


def test_a_bases_template_counts_and_its_layout_does_not(settings):
    base, run = Path(settings["model_name_or_path"]), seetune.train(settings).output_dir
    (base / "config.json").write_text(json.dumps(json_of(base, "config.json"), indent=7, sort_keys=True))
    tuned_loss(run)
    template = base / "chat_template.jinja"
    template.write_text("Note. " + template.read_text())
    with pytest.raises(seetune.ConfigError, match="another chat_template.jinja"):
        tuned_loss(run)


@pytest.mark.parametrize("first_stage", tiers(quick=["lora"], full=["full"]))
def test_a_second_stage_notices_that_the_first_was_trained_again(settings, tmp_path, first_stage):
    first = settings | {"finetuning_type": first_stage, "output_dir": tmp_path / "first"}
    on_top = {"model_name_or_path": first["output_dir"]}
    if first_stage == "lora":
        on_top = {"adapter_name_or_path": first["output_dir"], "create_new_adapter": True}
    seetune.train(first)
    second = seetune.train(settings | on_top).output_dir
    seetune.train(first, learning_rate=2e-2, overwrite_output_dir=True)
    for command in (lambda: seetune.train(settings | on_top), lambda: seetune.eval(second)):
        with pytest.raises(seetune.ConfigError, match="first has (other weights|changed)"):
            command()


def test_a_full_model_is_not_compared_with_another_base(settings):
    run = seetune.train(settings, finetuning_type="full").output_dir
    change_weights(settings["model_name_or_path"])
    with pytest.raises(seetune.ConfigError, match="(?s)other weights.*--no-base"):
        seetune.eval(run)
    assert tuned_loss(run) == pytest.approx(loss_of(run), rel=1e-5)


def test_a_changed_reference_model_is_noticed(settings, job, tmp_path):
    other = shutil.copytree(settings["model_name_or_path"], tmp_path / "reference")
    said = [{"role": "assistant", "content": text} for text in ("Yes", "No")]
    pair = {"messages": [{"role": "user", "content": "Q"}], "chosen": said[0], "rejected": said[1]}
    settings |= {"dataset": job(rows=[pair])["dataset"], "stage": "dpo", "ref_model": other}
    seetune.train(settings)
    change_weights(other)
    with pytest.raises(seetune.ConfigError, match="the reference model: .* has other weights"):
        seetune.train(settings)


@pytest.mark.full
def test_each_model_keeps_its_own_settings_when_the_folder_is_used_again(settings, tmp_path):
    run = seetune.train(settings, default_system="Be brief.").output_dir
    before = [tuned_loss(folder) for folder in (run, run / "checkpoint-2")]
    change_weights(other := shutil.copytree(settings["model_name_or_path"], tmp_path / "other"))
    broken = toys.noise(tmp_path / "broken.jpg", 200, 200)
    broken.write_bytes(broken.read_bytes()[:2000])
    rows = toys.write_rows(tmp_path / "second.jsonl", [ROWS[0], chat("<image>Q", "A", images=[str(broken)])])
    second = {"model_name_or_path": other, "default_system": "Ramble.", "dataset": rows, "disable_shuffling": True}
    with pytest.raises(seetune.DataError):
        seetune.train(settings | second, overwrite_output_dir=True, per_device_train_batch_size=1, on_bad_row="stop")
    assert [tuned_loss(folder) for folder in (run, run / "checkpoint-2")] == before


def test_damaged_weights_do_not_answer(settings):
    run = seetune.train(settings).output_dir
    file = run / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-64] + bytes(64))
    with pytest.raises(seetune.ConfigError, match="adapter_model.safetensors has changed since seetune wrote it"):
        seetune.chat(run, "Hi")


@pytest.mark.full
def test_an_adapter_named_beside_a_model_folder_is_applied(settings, tmp_path):
    base = settings["model_name_or_path"]
    result = seetune.train(settings, default_system="Be \\\\\\${brief}.")
    given = {"adapter_name_or_path": result.output_dir, "eval_dataset": settings["dataset"], "max_new_tokens": 1}
    assert tuned_loss(base, **given) == pytest.approx(result.metrics["eval_loss"], rel=1e-5)
    export = seetune.export(base, tmp_path / "export", adapter_name_or_path=result.output_dir).folder
    assert tuned_loss(export, eval_dataset=settings["dataset"], max_new_tokens=1) == pytest.approx(
        result.metrics["eval_loss"], rel=1e-4
    )


@pytest.mark.full
def test_an_adapter_named_beside_a_continued_run_is_applied(settings, tmp_path):
    first = seetune.train(settings, output_dir=tmp_path / "first").output_dir
    second = seetune.train(settings, adapter_name_or_path=first, output_dir=tmp_path / "second").output_dir
    third = seetune.train(settings, adapter_name_or_path=second, create_new_adapter=True)
    given = {"adapter_name_or_path": third.output_dir, "eval_dataset": settings["dataset"], "max_new_tokens": 1}
    assert tuned_loss(second, **given) == pytest.approx(third.metrics["eval_loss"], rel=1e-5)
    moved = shutil.move(second, tmp_path / "moved")
    assert tuned_loss(third.output_dir, adapter_name_or_path=moved) == pytest.approx(
        third.metrics["eval_loss"], rel=1e-5
    )


@pytest.mark.full
def test_an_adapter_named_beside_a_stacked_run_never_goes_under_it(settings, tmp_path):
    stack = []
    for name in "abc":
        result = seetune.train(
            settings, adapter_name_or_path=stack, create_new_adapter=True, output_dir=tmp_path / name
        )
        stack.append(str(result.output_dir))
    given = {"adapter_name_or_path": stack[2], "eval_dataset": settings["dataset"], "max_new_tokens": 1}
    assert tuned_loss(stack[1], **given) == pytest.approx(result.metrics["eval_loss"], rel=1e-5)
    (tmp_path / "c/seetune_model.json").unlink()  # as another tool's, which may be meant for either place
    (tmp_path / "c/seetune_files.json").unlink()
    with pytest.raises(seetune.ConfigError, match="adapters under it were .*/a, and are now .*/c"):
        tuned_loss(stack[1], **given)


@pytest.mark.full
def test_adapters_named_beside_a_stacked_run_are_never_dropped_or_applied_twice(settings, tmp_path):
    def trained(name, *below, new=True):
        result = seetune.train(settings, adapter_name_or_path=below, create_new_adapter=new, output_dir=tmp_path / name)
        return str(result.output_dir)

    bottom = trained("bottom")
    middle = trained("middle", bottom)
    continued = trained("continued", bottom, middle, new=False)
    top, moved = trained("top", bottom, continued), str(shutil.copytree(bottom, tmp_path / "moved"))
    for names in ([moved], [moved, middle]):
        assert tuned_loss(continued, adapter_name_or_path=names) == pytest.approx(tuned_loss(continued), rel=1e-5)
    for run, names in ((continued, [moved, top]), (middle, [continued])):
        with pytest.raises(seetune.ConfigError, match="was trained on another model: the adapters under it were"):
            tuned_loss(run, adapter_name_or_path=names)


def test_a_link_that_points_elsewhere_is_a_changed_base(settings, tmp_path):
    (link := tmp_path / "latest").symlink_to(settings["model_name_or_path"])
    run = seetune.train(settings, model_name_or_path=link).output_dir
    change_weights(other := shutil.copytree(link, tmp_path / "other"))
    link.unlink()
    link.symlink_to(other)
    with pytest.raises(seetune.ConfigError, match="has other weights"):
        seetune.train(settings, model_name_or_path=link, adapter_name_or_path=run, output_dir=tmp_path / "next")


@pytest.mark.full
def test_an_export_applies_that_adapter_too(settings, tmp_path):
    base, run = settings["model_name_or_path"], seetune.train(settings).output_dir
    export = seetune.export(base, tmp_path / "export", adapter_name_or_path=run, infer_dtype="float32").folder
    assert loss_of(export) == pytest.approx(loss_of(base, run), rel=1e-5)


class TestStoredSettingsAreData:
    @pytest.mark.parametrize("text", ["${oc.env:HOME}", "\\${a}", "a\\\\${b} \\ ${", "???", "no", "1e3"])
    def test_any_text_reads_back(self, text, tmp_path):
        stored = {"default_system": text, "add_tokens": [text]}
        for name in ("any.yaml", "seetune_config.yaml"):
            (tmp_path / name).write_text(to_yaml(stored))
            assert merge(tmp_path / name, {}) == stored

    def test_a_run_folder_does_not_read_the_environment(self, settings, monkeypatch, tmp_path):
        monkeypatch.setenv("SECRET", "hunter2")
        run, prompt = seetune.train(settings).output_dir, "${oc.env:SECRET}"
        record = json_of(run, "seetune_model.json")
        record["settings"]["default_system"] = prompt
        (run / "seetune_model.json").write_text(json.dumps(record))
        (run / "seetune_config.yaml").write_text(yaml.safe_dump(record["settings"]))
        for source in (run, run / "seetune_config.yaml"):
            assert prompt in seetune.eval(source, base=False).answers[0].prompt
        again = seetune.train(run / "seetune_config.yaml", output_dir=tmp_path / "again").output_dir
        assert not [path for folder in (run, again) for path in folder.glob("*.*") if b"hunter2" in path.read_bytes()]


def test_a_digest_is_remembered_until_the_file_changes(tmp_path, monkeypatch):
    path, read = tmp_path / "weights", []
    now, digest = time.time_ns, hashlib.file_digest
    monkeypatch.setattr(time, "time_ns", lambda: now() + 60 * 10**9)  # a file that is new is always read
    monkeypatch.setattr(hashlib, "file_digest", lambda file, kind: read.append(file) or digest(file, kind))
    torch.save(torch.zeros(2**19), path)
    first = digests.remembered_digest(path)
    digests._digest_at.cache_clear()  # as in a new process
    assert (digests.remembered_digest(path), len(read)) == (first, 1)
    times = path.stat()
    torch.save(torch.ones(2**19), path)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert digests.remembered_digest(path) == digests.file_digest(path) != first
