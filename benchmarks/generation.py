"""The speed of generation on the real SmolVLM-256M: beside the stock `generate`, and beside an earlier `eval`.

Both sides of a comparison must give the same answers. All sizes are fixed here.
"""

import compileall
import io
import json
import math
import subprocess
import sys
import tarfile
import time
from pathlib import Path
from statistics import mean

import numpy as np
import torch
import toys
from huggingface_hub import snapshot_download
from peers import environment_with
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from sklearn.datasets import load_sample_images
from transformers import AutoModelForImageTextToText
from workloads import SMOLVLM

import seetune
from seetune.commands import digits
from seetune.commands.demo import LONGEST_ANSWER
from seetune.config.dialects.llamafactory import resolve
from seetune.config.schema import GenerationSettings
from seetune.core.device import CPU
from seetune.core.events import ignore
from seetune.core.outside_code import preload_bitsandbytes
from seetune.data.batching.collation import decode
from seetune.data.corpus import Corpus
from seetune.distributed.ranks import Ranks
from seetune.inference.generation import Request, Sampling, completion_of, prompt_of, stock_inputs
from seetune.inference.loading import load_runner, read_family
from seetune.inference.media_supply import HeldMedia
from seetune.inference.slots import Slots
from seetune.model.adapter_use import merge_where_exact
from seetune.model.precision import Precision

AT_ONCE, MOST_TOKENS = 8, 64
SUBJECTS = ("dog", "river", "bicycle", "lemon", "piano", "mountain", "library", "candle")
QUESTIONS = (
    "Is a {} alive? Answer yes or no.",
    "What colour is a {}? Answer in one word.",
    "What is the plural of {}?",
    "What is a {}? Answer in one sentence.",
    "Write a story about a {}.",
    "Name three things that go with a {}.",
    "<image>Is there a {} in this picture?",
    "<image>Describe this picture.",
)
"""Each is asked for each subject. The model itself ends its answers."""
EARLIER = "bca0e64"
"""A commit whose `eval` loads the model twice, and answers with the stock `generate`."""
EARLIER_NEEDS = ("ijson==3.6.0",)
"""What it depends on, and today's code does not."""
DEMO_STEPS = 8
"""Of the demo's 40. By then it answers with one digit, and further steps would not change the work of `eval`."""


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def write_questions(folder):
    random, photos, rows = np.random.default_rng(0), load_sample_images().images, []
    for question in QUESTIONS:
        for subject in SUBJECTS:
            images = [str(folder / f"{len(rows)}.png")] * question.count("<image>")
            for path in images:
                left, top = random.integers(170, size=2)
                Image.fromarray(photos[len(rows) % 2][top : top + 256, left : left + 256]).save(path)
            rows.append(toys.chat(question.format(subject), "...", images=images))
    return toys.write_rows(folder / "rows.jsonl", random.permutation(rows).tolist())


def write_adapter(folder):
    """Random, and so small that the model still answers in words."""
    preload_bitsandbytes()  # PEFT imports it, and it would ask the hub for a kernel
    torch.manual_seed(0)
    config = LoraConfig(r=8, target_modules=r".*text_model.*_proj")
    model = get_peft_model(AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype="float32"), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.005)
    model.save_pretrained(folder)
    return str(folder)


def measure_answers(folder):
    """Loading, tokens and pixels are ready before either side is timed."""
    adapter = write_adapter(folder / "adapter")
    given = {"model_name_or_path": SMOLVLM, "adapter_name_or_path": adapter, "image_size": 256}
    config, _ = resolve(given | {"dataset": str(write_questions(folder))})
    family = read_family(config.model, config, ignore)
    corpus = Corpus(config, family, ignore, language_trains=True)
    prompts = [prompt_of(corpus.example(number).sequences[0], family) for number in corpus.kept().tolist()]
    pixels = {one.identity: family.vision.pixels(one, decode(one, 60)) for prompt in prompts for one in prompt.media}

    runner = load_runner(config.model, family, config, Precision(torch.float32), Ranks(CPU), ignore)
    merge_where_exact(runner.module)
    base = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype="float32")
    stock, stops = PeftModel.from_pretrained(base, adapter).merge_and_unload(), [family.stop_id]
    options = {"do_sample": False, "eos_token_id": stops, "suppress_tokens": sorted(family.vision.slot_ids)}

    def by_seetune(some, tokens):
        requests = [Request(prompt, Sampling(GenerationSettings(max_new_tokens=tokens), 0)) for prompt in some]
        return [one.token_ids for one in runner.generate(requests, HeldMedia(pixels), Slots(AT_ONCE))]

    def by_stock(some, tokens):
        answers = []
        for start in range(0, len(some), AT_ONCE):
            batch = some[start : start + AT_ONCE]
            inputs = stock_inputs(batch, [pixels[one.identity] for prompt in batch for one in prompt.media], family)
            output = stock.generate(**inputs, **options, max_new_tokens=tokens)[:, inputs["input_ids"].shape[1] :]
            answers += [completion_of(ids, stops, family).token_ids for ids in output.tolist()]
        return answers

    seconds, answers = {}, []
    for name, answer in {"seetune": by_seetune, "Stock `generate`": by_stock}.items():
        answer(prompts[:AT_ONCE], 2)  # the first call pages the weights in
        seconds[name], own = timed(lambda answer=answer: answer(prompts, MOST_TOKENS))
        print(f"{name}: {seconds[name]:.1f} s", flush=True)
        answers.append(own)
    assert answers[0] == answers[1], "that is not the same work"
    return {"seconds": seconds, "lengths": list(map(len, answers[0]))}


