"""What stock transformers makes of a row: its tokens, its labels and its gradient, one row at a time and in float32."""

import hashlib
import re
from functools import cache
from itertools import takewhile

import reference
import shared
import torch
import transformers
from PIL import Image

from architectures import ARCHITECTURES, OMNI, folder_of

IGNORED = -100


def load(name, folder=None):
    """The toy, or what a run has made of it. Of an Omni model, that is the thinker."""
    folder = folder or folder_of(name)
    if not ARCHITECTURES[name].parts:
        return reference.load(folder)
    model_type = transformers.AutoConfig.from_pretrained(folder_of(name)).model_type
    if model_type in OMNI:
        maker = getattr(transformers, f"{OMNI[model_type]}ThinkerForConditionalGeneration")
    else:
        maker = (
            transformers.AutoModelForImageTextToText if ARCHITECTURES[name].media else transformers.AutoModelForCausalLM
        )
    return maker.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@cache
def processor_of(name):
    return reference.processor_of(folder_of(name))


def encode(name, row):
    """The processor's output for a row, and its labels."""
    processor = processor_of(name)
    if not ARCHITECTURES[name].parts:
        return reference.encode(processor, row)
    return encode_with(processor, row) if processor.chat_template else _without_template(processor, row)


def _tokenizer_of(processor):
    return getattr(processor, "tokenizer", processor)


def _written(processor, turns, prompt=False):
    def parts(text):
        pieces = enumerate(re.split("<(image|video)>", text))
        return [{"type": piece} if n % 2 else {"type": "text", "text": piece} for n, piece in pieces if piece]

    if _tokenizer_of(processor) is not processor:
        turns = [turn | {"content": parts(turn["content"])} for turn in turns]
    return processor.apply_chat_template(turns, tokenize=False, add_generation_prompt=prompt)


def _text_and_answers(processor, turns):
    """The text of a row, and where in it each answer starts and ends.

    It is the template's text for the finished row. If the generation prompt has an empty thought besides, the last
    answer follows that, as when it is served. An answer is learned with what the template writes before and after it,
    but for an empty thought. If no special token ends it, the tokenizer's end token does.
    """
    tokenizer, asked = _tokenizer_of(processor), [{"role": "user", "content": "Q"}]
    before, _, closing = _written(processor, [*asked, {"role": "assistant", "content": "§"}]).partition("§")
    prompt = _written(processor, asked, prompt=True)
    lead = before.removeprefix(prompt) if before.startswith(prompt) else ""
    served, last = prompt.removeprefix(before) if prompt.startswith(before) else "", turns[-1]["content"] + closing
    text = _written(processor, turns).removesuffix(last) + served + last
    is_closed = any(token.content in closing for token in tokenizer.added_tokens_decoder.values())
    ending = closing if is_closed else tokenizer.eos_token
    spans, end = [], 0
    for answer in (turn["content"] for turn in turns if turn["role"] == "assistant"):
        start = text.index(answer + closing, end)
        text = text[:start] + text[start:].replace(answer + closing, answer + ending, 1)
        end = start + len(answer + ending)
        spans.append((start if "<think>" in lead else start - len(lead), end))
    return text, spans


def _media_of(row):
    media = {}
    if row.get("images"):
        media["images"] = [[Image.open(path) for path in row["images"]]]
    if row.get("videos"):
        frames, about = zip(*map(reference.sampled, row["videos"]), strict=True)
        media |= {"videos": list(frames), "video_metadata": list(about), "do_sample_frames": False}
        media["return_metadata"] = True  # Muse Glimmer's processor fails without
        media["fps"] = 2  # the Omni processors do not take it from the metadata
    return media


