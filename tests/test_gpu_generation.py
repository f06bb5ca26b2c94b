"""`make gpu-check`: generation on CUDA, against the stock model in float32 on the host."""

import pytest
import torch
from answering import Toy, Work, drawn, greedy, rows_of, with_generation_config
from architectures import folder_of, rows, runs, stock
from cards import CUDA, need_modern, on_the_host
from factors import tiers
from harness import json_of
from sampling_runs import REWARD

import seetune
from seetune.config.schema import GenerationSettings
from seetune.inference.generation import Request, Sampling

pytestmark = pytest.mark.gpu
UNLIKE = ("qwen2_5_vl", "qwen3_5", "qwen3_vl_moe", "gemma3", "smolvlm", "lfm2_vl", "gemma2_text")


def on_the_gpu(name, folder, dtype, **keys):
    with on_the_host():
        data, _ = rows_of(name), folder_of(name)
    return Toy(name, data, folder, CUDA, dtype, **keys)


@pytest.mark.parametrize("name", tiers(quick=["qwen2_5_vl"], full=UNLIKE))
def test_float32_gives_the_stock_answers(name, tmp_path):
    toy = on_the_gpu(name, tmp_path, torch.float32)
    requests = greedy(toy.prompts)
    answers = toy.answers(requests, at_once=3)
    with on_the_host():
        toy.assert_stock_answers(stock.load(name), requests, answers, tolerance=2e-3)


@pytest.mark.parametrize("name", tiers(quick=["gemma3"], full=UNLIKE))
def test_bfloat16_chooses_what_the_stock_model_finds_likely(name, tmp_path):
    """Rounding decides between nearly equal tokens, so the stock model scores the tokens that were chosen."""
    need_modern()
    toy = on_the_gpu(name, tmp_path, torch.bfloat16)
    answers = toy.answers(greedy(toy.prompts), at_once=3)
    errors, regrets = [], []
    with on_the_host():
        model = stock.load(name)
        for number, answer in enumerate(answers):
            wanted = toy.stock_log_softmax(model, number, answer.token_ids)
            chosen = wanted.gather(1, torch.tensor(answer.token_ids)[:, None])[:, 0]
            wanted[:, sorted(toy.runner.family.vision.slot_ids)] = -torch.inf
            errors += (chosen - torch.tensor(answer.log_probs)).abs().tolist()
            regrets += (wanted.amax(1) - chosen).tolist()
    assert sum(errors) / len(errors) < 0.05
    assert sum(regrets) / len(regrets) < 0.05


def test_a_sampled_answer_does_not_depend_on_its_neighbours(tmp_path):
    toy = on_the_gpu("qwen2_5_vl", tmp_path, torch.float32)
    settings = GenerationSettings(max_new_tokens=4, temperature=2, top_k=5, repetition_penalty=1.2)
    requests = [Request(prompt, Sampling(settings, seed)) for prompt in toy.prompts[:2] for seed in (1, 2)]
    alone = toy.answers(requests, at_once=1)
    assert len({answer.text for answer in alone}) > 2
    assert toy.answers(requests[::-1], at_once=3) == alone[::-1]


@pytest.mark.parametrize("name", tiers(quick=["qwen2_5_vl"], full=["qwen3_5", "paligemma"]))
def test_drawn_completions_have_the_trainers_log_probabilities(name, tmp_path):
    with on_the_host():
        model = with_generation_config(name, tmp_path, eos_token_id=list(range(0, 1500, 3)))
    toy = on_the_gpu(name, tmp_path, torch.float32, model_name_or_path=model)
    toy.prompts = toy.prompts[:2]
    completions = drawn(toy, count=3, temperature=2.5, at_once=6, longest=4)
    assert len({len(one.token_ids) for one in completions}) > 1
    for number, one in enumerate(completions):
        assert one.log_probs == pytest.approx(toy.trainers_log_probs(number // 3, one, 2.5), abs=2e-3)


def test_grpo_learns_from_what_it_has_sampled_in_bfloat16(job):
    need_modern()
    with on_the_host():
        data = rows.single_image_rows()[:2]
    own = {"stage": "grpo", "reward_funcs": REWARD, "num_generations": 4, "max_completion_length": 3}
    own |= {"temperature": 2.5, "beta": 0.1, "max_steps": 2, "logging_steps": 1, "bf16": True}
    output = seetune.train(job(rows=data, **runs.with_lora() | own)).output_dir
    steps = [line for line in json_of(output, "trainer_state.json")["log_history"] if "grad_norm" in line]
    assert len(steps) == 2
    assert all(step["grad_norm"] > 0 and step["sampling/sampling_logp_difference/mean"] < 0.05 for step in steps)
    assert steps[1]["kl"] > 0


def test_eval_and_chat_encode_each_picture_once(job):
    need_modern()
    with on_the_host():
        data = rows.single_image_rows()
    settings = job(rows=data, **runs.with_lora(), bf16=True, max_new_tokens=3)
    trained = seetune.train(settings, eval_dataset=settings["dataset"])
    with Work() as work:
        result = seetune.eval(trained.output_dir)
    assert work.encoded == 2 + 2  # the shuffled control shows each at the size of the other
    assert result.base["loss"] > result.tuned["loss"] == pytest.approx(trained.metrics["eval_loss"], rel=2e-2)

    talk = seetune.Chat(trained.output_dir)
    with Work() as work:
        for _ in range(2):
            talk.ask("What is this?", image=data[0]["images"])
    assert work.encoded == 1


@pytest.mark.parametrize("beams", [1, 2])
def test_answers_follow_a_json_schema(beams, tmp_path):
    toy = on_the_gpu("qwen2_5_vl", tmp_path, torch.float32)
    settings = GenerationSettings(json_schema={"type": "boolean"}, num_beams=beams)
    answers = toy.answers([Request(prompt, Sampling(settings, 0, True)) for prompt in toy.prompts[:2]], at_once=2)
    assert {answer.text for answer in answers} <= {"true", "false"}
