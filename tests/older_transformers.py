"""Run as a script under any transformers: prints the tokens and the logits that a folder gives for some prompts."""

import json
import sys

import numpy as np
import torch
import transformers
from PIL import Image

# Other versions would run its kernels, which need a GPU.
sys.modules["fla"] = None


def read(folder, with_model):
    processor = transformers.AutoProcessor.from_pretrained(folder)

    def inputs(kind, **media):
        content = [{"type": kind}, {"type": "text", "text": " What is <new>? "}]
        turns = [("user", [{"type": "text", "text": "Hi"}]), ("assistant", [{"type": "text", "text": "Yo"}])]
        messages = [{"role": role, "content": parts} for role, parts in (*turns, ("user", content))]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        return processor(text=[text], **media, return_tensors="pt")

    large = Image.new("RGB", (1920, 1080), "red")
    image = inputs("image", images=[large])
    found = {"version": transformers.__version__, "image": image["input_ids"].tolist()}
    found["pixels"] = list(image["pixel_values"].shape)
    if "Qwen" in type(processor).__name__:
        slow = transformers.AutoImageProcessor.from_pretrained(folder, use_fast=False)
        found["slow grid"] = slow(images=[large], return_tensors="pt")["image_grid_thw"].tolist()
        clip = {"videos": [np.zeros((40, 360, 640, 3), dtype=np.uint8)]}
        clip["video_metadata"] = [{"total_num_frames": 40, "fps": 10}]
        if "Qwen3" in type(processor).__name__ and transformers.__version__.startswith("4"):  # as the card says
            clip["size"] = {"shortest_edge": 4096, "longest_edge": 8 * 65536}
        found["video"] = inputs("video", **clip)["input_ids"].tolist()
    if with_model:
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        found["logits"] = model(**image).logits[0, -1].tolist()
        found["answer"] = model.generate(**image, max_new_tokens=4)[0, -4:].tolist()
    return found


if __name__ == "__main__":
    with torch.no_grad():
        print(json.dumps(read(sys.argv[1], sys.argv[2] == "model")))
