"""Runs one trainer under observation, in its own environment: `python probe.py FOLDER`, which holds its task.json.

After each optimizer step the whole process group stops itself, so that its data workers gain nothing from the wait,
until the benchmark gives it its next turn. Step 1 is counted and its gradients are saved; it is not timed. Nor is
the last step, which measures memory: the heap is given back before it, and taking it again costs seconds on some hosts.
"""

import ctypes
import gc
import json
import os
import re
import signal
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from counting import counting
from peft.tuners.lora import LoraLayer
from torch.nn.utils.rnn import pad_sequence
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from transformers import PreTrainedModel

COMPARED_VALUES = 4096
"""Of each gradient."""


class Probe:
    def __init__(self, folder):
        self.folder, self.began, self.counts, self.seconds_ahead = folder, False, None, 0
        self.first_step = ExitStack()
        register_optimizer_step_pre_hook(self.before_update)
        register_optimizer_step_post_hook(self.pause)

    def pause(self, *_):
        peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        (self.folder / "peak").write_text(str(peak))
        os.killpg(0, signal.SIGSTOP)
        if (self.folder / "measure memory").exists():  # what counting took is not the tool's memory
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")

    def before(self, owner, method):
        """That method starts a step."""
        original = getattr(owner, method)

        def watched(*arguments, **options):
            self.begin()
            return original(*arguments, **options)

        setattr(owner, method, watched)

    def begin(self):
        if not self.began:
            self.began = True
            self.pause()
            self.counts = self.first_step.enter_context(counting(torch.cuda.is_available()))

    def before_update(self, *_):
        if self.counts == {}:
            self.first_step.close()
            (self.folder / "counts.json").write_text(json.dumps(self.counts | {"seconds_ahead": self.seconds_ahead}))
            models = [one for one in gc.get_objects() if issubclass(type(one), PreTrainedModel)]
            graded = [{n: p.grad for n, p in m.named_parameters() if type(p.grad) is torch.Tensor} for m in models]
            whole = max(graded, key=lambda gradients: (len(gradients), sum(map(len, gradients))))
            samples = {n: g.flatten()[:: max(g.numel() // COMPARED_VALUES, 1)].float().cpu() for n, g in whole.items()}
            torch.save({name: sample.clone() for name, sample in samples.items()}, self.folder / "gradients.pt")


def same_adapters(layer, name, _):
    """Each tool makes its own adapter, as it would for a user, but all start from these values."""
    down = layer.lora_A[name].weight
    down.data.copy_(torch.randn(down.shape, generator=torch.Generator().manual_seed(0)) * 1e-2)
    layer.lora_B[name].weight.data.zero_()


def run_seetune(settings, probe):
    import seetune
    from seetune.training.stages import grpo, reference
    from seetune.training.step import FiniteStep

    def timed(*arguments, score=reference._score):
        start = time.perf_counter()
        scores = score(*arguments)
        probe.seconds_ahead += time.perf_counter() - start
        return scores

    reference._score = timed
    if settings.pop("without_onednn", False):
        torch.backends.mkldnn.enabled = False
    probe.before(FiniteStep, "step")
    probe.before(grpo.Grpo, "steps")  # its step starts with the sampling
    seetune.train(settings)


def watch_trainer(probe):
    from transformers.trainer_callback import CallbackHandler

    probe.before(CallbackHandler, "on_step_begin")


def run_llamafactory(settings, probe):
    from llamafactory.train.tuner import run_exp

    watch_trainer(probe)
    run_exp(settings)


def run_swift(settings, probe):
    os.environ["VIDEO_MIN_TOKEN_NUM"] = "4"  # else it scales small frames up
    from swift import SftArguments, sft_main
    from swift.template import TEMPLATE_MAPPING
    from swift.template.templates.gemma import Gemma3VisionTemplate
    from swift.template.templates.qwen import Qwen2VLTemplate

    # It has the published vocabularies' ids built in.
    config = json.loads(Path(settings["model"], "config.json").read_text())
    if config["model_type"] == "gemma3":
        Gemma3VisionTemplate.boi_token_id = config["boi_token_index"]
        TEMPLATE_MAPPING["gemma3_vision"].suffix = ["<end_of_turn>\n"]  # the other tools learn that line break too
        stock_encode = Gemma3VisionTemplate._encode

        def with_slots_marked(template, inputs):
            """It marks only the token before an image, so that the image's tokens would not see each other."""
            encoded = stock_encode(template, inputs)
            return encoded | {
                "token_type_ids": [int(one == config["image_token_index"]) for one in encoded["input_ids"]]
            }

        Gemma3VisionTemplate._encode = with_slots_marked
    else:
        Qwen2VLTemplate.image_token_id = config["image_token_id"]
        Qwen2VLTemplate.video_token_id = config["video_token_id"]
    watch_trainer(probe)
    sft_main(SftArguments(**settings))


def load_model(settings):
    from peft import LoraConfig
    from transformers import AutoModelForImageTextToText, AutoProcessor

    folder, dtype = settings.pop("model"), settings.pop("loaded_as")
    layers = r".*(language_model|text_model).*\.(q|k|v|o|gate|up|down)_proj"
    lora = LoraConfig(r=8, lora_alpha=16, target_modules=layers) if settings.pop("lora") else None
    rows = [json.loads(line) for line in Path(settings.pop("dataset")).read_text().splitlines()]
    return (
        AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype),
        AutoProcessor.from_pretrained(folder),
        lora,
        rows,
    )


def run_trl(settings, probe):
    import trl
    from datasets import Dataset, Image, List

    model, processor, lora, rows = load_model(settings)
    table = Dataset.from_list(rows).cast_column("images", List(Image()))
    trainer, arguments = (trl.DPOTrainer, trl.DPOConfig) if "chosen" in rows[0] else (trl.SFTTrainer, trl.SFTConfig)
    if "completions" in settings:
        trainer, arguments = replaying_grpo(Path(settings.pop("completions"))), trl.GRPOConfig
        processor.tokenizer.padding_side = "left"  # as it demands; else it gives shorter prompts the wrong positions
    watch_trainer(probe)
    trainer(
        model, args=arguments(**settings), train_dataset=table, processing_class=processor, peft_config=lora
    ).train()


def replaying_grpo(drawn):
    """TRL's trainer decodes and draws each token as always. But it goes on with the token that is in that file."""
    from token_reward import token_reward
    from trl import GRPOTrainer

    class Replaying(GRPOTrainer):
        def _generate_single_turn(self, *arguments, **options):
            step = self.state.global_step + 1
            lines = [one for one in map(json.loads, drawn.read_bytes().splitlines()) if one["step"] == step]
            wanted = [one["token_ids"] for one in sorted(lines, key=lambda one: one["row"])]
            columns, draw = iter(pad_sequence(list(map(torch.tensor, wanted)))), torch.multinomial
            with patch("torch.multinomial", lambda *a, **k: draw(*a, **k).copy_(next(columns)[:, None])):
                generated = super()._generate_single_turn(*arguments, **options)
            assert generated[0] == wanted, "these are other completions"
            return generated

    return partial(Replaying, reward_funcs=token_reward)


def run_plain(settings, probe):
    """transformers' Trainer with PEFT, and the collator that a user would write."""
    from peft import get_peft_model
    from transformers import Trainer, TrainingArguments
    from transformers.image_utils import load_image

    model, processor, lora, rows = load_model(settings)
    if settings.pop("packed_tower", False):
        from packed_tower import pack_tower

        pack_tower(model)

    def collate(some):
        images = [list(map(load_image, row["images"])) for row in some]
        media = {"images": images} if any(images) else {}
        if videos := [list(map(load_image, frames)) for row in some for frames in row["videos"]]:
            timing = [{"total_num_frames": len(v), "fps": 2, "frames_indices": range(len(v))} for v in videos]
            media |= {"videos": videos, "video_metadata": timing}
        texts = [processor.apply_chat_template(row["prompt"] + row["completion"]) for row in some]
        batch = processor(text=texts, **media, add_special_tokens=False, padding=True, return_tensors="pt")
        batch["labels"] = torch.full_like(batch["input_ids"], -100)
        for number, (row, text, end) in enumerate(zip(some, texts, batch["attention_mask"].sum(1), strict=True)):
            prompt = processor.apply_chat_template(row["prompt"], add_generation_prompt=True)
            answer = processor.tokenizer.encode(text.removeprefix(prompt), add_special_tokens=False)
            batch["labels"][number, end - len(answer) : end] = torch.tensor(answer)
        return batch

    if settings.pop("tuned_stack", False):
        from tuned_stack import pack_rows, use_liger

        use_liger(model)
        collate = pack_rows(model, collate)
    watch_trainer(probe)
    arguments = TrainingArguments(**settings, remove_unused_columns=False)
    Trainer(get_peft_model(model, lora) if lora else model, arguments, collate, rows).train()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    task = json.loads((folder / "task.json").read_text())
    LoraLayer.reset_lora_parameters = same_adapters
    globals()[f"run_{task['tool']}"](task["settings"], Probe(folder))
