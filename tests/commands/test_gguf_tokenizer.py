"""llama-server reads the tokenizer of model.gguf as transformers reads the model's own."""

import pytest
import toys
import transformers
from architectures.vocabularies import bytes_tokenizer
from gguf_toys import converted, needs_server, served, text_toy
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN3_5

from seetune.commands.export.gguf.splitting import SPLITTERS
from seetune.core.errors import ConfigError

MARKED = "ภาษาไทยนี้ हिन्दी"
HARD = [
    "Hello world, it's 2025 and I'VE paid $1234567.89 for 3 cats.",
    "猫が好きです。我想在apple工作1314151天 한국어 Привет é ß",
    MARKED,
    "🐈‍⬛🚀 (normal) 😶‍🌫️ ✅🦙🦙",
    "a  b   c" + " " * 13 + "d\t\te \n \n\n\n  \r\n end   ",
    "def f(x):\n    if x >= 10_000:\n        return {'a': [1, 22, 333]}  # ok\n\n\n\treturn None\n",
    '[{"bbox_2d": [12, 345, 6789, 0], "label": "cat"}]',
]
GEMMA_TURNS = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.role }}\n{{ '' + m.content }}<end_of_turn>\n{% endfor %}"
    "{{ '<start_of_turn>assistant\n' if add_generation_prompt }}"
)
INSTRUCTIONS = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}{{ bos_token }}[INST] {{ '' + m.content }} "
    "[/INST]{% else %} {{ '' + m.content + eos_token }}{% endif %}{% endfor %}"
)
PLAIN_TURNS = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ '' + m.content + eos_token }}\n{% endfor %}"
    "{{ '<|assistant|>\n' if add_generation_prompt }}"
)


def assert_same_tokens(tokenizer, folder, texts=HARD, name="out"):
    """As texts, and within the prompt that the server writes with the file's template."""
    base = text_toy("smollm2", folder / "base", tokenizer)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    with served(converted(base, folder / name)) as server:

        def ids(text):
            return server.ask("/tokenize", {"content": text, "add_special": True})["tokens"]

        for text in texts:
            assert ids(text) == tokenizer(text).input_ids, text
        for text in texts or HARD:
            messages = [{"role": "user", "content": text}]
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            adds = not prompt.startswith(tokenizer.bos_token or "")
            wanted = tokenizer(prompt, add_special_tokens=adds).input_ids
            assert ids(server.ask("/apply-template", {"messages": messages})["prompt"]) == wanted, text


def learned_pieces(specials):
    """A vocabulary and its merges as a converted SentencePiece model has them, with bytes for what it has not seen."""
    core = Tokenizer(models.BPE())
    core.normalizer = normalizers.Replace(" ", "▁")
    seen = [text.replace("🚀", "").replace("猫", "") for text in HARD]
    core.train_from_iterator(
        [*seen, " " * 40], trainers.BpeTrainer(vocab_size=330, max_token_length=8, show_progress=False)
    )
    learned = sorted(core.get_vocab(), key=core.token_to_id)
    pieces = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *learned]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    cuts = ((piece[:cut], piece[cut:]) for piece in learned for cut in range(1, len(piece)))
    return {"vocab": vocabulary, "merges": [pair for pair in cuts if set(pair) <= vocabulary.keys()]}


@needs_server
def test_a_vocabulary_like_gemmas(tmp_path):
    pieces = learned_pieces(["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"])
    tokenizer = transformers.GemmaTokenizer(**pieces, add_bos_token=True, chat_template=GEMMA_TURNS)
    tokenizer.add_tokens(["<start_of_turn>", "<end_of_turn>"], special_tokens=True)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("▁▁", "▁▁▁▁", "\n\n", "<table>")])
    assert_same_tokens(tokenizer, tmp_path, [*HARD, " a<table> b<eos> c"])


@needs_server
@pytest.mark.full
@pytest.mark.parametrize(
    ("scheme", "template"),
    [
        ("first", PLAIN_TURNS),
        ("first", "{{ bos_token }}" + PLAIN_TURNS),
        ("never", PLAIN_TURNS),
        ("always", INSTRUCTIONS),
    ],
    ids=["first, before text", "first, before a token", "never", "always"],
)
def test_a_vocabulary_like_llama_2s(scheme, template, tmp_path):
    """They differ in where they put a space before a text."""
    core = Tokenizer(models.BPE(**learned_pieces(["<unk>", "<s>", "</s>"]), byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", add_bos_token=True, chat_template=template
    )
    assert_same_tokens(tokenizer, tmp_path, texts=[])


def learned_bytes(*steps, ignore_merges=False):
    """Its merges were learned without any cuts, so a text that is cut in other places gives other tokens."""
    core = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "special_tokens": toys.QWEN_SPECIALS}
    core.train_from_iterator(
        HARD, trainers.BpeTrainer(vocab_size=600, max_token_length=6, show_progress=False, **options)
    )
    core.pre_tokenizer = pre_tokenizers.Sequence(list(steps))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>")


