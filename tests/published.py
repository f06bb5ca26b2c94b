"""Qwen-VL and Kimi-VL: toy folders in their published layout, and plain processors for the reference trainer."""

import base64
import json
import re
from pathlib import Path

import numpy as np
import torch
import toys
from PIL import Image
from safetensors.torch import save_file
from transformers import BatchFeature, Kimi_K25ImageProcessor
from transformers.core_model_loading import revert_weight_conversion
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from transformers.utils.chat_template_utils import render_jinja_template

from seetune.families import kimi_vl, qwen_vl_model

CLASSES = {
    "qwen": (qwen_vl_model.QwenVLForConditionalGeneration, qwen_vl_model.native_config),
    "kimi_vl": (kimi_vl.KIMI_VL.model_class, kimi_vl.native_config),
}
QWEN_IDS = {"<|im_start|>": 257, "<|im_end|>": 258, "<img>": 470, "</img>": 471, "<imgpad>": 472}
KIMI_IDS = {
    f"<|{name}|>": number
    for name, number in {"im_end": 258, "im_user": 259, "im_assistant": 260, "im_system": 266, "im_middle": 273}.items()
} | {f"<|media_{name}|>": number for number, name in enumerate(("start", "content", "end", "pad"), 274)}
KIMI_TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|im_system|>system<|im_middle|>You are a helpful assistant<|im_end|>"
    "{% endif %}{% for turn in messages %}<|im_{{ turn.role }}|>{{ turn.role }}<|im_middle|>"
    "{% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else '<|media_start|>image<|media_content|><|media_pad|><|media_end|>' }}"
    "{% endfor %}<|im_end|>{% endfor %}{{ '<|im_assistant|>assistant<|im_middle|>' if add_generation_prompt }}"
)
BYTE_RANKS = b"".join(base64.b64encode(bytes([byte])) + b" %d\n" % byte for byte in range(256))


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def holds(folder):
    return Path(folder).is_dir() and config_of(folder)["model_type"] in CLASSES


def build(config):
    model_class, native_config = CLASSES[config["model_type"]]
    return model_class._from_config(native_config(config), dtype=torch.float32)


def load(folder, **options):
    model_class, native_config = CLASSES[config_of(folder)["model_type"]]
    return model_class.from_pretrained(folder, config=native_config(config_of(folder)), **options)


def drawn_tensors(config, dtype):
    torch.manual_seed(0)
    model = build(config)
    for name, tensor in model.state_dict().items():
        tensor.copy_(float(tensor.ndim == 1 and name.endswith("weight")) + 0.05 * torch.randn_like(tensor))
    stored = revert_weight_conversion(model, toys.stirred(model).state_dict())
    return {name: tensor.to(dtype, copy=True) for name, tensor in stored.items()}


