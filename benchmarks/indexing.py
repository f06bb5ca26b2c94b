"""`make bench-index`: indexing beside LLaMA-Factory's preprocessing, and how it scales.

Each measurement is a fresh process that uses all cores. It is timed from when the tokenizer is loaded until all rows
are tokenized, so imports count for neither tool.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import toys
from peers import NO_TELEMETRY, python_with
from PIL import Image
from sklearn.datasets import load_sample_images
from transformers import AutoTokenizer

from seetune.core.processes import usable_cores

PHOTOS = 5000
SCALES = (100_000, 1_000_000)
WORDS = "the a red small dog house runs beside under bright old river two people stand near with and of garden"

SEETUNE = """
from seetune.data.corpus import Corpus
from seetune.config.dialects.llamafactory import resolve
from seetune.families import load_family
config, _ = resolve(settings)
family = load_family(config, print)
start = time.perf_counter()
corpus = Corpus(config, family, lambda _: None, language_trains=True)
seconds = time.perf_counter() - start
rows, tokens = len(corpus.train), int(corpus.lengths.sum())
"""
LLAMA_FACTORY = """
from llamafactory.data import get_dataset, get_template_and_fix_tokenizer
from llamafactory.hparams import get_train_args
from llamafactory.model import load_tokenizer
model, data, training, _, _ = get_train_args(settings)
tools = load_tokenizer(model)
template = get_template_and_fix_tokenizer(tools["tokenizer"], data)
start = time.perf_counter()
table = get_dataset(template, model, data, training, stage="sft", **tools)["train_dataset"]
seconds = time.perf_counter() - start
rows, tokens = len(table), sum(map(len, table["input_ids"]))
"""


def write_model(folder):
    """Qwen2-VL's processor and template, around a real BPE vocabulary that can be downloaded without its weights."""
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
    tokenizer.add_tokens(toys.QWEN_SPECIALS, special_tokens=True)
    plain = type(toys.byte_tokenizer([]))(tokenizer_object=tokenizer.backend_tokenizer, pad_token="<|endoftext|>")
    for part in toys.qwen_parts("qwen2_vl", plain):
        part.save_pretrained(folder)


def write_photos(folder):
    """640 x 480, the usual size of COCO's photos: different crops of scikit-learn's two sample photos."""
    random, originals = np.random.default_rng(0), [Image.fromarray(image) for image in load_sample_images().images]
    for number in range(PHOTOS):
        left, top = random.integers(80, size=2).tolist()
        crop = originals[number % 2].resize((640, 480), box=(left, top, left + 460, top + 345))
        crop.save(folder / f"{number}.jpg", quality=90)


def write_rows(folder, count):
    """One JSON array. Each row has a photo, a question of 12 words and an answer of 60."""
    random, words = np.random.default_rng(0), np.array(WORDS.split())
    with (folder / f"{count}.json").open("w") as file:
        for number in range(count):
            text = random.choice(words, 72).tolist()
            turns = [
                {"from": "human", "value": "<image>" + " ".join(text[:12])},
                {"from": "gpt", "value": " ".join(text[12:])},
            ]
            file.write("[,"[number > 0] + json.dumps({"conversations": turns, "images": [f"{number % PHOTOS}.jpg"]}))
        file.write("]")
    entry = {
        "file_name": f"{count}.json",
        "formatting": "sharegpt",
        "columns": {"messages": "conversations", "images": "images"},
    }
    (folder / "dataset_info.json").write_text(json.dumps({"rows": entry}))


def measure(python, program, folder, fresh=True):
    """The peak is of the proportional set size of the process and its workers, imports included."""
    settings = {
        "model_name_or_path": str(folder / "model"),
        "dataset": "rows",
        "dataset_dir": str(folder),
        "template": "qwen2_vl",
        "do_train": True,
        "use_cpu": True,
        "output_dir": str(folder / "unused"),
        "overwrite_cache": fresh,
        "preprocessing_num_workers": usable_cores(),
    }
    result = folder / "result.json"
    script = f"import json, time\nsettings = {settings!r}\n{program}\n"
    script += f"json.dump(dict(seconds=seconds, rows=rows, tokens=tokens), open({str(result)!r}, 'w'))"
    caches = {"SEETUNE_CACHE": str(folder / "cache"), "HF_DATASETS_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}
    peak = 0
    with (folder / "log").open("w") as log:
        process = psutil.Popen(
            [python, "-c", script], env=os.environ | NO_TELEMETRY | caches, stdout=log, stderr=subprocess.STDOUT
        )
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(
                    peak, sum(one.memory_full_info().pss for one in (process, *process.children(recursive=True)))
                )
            time.sleep(1)
    assert process.returncode == 0, (folder / "log").read_text()
    return json.loads(result.read_text()) | {"peak": peak}


def show(name, runs):
    seconds = [run["seconds"] for run in runs]
    spread = f" ({min(seconds):.2f} to {max(seconds):.2f})" * (len(runs) > 1)
    peak = max(run["peak"] for run in runs) / 2**30
    sizes = f"{runs[0]['rows']:,} rows, {runs[0]['tokens']:,} tokens, peak {peak:.2f} GB"
    print(f"{name}: {np.median(seconds):.2f} s{spread}, {sizes}", flush=True)
    return np.median(seconds)


def main():
    peer = python_with("llamafactory==0.9.5")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder / "model")
        write_photos(folder)
        write_rows(folder, PHOTOS)
        # Ours before and after theirs, which takes minutes, so that a change in the machine's speed would show.
        ours = [measure(sys.executable, SEETUNE, folder) for _ in range(2)]
        theirs = [measure(peer, LLAMA_FACTORY, folder)]
        ours.append(measure(sys.executable, SEETUNE, folder))
        assert theirs[0]["tokens"] == ours[0]["tokens"], "the two tools did not do the same work"
        print(f"{show('LLaMA-Factory', theirs) / show('seetune', ours):.1f} times as fast, on {usable_cores()} cores")
        for count in SCALES:
            write_rows(folder, count)
            show("first start", [measure(sys.executable, SEETUNE, folder)])
            show("second start", [measure(sys.executable, SEETUNE, folder, fresh=False)])


if __name__ == "__main__":
    main()
