"""Generation: its tokens and their log-probabilities, its seed, and its text as a stream."""

import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForImageTextToText, PreTrainedTokenizerFast

import seetune
from seetune.config.schema import GenerationSettings, RunConfig
from seetune.core.conversation import Turn
from seetune.core.device import CPU
from seetune.core.events import ignore
from seetune.distributed.ranks import Ranks
from seetune.families.chat.tokens import TokenWriter
from seetune.inference.generation import Sampling, next_prompt
from seetune.inference.loading import load_runner, read_family
from seetune.model.precision import Precision


@pytest.mark.parametrize("options", [{"temperature": 2.0}, {"num_beams": 2}])
def test_log_probabilities_are_those_of_the_stock_model(checkpoint, options):
    config = RunConfig.from_keys({"model_name_or_path": str(checkpoint("qwen2_vl"))})
    family = read_family(config.model, config, ignore)
    runner = load_runner(config.model, family, config, Precision(torch.float32), Ranks(CPU), ignore)
    prompts = [next_prompt([Turn("user", (text,))], family) for text in ("Hi", "A longer question?")]
    settings = GenerationSettings(max_new_tokens=5, **options)
    completions = runner.generate(prompts, [], Sampling(settings, seed=1, with_log_probs=True))
    unasked = runner.generate(prompts, [], Sampling(settings, seed=1))
    assert [(one.token_ids, one.log_probs) for one in unasked] == [(one.token_ids, None) for one in completions]

    stock = AutoModelForImageTextToText.from_pretrained(checkpoint("qwen2_vl"), dtype=torch.float32)
    for prompt, completion in zip(prompts, completions, strict=True):
        ids = torch.tensor([*prompt.input_ids.tolist(), *completion.token_ids])
        logits = stock(input_ids=ids[None]).logits[0, len(prompt) - 1 : -1]
        wanted = logits.log_softmax(-1).gather(1, ids[len(prompt) :, None])
        assert completion.log_probs == pytest.approx(wanted.flatten().tolist(), abs=1e-4)
        assert (completion.finish_reason, len(completion.token_ids)) == ("length", 5)


def test_a_chat_neither_reads_nor_changes_the_global_generator(checkpoint):
    model = checkpoint("qwen2_vl")  # making it seeds the global generator

    def two_answers(global_seed):
        before = torch.manual_seed(global_seed).get_state()
        chat = seetune.Chat(model_name_or_path=model, max_new_tokens=8, temperature=2, top_p=1)
        first = chat.ask("Hi")
        chat.clear()
        second = chat.ask("Hi")
        assert torch.equal(torch.get_rng_state(), before)
        return first, second

    first, second = two_answers(1)
    assert first != second
    assert two_answers(2) == (first, second)


def test_a_stray_byte_after_a_whole_character_does_not_end_the_answer():
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    step = TokenWriter(PreTrainedTokenizerFast(tokenizer_object=tokenizer), set()).stream()
    assert [step(byte) for byte in "蓝".encode()] == ["", "", "蓝"]
    # The decoder now takes all four bytes for broken, and its stream raises an error.
    assert [step(0xFF), step(256), step(256)] == ["", "", ""]
