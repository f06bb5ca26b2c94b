"""A toy checkpoint by family name, with the three that stand for the generic family."""

import published
import torch
import toys
import transformers

SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
VISION = SMALL | {"image_size": 32, "patch_size": 8}
SIZE = {"height": 32, "width": 32}
LLAVA_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role.upper() ~ ': ' if turn.role != 'system' }}"
    "{% for part in turn.content if part.type == 'image' %}<image>\n{% endfor %}"
    "{% for part in turn.content if part.type == 'text' %}{{ part.text }} {% endfor %}"
    "{{ '</s>' if turn.role == 'assistant' }}{% endfor %}{{ 'ASSISTANT:' if add_generation_prompt }}"
)
GEMMA_TEMPLATE = (
    "{{ bos_token }}{% set system = messages[0].content[0].text ~ '\\n\\n' if messages[0].role == 'system' else '' %}"
    "{% for turn in messages if turn.role != 'system' %}"
    "<start_of_turn>{{ 'user' if turn.role == 'user' else 'model' }}\n{{ system if loop.first }}"
    "{% for part in turn.content %}{{ part.text.strip() if part.type == 'text' else '<start_of_image>' }}{% endfor %}"
    "<end_of_turn>\n{% endfor %}{{ '<start_of_turn>model\\n' if add_generation_prompt }}"
)
INTERNVL_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% for part in turn.content %}{{ part.text if part.type == 'text' else '<IMG_CONTEXT>\\n' }}{% endfor %}"
    "<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)


def tokenizer_with(*specials, **named):
    return toys.byte_tokenizer(["<|endoftext|>", *specials, *named.values()], extra_special_tokens=named)


def llava_parts(tokenizer=None, template=LLAVA_TEMPLATE):
    tokenizer = tokenizer or tokenizer_with("</s>", image_token="<image>")
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SIZE)
    selection = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = transformers.LlavaProcessor(images, tokenizer, patch_size=8, chat_template=template, **selection)
    config = transformers.LlavaConfig(
        text_config=SMALL | {"model_type": "llama", "vocab_size": len(tokenizer)},
        vision_config=VISION | {"model_type": "clip_vision_model"},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
    )
    return config, processor


def gemma3_parts():
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = tokenizer_with("<bos>", "<start_of_turn>", "<end_of_turn>", **marks)
    tokenizer.bos_token = "<bos>"
    processor = transformers.Gemma3Processor(transformers.Gemma3ImageProcessor(size=SIZE), tokenizer, GEMMA_TEMPLATE, 4)
    text = SMALL | {"vocab_size": len(tokenizer), "num_key_value_heads": 2, "head_dim": 8, "query_pre_attn_scalar": 8}
    config = transformers.Gemma3Config(
        text_config=text | {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]},
        vision_config=VISION | {"vision_use_head": False},
        mm_tokens_per_image=4,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in marks.items()},
    )
    return config, processor


def internvl_parts():
    marks = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    tokenizer = tokenizer_with("<|im_start|>", "<|im_end|>", **marks, video_token="<video>")
    images, videos = transformers.GotOcr2ImageProcessor(size=SIZE, max_patches=4), transformers.InternVLVideoProcessor()
    processor = transformers.InternVLProcessor(images, tokenizer, videos, 4, INTERNVL_TEMPLATE)
    config = transformers.InternVLConfig(
        text_config=SMALL | {"model_type": "qwen2", "vocab_size": len(tokenizer), "num_key_value_heads": 2},
        vision_config=VISION,
        image_token_id=tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>"),
        image_seq_length=4,
        tie_word_embeddings=False,
    )
    return config, processor


def make_checkpoint(family, folder, dtype=torch.bfloat16):
    """`smolvlm` has the model type idefics3, like the 256M release; `smolvlm2` has the type smolvlm."""
    if family in published.WRITERS:
        return published.WRITERS[family](folder, dtype)
    if family.startswith("qwen"):
        parts_of = toys.qwen3_parts if family.startswith("qwen3") else toys.qwen_parts
        parts = parts_of(family, toys.byte_tokenizer(toys.QWEN_SPECIALS))
    elif family.startswith("smolvlm"):
        parts = toys.smol_parts("SmolVLM" if family == "smolvlm2" else "Idefics3")
    else:
        parts = {"llava": llava_parts, "gemma3": gemma3_parts, "internvl": internvl_parts}[family]()
    return toys.save_checkpoint(folder, *parts, dtype)
