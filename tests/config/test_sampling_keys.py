"""The keys that mean something else under a stage that samples, and that stage's own defaults."""

import json
from pathlib import Path

import pytest

from seetune import ConfigError
from seetune.commands.compare.runs import StoredRun
from seetune.commands.compare.settings import differing_settings
from seetune.config.dialects.arguments import merge
from seetune.config.dialects.llamafactory import resolve
from seetune.config.model_record import ModelRecord, keys_at_default
from seetune.config.runs import open_run
from seetune.config.stored_yaml import to_yaml
from seetune.core import files

GRPO = {"model_name_or_path": "m", "dataset": "rows.jsonl", "stage": "grpo", "reward_funcs": "accuracy"}


def read(base=GRPO, **settings):
    config, notes = resolve(base | settings, needs_data=False, find_data=False)
    return config, "\n".join(note.text for note in notes)


def test_the_temperature_is_that_of_training_and_answers_stay_greedy():
    config, notes = read(temperature="0.7", top_p=1, top_k=-1)
    assert config.stage.rollout_temperature == 0.7
    assert not config.generation.samples
    assert "temperature" not in notes
    assert "top_" not in notes
    assert read(temperature=0.7, stage="sft")[0].generation.samples


def test_with_do_sample_it_is_both_unless_training_has_its_own():
    config, _ = read(temperature=0.7, do_sample=True, top_k=0)
    assert (config.stage.rollout_temperature, config.generation.temperature, config.generation.top_k) == (0.7, 0.7, 0)
    config, notes = read(temperature=0.7, do_sample=True, rollout_temperature=1)
    assert (config.stage.rollout_temperature, config.generation.temperature) == (1, 0.7)
    assert "only for evaluation" in notes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"top_p": 0.9}, "top_p: 0.9 is refused with stage: grpo: completions are sampled from all tokens"),
        ({"top_k": "50", "do_sample": True}, "top_k: 50 is refused"),
        ({"temperature": "0"}, "temperature: 0 is refused"),
        ({"temperature": -1}, "temperature: -1 is not allowed"),
        ({"temperature": 0.5, "rollout_temperature": 2}, "sets rollout_temperature, which is 2"),
    ],
)
def test_what_sampling_cannot_honour_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        read(**settings)


def test_the_other_keys_of_answers_are_said_to_be_for_evaluation():
    assert "repetition_penalty, num_beams: only for evaluation" in read(repetition_penalty=1.1, num_beams=2)[1]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.7, "top_p": 1, "beta": 0.1},
        {"temperature": 0.7, "do_sample": True, "top_k": -1, "learning_rate": 5e-5},
        {"temperature": 0.7, "do_sample": True, "rollout_temperature": 1, "finetuning_type": "full"},
    ],
)
def test_a_stored_file_reads_as_what_was_stored(settings, tmp_path):
    flat = read(**settings)[0].flat()
    (tmp_path / files.CONFIG_FILE).write_text(to_yaml(flat))
    assert read(merge(tmp_path / files.CONFIG_FILE, {}))[0].flat() == flat


def test_a_stored_file_takes_another_temperature():
    assert read(read()[0].flat(), temperature="0.5")[0].stage.rollout_temperature == 0.5


@pytest.mark.parametrize("stage", [{}, {"stage": "distill", "teacher_model": "t"}], ids=["grpo", "distill"])
@pytest.mark.parametrize("with_data", [False, True])
def test_a_trained_model_answers_greedily_unless_its_command_says_otherwise(with_data, stage, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").touch()
    Path("out").mkdir()
    Path("out/adapter_model.safetensors").touch()
    Path("out", files.ADAPTER_CONFIG).write_text(json.dumps({"base_model_name_or_path": "m"}))
    training = GRPO | stage | {"temperature": 0.7, "output_dir": "out", "val_size": 1}
    assert not open_run(training, {}, with_data).config.generation.samples
    for source in (training, {"model_name_or_path": "m", "stage": "grpo", "eval_dataset": "rows.jsonl"}):
        generation = open_run(source, {"temperature": "0.3", "top_p": "0.5"}, with_data).config.generation
        assert (generation.samples, generation.temperature, generation.top_p) == (True, 0.3, 0.5)


@pytest.mark.parametrize(
    ("settings", "rate", "is_default"),
    [
        ({}, 1e-5, True),
        ({"finetuning_type": "full"}, 1e-6, True),
        ({"finetuning_type": "freeze"}, 1e-6, True),
        ({"train_language": "full", "train_vision": "lora"}, 1e-6, True),
        ({"learning_rate": 5e-5}, 5e-5, False),
        ({"stage": "dpo"}, 5e-5, True),
    ],
)
def test_the_default_rate_follows_the_stage(settings, rate, is_default):
    config, _ = read(**settings)
    assert config.optimizer.learning_rate == rate
    assert ("learning_rate" in keys_at_default(config)) == is_default


def test_a_comparison_lists_the_keys_of_the_stage_that_change_the_weights():
    settings = [read(**changes)[0].flat() for changes in ({}, {"temperature": 2, "beta": 1, "reward_timeout": 5})]
    runs = [StoredRun("run", Path("run"), ModelRecord(settings=one), [], only_texts=False) for one in settings]
    assert differing_settings(runs) == {"rollout_temperature": [1, 2], "beta": [0, 1]}


def test_a_resume_keeps_the_default_rate_of_the_runs_time():
    record = ModelRecord(settings={"learning_rate": 3e-6}, defaults=["learning_rate"])
    assert record.with_its_defaults(read()[0]).optimizer.learning_rate == 3e-6
    assert record.with_its_defaults(read(learning_rate=1e-5)[0]).optimizer.learning_rate == 1e-5