def write_files(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


def write_qwen_vl(folder, dtype):
    vision = {"heads": 2, "image_size": 56, "image_start_id": 470, "layers": 2, "mlp_ratio": 1.5, "output_dim": 128}
    config = {"model_type": "qwen", "hidden_size": 128, "intermediate_size": 64, "vocab_size": 480, "seq_length": 2048}
    config |= {"num_attention_heads": 4, "num_hidden_layers": 2, "layer_norm_epsilon": 1e-6, "rotary_emb_base": 100}
    config |= {"visual": vision | {"patch_size": 14, "width": 16}, "auto_map": {"AutoConfig": "modeling.Config"}}
    tensors = drawn_tensors(config, dtype)
    shard_of = {name: f"pytorch_model-0000{1 + ('visual' in name)}-of-00002.bin" for name in tensors}
    files = {"config.json": config, "qwen.tiktoken": BYTE_RANKS, "modeling.py": b"raise SystemExit('it was run')\n"}
    write_files(folder, files | {"pytorch_model.bin.index.json": {"metadata": {}, "weight_map": shard_of}})
    for shard in set(shard_of.values()):
        torch.save({name: tensor for name, tensor in tensors.items() if shard_of[name] == shard}, folder / shard)
    return folder


def write_kimi_vl(folder, dtype):
    vision = {"model_type": "moonvit", "patch_size": 14, "num_attention_heads": 2, "num_hidden_layers": 2}
    vision |= {"hidden_size": 16, "intermediate_size": 24, "init_pos_emb_height": 6, "init_pos_emb_width": 6}
    text = {"vocab_size": 288, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "rope_theta": 100.0}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": None}
    text |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8, "first_k_dense_replace": 1}
    text |= {
        "n_routed_experts": 16,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "n_group": 1,
        "topk_group": 1,
    }
    config = {"model_type": "kimi_vl", "vision_config": vision, "text_config": text, "media_placeholder_token_id": 277}
    added = {str(number): {"content": token} for token, number in KIMI_IDS.items()}
    files = {
        "config.json": config,
        "tiktoken.model": BYTE_RANKS,
        "tokenizer_config.json": {"added_tokens_decoder": added, "chat_template": KIMI_TEMPLATE},
        "preprocessor_config.json": {
            "in_token_limit": 4096,
            "patch_size": 14,
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
        },
        "modeling_kimi_vl.py": b"raise SystemExit('it was run')\n",
    }
    unused = {"language_model.model.layers.0.self_attn.rotary_emb.inv_freq": torch.tensor([1.0, 0.1])}
    save_file(drawn_tensors(config, dtype) | unused, write_files(folder, files) / "model.safetensors")
    return folder


WRITERS = {"qwen_vl": write_qwen_vl, "kimi_vl": write_kimi_vl}


def byte_ids(text, special_ids):
    pieces = re.split(f"({'|'.join(map(re.escape, special_ids))})", text)
    return [[token for piece in pieces for token in ([special_ids[piece]] if piece in special_ids else piece.encode())]]


class QwenVLProcessor:
    chat_template = ""

    def __init__(self, folder):
        self.side = config_of(folder)["visual"]["image_size"]

    def apply_chat_template(self, turns, add_generation_prompt=False):
        text, pictures = (
            "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n" * (turns[0]["role"] != "system"),
            0,
        )
        for turn in turns:
            text += f"<|im_start|>{turn['role']}\n"
            for part in turn["content"]:
                pictures += part["type"] == "image"
                text += part.get("text") or f"Picture {pictures}: <img>{'<imgpad>' * 256}</img>\n"
            text += "<|im_end|>\n"
        return text + "<|im_start|>assistant\n" * add_generation_prompt

    def pixels(self, images):
        squares = np.stack([image.convert("RGB").resize((self.side, self.side), Image.BICUBIC) for image in images])
        return torch.tensor((squares / 255 - OPENAI_CLIP_MEAN) / OPENAI_CLIP_STD).permute(0, 3, 1, 2).float()

    def __call__(self, text, images, return_tensors):
        pixels = {"pixel_values": self.pixels(images)} if images else {}
        return BatchFeature({"input_ids": byte_ids(text[0], QWEN_IDS), **pixels}, return_tensors)


class KimiVLProcessor:
    chat_template = KIMI_TEMPLATE

    def apply_chat_template(self, turns, **options):
        return render_jinja_template([turns], chat_template=KIMI_TEMPLATE, **options)[0][0]

    def __call__(self, text, images, return_tensors):
        pixels = Kimi_K25ImageProcessor(max_patches=4096)(images, return_tensors="pt") if images else {}
        grids = iter(pixels.get("image_grid_thw", []))
        text = re.sub(r"<\|media_pad\|>", lambda slot: slot[0] * (int(next(grids).prod()) // 4), text[0])
        return BatchFeature({"input_ids": byte_ids(text, KIMI_IDS), **pixels}, return_tensors)


def processor_of(folder):
    return QwenVLProcessor(folder) if config_of(folder)["model_type"] == "qwen" else KimiVLProcessor()
