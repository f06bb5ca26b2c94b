"""`make gpu-check`: generation on CUDA, against the stock model in float32 on the host."""

import pytest
import torch
from answering import Toy, Work, greedy, rows_of
from architectures import folder_of, rows, runs, stock
from cards import CUDA, need_modern, on_the_host
from factors import tiers

import seetune
from seetune.config.schema import GenerationSettings
from seetune.inference.generation import Request, Sampling

pytestmark = pytest.mark.gpu
UNLIKE = ("qwen2_5_vl", "qwen3_5", "qwen3_vl_moe", "gemma3", "smolvlm", "lfm2_vl", "gemma2_text")


def on_the_gpu(name, folder, dtype):
    with on_the_host():
        data, _ = rows_of(name), folder_of(name)
    return Toy(name, data, folder, CUDA, dtype)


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
