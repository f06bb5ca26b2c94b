"""Pushing to the hub, against a stand-in on loopback. Nothing here knows the address of the real one."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import huggingface_hub
import pytest
import shared
import stand_in_hub
import torch
import toys
import yaml
from harness import ALL_FULL, assert_identical, flags, json_of, saved
from ranks import free_port
from stand_in_hub import READS, SCOPED, WRITES, Refused

import seetune
from seetune import ConfigError, PushError
from seetune.config.dialects.llamafactory import resolve
from seetune.config.pushing import for_export
from seetune.config.runs import open_run

SECRET_ROW, SYSTEM = "the vault opens at nine", "Be brief."
TERMS = {"LICENSE": b"Some terms.\n", "Notice.txt": b"A notice.\n"}
BASE_CARD = b"---\nlicense: other\nlicense_name: terms\nlicense_link: LICENSE\n---\n"
LICENCE = {"license": "other", "license_name": "terms", "license_link": "LICENSE"}
FAMILIES = ["qwen3_vl", "gemma3", "smolvlm", "qwen_vl", "kimi_vl"]
SIDE_FILES = {
    *("chat_template.jinja", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("README.md", "seetune_export.json", "seetune_files.json", ".gitattributes", *TERMS),
}


@pytest.fixture(autouse=True)
def hub(tmp_path):
    with stand_in_hub.serving(tmp_path / "hub-home") as running:
        yield running


def licensed_copy(toy, folder):
    """A base with terms, a file that only looks like them, and the paths that older releases of transformers noted."""
    shutil.copytree(toy, folder)
    for name, content in (TERMS | {"README.md": BASE_CARD, "license_plates.txt": SECRET_ROW.encode()}).items():
        (folder / name).write_bytes(content)
    for name, key in (("config.json", "_name_or_path"), ("tokenizer_config.json", "merges_file")):
        (folder / name).write_text(json.dumps(json_of(folder, name) | {key: str(folder / "old")}))
    return folder


def training(folder, base, **changes):
    picture = str(toys.noise(folder / "private.png", 56, 56))
    rows = [toys.chat(f"<image>Question {n} on {SECRET_ROW}", f"{SECRET_ROW} {n}", images=[picture]) for n in range(3)]
    return {
        "model_name_or_path": str(base),
        "dataset": str(toys.write_rows(folder / "private.jsonl", rows)),
        "output_dir": str(folder / "run"),
        "default_system": SYSTEM,
        "image_max_pixels": 56 * 56,
        "val_size": 1,
        "split_by": "row",
        "do_predict": True,
        "max_new_tokens": 4,
        "max_steps": 1,
        "learning_rate": 0.05,
        "use_cpu": True,
        "plot_loss": False,
    } | changes


@pytest.fixture(scope="session")
def made(checkpoint):
    """A folder with a base, a finished run on it, and its export."""

    def make(folder):
        folder.mkdir(exist_ok=True)
        run = seetune.train(training(folder, licensed_copy(checkpoint("qwen2_vl"), folder / "base"))).output_dir
        seetune.export(run, to=folder / "export", export_size=1e-4)
        for name in ("run", "export"):
            (folder / name / "model_notes.txt").write_text(SECRET_ROW)
        return folder

    return shared.made_once("to-publish", make)


@pytest.fixture
def on_hub(hub, made):
    hub.add("maker/base", {file.name: file.read_bytes() for file in (made / "base").iterdir()}, private=False)
    return "maker/base"


def assert_nothing_private(hub, *folders):
    sent = b"".join(hub.received).replace(hub.address.encode(), b"")
    assert SYSTEM.encode() in sent, "the files are not among what is searched"
    places = [*folders, Path.cwd(), Path(sys.prefix), Path(os.environ["SEETUNE_CACHE"])]
    words = [SECRET_ROW, WRITES, "private.png", "learning_rate", *(f"{place}" for place in places)]
    assert [word for word in words if word.encode() in sent] == []
    # An export's card says which data its scores are from.
    held = [files for repository in hub.repositories.values() for files in repository.commits.values()]
    assert {name for files in held for name, content in files.items() if b"private.jsonl" in content} <= {"README.md"}


def front_matter(files):
    return yaml.safe_load(files["README.md"].decode().split("---")[1])


def loaded_as_the_card_says(files):
    names = {}
    exec(re.search(r"```python\n(.*?)```", files["README.md"].decode(), re.DOTALL)[1], names)
    return names["model"]


def keys_in_the_card(files):
    return dict(word.split("=") for word in re.search("seetune chat (.*)", files["README.md"].decode())[1].split())


def test_an_adapter_is_pushed_after_training_and_works_by_its_name(hub, on_hub, tmp_path, capfd):
    result = seetune.train(training(tmp_path, on_hub, push_to_hub=True, hub_token=WRITES))
    repository, printed = hub.repositories["me/run"], "".join(capfd.readouterr())
    files = repository.files()
    assert (result.hub_url, repository.private) == (f"{hub.address}/me/run", True)
    assert hub.writes().count("commit") == 1
    assert files.keys() == {"adapter_config.json", "adapter_model.safetensors", *SIDE_FILES}
    assert all(f"  {name} (" in printed for name in files.keys() - {".gitattributes"})
    assert front_matter(files).items() >= (LICENCE | {"base_model": on_hub, "library_name": "peft"}).items()
    assert {name: files[name] for name in TERMS} == TERMS
    assert_nothing_private(hub, tmp_path)
    stored = b"".join(file.read_bytes() for file in result.output_dir.rglob("*") if file.is_file())
    assert WRITES not in printed
    assert WRITES.encode() not in stored

    theirs = {name.replace(".default", ""): one for name, one in loaded_as_the_card_says(files).named_parameters()}
    assert all(torch.equal(theirs[name].float(), tensor) for name, tensor in saved(result.output_dir).items())
    keys, asked = keys_in_the_card(files), {"image": tmp_path / "private.png", "max_new_tokens": 6, "use_cpu": True}
    by_name, by_folder = open_run(None, keys).config, open_run(result.output_dir, {}).config
    assert (by_name.prompt, by_name.media) == (by_folder.prompt, by_folder.media)
    assert seetune.chat(None, "Which?", **keys, **asked) == seetune.chat(result.output_dir, "Which?", **asked)


@pytest.mark.parametrize(
    "changes",
    [{"add_tokens": "vault", "resize_vocab": True}, pytest.param({"quantization_bit": 4}, marks=pytest.mark.full)],
)
def test_an_adapter_that_changes_its_base_is_the_same_model_by_name(hub, on_hub, tmp_path, changes):
    if "add_tokens" in changes:  # more than the toy has spare rows for
        changes = changes | {"add_tokens": ["vault", *(f"word{n}" for n in range(300))]}
    run = seetune.train(training(tmp_path, on_hub, push_to_hub=True, **changes)).output_dir
    files = hub.repositories["me/run"].files()
    assert ("resize_token_embeddings" in files["README.md"].decode()) == ("add_tokens" in changes)
    loaded_as_the_card_says(files)
    by_name = seetune.export(None, tmp_path / "a", **keys_in_the_card(files), infer_dtype="float32")
    by_folder = seetune.export(run, tmp_path / "b", infer_dtype="float32")
    assert_identical(by_name.folder, by_folder.folder)
    assert json_of(by_name.folder, "tokenizer.json") == json_of(by_folder.folder, "tokenizer.json")


@pytest.mark.full
@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_file_of_a_family_is_sent(hub, checkpoint, tmp_path, family, method):
    base = shutil.copytree(checkpoint(family), tmp_path / "base")
    if family == "kimi_vl":  # the release names its code so, and the toy does not
        named = {"auto_map": {"AutoModel": "modeling_kimi_vl.KimiVLForConditionalGeneration"}}
        (base / "config.json").write_text(json.dumps(json_of(base, "config.json") | named))
    settings = training(
        tmp_path, base, finetuning_type=method, image_max_pixels=None, do_predict=False, push_to_hub=True
    )
    run = seetune.train(settings).output_dir
    files = hub.repositories["me/run"].files()
    left_out = (
        json_of(run, "seetune_files.json")["files"].keys() - files.keys() - {"seetune_model.json", "seetune_rows.npz"}
    )
    assert [name for name in left_out if not (method == "lora" and name.endswith(".py"))] == []
    assert_nothing_private(hub, tmp_path)
    if b"```python" in files["README.md"]:
        with chdir(base.parent):
            loaded_as_the_card_says(files)


def test_a_run_whose_base_has_moved_is_pushed_with_its_new_place(hub, made, tmp_path):
    run = seetune.train(training(tmp_path, shutil.copytree(made / "base", tmp_path / "here"))).output_dir
    (tmp_path / "here").rename(tmp_path / "there")
    with pytest.raises(PushError, match="Add model_name_or_path=FOLDER"):
        seetune.push(run)
    seetune.push(run, model_name_or_path=tmp_path / "there")
    assert hub.repositories["me/run"].files()["LICENSE"] == TERMS["LICENSE"]


def test_a_full_model_from_a_local_base_names_no_folder(hub, made, tmp_path):
    settings = training(tmp_path, made / "base", **ALL_FULL, push_to_hub=True, hub_model_id="team/a", hub_revision="v2")
    run = seetune.train(settings).output_dir
    files = hub.repositories["team/a"].files("v2")
    assert files.keys() == {"config.json", "model.safetensors", *SIDE_FILES}
    assert hub.repositories["team/a"].files().keys() == {".gitattributes"}
    assert_nothing_private(hub, tmp_path, made)
    embedding = next(tensor for name, tensor in saved(run).items() if "embed_tokens" in name)
    assert torch.equal(loaded_as_the_card_says(files).get_input_embeddings().weight, embedding.bfloat16())
    assert open_run(None, keys_in_the_card(files)).config.prompt.default_system == SYSTEM
    # What is trained on from it still has the first base's terms.
    later = seetune.train(training(tmp_path, run, output_dir=tmp_path / "later")).output_dir
    seetune.push(later)
    assert hub.repositories["me/later"].files()["LICENSE"] == TERMS["LICENSE"]


@pytest.mark.parametrize("folder", ["run", "run/checkpoint-1", "export"])
def test_only_the_models_own_files_are_sent(hub, made, folder):
    result = seetune.push(made / folder, hub_model_id="mine")
    files = hub.repositories["me/mine"].files()
    own = {
        file.name
        for pattern in ("adapter_*", "model*.safetensors*", "config.json")
        for file in (made / folder).glob(pattern)
    }
    assert files.keys() == own | SIDE_FILES == {*result.files, ".gitattributes"}
    assert (result.commit, result.private) == (hub.repositories["me/mine"].head("main"), True)
    assert front_matter(files).items() >= LICENCE.items()
    assert_nothing_private(hub, made)


def test_a_models_own_code_is_sent_and_no_other_script(hub, checkpoint, tmp_path):
    base = shutil.copytree(checkpoint("qwen_vl"), tmp_path / "base")
    (base / "my_script.py").write_text(f"print({SECRET_ROW!r})")
    result = seetune.export(
        None, tmp_path / "a", model_name_or_path=base, export_hub_model_id="a", default_system=SYSTEM
    )
    code = {file.name for file in result.folder.glob("*.py")}
    assert len(code) > 1
    assert hub.repositories["me/a"].files().keys() >= code - {"my_script.py"}
    assert_nothing_private(hub, tmp_path)


def test_every_export_has_the_bases_terms(made):
    assert {name: (made / "export" / name).read_bytes() for name in TERMS} == TERMS
    assert not (made / "export/license_plates.txt").exists()


@pytest.mark.parametrize("format", ["safetensors", "gguf"])
def test_an_export_replaces_our_earlier_weights_and_nothing_else(hub, made, tmp_path, format):
    seetune.push(made / "export", hub_model_id="me/mine")
    repository = hub.repositories["me/mine"]
    assert "model.safetensors.index.json" in repository.files()
    theirs = {"notes.md": b"Mine.", "model-q4.gguf": b"Mine too."}
    repository.commit(repository.files() | theirs)
    result = seetune.export(
        made / "run", tmp_path / "new", format, export_hub_model_id="me/mine", commit_message="Second"
    )
    written = {file.name for file in result.folder.iterdir()}
    assert repository.files().keys() == {*written, *theirs, *TERMS, ".gitattributes"}
    assert (result.hub_url, repository.titles[-2:]) == (f"{hub.address}/me/mine", ["by hand", "Second"])
    assert "hf download me/mine --local-dir new" in repository.files()["README.md"].decode()
    assert_nothing_private(hub, tmp_path, made)


def test_a_public_repository_needs_the_users_word(hub, made):
    hub.add("me/open", private=False)
    with pytest.raises(ConfigError, match=r"me/open is public.*hub_private_repo: false"):
        seetune.push(made / "export", hub_model_id="open")
    assert hub.writes() == []
    hub.add("me/closed")
    results = [
        seetune.push(made / "run", hub_model_id=name, hub_private_repo=False) for name in ("open", "new", "closed")
    ]
    assert [result.private for result in results] == [False, False, True]
    assert not hub.repositories["me/new"].private


def test_a_repository_that_becomes_public_during_the_upload_gets_no_commit(hub, made):
    repository = hub.add("me/run")
    hub.before["store"] = lambda: setattr(repository, "private", False)
    with pytest.raises(PushError, match="is public"):
        seetune.push(made / "run")
    assert "commit" not in hub.writes()


def test_the_owners_card_and_licence_stay(hub, made):
    theirs = {"README.md": b"# Mine", "LICENSE": b"My terms."}
    repository = hub.add("me/run", theirs)
    for _ in range(2):
        seetune.push(made / "run")
        assert repository.files().items() >= (theirs | {"BASE_MODEL_LICENSE": TERMS["LICENSE"]}).items()
    assert hub.writes().count("commit") == 1, "nothing has changed"


@pytest.mark.parametrize("name", ["pytorch_model.bin", "adapter_model.safetensors", "adapter_config.json"])
def test_another_model_is_replaced_only_if_asked(hub, made, name):
    seetune.push(made / "run")
    repository = hub.repositories["me/run"]
    ours = repository.files()
    repository.commit(ours | {name: b"Theirs.", "README.md": b"Edited.", "notes.md": b"Kept."})
    with pytest.raises(ConfigError, match=f"holds {name}.*hub_overwrite"):
        seetune.push(made / "run")
    seetune.push(made / "run", hub_overwrite=True)
    assert repository.files() == ours | {"notes.md": b"Kept."}


def test_a_commit_made_meanwhile_and_an_ignored_file_are_not_passed_over(hub, made):
    repository = hub.add("me/run")
    hub.before["commit"] = lambda: repository.commit({".gitignore": b"tokenizer.json"})
    with pytest.raises(PushError, match="412"):
        seetune.push(made / "run")
    hub.before.clear()
    with pytest.raises(PushError, match=r"left out tokenizer\.json"):
        seetune.push(made / "run")


def test_a_changed_file_is_not_sent_but_an_edited_card_is(hub, made, tmp_path):
    copy = shutil.copytree(made / "export", tmp_path / "copy")
    (copy / "README.md").write_text("# Edited\n")
    seetune.push(copy)
    assert hub.repositories["me/copy"].files()["README.md"].startswith(b"# Edited")
    (copy / "config.json").write_text(SECRET_ROW)
    with pytest.raises(PushError, match=r"config\.json is missing, or is not as"):
        seetune.push(copy)
    with pytest.raises(ConfigError, match="does not say which files"):
        seetune.push(made / "base")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"hub_model_id": "https://hub.example/me/a"}, "not allowed as a repository"),
        ({"hub_model_id": "other/a"}, "cannot write to the repositories of other. Name one of me or team"),
        ({"hub_model_id": "guests/a"}, "cannot write to the repositories of guests"),
        ({"hub_token": READS}, "may only read"),
        ({"hf_hub_token": READS}, "may only read"),
        ({"hub_token": SCOPED}, "no permission to write"),
        ({"hub_token": "hf_madeUpWrong"}, "does not accept the token"),
        ({"hub_token": "hf_madeUp\nWrong"}, "odd characters"),
        ({"hub_revision": "a" * 40}, "no plain name of a branch"),
        ({"hub_model_id": "taken", "hub_revision": "v1"}, "is a tag"),
        ({"hub_model_id": "taken"}, "holds config.json"),
        ({"hub_model_id": "open"}, "is public"),
        ("no token", "There is no token.*hf auth login"),
        ("offline", "HF_HUB_OFFLINE"),
        ("unreachable", "Nothing can be pushed.*HF_ENDPOINT"),
        ("silent", "Nothing can be pushed.*(hub_timeout|timed out)"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_problems_are_found_before_any_work(hub, made, tmp_path, monkeypatch, request, keys, message):
    taken = hub.add("me/taken", {"config.json": b"{}"})
    taken.tags["v1"] = taken.head("main")
    hub.add("me/open", private=False)
    if keys == "no token":
        monkeypatch.delenv("HF_TOKEN")
    elif keys == "offline":
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    elif keys == "unreachable":
        closed = socket.socket()
        request.addfinalizer(closed.close)
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
    elif keys == "silent":
        hub.before["whoami"], keys = hub.closing.wait, {"hub_timeout": 0.1}
    keys = {"push_to_hub": True} | (keys if isinstance(keys, dict) else {})
    settings = training(tmp_path, made / "base", **keys)
    for attempt in (lambda: seetune.train(settings), lambda: seetune.export(made / "run", tmp_path / "run", **keys)):
        with pytest.raises(ConfigError, match=message) as refusal:
            attempt()
        assert "madeUp" not in str(refusal.value)
    assert hub.writes() == []
    assert not (tmp_path / "run").exists()


def test_check_names_the_problem_and_creates_nothing(hub, made, tmp_path):
    settings = training(tmp_path, made / "base", push_to_hub=True)
    assert seetune.check(settings, quick=True).refusal is None
    refused = seetune.check(settings, quick=True, hub_token=READS)
    assert ("may only read" in refused.refusal, refused.rows_kept) == (True, 3)
    assert hub.writes() == []


def test_a_token_for_one_repository_is_enough(hub, made):
    hub.add("me/scoped")
    assert seetune.push(made / "run", hub_model_id="scoped", hub_token=SCOPED).private


def test_an_adapter_that_needs_others_or_would_replace_its_base_is_refused(made, tmp_path):
    stacked = {"adapter_name_or_path": str(made / "run"), "create_new_adapter": True}
    with pytest.raises(ConfigError, match="only on top of other adapters"):
        seetune.train(training(tmp_path, made / "base", push_to_hub=True, **stacked))
    with pytest.raises(ConfigError, match="its own base"):
        seetune.train(training(tmp_path, "me/run", push_to_hub=True))


def refuse():
    raise Refused(403)


def test_a_failed_push_loses_nothing_and_says_how_to_repeat_it(hub, made, tmp_path):
    """The run has finished without these keys, so adding them must not train again either."""
    settings = training(tmp_path, made / "base", output_dir=str(tmp_path / "my run"))
    run = seetune.train(settings).output_dir
    weights, hub.before["store"] = saved(run), refuse
    with pytest.raises(PushError, match="403") as failure:
        seetune.train(settings, push_to_hub=True, hub_model_id="mine", hub_revision="v2")
    assert failure.value.exit_code == 6
    assert "signedSecret" not in str(failure.value)
    assert all(torch.equal(weights[name], tensor) for name, tensor in saved(run).items())
    hub.before.clear()
    program, command, folder, *keys = shlex.split(str(failure.value).partition("run: ")[2])
    assert (program, command) == ("seetune", "push")
    seetune.push(folder, **dict(key.split("=") for key in keys))
    assert "adapter_model.safetensors" in hub.repositories["me/mine"].files("v2")


def test_an_upload_that_hangs_is_given_up(hub, made):
    hub.before["store"] = hub.closing.wait
    with pytest.raises(PushError, match=r"(?s)hub_timeout\).*seetune push"):
        seetune.push(made / "run", hub_timeout=2)
    assert "commit" not in hub.writes()


def test_later_commands_do_not_push(hub, made, tmp_path):
    settings = training(tmp_path, made / "base", push_to_hub=True, hub_private_repo=False)
    run = seetune.train(settings).output_dir
    stored = "".join(file.read_text() for file in (*run.glob("*.json"), *run.glob("*.yaml")))
    assert "push_to_hub" not in stored
    hub.requests.clear()
    seetune.chat(settings, "Which?")
    assert seetune.export(settings, tmp_path / "merged").hub_url is None
    assert hub.requests == []
    # That the adapter is public does not make the export so.
    with pytest.raises(ConfigError, match="is public"):
        seetune.export(settings, tmp_path / "merged", export_hub_model_id="run")


def test_a_files_repository_is_not_pushed_to_against_the_command(hub, made, tmp_path):
    written = {"model_name_or_path": str(made / "base"), "export_hub_model_id": "me/a", "use_cpu": True}
    with pytest.raises(ConfigError, match="push_to_hub is false, but export_hub_model_id"):
        seetune.export(written, tmp_path / "merged", push_to_hub=False)
    assert for_export(written, {"export_hub_model_id": None})[0] is None
    assert hub.requests == []


def test_a_cached_model_waits_for_no_failing_hub_and_finds_a_later_push(hub, made):
    def fail():
        raise Refused(503)

    def system_prompt():
        return open_run(None, {"model_name_or_path": "me/mine"}).config.prompt.default_system

    hub.add("me/mine", {"config.json": b"{}"}, private=True)
    huggingface_hub.hf_hub_download("me/mine", "config.json")
    hub.requests.clear()
    hub.before["download"] = fail
    assert (system_prompt(), len(hub.requests)) == (None, 1)
    hub.before.clear()
    seetune.push(made / "export", hub_model_id="me/mine", hub_overwrite=True)
    assert system_prompt() == SYSTEM


def test_the_keys_of_other_trainers(made, tmp_path):
    def notes(**settings):
        return " ".join(note.text for note in resolve(settings, needs_data=False, find_data=False)[1])

    ours, swift = {"model_name_or_path": "a", "push_to_hub": True}, {"model": str(made / "base"), "push_to_hub": True}
    assert notes(**ours, hub_strategy="end", hub_model_id="b") == ""
    assert "hub_strategy: no effect, because a model is pushed once" in notes(**ours, hub_strategy="every_save")
    assert "hub_model_id: no effect" in notes(model_name_or_path="a", hub_model_id="b", hub_strategy="checkpoint")
    assert "export_hub_model_id: no effect" in notes(**ours, export_hub_model_id="b")
    assert "push_to_hub" not in notes(**swift, use_hf=True)
    for attempt, message in (
        (lambda: notes(**ours, hub_strategy="all_checkpoints"), "checkpoints are never pushed"),
        (lambda: notes(**swift), "ModelScope.*--use_hf true"),
        (lambda: seetune.push(made / "run", use_hf=False), "ModelScope"),
        (lambda: seetune.push(made / "run", hub_model="a"), "Did you mean 'hub_model_id'"),
        (lambda: seetune.export(adapters=str(made / "run"), push_to_hub=True, use_hf=True), "seetune push FOLDER"),
        (lambda: seetune.export(made / "run", push_to_hub=True, hub_model_id="a"), "seetune push FOLDER"),
        (lambda: seetune.export(made / "run", tmp_path, hub_model_id="a"), "alone pushes nothing"),
    ):
        with pytest.raises(ConfigError, match=message):
            attempt()


@pytest.mark.full
@pytest.mark.parametrize("launcher", ["own", "torchrun"])
def test_two_ranks_push_once(hub, made, tmp_path, fresh_processes, launcher):
    settings = training(tmp_path, made / "base", push_to_hub=True, do_predict=False)
    torchrun = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
        "-m",
    ]
    words = [sys.executable, "-m", *(torchrun if launcher == "torchrun" else []), "seetune", "train", *flags(settings)]
    done = subprocess.run(words, env=os.environ | {"NPROC_PER_NODE": "2"}, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["hub_url"] == f"{hub.address}/me/run"
    assert [hub.requests.count(one) for one in (("GET", "whoami"), ("POST", "create"), ("POST", "commit"))] == [1, 1, 1]


def test_the_program_prints_the_address_or_fails(hub, made, fresh_processes):
    words = [sys.executable, "-m", "seetune", "push", str(made / "export"), "--hub_model_id", "mine"]
    hub.before["commit"] = refuse
    failed = subprocess.run(words, capture_output=True, text=True, check=False)
    assert (failed.returncode, failed.stdout) == (6, "")
    hub.before.clear()
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, f"{hub.address}/me/mine\n")
