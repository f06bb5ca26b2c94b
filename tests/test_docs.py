"""The manual stays true. Run as a script, this writes docs/keys.md from the schema."""

import ast
import gzip
import json
import os
import random
import re
import runpy
import shlex
import shutil
import subprocess
from collections import defaultdict
from itertools import dropwhile
from pathlib import Path
from textwrap import dedent

import jsonschema
import pytest
import toys
import yaml
from harness import command
from typer.main import get_command

import seetune
from seetune.cli.main import app
from seetune.commands.digits import write_digits
from seetune.config.dialects.arguments import split_arguments
from seetune.config.dialects.json_schema import json_schema
from seetune.config.dialects.keys import NOTED, NOTED_PREFIXES, REFUSED, RENAMED, TRANSLATED, why_noted
from seetune.config.dialects.llamafactory import resolve
from seetune.config.schema import SECTIONS

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def default_of(field):
    value = field.default
    if field.is_required():
        return "required"
    if value in (None, (), {}):
        return ""
    return f"`{','.join(value) if isinstance(value, tuple) else str(value).lower()}`"


def meaning_of(field):
    return " ".join(field.description.split())


def sentence(reason):
    starts_with_a_name = reason.startswith("seetune")
    return f"{reason if starts_with_a_name else reason[0].upper() + reason[1:]}."


def by_reason(reasons):
    keys = defaultdict(list)
    for key, reason in reasons.items():
        keys[reason].append(f"`{key}`")
    return ["| Why | Keys |", "|---|---|", *(f"| {sentence(r)} | {', '.join(k)} |" for r, k in keys.items())]


INTRODUCTION = """\
To change a setting, write its key in a config file, or add `key=value` to the command:

```sh
seetune train config.yaml learning_rate=1e-4
```

This page lists every key. Any other key is an error. The value `null` leaves a key unset, and an empty default means
that it is unset. The page is generated from the schema, with `python tests/test_docs.py`."""


def key_reference():
    lines = ["# Keys", "", INTRODUCTION]
    for name, section in SECTIONS.items():
        if section.model_fields:
            heading, _, text = " ".join((section.__doc__ or name).split()).partition(". ")
            lines += ["", f"## {heading.removesuffix('.')}", "", text]
            lines += ["", "| Key | Default | Meaning |", "|---|---|---|"]
            lines += [f"| `{key}` | {default_of(f)} | {meaning_of(f)} |" for key, f in section.model_fields.items()]
    lines += ["", "## Other spellings", "", "These keys of other trainers set one of the keys above."]
    lines += ["", "| Key | Meaning |", "|---|---|"]
    lines += [f"| `{key}` | {meaning} |" for key, meaning in TRANSLATED.items()]
    lines += [f"| `{old}` | Another name for `{new}`. |" for old, new in RENAMED.items()]
    lines += ["", "## Accepted with a note", "", "These keys have no effect in seetune, and the run says so."]
    lines += ["", *by_reason(NOTED | {f"{prefix}*": why_noted(prefix) for prefix in NOTED_PREFIXES})]
    lines += ["", "## Refused unless switched off", "", "These keys ask for something that seetune does not do."]
    lines += ["", *by_reason({key: refusal.reason for key, refusal in REFUSED.items()})]
    return "\n".join(lines) + "\n"


