"""One command at a time writes to a folder, and it replaces nothing but its own unchanged files."""

import errno
import os
import shutil
import stat
from pathlib import Path

import faults
import pytest
import toys
from harness import assert_identical, command, flags, json_of, saved
from toys import chat

import seetune
from seetune.config.paths import entry_without_folders, shareable


@pytest.fixture
def settings(job):
    own = job(rows=[chat("Hi", "Yo"), chat("Q", "A")], max_steps=4, per_device_train_batch_size=1, max_new_tokens=1)
    return own | {"save_strategy": "steps", "save_steps": 2, "disable_shuffling": True}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_second_job_on_the_same_folder_is_refused(settings, tmp_path):
    others = []

    def start_another(*_):
        if not others and Path(settings["output_dir"], "run.json").exists():
            others.append(command("train", *flags(settings), "overwrite_output_dir=true", "seed=1"))
            others.append(command("report", settings["output_dir"]))

    with faults.on_row(2, start_another):
        output = seetune.train(settings).output_dir
    assert [other.returncode for other in others] == [2, 0]
    assert "another seetune command is writing" in others[0].stderr
    assert_identical(output, seetune.train(settings, output_dir=tmp_path / "alone").output_dir)


@pytest.mark.parametrize("key", ["model_name_or_path", "linked", "adapter_name_or_path", "ref_model", "eval_dataset"])
def test_a_run_does_not_write_over_its_inputs(settings, tmp_path, key):
    settings |= {"finetuning_type": "lora" if key == "adapter_name_or_path" else "full"}
    output = seetune.train(settings, do_predict=True, eval_dataset=settings["dataset"]).output_dir
    given = {key: output / "checkpoint-2"}
    if key == "linked":
        given = {"model_name_or_path": shutil.copytree(given[key], tmp_path / "links", copy_function=os.symlink)}
    if key == "eval_dataset":
        given = {key: shutil.copy(settings["dataset"], output / "checkpoint-2")}
    before = contents(output)
    with pytest.raises(seetune.ConfigError, match="would replace .*, which this command reads as"):
        seetune.train(settings | given, overwrite_output_dir=True)
    assert contents(output) == before


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["config.json", "run.json", "chat_template.jinja", "training_loss.png"])
def test_the_users_own_files_are_not_replaced(settings, name, overwrite):
    output = Path(settings["output_dir"])
    output.mkdir()
    (output / name).write_text('{"mine": 1}')
    with pytest.raises(seetune.ConfigError, match=f"holds {name}, which seetune did not write"):
        seetune.train(settings, finetuning_type="full", overwrite_output_dir=overwrite)
    assert contents(output) == {Path(name): b'{"mine": 1}'}


@pytest.mark.parametrize("name", ["chat_template.jinja", "trainer_log.jsonl", "all_results.json"])
def test_nor_are_files_that_the_user_has_changed(settings, name):
    output = seetune.train(settings).output_dir
    with (output / name).open("a") as file:
        file.write("\n")
    before = contents(output)
    with pytest.raises(seetune.ConfigError, match=f"holds {name}, which has changed"):
        seetune.train(settings, overwrite_output_dir=True)
    assert contents(output) == before


def test_edits_that_need_not_stop_a_run_are_kept(settings):
    output = seetune.train(settings).output_dir
    edited = [output / name for name in ("seetune_config.yaml", "report.html", "checkpoint-2/chat_template.jinja")]
    for path in edited:
        path.write_text(path.read_text() + "\n# mine\n")
    late = output / "eval_results.json"

    def write_late(*_):
        if not late.exists():
            late.write_text("# mine\n")

    with faults.on_row(2, write_late):
        result = seetune.train(edited[0], overwrite_output_dir=True, eval_dataset=settings["dataset"])
    assert {str(path) for path, content in contents(output).items() if content.endswith(b"# mine\n")} == {
        *("seetune_config.yaml", "report.html", "checkpoint-2.old-1/chat_template.jinja", "eval_results.json.old-1")
    }
    assert result.metrics["eval_loss"] == json_of(output, "eval_results.json")["eval_loss"]


def test_another_trainers_result_is_renamed_when_overwriting_is_asked_for(settings, tmp_path):
    output = seetune.train(settings, save_strategy="no").output_dir
    for path in (*output.glob("seetune_*"), output / "run.json", output / "data_accounts.json", output / "report.html"):
        path.unlink()
    theirs = contents(output)
    seetune.train(settings, overwrite_output_dir=True, finetuning_type="full")
    assert saved(output).keys() == saved(settings["model_name_or_path"]).keys()
    assert not (output / "adapter_config.json").exists()
    assert {path: (output / f"{path}.old-1").read_bytes() for path in theirs} == theirs


def test_what_described_the_last_result_goes_with_it(settings):
    scored = {"eval_dataset": settings["dataset"], "do_predict": True, "plot_loss": True}
    output = seetune.train(settings | scored).output_dir
    seetune.train(settings, overwrite_output_dir=True, learning_rate=1e-3)
    assert [*output.glob("*predict*"), *output.glob("eval_*"), *output.glob("*.png")] == []


