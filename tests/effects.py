"""What can be seen of a toy run from outside. Each observer takes settings, and runs in the folder of `furnish`."""

import json
import os
import shutil
import sys
import tempfile
import threading
from collections import Counter
from contextlib import contextmanager, redirect_stderr
from hashlib import sha256
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from io import StringIO
from pathlib import Path
from types import SimpleNamespace

import faults
import huggingface_hub
import numpy as np
import pytest
import torch
import toys
import transformers
from harness import json_of, log_of, saved
from labelled_sets import picture
from PIL import Image
from torch.nn.modules.module import register_module_forward_hook
from toys import chat, write_rows

import seetune
from seetune.core.cache import cache_folder
from seetune.core.errors import SeetuneError

BASE = {
    "model_name_or_path": "model",
    "dataset": "rows.jsonl",
    "use_cpu": True,
    "per_device_train_batch_size": 2,
    "learning_rate": 0.05,
    "num_train_epochs": 1,
    "save_strategy": "no",
    "plot_loss": False,
    "max_new_tokens": 6,
}
EARLIER_RUNS = {
    "earlier": {"save_strategy": "steps", "save_steps": 1},
    "earlier/inside": {"seed": 1},
    "tuned": {"finetuning_type": "full", "learning_rate": 0.01, "num_train_epochs": 12},
}
REWARD_FILE = """
import time

def tokens(completions, modulus=7, **columns):
    return [sum(ids) % modulus for ids in columns.get("completion_ids") or columns["response_token_ids"]]

def is_text(completions, **columns):
    time.sleep(1)
    return [isinstance(one, str) for one in completions]
"""
COMMITS = {"main": "1" * 40, "other": "2" * 40}


def furnish(checkpoint):
    """Writes the models and the data that the cases name into the working directory."""
    for name, family in (("model", "qwen2_5_vl"), ("qwen3", "qwen3_vl"), ("thinker", "qwen3_5"), ("smol", "smolvlm")):
        shutil.copytree(checkpoint(family), name)
    shutil.copytree(checkpoint("qwen3_vl_moe"), "experts")
    shutil.copytree(checkpoint("internvl"), "internvl")
    tokenizer = transformers.AutoTokenizer.from_pretrained(shutil.copytree("model", "outgrown"))
    tokenizer.add_tokens([f"<new{number}>" for number in range(20)])
    tokenizer.save_pretrained("outgrown")
    for (branch, commit), model in zip(COMMITS.items(), ("model", "qwen3"), strict=True):
        for hub, snapshot in (("hub", model), ("other_hub", "smol")):
            shutil.copytree(snapshot, f"{hub}/models--maker--model/snapshots/{commit}")
            Path(f"{hub}/models--maker--model/refs").mkdir(exist_ok=True)
            Path(f"{hub}/models--maker--model/refs/{branch}").write_text(commit)

    for name, side in (("a.png", 112), ("b.png", 84), ("c.png", 56), ("one/x.png", 56), ("two/x.png", 84)):
        toys.noise(Path(name), side, side)
    Image.fromarray(np.arange(56 * 56, dtype=np.uint16).reshape(56, 56)).save("deep.png")
    toys.clip(Path("clip.mp4"), 30, size=(192, 128))
    rows = [chat(f"<image> Q{n} ", f"Answer {n}" + "!" * n, images=[f"{'abc'[n % 3]}.png"]) for n in range(6)]
    thoughts = chat("One", "<think>\nHm.\n</think>\n\nYes.", "Two", "No.")
    sets = {
        "rows": rows,
        "few": [chat(f"Other {n}", "Row") for n in range(2)],
        "turns": [thoughts],
        "video": [chat("<video>Q", "A", videos=["clip.mp4"])],
        "boxed": [chat("<image>Q", "<bbox>", images=["a.png"], objects={"bbox": [[1, 2, 50, 60]]})],
        "written_box": [chat("<image>Q", '[{"bbox_2d": [10, 20, 50, 60], "label": "cat"}]', images=["a.png"])],
        "deep": [chat("<image>Q", "A", images=["deep.png"])],
        "elsewhere": [chat("<image>Q", "A", images=["x.png"])],
        "one_bad": [*rows, {"messages": 5}],
        "fields": [{"question": "Q", "answer": "A", "better": "B"}],
        "masked": [chat("<image>Q", "A", images=["a.png"], mask="b.png")],
        "captions": [{"image": "a.png", "caption": "A cat."}],
        "marked": [chat(f"Q{n}", "Answer" + "!" * n, label=n % 2 == 0) for n in range(6)],
        "pairs": [chat(f"Q{n}", "Good" + "!" * n, rejected_response="Bad one") for n in range(6)],
        "many": [chat(f"Q{n}", "A") for n in range(3000)],
    }
    for name, own in sets.items():
        write_rows(Path(f"{name}.jsonl"), own)
    Path("split").mkdir()
    for name in ("train", "test"):
        shutil.copy("few.jsonl", f"split/{name}.jsonl")
    for name in ("cat", "dog"):
        picture(f"pets/{name}/{name}.jpg")
    Path("legacy.csv").write_bytes("question,answer\nQ,caf\xe9\n".encode("cp1252"))
    for folder, file in (("one", "rows"), ("two", "few")):
        Path(folder, "dataset_info.json").write_text(json.dumps({"named": {"file_name": f"../{file}.jsonl"}}))
    Path("metric.py").write_text("def length(answer, label):\n    return len(label)\n")
    write_rows(Path("repeats.jsonl"), [chat("Again?", "so and so and so and so")])
    Path("reward.py").write_text(REWARD_FILE)
    Path("plugin.py").write_text(f"{REWARD_FILE}\norms = {{'format': tokens}}\n")


