"""`stage: distill` against the stock models' full logits, and what it refuses."""

import shutil
from functools import partial
from pathlib import Path

import faults
import pytest
import reference
import torch
import toys
import transformers
from factors import in_turn, tiers
from harness import ALL_FULL, assert_identical, assert_matches_reference, json_of, log_of, modes
from ranks import ENGINES, start, train_on
from safetensors.torch import load_file, save_file
from teaching import noting_samples, plain_loss, qwen_teacher, samples_in

import seetune
from seetune.core.errors import ConfigError, NonFiniteError

LORA = modes("frozen", "frozen", "lora")
TUNING = {"lora": LORA, "full": ALL_FULL, "projector": modes("frozen", "full", "lora")}
POLICY = {
    "on": {"max_completion_length": 6},
    "off": {"distill_on_policy": False, "distill_beta": 0},
    "mixed": {"max_completion_length": 6, "distill_on_policy": 0.5, "distill_beta": 0.5, "sft_alpha": 0.3},
}
GAP = "sampling/sampling_logp_difference/max"


@pytest.fixture
def distill(job):
    def settings(*given, teacher=None, **overrides):
        return job(*given, stage="distill", teacher_model=teacher or qwen_teacher(), **overrides)

    return settings


def assert_exact(settings, rows, engine="alone", adapter=None, **options):
    folder = Path(settings["output_dir"]).parent
    loss = plain_loss(settings, rows, partial(samples_in, folder), adapter)

    def alone(settings):
        with noting_samples(folder):
            seetune.train(settings)

    run = alone
    if engine != "alone":
        settings = settings | ENGINES[engine] | {"per_device_train_batch_size": 2}
        run = train_on(2, during=partial(noting_samples, folder))
    assert_matches_reference(settings, rows, run, loss_of=loss, **options)
    return samples_in(folder), [line for line in log_of(settings["output_dir"]) if "loss" in line]


def changed_copy(folder, to, change):
    weights = load_file(Path(shutil.copytree(folder, to), "model.safetensors"))
    change(weights)
    save_file(weights, Path(to, "model.safetensors"), {"format": "pt"})
    return str(to)


def stir(weights):
    torch.manual_seed(1)
    for tensor in weights.values():
        tensor += 0.05 * torch.randn_like(tensor)


