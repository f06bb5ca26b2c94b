"""Vision-language toys that llama.cpp can run: the usual ones, with the few sizes that it has built in."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import toys
import transformers
import zoo
from serving import opened, side_files
from tokenizers import Tokenizer

from seetune.commands.export.gguf.llama_server import llama_server
from seetune.commands.export.gguf.run import convert
from seetune.core.events import ignore

FAMILIES = (
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    *("smolvlm", "smolvlm2", "gemma3"),
)


def parts_of(family):
    if family.startswith("qwen3"):
        config, processor = toys.qwen3_parts(family, toys.byte_tokenizer(toys.QWEN_SPECIALS))
        config.vision_config.num_position_embeddings = 36  # a picture of 96 x 96 takes them as they are
        if family.startswith("qwen3_vl"):
            config.text_config.num_hidden_layers = 2 if family.endswith("_moe") else 3  # a merger may feed the last
            config.vision_config.deepstack_visual_indexes = [1, 2]  # so that a merger's number is not its layer's
        return config, processor
    if family.startswith("qwen2"):
        config, processor = toys.qwen_parts(family, toys.byte_tokenizer(toys.QWEN_SPECIALS))
        if family == "qwen2_5_vl":
            config.vision_config.update({"window_size": 112, "depth": 4, "fullatt_block_indexes": [1, 3]})
        return config, processor
    if family == "gemma3":
        return zoo.gemma3_parts()
    return smol_parts("SmolVLM" if family == "smolvlm2" else "Idefics3")


def smol_parts(prefix):
    """As in the published vocabulary, two line breaks can be one token. It takes the place of an unused byte."""
    config, processor = toys.smol_parts(prefix)
    stored = json.loads(processor.tokenizer.backend_tokenizer.to_str())
    stored["model"]["vocab"]["ĊĊ"] = stored["model"]["vocab"].pop("ÿ")
    stored["model"]["merges"] = [["Ċ", "Ċ"]]
    backend = Tokenizer.from_str(json.dumps(stored))
    processor.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<|endoftext|>")
    return config, processor


def make_checkpoint(family, folder, **encoder):
    config, processor = parts_of(family)
    config.vision_config.update(encoder)
    return toys.save_checkpoint(folder, config, processor)


@dataclass(frozen=True)
class Files:
    """A GGUF export, with the ordinary one that it was made from."""

    merged: Path
    model: Path
    mmproj: Path
    family: Any
    outcome: Any

    def served(self, *flags):
        return llama_server(self.model, self.mmproj, ["--threads", "1", "--ctx-size", "2048", "--no-warmup", *flags])


def converted(base, folder, record=None, **settings):
    """Converts a checkpoint as an export of it is converted, without the slow reload in a fresh process."""
    merged, out = shutil.copytree(base, folder / "merged"), folder / "out"
    family, _ = side_files(base, merged, **settings)
    (merged / "generation_config.json").write_text(json.dumps({"eos_token_id": family.stop_id}))
    out.mkdir()
    settings = {"gguf_type": "f16"} | settings
    outcome = convert(merged, out, opened(base, record, **settings), family, ignore)
    return Files(merged, out / "model.gguf", out / "mmproj.gguf", family, outcome)