def _make_earlier_runs(*named):
    """Each is trained when a case first names it."""
    for folder, settings in EARLIER_RUNS.items():
        if any(str(name) == folder.partition("/")[0] for name in named) and not Path(folder).exists():
            seetune.train(BASE | settings, output_dir=folder)


class Weights:
    """They are equal if they differ by rounding alone."""

    __hash__ = None

    def __init__(self, tensors):
        self.shapes = {name: tensor.shape for name, tensor in tensors.items()}
        self.values = torch.cat([torch.zeros(0), *(tensors[name].float().flatten() for name in sorted(tensors))])

    def __eq__(self, other):
        return self.shapes == other.shapes and bool((self.values - other.values).norm() <= 1e-4 * self.values.norm())


def digest(data):
    return sha256(data).hexdigest()[:12]


def files_in(folder):
    """Event files carry the time in their names."""
    return sorted(str(path.relative_to(folder)).partition(".tfevents")[0] for path in Path(folder).rglob("[!.]*"))


@contextmanager
def counted_calls():
    calls, threads = Counter(), set()

    def count(module, *_):
        calls[type(module).__name__] += 1
        threads.update(thread.name for thread in threading.enumerate())

    with register_module_forward_hook(count):
        yield calls, threads


def _train(settings, start_from=None):
    _make_earlier_runs(start_from, *(str(value).partition("/")[0] for value in settings.values()))
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        paths = {key: Path(scratch, settings[key]) for key in ("logging_dir", "output_dir") if key in settings}
        folder = paths.setdefault("output_dir", Path(scratch, "run"))
        if start_from:
            shutil.copytree(start_from, folder)
        with counted_calls() as (calls, threads), redirect_stderr(StringIO()) as printed:
            seetune.train(settings | paths)
        tensors = saved(folder) if list(folder.glob("*.safetensors")) else {}
        return SimpleNamespace(
            weights=Weights(tensors),
            files=files_in(scratch),
            log=[(line.get("step"), sorted(line)) for line in log_of(folder)] if tensors else [],
            best=json_of(folder, "trainer_state.json").get("best_global_step") if tensors else None,
            plan=json_of(folder, "run.json") if tensors else {},
            calls=calls,
            threads=threads,
            printed=printed.getvalue(),
        )


def weights(settings):
    return _train(settings).weights


def files(settings):
    return _train(settings).files


def log(settings):
    """The steps that have a line, and the names of what it holds."""
    return _train(settings).log


def best_step(settings):
    return _train(settings).best


def passes(settings):
    """How often each kind of module ran."""
    return _train(settings).calls


def attention_kernel(settings):
    return _train(settings).plan["facts"]["Packs"]


def several_decoders(settings):
    return sum(name.startswith("seetune-decode") for name in _train(settings).threads) > 1


def lists_parameters(settings):
    return "embed_tokens.weight: frozen" in _train(settings).printed


def _outcome(run):
    try:
        run()
    except SeetuneError as error:
        return type(error).__name__
    return "finished"


def outcome_in_a_used_folder(settings):
    return _outcome(lambda: _train(settings, start_from="earlier"))