def encode_with(processor, row):
    tokenizer = _tokenizer_of(processor)
    text, spans = _text_and_answers(processor, row["messages"])
    starts = not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))
    inputs = processor(text=[text], add_special_tokens=starts, return_tensors="pt", **_media_of(row))
    inputs.pop("video_metadata", None)
    # The processor expands the media, so each answer's tokens are taken from the plain text and then looked up.
    plain = tokenizer(text, add_special_tokens=starts, return_offsets_mapping=True)
    ids, labels, place = inputs["input_ids"][0].tolist(), torch.full_like(inputs["input_ids"], IGNORED), 0
    for start, end in spans:
        tokens = zip(plain["input_ids"], plain["offset_mapping"], strict=True)
        answer = [token for token, (first, last) in tokens if last > start and first < end]
        place = next(n for n in range(place, len(ids)) if ids[n : n + len(answer)] == answer)
        labels[0, place : place + len(answer)] = torch.tensor(answer)
        place += len(answer)
    return inputs, labels


def _without_template(processor, row):
    question, answer = (turn["content"] for turn in row["messages"])
    images, tokenizer = _media_of(row)["images"], processor.tokenizer
    if isinstance(processor, transformers.PaliGemmaProcessor):
        inputs = processor(images=images, text=[question], suffix=[answer], return_tensors="pt")
        return inputs, inputs.pop("labels")
    inputs = processor(images=images[0], return_tensors="pt")  # GOT-OCR2's processor writes its own question
    prompt = inputs["input_ids"]
    ending = tokenizer(answer + tokenizer.eos_token, add_special_tokens=False, return_tensors="pt")["input_ids"]
    inputs["input_ids"] = torch.cat([prompt, ending], 1)
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    return inputs, torch.cat([torch.full_like(prompt, IGNORED), ending], 1)


def _in_float32(inputs):
    """Llama 4's processor gives pixels in bfloat16."""
    return {key: value.float() if value.is_floating_point() else value for key, value in inputs.items()}


def logits_of(model, inputs):
    return model(**_in_float32(inputs), use_cache=False).logits[0]


def loss_of(model, encoded):
    """The mean over all learned tokens of those rows."""
    total = 0
    for inputs, labels in encoded:
        total += torch.nn.functional.cross_entropy(logits_of(model, inputs)[:-1], labels[0, 1:], reduction="sum")
    return total / sum(int((labels != IGNORED).sum()) for _, labels in encoded)


def gradient_of(model, name, rows):
    """The loss, and the gradient of each parameter that needs one. One that is not reached has zeros."""
    loss = loss_of(model, [encode(name, row) for row in rows])
    trained = {key: parameter for key, parameter in model.named_parameters() if parameter.requires_grad}
    gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    return loss.item(), dict(zip(trained, gradients, strict=True))


def toy_gradient(name, rows):
    """As `gradient_of`, for the toy as it is stored. It is computed once."""

    def compute(folder):
        torch.save(gradient_of(load(name).requires_grad_(), name, rows), folder / "gradient")

    key = hashlib.sha256(repr((name, rows)).encode()).hexdigest()
    return torch.load(shared.made_once(key, compute) / "gradient")


def first_tokens(inputs, labels, count):
    """An encoded row's inputs up to that token."""
    of_tokens = [key for key, value in inputs.items() if value.shape[:2] == labels.shape and "pixel" not in key]
    return _in_float32(inputs) | {key: inputs[key][:, :count] for key in of_tokens}


def greedy_answer(model, name, row, tokens):
    """The answer to a row's only question, as far as its first special token. A cut letter at its end is left out."""
    inputs, labels = encode(name, row)
    start = int((labels[0] != IGNORED).nonzero()[0])
    prompt = first_tokens(inputs, labels, start)
    answer = model.generate(**prompt, do_sample=False, max_new_tokens=tokens)[0, start:].tolist()
    if tokenizer := getattr(_tokenizer_of(processor_of(name)), "backend_tokenizer", None):
        special = tokenizer.get_added_tokens_decoder()
        text = tokenizer.decode(list(takewhile(lambda token: token not in special, answer)))
    else:
        text = bytes(takewhile(lambda token: token < 256, answer)).decode(errors="replace")
    return text.rstrip("\N{REPLACEMENT CHARACTER}").strip()
