"""Generation: its tokens and their log-probabilities, its seed, and its text as a stream."""

import pickle
import shutil
from itertools import product

import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from toys import chat
from transformers import AutoModelForImageTextToText, AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

import seetune
from seetune.config.schema import GenerationSettings, RunConfig
from seetune.core.conversation import Turn
from seetune.core.device import CPU
from seetune.core.errors import model_error, model_named_by
from seetune.core.events import ignore
from seetune.distributed.ranks import Ranks
from seetune.families.chat.tokens import TokenWriter
from seetune.inference.generation import Request, Sampling, next_prompt
from seetune.inference.loading import load_runner, read_family
from seetune.inference.media_supply import HeldMedia
from seetune.inference.slots import Slots
from seetune.model.precision import Precision


@pytest.mark.parametrize("options", [{"temperature": 2.0}, {"num_beams": 2}])
def test_log_probabilities_are_those_of_the_stock_model(checkpoint, options):
    config = RunConfig.from_keys({"model_name_or_path": str(checkpoint("qwen2_vl"))})
    family = read_family(config.model, config, ignore)
    runner = load_runner(config.model, family, config, Precision(torch.float32), Ranks(CPU), ignore)
    prompts = [next_prompt([Turn("user", (text,))], family) for text in ("Hi", "A longer question?")]
    settings = GenerationSettings(max_new_tokens=5, **options)
    completions, unasked = (
        runner.generate([Request(prompt, Sampling(settings, 1, asked)) for prompt in prompts], HeldMedia(), Slots(2))
        for asked in (True, False)
    )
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
        talk = seetune.Chat(model_name_or_path=model, max_new_tokens=8, temperature=2, top_p=1)
        first = talk.ask("Hi")
        talk.clear()
        second = talk.ask("Hi")
        assert torch.equal(torch.get_rng_state(), before)
        return first, second

    first, second = two_answers(1)
    assert first != second
    assert two_answers(2) == (first, second)


@pytest.mark.parametrize("byte_fallback", [True, False])
def test_streamed_text_is_never_taken_back(byte_fallback):
    if byte_fallback:
        names = [f"<0x{byte:02X}>" for byte in "蓝".encode() + b"\xff"]
        decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    else:
        names, decoder = list("èĵĿÿ"), decoders.ByteLevel()  # the same bytes in that alphabet
    tokenizer = Tokenizer(models.BPE({name: number for number, name in enumerate([*names, "a"])}, []))
    tokenizer.decoder = decoder
    writer = TokenWriter(PreTrainedTokenizerFast(tokenizer_object=tokenizer), set())
    assert writer.read([0, 1, 2, 4]) == "蓝a"
    for start in product(range(6), repeat=5):  # 5 has no token, as in a padded vocabulary
        ids = [*start, 4]
        assert "".join(map(writer.stream(), ids)) == writer.read(ids)


def test_a_stop_token_that_is_plain_text_is_not_streamed(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("qwen2_vl"), tmp_path / "model")
    GenerationConfig(eos_token_id=list(range(len(AutoTokenizer.from_pretrained(model))))).save_pretrained(model)
    assert seetune.chat(prompt="Hi", model_name_or_path=checkpoint("qwen2_vl"), max_new_tokens=1)
    pieces = []
    answer = seetune.Chat(model_name_or_path=model, max_new_tokens=1).ask("Hi", on_text=pieces.append)
    assert (answer, pieces) == ("", [])


def test_each_round_of_an_evaluation_has_its_own_random_numbers(job):
    settings = job("qwen2_vl", rows=[chat("Hi", answer) for answer in "AB"])
    given = {"model_name_or_path": settings["model_name_or_path"], "eval_dataset": settings["dataset"]}
    given |= {"use_cpu": True, "per_device_eval_batch_size": 1, "max_new_tokens": 8, "temperature": 2, "top_p": 1}
    first, again = ({one.row: one.predict for one in seetune.eval(loss=False, **given).answers} for _ in range(2))
    assert first[1] != first[2]
    assert first == again


def test_another_ranks_refusal_names_the_key_that_chose_the_model():
    class SecondRankFails(Ranks):
        def gather(self, value):
            return [value, pickle.loads(pickle.dumps(model_error("cannot load it")))]

    with pytest.raises(seetune.ConfigError) as raised, model_named_by("ref_model"):
        SecondRankFails(CPU, count=2).together(lambda: None)
    assert (str(raised.value), raised.value.on_all_ranks) == ("ref_model: On rank 1: cannot load it", True)