def outcome_with_a_nan(settings):
    with faults.in_step_of(1, lambda _model, _batch, log_probs: log_probs * float("nan")):
        return _outcome(lambda: _train(settings))


def fed(settings):
    return [(row.input_ids, row.labels, row.image_grid_thw, row.video_grid_thw) for row in seetune.show(settings)]


def pixels(settings):
    with tempfile.TemporaryDirectory() as folder:
        rows = seetune.show(settings, pictures=folder)
        return [digest(Path(file).read_bytes()) for row in rows for file in row.pictures]


def accounts(settings):
    result = seetune.check(settings)
    assert result.refusal is None
    return [(one.kept, one.held_out, one.repeated) for one in result.datasets]


def tried_rewards(settings):
    """What the rewards give to the rows' solutions, and to an empty answer."""
    result = seetune.check(settings, quick=True)
    return result.rewards, result.refusal is None


def is_refused(settings):
    return seetune.check(settings).refusal is not None


def is_refused_when_indexed_anew(settings):
    return is_refused(settings | {"overwrite_cache": True})


def indexes_again(settings):
    def stamps():
        seetune.check(settings)
        return {path: path.stat().st_ino for path in cache_folder("index").rglob("*")}

    return stamps() != stamps()


def forks(settings):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    made, fork = [], os.fork
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fork", lambda: made.append(1) or fork())
        seetune.check(settings, quick=True, overwrite_cache=True)
    return len(made)


def memory(settings):
    result = seetune.estimate(settings, gpus=2, gpu_memory=24)
    return result.bytes, result.budget_bytes


def memory_here(settings):
    return seetune.estimate(settings).bytes


def answers(settings):
    _make_earlier_runs(*settings.values())
    rows = {"dataset": None, "eval_dataset": "rows.jsonl"}
    return sorted(answer.predict for answer in seetune.eval(settings | rows, base=False, loss=False).answers)


def passes_to_answer(settings):
    with counted_calls() as (calls, _):
        answers(settings)
    return calls


def exported(settings):
    _make_earlier_runs("earlier")
    own = {key: value for key, value in settings.items() if key not in BASE}
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        seetune.export("earlier", **own | {"export_dir": Path(scratch, own.get("export_dir", "merged"))})
        return {str(path.relative_to(scratch)): path.stat().st_size for path in Path(scratch).rglob("*.safetensors")}


def exported_as_gguf(settings):
    own = {key: settings[key] for key in settings.keys() - BASE.keys()}
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        seetune.export(None, scratch, "gguf", model_name_or_path="smol", **own)
        return Path(scratch, "model.gguf").stat().st_size


@contextmanager
def _server():
    """Serves the working directory on this machine, and keeps the credentials that it is sent."""
    credentials = set()

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            credentials.add(self.headers["Authorization"])

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", credentials
        finally:
            server.shutdown()


def is_refused_with_a_local_url(settings):
    with _server() as (address, _):
        write_rows(Path("linked.jsonl"), [chat("<image>Q", "A", images=[f"{address}/a.png"])])
        return is_refused(settings | {"dataset": "linked.jsonl"})


def sent_to_the_hub(settings):
    with _server() as (address, credentials), pytest.MonkeyPatch.context() as patch:
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in (
            ("ENDPOINT", address),
            ("HUGGINGFACE_CO_URL_TEMPLATE", template),
            ("HF_HUB_OFFLINE", False),
        ):
            patch.setattr(huggingface_hub.constants, name, value)
        assert is_refused(settings | {"model_name_or_path": "maker/private"})
    return credentials


def sent_to_modelscope(settings):
    """Its service cannot run in a test, so a stand-in for its download function takes the requests."""
    requests = set()

    def snapshot_download(name, *_, token, **__):
        requests.add((name, token))
        return "model"

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "modelscope", SimpleNamespace(snapshot_download=snapshot_download))
        assert not is_refused(settings)
    return requests


def sent_to_swanlab(settings):
    """The same for the two functions of its client that reach its service."""
    swanlab, sent = pytest.importorskip("swanlab"), {}

    def init(**options):
        sent.update({name: options[name] for name in ("project", "experiment_name", "workspace", "mode")})
        return SimpleNamespace(log=lambda *_, **__: None, finish=lambda: None)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(swanlab, "init", init)
        patch.setattr(swanlab, "login", lambda key: sent.update(key=key))
        _train(settings)
    return sent
