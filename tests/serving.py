"""The files that an export has beside its weights, written without a run."""

import json
import shutil
from pathlib import Path

import torch
import transformers

from seetune.commands.export.record import prepare_serving
from seetune.commands.export.reloading import written_by
from seetune.commands.export.verify import differences, probe_prompts
from seetune.config.dialects.llamafactory import resolve
from seetune.config.model_record import ModelRecord
from seetune.config.runs import OpenedRun
from seetune.core.events import ignore
from seetune.families import load_family
from seetune.inference.traits import with_trained_thinking

BASE_SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}


def opened(base, record=None, **settings):
    config, _ = resolve({"model_name_or_path": str(base), "do_train": False} | settings, needs_data=False)
    return OpenedRun(None, config, None, [], ModelRecord(settings={}, run=record or {}))


def side_files(base, folder, record=None, **settings):
    """All of an export but its weights. Returns the family that wrote them, and the card's notes."""
    run = opened(base, record, **settings)
    family = load_family(with_trained_thinking(run), ignore)
    folder.mkdir(exist_ok=True)
    shutil.copyfile(Path(base, "config.json"), folder / "config.json")
    (folder / "generation_config.json").write_text(json.dumps(BASE_SAMPLING | {"presence_penalty": 1.5}))
    family.save_side_files(folder)
    family.save_serving_files(folder)
    return family, prepare_serving(run, family, folder)


def named_differences(folder, family, **settings):
    prompts = probe_prompts(family, opened(folder, **settings).config.media, folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    written = {name: torch.tensor(written_by(processor, prompt.request)) for name, prompt in prompts.items()}
    return list(differences(prompts, written, family))


def template_in(published):
    """The chat template in the folder of a published model."""
    (file,) = published.glob("chat_template.*")
    return json.loads(file.read_text())["chat_template"] if file.suffix == ".json" else file.read_text()
