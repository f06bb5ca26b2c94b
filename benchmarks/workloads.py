"""The models and rows of the speed benchmark.

Every step of a workload has the same shapes with other content, so steps can be compared. All its answers have
the same length, so that a mean over tokens and a mean over rows give the same gradient, and all tools can agree.
"""

import json
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
import toys
import transformers
from architectures.gemma import GEMMA3_MARKS, gemma3_template
from PIL import Image
from sklearn.datasets import load_sample_images
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WORDS = "the a red small dog house runs beside under bright old river two people stand near with and of garden"
SHAPES = {
    "3B": {"hidden": 2048, "mlp": 11008, "layers": 36, "heads": 16, "shared": 2, "vocabulary": 151_936, "tied": True},
    "7B": {"hidden": 3584, "mlp": 18944, "layers": 28, "heads": 28, "shared": 4, "vocabulary": 152_064, "tied": False},
    "3B/8": {"hidden": 256, "mlp": 1376, "layers": 36, "heads": 8, "shared": 1, "vocabulary": 18_992, "tied": True},
}
TOWER = {"hidden": 1280, "mlp": 3420, "layers": 32, "heads": 16}
GEMMA_SHAPES = {
    "3B": {"hidden": 2560, "mlp": 10240, "layers": 34, "heads": 8, "shared": 4, "vocabulary": 262_208, "tied": True},
    "7B": {"hidden": 3840, "mlp": 15360, "layers": 48, "heads": 16, "shared": 8, "vocabulary": 262_208, "tied": True},
    "3B/8": {"hidden": 320, "mlp": 1280, "layers": 34, "heads": 8, "shared": 4, "vocabulary": 32_776, "tied": True},
}
"""Gemma 3 4B and 12B, under the names of the nearest Qwen sizes."""
GEMMA_TOWER = {"hidden": 1152, "mlp": 4304, "layers": 27, "heads": 16}
GEMMA_IMAGE_TOKENS = 256
GEMMA_SIDE, NARROW_GEMMA_SIDE = 896, 672
"""Of every image. Attention shrinks with the width, and the matrix products with its square. At the real side, the
narrow vision encoder would take six times the language model's FLOPs for an image. At this side it takes 2.2 times,
and the real one takes 1.7 times."""


@dataclass(frozen=True)
class Row:
    question: int
    """Words."""
    image: tuple[int, int] | None = None
    frames: int = 0
    """Of a video of that size, in place of the image."""
    same_image: bool = False
    """As the row before."""


@dataclass(frozen=True)
class Workload:
    title: str
    step: tuple[Row, ...]
    answer: int
    on_gpu: bool = True
    steps_per_epoch: int = 6
    epochs: int = 1
    lora: bool = True
    model: str = "qwen"
    pairs: bool = False

    @property
    def has_video(self):
        return any(row.frames for row in self.step)


def _questions(image):
    return tuple(Row(words, image, same_image=words != 8) for words in (8, 14, 6, 11))


_IMAGES = Row(20, (224, 224)), Row(12, (336, 252)), Row(45, (168, 196)), Row(9, (280, 308))
WORKLOADS = {
    "mixed": Workload(
        "Mixed text, image and video, LoRA",
        (*_IMAGES, Row(15), Row(110), Row(40), Row(14, (168, 168), frames=4)),
        answer=31,
    ),
    "gemma": Workload(
        "Gemma 3, mixed text and image, LoRA",
        (*_IMAGES, Row(15), Row(110), Row(40), Row(14, (168, 168))),
        answer=31,
        model="gemma",
    ),
    "questions": Workload(
        "Four questions per image, LoRA",
        (*_questions((392, 336)), *_questions((336, 336))),
        answer=10,
    ),
    "smolvlm": Workload(
        "SmolVLM-256M, three epochs, frozen vision encoder",
        (Row(12, (512, 512)), Row(20), Row(9, (512, 512)), Row(35)),
        answer=31,
        on_gpu=False,
        steps_per_epoch=2,
        epochs=3,
        model="smolvlm",
    ),
    "control": Workload(
        "Equal lengths, everything trains",
        (Row(16, (224, 224)),) * 8,
        answer=31,
        lora=False,
    ),
    "pairs": Workload("Preference pairs, LoRA", _IMAGES, answer=31, on_gpu=False, pairs=True),
}
GPU_SCALE = 2
"""On a GPU, the sides of images and the lengths of texts are this many times larger, and a step has twice the rows."""


