"""New tokens are one token each, are trained and saved, and never shrink the embedding."""

import pytest
import reference
import torch
from factors import tiers
from harness import json_of, saved
from toys import chat
from transformers import AutoProcessor

import seetune

ROWS = [chat("Q", "[A]<mark>")]
NEW = {"add_tokens": "[A],[B]", "add_special_tokens": "<mark>"}


@pytest.mark.parametrize(
    ("family", "rows"), tiers(quick=[("qwen2_vl", 280), ("smolvlm", 320)], full=[("qwen2_5_vl", 280)])
)
def test_a_model_learns_to_write_new_tokens(job, family, rows):
    settings = job(family, ROWS, finetuning_type="full", learning_rate=0.02, max_steps=30, **NEW)
    output = seetune.train(settings).output_dir
    model, processor = reference.load(output), AutoProcessor.from_pretrained(output)
    assert model.get_input_embeddings().num_embeddings == len(model.get_output_embeddings().weight) == rows
    (shown,) = seetune.show(settings)
    prompt = torch.tensor([[token for token, label in zip(shown.input_ids, shown.labels, strict=True) if label < 0]])
    answer = model.generate(input_ids=prompt, do_sample=False, max_new_tokens=2 + (family == "smolvlm"))[
        0, prompt.shape[1] :
    ]
    assert processor.decode(answer).strip() == "[A]<mark>"
    assert processor.decode(answer, skip_special_tokens=True).strip() == "[A]"


def test_under_lora_the_embedding_and_head_are_in_the_adapter(job):
    settings = job("qwen2_vl", ROWS, max_steps=2, **NEW)
    output = seetune.train(settings).output_dir
    assert json_of(output, "adapter_config.json")["modules_to_save"] == ["lm_head", "model.language_model.embed_tokens"]
    before = saved(settings["model_name_or_path"])["model.embed_tokens.weight"]
    after = reference.load(settings["model_name_or_path"], output).get_input_embeddings().weight
    used = set(next(seetune.show(settings)).input_ids[:-1])
    assert {row for row in range(280) if not torch.equal(before[row], after[row])} == used | {270, 271, 272}