@pytest.mark.parametrize(
    ("engine", "policy", "tuning"),
    tiers(
        quick=[("alone", "on", "lora"), ("alone", "off", "full"), ("fsdp3", "mixed", "full")],
        full=[
            *(("alone", "on", "full"), ("alone", "off", "lora"), ("alone", "mixed", "projector")),
            *(("fsdp3", "on", "lora"), ("fsdp3", "off", "lora")),
            *(("deepspeed3", "on", "lora"), ("deepspeed3", "off", "full"), ("deepspeed3", "mixed", "projector")),
            *in_turn(("ddp", "zero1", "fsdp2", "deepspeed0", "deepspeed1", "deepspeed2"), POLICY, ("full", "lora")),
        ],
    ),
)
def test_the_update_is_that_of_the_stock_models(distill, mixed_rows, engine, policy, tuning):
    rows = [mixed_rows[n] for n in (0, 2, 1, 3, 4, 5, 9, 10, 8)]  # a rank has only text, and at last no row
    settings = distill(rows=rows, temperature=1.3, pack_tokens=250, **POLICY[policy], **TUNING[tuning])
    samples, log = assert_exact(settings, rows, engine)
    sampling = {"on": [True] * 3, "off": [False] * 3, "mixed": [True, False, True]}[policy]
    assert [GAP in line for line in log] == ["entropy" in line for line in log] == sampling
    assert sorted(samples) == [row for row in range(1, 10) if sampling[(row - 1) // 4]]
    assert all(line[GAP] < 1e-4 for line in log if GAP in line)
    if sampling[0]:
        assert log[0]["completions/mean_length"] == sum(len(samples[row]) for row in range(1, 5)) / 4


def test_a_sibling_with_other_pixels_and_fewer_rows_teaches(distill, mixed_rows):
    teacher, rows = qwen_teacher("qwen2_vl", spare_rows=0, resample=0, image_mean=[0.1] * 3), mixed_rows[:4]
    settings = distill(rows=rows, teacher=teacher, max_completion_length=40, temperature=5, loss_average="sample")
    samples, _ = assert_exact(settings | LORA, rows)
    drawn, tokenizer = {token for one in samples.values() for token in one}, reference.processor_of(teacher).tokenizer
    assert len(drawn) > 60
    assert max(drawn) < len(tokenizer)


@pytest.mark.full
def test_a_sibling_gives_video_its_own_positions(distill, rows_with_video):
    settings = distill(rows=rows_with_video, teacher=qwen_teacher("qwen2_vl"), **POLICY["off"], **LORA)
    assert_exact(settings, rows_with_video)


@pytest.mark.full
def test_tokens_that_only_the_teacher_knows_are_left_out(distill, mixed_rows, tmp_path):
    teacher, rows = qwen_teacher(tokens=("<tool_call>",)), mixed_rows[:4]
    with noting_samples(tmp_path):
        seetune.train(distill(rows=rows, teacher=teacher, max_completion_length=40, temperature=5, max_steps=1))
    known = len(reference.processor_of(qwen_teacher()).tokenizer)
    assert max(max(tokens) for tokens in samples_in(tmp_path).values()) < known


@pytest.mark.parametrize(
    ("change", "policy"),
    tiers(
        quick=[(lambda logits: logits + 0.1 * logits.square(), "mixed")],
        full=[(lambda logits: 0.7 * logits, "on"), (lambda logits: 2 * (logits / 2).tanh(), "off")],
    ),
)
def test_what_follows_the_heads_counts_on_both_sides(
    distill, checkpoint, mixed_rows, tmp_path, monkeypatch, change, policy
):
    """With the first, both models run their own heads."""

    def changed(stock, *arguments, **options):
        output = stock(*arguments, **options)
        output.logits = change(output.logits)
        return output

    faults.wrap_forward(monkeypatch, changed, transformers.LlavaForConditionalGeneration)
    teacher, rows = changed_copy(checkpoint("llava"), tmp_path / "teacher", stir), mixed_rows[:5]
    assert_exact(distill("llava", rows, teacher=teacher, **POLICY[policy], **modes("frozen", "full", "full")), rows)


@pytest.mark.full
@pytest.mark.parametrize("family", [one for one in toys.FAMILIES if one not in ("qwen_vl", "kimi_vl", "qwen2_5_vl")])
def test_every_family_learns_from_its_own_kind(distill, checkpoint, mixed_rows, tmp_path, family):
    teacher, rows = changed_copy(checkpoint(family), tmp_path / "teacher", stir), mixed_rows[:5]
    assert_exact(distill(family, rows, teacher=teacher, **POLICY["mixed"], **LORA), rows)


@pytest.mark.full
def test_the_teacher_may_have_an_adapter_on_its_head(distill, mixed_rows, tmp_path):
    import peft

    teacher, adapter, rows = qwen_teacher("qwen2_vl"), tmp_path / "adapter", mixed_rows[:4]
    config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    peft.get_peft_model(reference.load(teacher), config).save_pretrained(adapter, save_embedding_layers=False)
    settings = distill(rows=rows, teacher=teacher, teacher_adapters=str(adapter), **POLICY["off"], **LORA)
    assert_exact(settings, rows, adapter=adapter)


@pytest.mark.full
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_stays_near_the_reference(distill, mixed_rows, precision):
    rows = mixed_rows[:4]
    with faults.cpu_with_bfloat16():
        assert_exact(distill(rows=rows, **POLICY["off"], **ALL_FULL, **{precision: True}), rows, tolerance=5e-2)


@pytest.mark.parametrize(
    ("policy", "answers", "engine"),
    tiers(
        quick=[("on", False, "alone")],
        full=[("on", True, "fsdp3"), ("on", False, "deepspeed3"), ("off", True, "alone"), ("mixed", True, "fsdp3")],
    ),
)
def test_eval_loss_is_the_divergence_and_eval_needs_no_teacher(distill, mixed_rows, tmp_path, policy, answers, engine):
    rows = mixed_rows[:3]
    written = rows if answers else [row | {"messages": row["messages"][:-1]} for row in rows]
    teacher = shutil.copytree(qwen_teacher(), tmp_path / "teacher")
    settings = distill(rows=written, teacher=str(teacher), **POLICY[policy], max_steps=2, learning_rate=0.01)
    settings |= {"eval_dataset": settings["dataset"], "eval_strategy": "steps", "eval_steps": 1}
    settings |= {"save_strategy": "steps", "save_steps": 1, "load_best_model_at_end": True}
    settings |= {"per_device_train_batch_size": 3}
    samples = partial(samples_in, tmp_path, training=False)
    noting = partial(noting_samples, tmp_path, evaluations=policy == "on")
    if engine == "alone":
        with noting():
            seetune.train(settings)
    else:
        train_on(2, during=noting)(settings | ENGINES[engine])
    base, output = settings["model_name_or_path"], Path(settings["output_dir"])
    lines = [line for line in log_of(output) if "eval_loss" in line]
    assert [name for name in lines[0] if name.startswith("eval_")] == ["eval_loss"]
    assert len(samples()) == (3 if policy == "on" else 0)
    model = reference.load(base, output / "checkpoint-2")
    wanted = plain_loss(settings, rows, samples)(model, reference.processor_of(base), rows).item()
    assert lines[1]["eval_loss"] == pytest.approx(wanted, rel=1e-5)
    assert_identical(output, output / f"checkpoint-{min(lines, key=lambda line: line['eval_loss'])['current_steps']}")

    shutil.rmtree(teacher)
    tuned = seetune.eval(output, max_new_tokens=2, base=False).tuned
    assert ("loss" in tuned, "exact_match" in tuned) == (policy != "on", answers)


def test_a_resume_is_exact_and_needs_the_same_teacher(distill, tmp_path):
    teacher = shutil.copytree(qwen_teacher(), tmp_path / "teacher")
    settings = distill(teacher=str(teacher), **POLICY["mixed"], augment="hflip=0.5", lora_dropout=0.1, max_steps=3)
    settings |= {"per_device_train_batch_size": 3, "save_strategy": "steps", "save_steps": 1, "learning_rate": 0.01}
    whole = seetune.train(settings).output_dir
    assert json_of(whole, "seetune_model.json")["reference"]["base"] == str(teacher)
    settings |= {"output_dir": str(tmp_path / "resumed"), "resume_from_checkpoint": str(whole / "checkpoint-1")}
    with faults.no_loading(), pytest.raises(ConfigError, match="the teacher: "):
        seetune.train(settings, teacher_model=changed_copy(teacher, tmp_path / "other", stir))
    moved = teacher.rename(tmp_path / "moved")
    assert_identical(whole, seetune.train(settings, teacher_model=str(moved)).output_dir)


REFUSED = {
    "vocabulary": (lambda checkpoint: checkpoint("smolvlm"), {}, "has another vocabulary than the model"),
    "template": (
        lambda _: qwen_teacher(template=toys.QWEN3_TEMPLATE),
        {},
        r"does not for 11 rows. For \S+ row 1, it has 'user.*from token 2 on, and the student has 'system",
    ),
    "tower": (
        lambda checkpoint: checkpoint("qwen3_vl"),
        {"default_system": "Hi"},
        r"does not for 5 rows. For \S+ row 1, it sees the media at \d+ x \d+ in \d+ patches",
    ),
    "added token": (lambda _: qwen_teacher(), {"add_tokens": "<new>"}, "never learned the added token <new>"),
    "missing": (lambda _: "/nowhere/teacher", {}, "/nowhere/teacher"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_an_unfit_teacher_is_refused_before_any_weights_load(distill, checkpoint, case):
    teacher, more, says = REFUSED[case]
    settings = distill(teacher=str(teacher(checkpoint)), max_completion_length=6, **more)
    with faults.no_loading():
        with pytest.raises(ConfigError, match=f"(?s)^teacher_model: .*{says}") as refusal:
            seetune.train(settings)
        assert seetune.check(settings).refusal == str(refusal.value)


def test_the_teacher_is_needed_and_protected(distill, job):
    assert seetune.check(distill()).refusal is None
    with pytest.raises(ConfigError, match="teacher_model is missing"):
        seetune.train(job(stage="distill"))
    with pytest.raises(ConfigError, match="distill_on_policy: 2 is not allowed. .*less than or equal to 1"):
        seetune.train(distill(distill_on_policy=2))
    with pytest.raises(ConfigError, match="which the run also starts from"):
        seetune.train(distill(output_dir=qwen_teacher()))


@pytest.mark.full
def test_the_teachers_adapter_must_lie_on_its_own_base(distill, job, tmp_path):
    teacher = qwen_teacher()
    adapter = str(seetune.train(job(model_name_or_path=teacher, output_dir=tmp_path / "tuned", max_steps=1)).output_dir)
    settings = distill(teacher_adapters=adapter, max_steps=1, **POLICY["off"])
    assert "name it as teacher_adapters" in seetune.check(distill(teacher=adapter)).refusal
    assert "does not fit" in seetune.check(settings, teacher_model=settings["model_name_or_path"]).refusal
    with faults.no_loading(), pytest.raises(ConfigError, match="teacher_model: .* was trained on another model"):
        seetune.train(settings, teacher_model=changed_copy(teacher, tmp_path / "other", stir))
    seetune.train(settings, teacher_model=str(shutil.copytree(teacher, tmp_path / "copy")))


def spoil(name, weights):
    next(tensor for key, tensor in weights.items() if name in key)[-1] = torch.nan


def test_a_teacher_with_a_broken_head_is_named(distill, tmp_path):
    teacher = changed_copy(qwen_teacher("qwen2_vl", spare_rows=0), tmp_path / "teacher", partial(spoil, "lm_head"))
    with pytest.raises(NonFiniteError, match="teacher_model: the teacher's logits are not finite for"):
        seetune.train(distill(teacher=teacher, **POLICY["off"]))


@pytest.mark.full
def test_a_teacher_that_fails_on_one_rank_ends_all(distill, tmp_path):
    teacher = changed_copy(qwen_teacher(), tmp_path / "teacher", partial(spoil, "merger"))
    image = str(toys.noise(tmp_path / "a.png", 56, 56))
    rows = [toys.chat("<image>Q", "A", images=[image]), toys.chat("Q" * 30, "A")]
    running = start(distill(rows=rows, teacher=teacher, **POLICY["off"], **ENGINES["fsdp3"]), 2)
    assert running.finish() == [NonFiniteError.exit_code] * 2
    assert "the teacher's logits are not finite for" in running.output


def test_check_warns_of_a_model_that_is_its_own_teacher(distill, checkpoint, capsys):
    for teacher, warned in ((None, False), (str(checkpoint("qwen2_5_vl")), True)):
        assert seetune.check(distill(teacher=teacher), quick=True).refusal is None
        assert ("nothing to teach" in " ".join(capsys.readouterr().err.split())) == warned


def test_eval_says_why_prompts_alone_give_no_verdict(distill):
    rows = [{"prompt": f"Row {number}."} for number in range(6)]
    output = seetune.train(distill("qwen2_5_vl", rows, val_size=2, max_steps=1, **POLICY["on"])).output_dir
    assert any("No row has an answer" in one for one in seetune.eval(output, base=False, max_new_tokens=2).warnings)