def cut_by(pattern):
    return pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)


@needs_server
@pytest.mark.full
@pytest.mark.parametrize("name", ["gpt-2", "smollm", "qwen2", "qwen35", "dbrx", "llama-bpe", "tekken", "gpt-4o"])
def test_each_way_to_cut_a_text(name, tmp_path):
    ((steps, ignore_merges),) = (key for key, value in SPLITTERS.items() if value == name)
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    own = {"gpt-2": [words], "smollm": [pre_tokenizers.Digits(True), words], "qwen35": cut_by(QWEN3_5)}
    texts = [text for text in HARD if text != MARKED or name not in ("tekken", "gpt-4o")]  # as their cards say
    assert_same_tokens(learned_bytes(*own.get(name) or cut_by(steps[0]), ignore_merges=ignore_merges), tmp_path, texts)


@needs_server
@pytest.mark.full
def test_the_real_qwen_vocabulary(reference_folder, tmp_path):
    core = TikTokenConverter(str(reference_folder / "qwen.tiktoken"), pattern=QWEN2).converted()
    core.normalizer = normalizers.NFC()
    core.model.ignore_merges = False  # as published
    core.add_special_tokens(toys.QWEN_SPECIALS)
    assert_same_tokens(transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>"), tmp_path)


@needs_server
@pytest.mark.full
def test_the_real_smollm2_vocabulary(real_smolvlm, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_smolvlm)
    tokenizer.chat_template = None
    assert_same_tokens(
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer, eos_token="<|im_end|>"),
        tmp_path,
    )


@needs_server
@pytest.mark.full
def test_the_name_of_an_export_changes_no_token(tmp_path):
    """llama.cpp looks for Phi-3 in a model's name."""
    assert_same_tokens(learned_bytes(*cut_by(QWEN2)), tmp_path, ["<|box_start|> \na"], name="phi3-like")


@needs_server
def test_a_tokenizer_that_cuts_nothing_and_joins_little(tmp_path):
    tokenizer = bytes_tokenizer(["<|im_start|>"], "<|im_end|>")
    assert_same_tokens(tokenizer, tmp_path, [*HARD, "a.\n\n\n\n  A's. the \n\n cat\t is!\n\n"])


def lowering():
    tokenizer = learned_bytes(*cut_by(QWEN2))
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    return tokenizer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: learned_bytes(pre_tokenizers.ByteLevel(False, use_regex=False)), "no GGUF table .* pre_tokenizer"),
        (lambda: learned_bytes(*cut_by(r"\w+|\W")), "no GGUF table .* pre_tokenizer"),
        (lowering, "no GGUF table .* normalizer .*Lowercase"),
    ],
)
def test_a_tokenizer_that_would_give_other_tokens_is_refused(make, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        converted(text_toy("smollm2", tmp_path / "base", make()), tmp_path / "out")


@needs_server
def test_answers_keep_learned_special_tokens_and_end_at_every_stop_token(tmp_path):
    names = [f"<stop {number}>" for number in range(5)]
    tokenizer = toys.byte_tokenizer([*toys.QWEN_SPECIALS, *names], eos_token="<|im_end|>")
    base, stops = text_toy("qwen2", tmp_path / "base", tokenizer), tokenizer.convert_tokens_to_ids(names)
    with served(converted(base, tmp_path / "out", stops)) as server:

        def forced(token):
            bias = [[tokenizer.convert_tokens_to_ids(token), 1000]]
            reply = server.ask("/completion", {"prompt": "a", "n_predict": 2, "logit_bias": bias})
            return reply["content"], reply["stop_type"]

        assert forced("<|box_start|>") == ("<|box_start|>" * 2, "limit")
        assert forced("<|im_start|>") == ("", "limit")
        assert [forced(token)[1] for token in ("<|im_end|>", *names)] == ["eos"] * 6
