"""What earlier releases stored still opens. A format's folders are written by its release, and never again."""

import pickle
import shutil
from pathlib import Path

import pytest
import reference
import toys
import yaml
from harness import ROOT, assert_same_update, json_of, saved
from toys import chat

import seetune
from seetune.commands.inputs import read_inputs
from seetune.config.dialects.llamafactory import resolve
from seetune.config.model_record import FORMAT_1_DEFAULTS
from seetune.config.runs import open_run
from seetune.core.events import ignore
from seetune.training.checkpoints import format1

ROW = chat("<image>Which?", "No. 0", images=["pictures/0.png"])
NEWER_SCORES = {"vqa_accuracy": 0, "relaxed_accuracy": 0}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Each format's `finished` is a preference run on pictures. Its reference model and last checkpoint are gone."""

    def enter(version):
        monkeypatch.chdir(shutil.copytree(ROOT / "tests/format1", tmp_path / "copy"))
        if version > 1:
            shutil.rmtree("finished")
            shutil.copytree(ROOT / f"tests/format{version}/finished", "finished")
        assert json_of("finished", "run.json")["format_version"] == version
        return Path("finished")

    return enter


def test_a_checkpoint_of_format_1_resumes_to_the_recorded_result(stored):
    stored(1)
    output = seetune.train("run/seetune_config.yaml").output_dir
    assert json_of(output, "run.json")["first_step"] == 2
    assert_same_update(saved(output / "checkpoint-2"), saved(output), saved("result"), tolerance=1e-4)


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_resumes_with_its_reference_scores_and_evaluations(stored, version, capsys):
    run = stored(version)
    wanted, metrics = saved(run), json_of(run, "eval_results.json")
    result = seetune.train(run / "seetune_config.yaml", resume_from_checkpoint=run / "checkpoint-2")
    assert_same_update(saved(run / "checkpoint-2"), saved(run), wanted, tolerance=1e-4)
    assert result.metrics["eval_loss"] == pytest.approx(metrics["eval_loss"], rel=1e-4)
    assert "The evaluation has changed" not in capsys.readouterr().err
    assert not list(run.glob("*.old-*"))


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_chats_evaluates_and_exports(stored, version):
    run = stored(version)
    assert "<article>" in seetune.report(run).read_text()
    evaluation = json_of(run, "evaluation.json")
    export = seetune.export(run, "export").folder
    assert "## Results on 2" in (export / "README.md").read_text()
    losses = [
        reference.step_loss(reference.load(*model), reference.processor_of(export), [ROW]).item()
        for model in ((export,), ("model", run))
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    for row in evaluation["rows"]:
        picture = f"pictures/{row['tuned']['row'] - 1}.png"
        assert seetune.chat(run, "Which?", image=picture) == row["tuned"]["predict"]
    result = seetune.eval(run)
    assert result.tuned == pytest.approx(evaluation["metrics"]["tuned"] | NEWER_SCORES, rel=1e-4)
    assert "Costs ${5}." in result.answers[0].prompt


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_keeps_the_defaults_of_its_time_and_takes_keys_that_change_no_row(stored, version):
    run, then = stored(version), {"cutoff_len": 2048, "on_overlong": "trim", "split_by": "row", "box_frame": "model"}
    assert open_run(run, {}, with_data=True).config.flat().items() >= then.items()
    written = yaml.safe_load((run / "seetune_config.yaml").read_text())
    settings = {key: value for key, value in written.items() if key not in then}
    settings |= {"ignore_columns": "note", "encoding": "gbk", "pixel_range": "0,4095", "output_dir": "branch"}
    for _ in range(2):  # the second start finds the first one's folder
        branch = seetune.train(settings, resume_from_checkpoint=run / "checkpoint-2").output_dir
    assert_same_update(saved(run / "checkpoint-2"), saved(branch), saved(run), tolerance=1e-4)
    assert seetune.train(settings).output_dir == branch
    assert json_of(branch, "run.json")["settings"].items() >= then.items()


def test_a_schema_makes_a_trial_of_a_run_from_before_that_key(stored):
    run = stored(2)
    seetune.eval(run, base=False, loss=False, json_schema={"type": "boolean"})
    evaluation = json_of(run, "evaluation.json")
    assert (evaluation["changed"], len(evaluation["earlier"])) == (["json_schema"], 1)


def as_a_folder_with_splits(file):
    lines = file.read_text().splitlines(keepends=True)
    file.unlink()
    file.mkdir()
    (file / "train.jsonl").write_text("".join(lines[:3]))
    (file / "validation.jsonl").write_text("".join(lines[3:]))


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_on_a_folder_keeps_all_its_splits(stored, version):
    run = stored(version)
    as_a_folder_with_splits(Path("pairs.jsonl"))
    wanted, scores = saved(run), json_of(run, "evaluation.json")["metrics"]["tuned"]
    own = {"base": False, "media_dir": "."}
    assert seetune.eval(run, **own).tuned == pytest.approx(scores | NEWER_SCORES, rel=1e-4)
    named = seetune.eval(run, eval_dataset="pairs.jsonl", **own)
    assert {Path(answer.file).name for answer in named.answers} == {"validation.jsonl"}
    seetune.train(run / "seetune_config.yaml", resume_from_checkpoint=run / "checkpoint-2")
    assert_same_update(saved(run / "checkpoint-2"), saved(run), wanted, tolerance=1e-4)
    assert json_of(run, "run.json")["settings"]["folder_splits"] is False


def test_a_run_that_trained_on_a_validation_split_does_not_evaluate_on_it(stored, capsys):
    stored(1)
    as_a_folder_with_splits(Path("rows.jsonl"))
    written = yaml.safe_load(Path("run/seetune_config.yaml").read_text())
    result = seetune.train({key: value for key, value in written.items() if key not in ("val_size", "eval_dataset")})
    assert_same_update(saved("run/checkpoint-2"), saved("run"), saved("result"), tolerance=1e-4)
    assert "eval_loss" not in result.metrics
    said = " ".join(capsys.readouterr().err.split())
    assert ("reading train.jsonl, validation.jsonl" in said, "and not validation.jsonl" in said) == (True, False)


def test_a_finished_run_of_format_2_has_nothing_left_to_do(stored, capsys):
    seetune.train(stored(2) / "seetune_config.yaml")
    assert "nothing is left to do" in capsys.readouterr().err


def test_format_1_notices_other_data(stored, capsys):
    run = stored(1)
    for number in range(6):
        toys.noise(Path(f"pictures/{number}.png"), 9, 9)
    with pytest.raises(seetune.ConfigError, match="the data: "):
        seetune.train(run / "seetune_config.yaml")
    assert seetune.eval(run, base=False).trained_on is None
    assert "changed since training" in capsys.readouterr().err


def test_format_1_notices_that_pictures_would_be_grouped_anew(stored):
    stored(1)
    shutil.copy("pictures/0.png", "pictures/copy.png")
    found = []
    for names in (("0", "0", "1"), ("0", "copy", "1")):
        rows = toys.write_rows(Path("grouped.jsonl"), [ROW | {"images": [f"pictures/{name}.png"]} for name in names])
        config, _ = resolve({"model_name_or_path": "model", "dataset": str(rows)})
        _, _, corpus = read_inputs(config, [], ignore)
        found.append(format1.regroups(corpus))
    assert found == [False, True]


def test_a_result_of_format_1_keeps_its_settings_when_the_folder_is_used_again(stored):
    run = stored(1)
    before = [
        seetune.eval(folder, base=False, eval_dataset="pairs.jsonl").tuned for folder in (run, run / "checkpoint-2")
    ]
    other = {"model_name_or_path": "model", "dataset": "rows.jsonl", "default_system": "Other.", "use_cpu": True}
    with pytest.raises(seetune.NonFiniteError):
        seetune.train(other, output_dir=run, overwrite_output_dir=True, learning_rate=1e30)
    after = [
        seetune.eval(folder, base=False, eval_dataset="pairs.jsonl").tuned for folder in (run, run / "checkpoint-2")
    ]
    assert after == before


class LeavesATrace:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_the_pickle_of_format_1_is_not_run(stored):
    stored(1)
    metadata = Path("run/checkpoint-2/state/0/.metadata")
    metadata.write_bytes(pickle.dumps(LeavesATrace()).ljust(metadata.stat().st_size))
    with pytest.raises(seetune.ConfigError, match="Cannot read piece 0 .* damaged"):
        seetune.train("run/seetune_config.yaml")
    assert not Path("ran").exists()


def test_format_1_knows_each_default_that_has_changed_since():
    """`run` names only these keys. Any other value in it was the default, and must be kept on a resume."""
    named = {
        "model_name_or_path",
        "dataset",
        "lora_target",
        "lora_rank",
        "learning_rate",
        "per_device_train_batch_size",
    }
    named |= {"num_train_epochs", "use_cpu", "output_dir", "logging_steps", "plot_loss", "save_steps"}
    resolved = {"bf16", "fp16", "greater_is_better"}
    then = yaml.safe_load((ROOT / "tests/format1/run/seetune_config.yaml").read_text())
    now = resolve({"model_name_or_path": "model"}, needs_data=False)[0].flat()
    changed = {key for key in then.keys() & now.keys() - named - resolved if then[key] != now[key]}
    assert {key: FORMAT_1_DEFAULTS.get(key) for key in changed} == {key: then[key] for key in changed}