def test_the_key_reference_is_current():
    assert (ROOT / "docs/keys.md").read_text() == key_reference()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def blocks(language):
    return [text for page in PAGES for text in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def commands():
    """Of shell blocks, and those in the running text that have no placeholder."""
    inline = [text for page in PAGES for text in re.findall(r"`((?:seetune|make) [^`\n]+)`", page.read_text())]
    lines = [line for block in blocks("sh") for line in block.splitlines()] + [
        t for t in inline if not re.search("[A-Z]", t)
    ]
    words = (
        list(dropwhile(re.compile("[A-Z_]+=").match, shlex.split(line.split(" > ")[0], comments=True)))
        for line in lines
    )
    return sorted({tuple(some) for some in words if some})


@pytest.mark.parametrize("words", commands(), ids=lambda words: " ".join(words)[:50])
def test_every_command_parses(words, monkeypatch):
    monkeypatch.chdir(ROOT)
    program, *arguments = words
    assert [word for word in arguments if word.startswith("examples/") and not Path(word).exists()] == []
    if program == "make":
        assert re.search(f"^{arguments[0]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
    elif program == "seetune" and arguments[0].startswith("--"):
        assert arguments[0] in [name for option in get_command(app).params for name in option.opts]
    elif program == "seetune":
        name, *rest = arguments
        if name == "report" and not rest:
            rest = ["run"]
        given = get_command(app).commands[name].make_context("", rest).params
        _, overrides = split_arguments(
            given.get("settings") or (given.get("run") if arguments[0] != "report" else []) or []
        )
        assert_sound(overrides)
    else:
        assert program in ("git", "pip", "python", "sudo")


def assert_sound(settings):
    """ms-swift's flags read their model's config, so a folder stands in for it."""
    named = settings | {"model": "."} if "model" in settings else {"model_name_or_path": "model"} | settings
    resolve(named, needs_data=False, find_data=False)


def test_every_config_resolves_and_fits_the_editors_schema(monkeypatch):
    monkeypatch.chdir(ROOT)
    texts, schema = [*blocks("yaml"), *(file.read_text() for file in ROOT.glob("examples/*.yaml"))], json_schema()
    for settings in map(yaml.safe_load, texts):
        assert_sound(settings)
        jsonschema.validate(settings, schema)
    for mistake in ({"lora_rnak": 8}, {"lora_rank": 0}, {"stage": "ppo"}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(mistake, schema)


def test_the_python_examples_run(job, checkpoint, tmp_path, monkeypatch):
    """In a folder with the files that they name. seetune's own come first, since the others load their results."""
    monkeypatch.chdir(tmp_path)
    rows = [toys.chat("<image>What is this?", "An oak.", images=[str(toys.noise(tmp_path / "tree.png", 60, 60))])]
    toys.write_rows(Path("test.jsonl"), rows)
    shutil.copytree(checkpoint("qwen2_5_vl"), "Qwen/Qwen2.5-VL-3B-Instruct")
    settings = job(rows=rows, output_dir="saves/mine", overwrite_output_dir=True, max_steps=1, max_new_tokens=2)
    Path("run.yaml").write_text(yaml.safe_dump(settings))
    ours = [block for block in blocks("python") if re.search("^import seetune$", block, re.MULTILINE)]
    stock = [block for block in blocks("python") if "from_pretrained" in block and "seetune" not in block]
    for block in ours + stock:
        exec(block, {})
    used = set(re.findall(r"\bseetune\.(\w+)", "".join(ours)))
    assert {"train", "eval", "export"} <= used <= set(seetune.__all__)
    assert stock
    for block in blocks("python"):
        ast.parse(dedent(block))


def test_every_example_row_is_read(job, tmp_path):
    for name in ("tree.png", "photo.jpg", "seven.png", "train-0.png"):
        toys.noise(tmp_path / name, *((1920, 1080) if name == "photo.jpg" else (60, 60)))
    stage_by_field = {"chosen": "dpo", "label": "kto", "text": "pt"}
    for row in map(json.loads, blocks("json")):
        stage = next((stage for field, stage in stage_by_field.items() if field in row), "sft")
        rows = [row, row | {"label": not row["label"]}] if stage == "kto" else [row]  # it needs both kinds
        result = seetune.check(job(rows=rows, stage=stage))
        assert (result.problems, result.rows_kept) == ([], len(rows))


def test_the_troubleshooting_page_quotes_real_messages():
    source = re.sub(r'"\s+f?"', "", "".join(file.read_text() for file in ROOT.glob("src/**/*.py")))
    ours = (ROOT / "docs/troubleshooting.md").read_text().split("## ")[1]
    quoted = [text for cell in re.findall(r"^\| (`.*?) \|", ours, re.MULTILINE) for text in re.findall("`(.*?)`", cell)]
    assert quoted
    assert [text for text in quoted if text not in source] == []


def test_the_example_scripts_write_what_their_configs_read(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for split in ("train", "t10k"):
        Path(f"{split}-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(bytes(16) + random.Random(split).randbytes(784 * 20))
        )
        Path(f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + bytes(range(10)) * 2))
    runpy.run_path(ROOT / "examples/fashion_mnist.py")["main"](Path("saves/fashion-data"), Path())
    runpy.run_path(ROOT / "examples/receipts.py")["main"](Path("saves/receipts-data"))
    write_digits(Path("saves/demo/data"))
    Path("examples").symlink_to(ROOT / "examples")
    runpy.run_path(ROOT / "examples/digit_pairs.py")["main"](Path("saves/demo/data"))
    for name, rows in (("fashion_mnist", 40), ("receipts", 210), ("digit_pairs", 420), ("digit_rewards", 420)):
        result = seetune.check(ROOT / f"examples/{name}.yaml", model_name_or_path=checkpoint("smolvlm"), image_size=32)
        assert (result.refusal, result.rows_kept) == (None, rows)


def test_the_recipe_for_boxes_reads_bccd(checkpoint, data_folder):
    keys = {"model_name_or_path": checkpoint("smolvlm"), "image_size": 32, "dataset": data_folder / "bccd"}
    result = seetune.check(ROOT / "examples/blood_cells.yaml", quick=True, **keys)
    assert (result.refusal, [account.kept for account in result.datasets]) == (None, [205, 87])


def test_the_slurm_example_is_sound_shell():
    assert subprocess.run(["bash", "-n", ROOT / "examples/slurm.sbatch"]).returncode == 0


def test_the_shell_completes_keys():
    asked = {"_SEETUNE_COMPLETE": "complete_bash", "COMP_WORDS": "seetune train run.yaml lora_r", "COMP_CWORD": "3"}
    assert command(env=os.environ | asked).stdout.split() == ["lora_rank="]


if __name__ == "__main__":
    (ROOT / "docs/keys.md").write_text(key_reference())
