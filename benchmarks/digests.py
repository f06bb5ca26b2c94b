"""`make bench-digests`: what it costs to know pictures and weights by their content, at the first and second start.

Each start is a fresh process, timed after its imports. The files are dropped from the page cache before it, where the
system can do that, so that they come from the disk.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import toys
from PIL import Image
from safetensors.numpy import save_file

from seetune.core.digests import SETTLED_NS
from seetune.core.processes import usable_cores

SHARDS = 4
TENSOR_BYTES = 2**26

PICTURES = """
from seetune.data.corpus import Corpus
from seetune.config.dialects.llamafactory import resolve
from seetune.families import load_family
config, _ = resolve({"model_name_or_path": "model", "dataset": "rows.jsonl", "use_cpu": True})
family = load_family(config, print)
start = time.perf_counter()
corpus = Corpus(config, family, lambda _: None, language_trains=True)
seconds = time.perf_counter() - start
assert len(set(corpus.column("first_media"))) == len(corpus.train) == len(corpus.lengths)
digest = corpus.digest(corpus.train)
"""
WEIGHTS = """
from pathlib import Path
from seetune.core.digests import digest_of
from seetune.core.digests import remembered_digests
start = time.perf_counter()
digest = digest_of(remembered_digests(sorted(Path("base").glob("*.safetensors"))))
seconds = time.perf_counter() - start
"""


def write_pictures(folder, count):
    """Noise of 112 x 112 pixels, in folders of a thousand, with one row each."""
    random, rows = np.random.default_rng(0), []
    for number in range(count):
        path = folder / "pictures" / str(number // 1000) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(112, 112, 3), dtype=np.uint8)).save(path)
        rows.append(toys.chat("<image>What is this?", f"Picture {number}.", images=[str(path.relative_to(folder))]))
    toys.write_rows(folder / "rows.jsonl", rows)
    for part in toys.qwen_parts("qwen2_vl", toys.byte_tokenizer(toys.QWEN_SPECIALS)):
        part.save_pretrained(folder / "model")


def write_base(folder, gigabytes):
    """The tensors are overlapping views of one block of random bytes, so that a shard takes little memory."""
    folder.mkdir()
    per_shard = int(gigabytes * 2**30 / SHARDS)
    sizes = [min(TENSOR_BYTES, per_shard - start) for start in range(0, per_shard, TENSOR_BYTES)]
    block = np.random.default_rng(0).integers(256, size=TENSOR_BYTES + SHARDS * len(sizes), dtype=np.uint8)
    for shard in range(SHARDS):
        starts = range(shard * len(sizes), (shard + 1) * len(sizes))
        tensors = {f"layers.{at}.weight": block[at : at + size] for at, size in zip(starts, sizes, strict=True)}
        save_file(tensors, folder / f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors")


def drop_from_page_cache(folder):
    if hasattr(os, "posix_fadvise"):
        os.sync()
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def start(program, folder):
    drop_from_page_cache(folder)
    script = f"import json, time\n{program}\nprint(json.dumps([seconds, digest]))"
    environment = os.environ | {"SEETUNE_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=folder, env=environment, text=True)
    return json.loads(output.splitlines()[-1])


def compare_starts(name, program, folder):
    time.sleep(SETTLED_NS / 1e9)  # the digest of a younger file is not remembered
    (first, digest), (second, again) = start(program, folder), start(program, folder)
    assert digest == again
    print(f"{name}: first start {first:.2f} s, second start {second:.2f} s, on {usable_cores()} cores", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", type=int, default=100_000, help="0 leaves them out")
    parser.add_argument("--gigabytes", type=float, default=16, help="of the base; 0 leaves it out")
    parser.add_argument("--folder", help="on the disk to measure; by default the one for temporary files")
    options = parser.parse_args()
    if options.pictures:
        with tempfile.TemporaryDirectory(dir=options.folder) as name:
            write_pictures(Path(name), options.pictures)
            compare_starts(f"{options.pictures:,} pictures", PICTURES, Path(name).absolute())
    if options.gigabytes:
        with tempfile.TemporaryDirectory(dir=options.folder) as name:
            write_base(Path(name, "base"), options.gigabytes)
            compare_starts(f"a base of {options.gigabytes:g} GB", WEIGHTS, Path(name).absolute())


if __name__ == "__main__":
    main()
