"""Every architecture against stock transformers. What these tests observe is the table in docs/models.md."""

import faults
import pytest
import torch
from architectures import ARCHITECTURES, TRAINED, folder_of, rows, runs, stock, table
from factors import tiers
from harness import log_of, modes
from ranks import ENGINES, train_on

import seetune

QUICK = ("gemma3", "gemma4_e2b", "lfm2_vl", "glm41v", "llama32_vision", "qwen3_text")
some_quick = pytest.mark.parametrize("name", tiers(quick=QUICK, full=TRAINED))
all_full = pytest.mark.parametrize("name", tiers(quick=[], full=TRAINED))


@pytest.fixture
def job_on(job, name):
    """Settings for the architecture's toy, in which one step takes all the rows.

    With so large a budget, a run does not take the seconds to trace the model. One test below does that.
    """

    def settings(data, **overrides):
        own = {"model_name_or_path": str(folder_of(name)), "per_device_train_batch_size": len(data)}
        return job(rows=data, cutoff_len=8192, memory_budget=4096, disable_shuffling=True, **own | overrides)

    return settings


def assert_stock_tokens(name, data, settings):
    for shown, row in zip(seetune.show(settings), data, strict=True):
        inputs, labels = stock.encode(name, row)
        assert shown.input_ids == inputs["input_ids"][0].tolist(), shown.text
        assert shown.labels == labels[0].tolist(), shown.spans


def test_the_table_has_every_architecture_and_no_failure():
    claims = table.read()
    assert list(claims) == [architecture.title for architecture in ARCHITECTURES.values()]
    assert [title for title, cells in claims.items() if table.FAILED in cells.values()] == []


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name not in TRAINED])
def test_a_refusal_says_why_before_any_weight_is_loaded(job_on, name):
    settings, reason = job_on(rows.mixed(name)), ARCHITECTURES[name].refused
    assert reason in seetune.check(settings).refusal
    with faults.no_loading(), pytest.raises(seetune.SeetuneError, match=reason):
        seetune.train(settings)
    table.settle(name, dict.fromkeys(table.COLUMNS, table.NOT_APPLICABLE) | {"Tokens": f"refused: {reason}"})


@some_quick
def test_tokens_and_labels(job_on, name):
    data = rows.mixed(name)
    assert_stock_tokens(name, data, job_on(data))
    table.settle(name, {"Tokens": True})


@some_quick
def test_the_gradient_of_all_parts(job_on, name):
    data = rows.mixed(name)
    with runs.watching_passes() as passes:
        output = seetune.train(job_on(data, **runs.in_full(name), recompute_layers=0)).output_dir
    runs.assert_stock_gradient(name, data, output)
    assert not any(one.is_recomputed for one in passes)
    table.settle(name, {"Gradient": True, "Packs": any(one.is_packed for one in passes)})


@all_full
def test_recomputed_layers(job_on, name):
    data = rows.mixed(name)
    with runs.watching_passes() as passes:
        output = seetune.train(job_on(data, **runs.in_full(name), recompute_layers=999)).output_dir
    runs.assert_stock_gradient(name, data, output)
    table.settle(name, {"Recomputing": all(one.is_recomputed for one in passes)})


@all_full
def test_a_second_epoch_with_a_frozen_vision_encoder(job_on, name):
    """The first step has a rate of zero, so the second one finds the weights as they were."""
    if not ARCHITECTURES[name].media:
        return table.settle(name, {"Cached features": table.NOT_APPLICABLE})
    data, twice = rows.mixed(name), {"max_steps": 2, "lr_scheduler_type": "constant_with_warmup", "warmup_steps": 1}
    with runs.watching_passes() as passes:
        output = seetune.train(
            job_on(data, **runs.in_full(name) | modes("frozen", "frozen", "full") | twice)
        ).output_dir
    runs.assert_stock_gradient(name, data, output, language_only=True)
    second = [one.batch for one in passes[len(passes) // 2 :]]
    is_cached = any(batch.cached is not None for batch in second) and not any(batch.fresh for batch in second)
    return table.settle(name, {"Cached features": is_cached})


@all_full
def test_video(job_on, name, tmp_path):
    """Where the stock model takes no video, the row is refused, or its four frames are given as images."""
    takes_video = "video" in ARCHITECTURES[name].media
    data = rows.with_video(rows.FRAME_SIDES.get(name))[: None if takes_video else 1]
    settings = job_on(data, **runs.in_full(name))
    if "unsupported_media" in [problem.kind for problem in seetune.check(settings, quick=True).problems]:
        outcome = False
    elif takes_video:
        assert_stock_tokens(name, data, settings)
        runs.assert_stock_gradient(name, data, seetune.train(settings).output_dir)
        outcome = True
    else:
        (shown,) = seetune.show(settings, pictures=tmp_path / "pictures")
        assert len(shown.pictures) == 4
        assert log_of(seetune.train(settings).output_dir)[0]["grad_norm_vision"] > 0
        outcome = "as images"
    table.settle(name, {"Video": outcome})


@all_full
def test_the_memory_planner(job_on, name, capsys):
    needs = seetune.estimate(job_on(rows.for_two_ranks(name))).bytes
    is_traced = "its activations are left out" not in capsys.readouterr().err
    assert needs["weights"] > 0
    assert needs["activations"] > 0 or not is_traced
    table.settle(name, {"Planner": is_traced})


@all_full
def test_two_sharded_ranks_of_which_one_has_only_text(job_on, name):
    data = rows.for_two_ranks(name)
    settings = job_on(data, **runs.in_full(name), **ENGINES["fsdp3"], per_device_train_batch_size=1)
    train_on(2)(settings)
    runs.assert_stock_gradient(name, data, settings["output_dir"])
    table.settle(name, {"Sharded": True})


@all_full
def test_lora_in_bfloat16_then_chat_and_export(job_on, name, tmp_path):
    data = rows.mixed(name)
    with faults.cpu_with_bfloat16():
        output = seetune.train(job_on(data, **runs.with_lora(), bf16=True)).output_dir
    runs.assert_stock_adapter_gradient(name, data, output, runs.HALF_TOLERANCE)

    row = rows.single_image_rows()[0] if ARCHITECTURES[name].media else rows.text_rows()[0]
    tuned, question = runs.with_adapter(name, output), row["messages"][0]["content"]
    answer = seetune.chat(output, question, image=row.get("images", ()), max_new_tokens=6)
    assert answer.startswith(stock.greedy_answer(tuned, name, row, 6))

    exported = seetune.export(output, tmp_path / "export").folder
    inputs, _ = stock.encode(name, row)
    with torch.no_grad():
        before, wanted, got = (
            stock.logits_of(model, inputs) for model in (stock.load(name), tuned, stock.load(name, exported))
        )
    assert (got - wanted).norm() < 0.2 * (before - wanted).norm()  # the export is rounded to bfloat16
    table.settle(name, {"Export": True})