def _backend_with_words(*own):
    """A vocabulary in which each word of the rows is one token, and so is each of those."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    backend.train_from_iterator([f"{WORDS} {WORDS}", *own, *WORDS.split()], trainer)
    return backend


def _save_with_random_weights(folder, config, processor):
    torch.manual_seed(0)
    cuda = torch.cuda.is_available()
    with torch.device("cuda" if cuda else "cpu"):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype="bfloat16" if cuda else "float32")
    if config.model_type == "gemma3":  # it starts at zero, which would hide the images from the comparison of gradients
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.02)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def write_qwen(folder, size, depth=1):
    _save_with_random_weights(folder, *qwen_parts(size, depth))


def qwen_parts(size, depth=1):
    """Returns the config and the processor of a Qwen2.5-VL."""
    backend = _backend_with_words("You are a helpful assistant.", "system", "user", "assistant")
    backend.add_special_tokens(toys.QWEN_SPECIALS)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<|endoftext|>", eos_token="<|im_end|>"
    )
    _, processor = toys.qwen_parts("qwen2_5_vl", tokenizer, TEMPLATE)
    shape, narrowed = SHAPES[size], 8 if "/" in size else 1
    sixteenth = shape["hidden"] // shape["heads"] // 16
    text = {
        "vocab_size": shape["vocabulary"],
        "hidden_size": shape["hidden"],
        "intermediate_size": shape["mlp"],
        "num_hidden_layers": round(shape["layers"] * depth),
        "num_attention_heads": shape["heads"],
        "num_key_value_heads": shape["shared"],
        "rope_parameters": {"rope_theta": 1e6, "mrope_section": [2 * sixteenth, 3 * sixteenth, 3 * sixteenth]},
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    tower = {"hidden_size": TOWER["hidden"] // narrowed, "intermediate_size": -(-TOWER["mlp"] // narrowed)}
    tower |= {"num_heads": TOWER["heads"] // narrowed, "depth": round(TOWER["layers"] * depth)}
    tower |= {"fullatt_block_indexes": list(range(tower["depth"] - 1, 0, -8))[::-1]}
    tower |= {"out_hidden_size": shape["hidden"], "tokens_per_second": 2}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text, vision_config=tower, tie_word_embeddings=shape["tied"], **toys.qwen_ids(tokenizer)
    )
    return config, processor


TEMPLATE = toys.QWEN_TEMPLATE.replace(
    "{% for part in turn.content %}",
    "{% for part in ([{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content) %}",
)


def write_gemma(folder, size, depth=1):
    """Gemma 3 with random weights. Five of six layers have a sliding window, as the config has it by default."""
    backend = _backend_with_words("user", "model")
    backend.add_special_tokens(["<pad>", "<eos>", "<bos>", "<start_of_turn>", "<end_of_turn>", *GEMMA3_MARKS.values()])
    backend.post_processor = processors.TemplateProcessing("<bos> $A", None, [("<bos>", backend.token_to_id("<bos>"))])
    ends = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos")}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, extra_special_tokens=GEMMA3_MARKS, **ends
    )
    shape, narrowed = GEMMA_SHAPES[size], 8 if "/" in size else 1
    side = GEMMA_SIDE if narrowed == 1 else NARROW_GEMMA_SIDE
    template = gemma3_template("<start_of_image>").replace(
        "{% for c in m.content %}",
        "{% for c in ([{'type': 'text', 'text': m.content}] if m.content is string else m.content) %}",
    )
    images = transformers.Gemma3ImageProcessor(size={"height": side, "width": side})
    processor = transformers.Gemma3Processor(images, tokenizer, template, image_seq_length=GEMMA_IMAGE_TOKENS)
    text = {
        "vocab_size": shape["vocabulary"],
        "hidden_size": shape["hidden"],
        "intermediate_size": shape["mlp"],
        "num_hidden_layers": round(shape["layers"] * depth),
        "num_attention_heads": shape["heads"],
        "num_key_value_heads": shape["shared"],
        "head_dim": 256 // narrowed,
        "query_pre_attn_scalar": 256 // narrowed,
        "sliding_window": 1024,
        **{f"{key}_id": backend.token_to_id(token) for key, token in ends.items()},
    }
    tower = {"hidden_size": GEMMA_TOWER["hidden"] // narrowed, "intermediate_size": GEMMA_TOWER["mlp"] // narrowed}
    tower |= {"num_attention_heads": GEMMA_TOWER["heads"] // narrowed, "image_size": side, "patch_size": 14}
    tower |= {"num_hidden_layers": round(GEMMA_TOWER["layers"] * depth), "vision_use_head": False}
    config = transformers.Gemma3Config(
        text_config=text,
        vision_config=tower,
        mm_tokens_per_image=GEMMA_IMAGE_TOKENS,
        **{f"{key}_index": backend.token_to_id(token) for key, token in GEMMA3_MARKS.items()},
    )
    _save_with_random_weights(folder, config, processor)


def write_smolvlm(folder, *_):
    """The real weights, with one tile per image."""
    transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype="float32").save_pretrained(folder)
    options = {"do_image_splitting": False, "size": {"longest_edge": 512}}
    transformers.AutoProcessor.from_pretrained(SMOLVLM, **options).save_pretrained(folder)


WRITERS = {"qwen": write_qwen, "gemma": write_gemma, "smolvlm": write_smolvlm}


def write_rows(folder, workload, scale=1):
    """rows.jsonl for most tools, parts.jsonl in TRL's layout, and merged.jsonl with one conversation per image."""
    random, numbers = np.random.default_rng(0), count()
    photos = [Image.fromarray(photo) for photo in load_sample_images().images]

    def words(length):
        return " ".join(random.choice(WORDS.split(), length * scale))

    def picture(size):
        left, top = random.integers(80, size=2).tolist()
        path = folder / f"{next(numbers)}.jpg"
        crop = left, top, left + 460, top + 345
        photos[left % 2].resize([side * scale for side in size], box=crop).save(path, quality=90)
        return str(path)

    files = {"rows": [], "parts": [], "merged": []}
    for row in workload.step * scale * workload.steps_per_epoch:
        kind = "video" if row.frames else "image" if row.image else None
        if not row.same_image:
            media = {
                "images": [picture(row.image)] if kind == "image" else [],
                "videos": [[picture(row.image) for _ in range(row.frames)]] if kind == "video" else [],
            }
        question, answer, worse = words(row.question), words(workload.answer), words(workload.answer)
        plain = toys.chat(f"<{kind}>" * bool(kind) + question, answer, **media)
        asked = [{"role": "user", "content": [{"type": kind}] * bool(kind) + [{"type": "text", "text": question}]}]
        good, bad = ([{"role": "assistant", "content": [{"type": "text", "text": text}]}] for text in (answer, worse))
        if workload.pairs:
            plain |= {"chosen": plain["messages"].pop(), "rejected": {"role": "assistant", "content": worse}}
        files["rows"].append(plain)
        files["parts"].append(
            {"prompt": asked, **media} | ({"chosen": good, "rejected": bad} if workload.pairs else {"completion": good})
        )
        if row.same_image:
            files["merged"][-1]["messages"] += toys.chat(question, answer)["messages"]
        else:
            files["merged"].append(plain | {"messages": list(plain["messages"])})
    columns = {name: name for name in ("messages", "images", "videos", *("chosen", "rejected") * workload.pairs)}
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    entry = {"formatting": "sharegpt", "ranking": workload.pairs, "columns": columns, "tags": tags}
    for name, rows in files.items():
        toys.write_rows(folder / f"{name}.jsonl", rows)
    (folder / "dataset_info.json").write_text(json.dumps({n: entry | {"file_name": f"{n}.jsonl"} for n in files}))