def earlier_source(folder):
    command = ["git", "-C", Path(__file__).parents[1], "archive", EARLIER, "src"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)) as files:
        files.extractall(folder, filter="data")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder / "src", *EARLIER_NEEDS]
    subprocess.run(install, check=True)
    return folder / "src"


def run_command(source, cache, *arguments):
    """Runs the seetune of that source tree, and returns its standard output."""
    environment = environment_with(cache) | {"PYTHONPATH": str(source)}
    done = subprocess.run(
        [sys.executable, "-m", "seetune", *arguments], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"seetune {arguments[0]} failed in {source}:\n{done.stderr[-3000:]}")
    return done.stdout


def measure_evaluation(folder):
    """Times the whole command, with empty caches. The earlier code trains the run, so that both can open it."""
    snapshot_download(SMOLVLM, ignore_patterns="onnx/*")
    sources = {"seetune": Path(seetune.__file__).parents[1], f"seetune at {EARLIER}": earlier_source(folder)}
    run, data = folder / "run", folder / "data"
    digits.write_digits(data)
    paths = {"dataset": json.dumps([str(data / "train.jsonl")]), "output_dir": json.dumps(str(run))}
    (folder / "digits.yaml").write_text(digits.CONFIG.format(**paths))
    *_, earlier = sources.values()
    run_command(earlier, folder / "cache", "train", folder / "digits.yaml", f"max_steps={DEMO_STEPS}")

    settings = f"eval_dataset={data}/test.jsonl", f"max_new_tokens={LONGEST_ANSWER}", "per_device_eval_batch_size=20"
    seconds, results = {}, []
    for number, (name, source) in enumerate(sources.items()):
        compileall.compile_dir(source, quiet=2)
        command = source, folder / f"cache-{number}", "eval", run, *settings, f"output_dir={folder}/{number}", "--json"
        seconds[name], printed = timed(lambda command=command: run_command(*command))
        print(f"{name}: {seconds[name]:.1f} s", flush=True)
        results.append(json.loads(printed))
    ours, theirs = results
    for model in ("tuned", "base"):
        for metric in ("loss", "exact_match", "stop_rate"):
            assert math.isclose(ours[model][metric], theirs[model][metric], rel_tol=1e-3), f"not the same: {results}"
    assert answers_in(folder / "0") == answers_in(folder / "1"), "that is not the same work"
    return {"seconds": seconds, "rows": ours["rows"]}


def answers_in(folder):
    """Every answer of both models, wherever that version's evaluation.json holds them."""
    found = []

    def note(fields):
        if "predict" in fields:
            found.append((fields["row"], fields["predict"]))
        return fields

    json.loads((folder / "evaluation.json").read_text(), object_hook=note)
    assert found
    return sorted(found)


def _table(seconds):
    ours = seconds["seetune"]
    rows = [f"| {name} | {own:.1f} s | {own / ours:.2f}x |" for name, own in seconds.items()]
    return "\n".join(["", "| | Time | Against seetune |", "|---|--:|--:|", *rows, ""])


def render_answers(result):
    lengths = result["lengths"]
    return (
        "### Answers of uneven length\n\n"
        f"SmolVLM-256M with a merged adapter gives {len(lengths)} answers, {AT_ONCE} at a time, on "
        f"{result['device']}.\nThey have {min(lengths)} to {max(lengths)} tokens, and {mean(lengths):.0f} on average. "
        "A quarter of the questions have a picture.\nBoth sides gave the same tokens.\n" + _table(result["seconds"])
    )


def render_evaluation(result):
    return (
        "### `eval` of the demo\n\n"
        f"The whole command, from its launch and with empty caches, on {result['device']}.\n"
        f"It takes the loss and the answers of the tuned and the base model on {result['rows']} rows, after "
        f"{DEMO_STEPS} steps of training.\nBoth sides gave the same answers.\n" + _table(result["seconds"])
    )