def test_resuming_into_the_folder_of_another_run_needs_overwrite(settings, tmp_path):
    first = seetune.train(settings, output_dir=tmp_path / "first").output_dir
    branch = settings | {"resume_from_checkpoint": first / "checkpoint-2"}
    other = seetune.train(settings, seed=1).output_dir
    forced = seetune.train(branch, learning_rate=1e-3, force_resume=True, output_dir=tmp_path / "forced").output_dir
    for folder in (other, forced):
        before = contents(folder)
        with pytest.raises(seetune.ConfigError, match="of another run than"):
            seetune.train(branch, output_dir=folder)
        assert contents(folder) == before
    assert_identical(seetune.train(branch, overwrite_output_dir=True).output_dir, first)
    assert_identical(seetune.train(branch).output_dir, first)  # the same command again


def test_evaluating_does_not_write_into_the_folder_of_another_model(settings, tmp_path):
    settings |= {"eval_dataset": settings["dataset"]}
    one, other = (seetune.train(settings, output_dir=tmp_path / name).output_dir for name in "ab")
    before = contents(other)
    with pytest.raises(seetune.ConfigError, match="holds another model"):
        seetune.eval(one, output_dir=other)
    with pytest.raises(seetune.ConfigError, match="holds a model whose results"):
        seetune.train(settings, do_train=False, output_dir=other)
    assert contents(other) == before


@pytest.mark.full
def test_exports_follow_the_umask_and_replace_neither_a_base_nor_an_edited_card(settings, tmp_path):
    previous = os.umask(0o027)
    try:
        run = seetune.train(settings).output_dir
        export = seetune.export(run, tmp_path / "export").folder
    finally:
        os.umask(previous)
    files = [path for folder in (run, export) for path in folder.rglob("*") if path.is_file()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o640}
    assert [name for name, content in contents(export).items() if str(tmp_path).encode() in content] == []
    assert seetune.eval(export, eval_dataset=settings["dataset"]).base
    assert [path.parent.name for path in tmp_path.rglob("evaluation.json")] == ["export-evaluation"]
    task = json_of(run, "run.json")["task"]
    assert task.pop("constant")["text"]  # a row's label, which must not be published
    traits = {"video": False, "always_thinks": False, "longest_row": json_of(run, "run.json")["traits"]["longest_row"]}
    assert json_of(export, "seetune_export.json")["run"] == {"traits": traits, "task": task}

    tuned = seetune.train(settings, model_name_or_path=export, finetuning_type="full", output_dir=tmp_path / "second")
    with pytest.raises(seetune.ConfigError, match="reads as model_name_or_path"):
        seetune.export(tuned.output_dir, export)
    (export / "README.md").write_text("mine")
    before = contents(export)
    with pytest.raises(seetune.ConfigError, match="README.md, which has changed"):
        seetune.export(run, export)
    assert contents(export) == before


def test_a_disk_that_fills_at_the_tokenizer_is_a_resource_error(settings, monkeypatch):
    def save(tokenizer, *_, **__):
        tokenizer.backend_tokenizer.save("/dev/full")

    monkeypatch.setattr("transformers.PreTrainedTokenizerBase.save_pretrained", save)
    with pytest.raises(seetune.ResourceError, match="Cannot write .*checkpoint-2: No space left"):
        seetune.train(settings)


def test_a_log_that_cannot_be_written_does_not_end_the_run(settings, capsys):
    log = Path(settings["output_dir"], "trainer_log.jsonl")

    def fill_up(*_):
        if log.exists() and log.is_file():
            log.unlink()
            log.symlink_to("/dev/full")

    with faults.on_row(2, fill_up):
        assert seetune.train(settings).metrics["skipped_steps"] == 0
    assert capsys.readouterr().err.count(f"warning: Cannot write {log}") == 1


@pytest.mark.parametrize(("code", "kind"), [(errno.EIO, seetune.ConfigError), (errno.EMFILE, seetune.ResourceError)])
def test_any_other_failure_of_a_file_names_it(settings, code, kind):
    def fail(*_):
        raise OSError(code, os.strerror(code), "some/file")

    with faults.on_row(2, fail), pytest.raises(kind, match=f"some/file: {os.strerror(code)}"):
        seetune.train(settings)


@pytest.mark.parametrize("folder", ["/home/secret", "/home/rewards/secret", "/home/my_rewards/secret", "rewards"])
@pytest.mark.parametrize("measure", ["loss", "rewards/margins"])
def test_a_metric_is_shared_without_the_folder_of_its_rows(folder, measure):
    name = f"eval_{folder}/rows.jsonl_{measure}"
    plain = {measure: 1, f"eval_{measure}": 2}
    assert entry_without_folders(plain | {name: 3}) == plain | {f"eval_rows.jsonl_{measure}": 3}
    for best, shown in ((name, f"rows.jsonl_{measure}"), (measure, measure)):
        assert shareable({"metric_for_best_model": best}) == {"metric_for_best_model": shown}


def test_the_report_names_no_folder(settings, tmp_path):
    rows = [chat("Q", "A"), chat("<image>Q", "A", images=[str(tmp_path / "my secret/absent.png")]), chat("R", "B")]
    data = toys.write_rows(tmp_path / "my secret/rows.jsonl", rows)
    with faults.on_row(1, faults.nan_loss(1)):
        each = {"eval_on_each_dataset": True, "metric_for_best_model": f"eval_{data}_loss"}
        run = seetune.train(settings | each, dataset=data, eval_dataset=data, on_bad_row="skip").output_dir
    seetune.eval(run)
    page = (run / "report.html").read_text()
    assert [word for word in ("secret", *tmp_path.parts[2:]) if word in page] == []
    assert "absent.png" in page
