"""TRL's fields, and the keys whose meaning depends on the stage."""

import ast
import json
from pathlib import Path

import jsonschema
import pytest

from seetune import ConfigError
from seetune.config.dialects.arguments import merge, split_arguments
from seetune.config.dialects.json_schema import json_schema
from seetune.config.dialects.llamafactory import resolve

PEERS = Path(__file__).parents[2] / ".peers"
NEEDED = {"grpo": {"reward_funcs": "accuracy"}, "distill": {"teacher_model": "."}}


def read(stage, **settings):
    given = {"model_name_or_path": "m", "stage": stage} | NEEDED.get(stage, {}) | settings
    config, notes = resolve(given, needs_data=False, find_data=False)
    return config.flat(), "\n".join(note.text for note in notes)


MEANINGS = [
    ("grpo", {"beta": 0.3}, {"beta": 0.3, "pref_beta": 0.1, "distill_beta": 1}),
    ("dpo", {"beta": 0.3, "loss_type": ["ipo"]}, {"beta": 0, "pref_beta": 0.3, "pref_loss": "ipo"}),
    ("kto", {"beta": 0.3, "loss_type": "kto", "max_length": 99}, {"beta": 0, "pref_beta": 0.3, "cutoff_len": 99}),
    ("kto", {"desirable_weight": 2, "undesirable_weight": 3}, {"kto_chosen_weight": 2, "kto_rejected_weight": 3}),
    ("distill", {"beta": 0, "temperature": 2}, {"distill_beta": 0, "rollout_temperature": 2, "temperature": None}),
    ("distill", {"beta": 0.0, "distill_beta": 0.5}, {"distill_beta": 0.5}),
    ("distill", {"lmbda": 0, "top_p": 0.5}, {"distill_on_policy": 0, "top_p": 0.5}),
    ("gkd", {"teacher_model_name_or_path": "."}, {"stage": "distill", "teacher_model": "."}),
    (None, {"rlhf_type": "KTO"}, {"stage": "kto"}),
    ("dpo", {"rlhf_type": "orpo"}, {"stage": "dpo", "pref_loss": "orpo"}),
    ("rloo", {"reward_funcs": "accuracy"}, {"stage": "grpo", "loss_type": "rloo"}),
    ("grpo", {"scale_rewards": False}, {"scale_rewards": "none"}),
    ("grpo", {"scale_rewards": True, "top_k": -1}, {"scale_rewards": "group", "top_k": None}),
    ("grpo", {"max_prompt_length": 100, "max_completion_length": 20}, {"cutoff_len": 120}),
    ("grpo", {"shuffle_dataset": False}, {"disable_shuffling": True}),
    ("grpo", {"disable_dropout": True, "lora_dropout": 0.1}, {"lora_dropout": 0}),
    ("grpo", {"disable_dropout": False, "lora_dropout": 0.1}, {"lora_dropout": 0.1}),
    ("grpo", {"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}),
]


@pytest.mark.parametrize(("stage", "written", "meant"), MEANINGS)
def test_what_a_key_means_and_that_the_stored_run_means_the_same(stage, written, meant):
    flat, _ = read(stage, **written)
    assert flat.items() >= meant.items()
    assert read(**flat)[0] == flat


def test_an_editor_accepts_what_is_read():
    validator = jsonschema.Draft202012Validator(json_schema())
    for stage, written, _ in MEANINGS:
        validator.validate({"stage": stage, "vllm_of_a_later_release": 1} | written)
    assert not validator.is_valid({"loss_type": "bnpo"})


@pytest.mark.parametrize(
    ("stage", "typed", "own"), [("distill", "0", {"distill_beta": 0}), ("kto", "0.5", {"pref_beta": 0.5})]
)
def test_beta_on_the_command_line_changes_a_stored_run(stage, typed, own):
    assert read(**read(stage)[0] | {"beta": typed})[0].items() >= own.items()


@pytest.mark.parametrize(
    ("stage", "written", "message"),
    [
        ("ppo", {"reward_model": "m"}, "^stage: ppo is refused: to learn from rewards, use grpo"),
        ("rm", {}, "use grpo.*use dpo"),
        ("dpo", {"beta": 0}, "^beta: 0 is not allowed"),
        ("dpo", {"beta": 0.2, "pref_beta": 0.3}, "beta means pref_beta: 0.2, but pref_beta is 0.3"),
        ("dpo", {"loss_type": "dapo"}, "^loss_type: 'dapo' is not allowed.*sigmoid"),
        ("sft", {"loss_type": "dft"}, "^loss_type: dft is refused: stage: sft has only its own loss"),
        ("grpo", {"loss_type": "bnpo"}, "^loss_type: bnpo is refused: it averages within each micro-batch"),
        ("grpo", {"loss_type": "sapo"}, "^loss_type: sapo is refused.*dapo, grpo"),
        ("grpo", {"loss_type": "dappo"}, "^loss_type: 'dappo' is not allowed"),
        ("grpo", {"dynamic_sample": True}, "^dynamic_sample: True is refused: no further prompts are drawn"),
        ("grpo", {"reward_model": "m"}, "^reward_model: m is refused"),
        ("grpo", {"chat_template_kwargs": {"tools": []}}, "^chat_template_kwargs: tools is refused"),
        ("grpo", {"max_prompt_length": 100, "cutoff_len": 100}, "max_prompt_length means cutoff_len: 612"),
        ("grpo", {"max_prompt_length": "long"}, "^max_prompt_length: 'long' is not allowed"),
        ("distill", {"top_k": 5}, "^top_k: 5 is refused with stage: distill"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_its_own_name(stage, written, message):
    with pytest.raises(ConfigError, match=message):
        read(stage, **written)


def test_the_keys_of_other_samplers_change_nothing():
    idle = {"use_vllm": True, "vllm_mode": "server", "sglang_later": 1, "max_resample_times": 5}
    flat, notes = read("grpo", **idle)
    assert flat == read("grpo")[0]
    assert "use_vllm, vllm_mode, sglang_later: no effect" in notes
    assert "max_resample_times: no effect" in notes


def test_the_batch_size_and_the_scale_of_dr_grpo_are_explained():
    assert "so 2 here is 8 there" in read("grpo", per_device_train_batch_size=2, num_generations=4)[1]
    assert "scale_rewards: none" in read("grpo", loss_type="dr_grpo")[1]
    assert "scale_rewards" not in read("grpo", loss_type="dr_grpo", scale_rewards="none")[1]
    assert not read("kto")[1]


def test_rewards_follow_each_other_as_on_trls_command_line():
    flags = "--reward_funcs accuracy format --reward_weights 1 -0.5 --seed 1"
    given = merge(*split_arguments(flags.split()))
    assert read("grpo", **given)[0]["reward_weights"] == [1, -0.5]


def fields_of(*patterns):
    """Returns the fields of the dataclasses in these files of an installed peer, with their literal defaults."""
    found = {}
    for pattern in patterns:
        path = next(PEERS.glob(pattern), None) or pytest.skip("`make bench` installs the other trainers")
        classes = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef)]
        for field in (node for one in classes for node in one.body if isinstance(node, ast.AnnAssign)):
            value = field.value
            if isinstance(value, ast.Call):
                value = next((word.value for word in value.keywords if word.arg == "default"), None)
            found[field.target.id] = value and ast.literal_eval(value)
    return found


@pytest.mark.parametrize(
    ("name", "stage"), [("grpo", "grpo"), ("rloo", "rloo"), ("kto", "kto"), ("distillation", "distill")]
)
def test_every_field_of_trls_config_is_known_and_no_default_is_refused(name, stage):
    defaults = fields_of(*(f"trl-*/lib/*/site-packages/trl/trainer/{one}_config.py" for one in ("base", name)))
    flat, _ = read(stage, reward_funcs="accuracy", **defaults)
    assert flat[{"kto": "pref_beta", "distill": "distill_beta"}.get(stage, "beta")] == defaults["beta"]


@pytest.mark.parametrize("kind", ["dpo", "kto", "grpo", "gkd"])
def test_every_flag_of_swift_rlhf_is_known_and_its_default_changes_nothing(kind, tmp_path):
    files = "rlhf_trainers/args_mixin.py", "arguments/rlhf_args.py"
    defaults = fields_of(*(f"ms-swift-*/lib/*/site-packages/swift/{file}" for file in files))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2_5_vl"}))
    needed = {"model": str(tmp_path), "rlhf_type": kind} | NEEDED.get(kind.replace("gkd", "distill"), {})
    plain, spelled_out = (resolve(flags, needs_data=False)[0] for flags in (needed, defaults | needed))
    own = {"log_completions", "epsilon"}  # we keep the completions, and an unset epsilon is 0.2
    if kind == "dpo":
        own.add("simpo_gamma")
    assert spelled_out.stage.model_dump(exclude=own) == plain.stage.model_dump(exclude=own)
    # A flag whose default is None counts as not given, so it is tried with a value.
    with pytest.raises(ConfigError, match="is refused") as raised:
        resolve(dict.fromkeys(defaults, "1") | needed | {"loss_scale": None}, needs_data=False)
    assert "Unknown key" not in str(raised.value)
