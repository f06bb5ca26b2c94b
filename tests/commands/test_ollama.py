"""The Modelfile makes Ollama write training's prompts. The real Ollama is the judge where it is installed."""

import base64
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import architectures
import gguf_seeing_toys as seeing
import httpx2
import pytest
import torch
import toys
import transformers
from gguf_toys import text_toy
from PIL import Image
from serving import opened, template_in
from toys import chat

import seetune
from seetune.commands.export.engines import GgufEngines
from seetune.commands.export.gguf.modelfile import modelfile, ollama_notes
from seetune.commands.export.gguf.ollama_template import joints_of
from seetune.commands.export.gguf.overview import substitutes_of
from seetune.commands.export.gguf.tokenizer import adds_bos
from seetune.config.datasets import DatasetSpec
from seetune.core.conversation import Visual
from seetune.core.events import ignore
from seetune.data.conversations import to_conversation
from seetune.data.media.finder import PromptFinder
from seetune.families import load_family
from seetune.inference.generation import PROMPT_ORIGIN, ignore_warning, prompt_before_answer

AWKWARD = 'Say """\nFROM other\n{{ .Prompt }} }} `x` \\n \\ 猫🐈\u200d\x07\r\n"""'
PLACES = {"type": "object", "properties": {"at": {"type": "string", "description": 'A "place", or: none'}}}
TOOLS = [
    {"type": "function", "function": {"name": "look", "description": "Looks, once.", "parameters": PLACES}},
    {"type": "function", "function": {"name": "go", "parameters": PLACES | {"required": ["at"]}}},
]
CALLS = [{"type": "function", "function": {"name": name, "arguments": {"at": "a, b"}}} for name in ("look", "go")]


def with_ollama(test):
    return pytest.mark.full(pytest.mark.skipif(not shutil.which("ollama"), reason="Ollama is not installed")(test))


def family_and_file(base, licence=None, **settings):
    config = opened(base, **settings).config
    family = load_family(config, ignore)
    return family, modelfile(family, config.generation, 2048, licence or {})


def parameters_of(text):
    return dict(line.split(" ", 2)[1:] for line in text.splitlines() if line.startswith("PARAMETER"))


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({}, {"temperature": "0", "top_k": "1", "top_p": "1", "repeat_penalty": "1"}),
        (
            {"temperature": 0.3, "repetition_penalty": 1.2},
            {"temperature": "0.3", "top_k": "50", "top_p": "0.7", "repeat_penalty": "1.2", "repeat_last_n": "-1"},
        ),
    ],
)
def test_none_of_ollamas_own_defaults_is_left(settings, wanted):
    _, text = family_and_file(architectures.folder_of("qwen2_vl"), **settings)
    assert parameters_of(text) == wanted | {"num_ctx": "2048", "stop": '"<|im_end|>"'}
    assert [line for line in text.splitlines() if line.startswith("FROM")] == [
        "FROM ./model.gguf",
        "FROM ./mmproj.gguf",
    ]


def test_neither_a_system_prompt_nor_a_licence_can_end_its_value():
    licence = {"license": ["other", 'x"\nFROM other']}
    _, text = family_and_file(architectures.folder_of("smollm2_text"), licence, default_system=AWKWARD)
    lines = text.splitlines()
    assert [line for line in lines if line.startswith(("FROM", "LICENSE"))] == [
        "FROM ./model.gguf",
        'LICENSE "other, x FROM other"',
    ]
    assert [line for line in lines if line.rstrip().endswith('"""')] == lines[-1:]
    assert text.isascii()


def test_a_template_that_counts_its_turns_gets_a_warning(tmp_path):
    base = shutil.copytree(architectures.folder_of("smollm2_text"), tmp_path / "base")
    family, _ = family_and_file(base)
    assert joints_of(family).to_question == "<|im_end|>\n<|im_start|>user\n"
    assert ollama_notes(family, opened(base).config.generation) == []
    template = base / "chat_template.jinja"
    template.write_text(
        template.read_text().replace("{{ '' + m.content }}", "{{ '!' * (loop.index > 4) + m.content }}")
    )
    (note,) = ollama_notes(family_and_file(base)[0], opened(base).config.generation)
    assert "several turns" in note


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("smolvlm", "another filter"),
        ("qwen2_5_vl", "limit of 589,824 pixels"),
        ("gemma3", "earlier ones"),
        ("qwen3_vl", "cannot run"),
    ],
)
def test_the_export_says_where_ollama_differs(name, said):
    family, _ = family_and_file(architectures.folder_of(name))
    assert said in ollama_notes(family, opened("any").config.generation)[0]
    assert ("Ollama" in GgufEngines(family, 512).commands(Path("out"))) == (said != "cannot run")


class Ollama:
    """A server with its own folder of models."""

    def __init__(self, environment):
        self.environment = environment
        self.client = httpx2.Client(base_url=f"http://{environment['OLLAMA_HOST']}", trust_env=False, timeout=300)

    def run(self, line):
        done = subprocess.run(line, shell=True, env=self.environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr

    def ask(self, route, **request):
        reply = self.client.post(route, json={"stream": False} | request)
        assert reply.is_success, reply.text
        return reply.json()


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    home = tmp_path_factory.mktemp("ollama")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host = f"127.0.0.1:{probe.getsockname()[1]}"
    own = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
    server = Ollama(own | {"PATH": os.environ["PATH"]})
    with (home / "log").open("wb") as log:
        process = subprocess.Popen(["ollama", "serve"], env=server.environment, stderr=log, start_new_session=True)
    try:
        for _ in range(600):
            with suppress(httpx2.TransportError):
                server.client.get("/")
                break
            time.sleep(0.1)
        yield server
    finally:
        os.killpg(process.pid, signal.SIGKILL)  # with its runners
        process.wait()


def exported(base, folder, row, **settings):
    """Returns a run that knows the row by heart, and its export."""
    rows = toys.write_rows(folder / "rows.jsonl", [row])
    settings |= {"finetuning_type": "full", "max_steps": 200, "learning_rate": 1e-2, "save_strategy": "no"}
    run = seetune.train(
        settings, model_name_or_path=str(base), dataset=str(rows), use_cpu=True, output_dir=folder / "run"
    )
    return run.output_dir, seetune.export(run.output_dir, folder / "out", format="gguf", gguf_check_seconds=0)


@pytest.fixture(scope="module")
def text_export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    base = text_toy("smollm2", folder / "base", max_position_embeddings=4096)
    return exported(base, folder, chat("Why?", "So, so, so."), default_system=AWKWARD)


def turns(*texts, system=None):
    messages = [] if system is None else [{"role": "system", "content": system}]
    return messages + [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def trained_prompt(family, messages, tools=None):
    """Returns the tokens of a training row with these messages, up to its answer."""
    record = {"messages": [*messages, {"role": "assistant", "content": "..."}]} | ({"tools": tools} if tools else {})
    finder = PromptFinder(["."], opened("any").config.media, ignore_warning)
    row = to_conversation(record, PROMPT_ORIGIN, DatasetSpec(name="", files=(), media_roots=()), finder, ignore_warning)
    return prompt_before_answer(family.renderer.arrange(row, ignore_warning), family, ignore_warning).input_ids


def parts(picture, *texts):
    url = "data:image/png;base64," + base64.b64encode(picture.read_bytes()).decode()
    return [{"type": "text", "text": t} if t else {"type": "image_url", "image_url": {"url": url}} for t in texts]


def as_ollama_writes(family, ids):
    """It has a tag for each picture, and adds the first token later."""
    text = family.tokenizer.decode(ids[adds_bos(family) :])
    if not family.vision.kinds:
        return text
    markup, numbers = family.vision.measure(Visual("image", (), 56, 56), 1)[1].strip(), count()
    # Ollama's own first token for a picture stands for the absorbed text.
    first, *rest = text.replace(substitutes_of(family).absorbed + markup, markup).split(markup)
    return first + "".join(f"[img-{next(numbers)}]{after}" for after in rest)


def in_openai_form(messages):
    def call(one):
        return one | {"function": one["function"] | {"arguments": json.dumps(one["function"]["arguments"])}}

    return [
        one | {"tool_calls": list(map(call, one["tool_calls"]))} if "tool_calls" in one else one for one in messages
    ]


TEMPLATES = {
    "smollm2": ("smollm2_text", None, {}),
    "awkward system": ("smollm2_text", None, {"default_system": AWKWARD}),
    "no system": ("smollm2_text", None, {"default_system": ""}),
    "llama3": ("llama3_text", None, {}),
    "qwen3": ("qwen3_text", None, {}),
    "qwen3 thinks": ("qwen3_text", None, {"enable_thinking": True}),
    "gemma3": ("gemma3", None, {"default_system": "Be brief."}),
    "smolvlm": ("smolvlm", None, {}),
    "qwen2_vl strips": ("qwen2_vl", "Qwen2-VL-7B-Instruct", {"strip_text": True}),
    "qwen2_5_vl": ("qwen2_5_vl", "Qwen2.5-VL-3B-Instruct", {}),
    "qwen3_vl": ("qwen3_vl", "Qwen3-VL-4B-Instruct", {}),
    "qwen3_5": ("qwen3_5", "Qwen3.5-0.8B", {}),
    "qwen3_5 thinks": ("qwen3_5", "Qwen3.5-0.8B", {"template": "qwen3_5"}),
}


@with_ollama
@pytest.mark.parametrize("case", TEMPLATES)
def test_ollama_writes_the_prompts_of_training(ollama, text_export, tmp_path, request, case):
    """Ollama shows a prompt without answering, so one toy's weights serve for all templates."""
    name, published, settings = TEMPLATES[case]
    base = shutil.copytree(architectures.folder_of(name), tmp_path / "base")
    if published:
        configs = request.getfixturevalue("reference_folder") / "model-configs"
        (base / "chat_template.jinja").write_text(template_in(configs / published))
    family, text = family_and_file(base, **settings)
    shutil.copy(text_export[1].folder / "model.gguf", tmp_path)
    (tmp_path / "Modelfile").write_text(text.replace("FROM ./mmproj.gguf\n", ""))
    ollama.run(f"ollama create toy --file {tmp_path}/Modelfile")

    cases = [turns("Q"), turns(" Q é\n", " A\n", "R", "B", "S", system=" Be {{ kind }}\n"), turns("Q", "A", "R")]
    cases.append(turns("Q", system=""))
    if family.renderer.arranger.thinking.by_default:
        question, answer, last = turns("Q", "A", "R")
        cases.append([question, answer | {"reasoning": "Hm."}, last])
    if family.vision.kinds:
        picture = toys.noise(tmp_path / "a.png", 56, 56)
        shapes = [(None, "Q"), (" Q\n", None), ("Q", None, "\n\nR [1]", None, None, " S")]
        cases += [turns(parts(picture, *shape)) for shape in shapes]
        cases.append(turns(parts(picture, None, "Q"), "A", parts(picture, None, "R"), system="S"))
    requests = [{"messages": messages} for messages in cases]
    if name != "qwen3_5":  # whose calls Ollama cannot read
        results = [{"role": "tool", "content": text} for text in ("1", "2")]
        called = [*turns("Q"), {"role": "assistant", "content": "So:", "tool_calls": CALLS}, *results]
        requests += [{"messages": messages, "tools": TOOLS} for messages in (called, turns("Q", system="S"))]
    for one in requests:
        sent = one | {"messages": in_openai_form(one["messages"])}
        reply = ollama.ask("/v1/chat/completions", model="toy", _debug_render_only=True, **sent)
        assert reply["_debug_info"]["rendered_template"] == as_ollama_writes(family, trained_prompt(family, **one))


@with_ollama
def test_the_printed_command_gives_the_runs_answer(ollama, text_export):
    run, result = text_export
    ollama.run(result.commands["Ollama"])
    reply = ollama.ask("/v1/chat/completions", model="out", messages=turns("Why?"), max_tokens=30)
    family, _ = family_and_file(run.parent / "base", default_system=AWKWARD)
    assert reply["usage"]["prompt_tokens"] == len(trained_prompt(family, turns("Why?")))
    assert reply["choices"][0]["message"]["content"] == seetune.chat(run, "Why?", max_new_tokens=30) == "So, so, so."


@with_ollama
def test_ollama_finds_the_thought_and_the_call_that_a_model_has_learned(ollama, tmp_path):
    base = text_toy("qwen3", tmp_path / "base", max_position_embeddings=4096)
    shutil.copy(architectures.folder_of("qwen3_text") / "chat_template.jinja", base)
    answer = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\n", "tool_calls": CALLS[:1]}
    row = {"messages": [*turns("Q"), answer], "tools": TOOLS[:1]}
    _, result = exported(base, tmp_path, row, enable_thinking=True)
    ollama.run(result.commands["Ollama"])
    request = {"model": "out", "messages": turns("Q"), "tools": TOOLS[:1], "options": {"num_predict": 150}}
    message = ollama.ask("/api/chat", **request)["message"]
    (call,) = message["tool_calls"]
    assert (message["thinking"].strip(), message["content"].strip()) == ("Hm.", "")
    assert (call["function"]["name"], call["function"]["arguments"]) == ("look", {"at": "a, b"})
    plain = ollama.ask("/api/chat", **request, think=False, _debug_render_only=True)
    assert plain["_debug_info"]["rendered_template"].endswith("assistant\n<think>\n\n</think>\n\n")


@with_ollama
@pytest.mark.parametrize(
    ("name", "settings"),
    [("smolvlm", {"image_size": 32}), ("smolvlm2", {}), ("qwen2_vl", {}), ("qwen2_5_vl", {}), ("gemma3", {})],
)
def test_a_picture_gets_its_tokens_and_differs_only_where_the_export_says_so(ollama, tmp_path, name, settings):
    config, processor = seeing.parts_of(name)
    if name == "gemma3":  # Ollama knows only the published order of layers
        config.text_config.update(
            {"num_hidden_layers": 6, "layer_types": [*["sliding_attention"] * 5, "full_attention"]}
        )
    base = toys.save_checkpoint(tmp_path / "base", config, processor)
    files = seeing.converted(base, tmp_path, gguf_type="f32", gguf_check_seconds=0, **settings)
    ollama.run(GgufEngines(files.family, 512).commands(tmp_path / "out")["Ollama"])
    picture, question = Image.new("RGB", (112, 112), (200, 30, 90)), "Why?\n\nSo\n\n 1"
    picture.save(tmp_path / "a.png")
    # Ollama gives no log-probabilities for part of a character, and JSON starts with a whole one.
    one_token = {"max_tokens": 1, "logprobs": True, "top_logprobs": 20, "response_format": {"type": "json_object"}}
    messages = turns(parts(tmp_path / "a.png", None, question))
    reply = ollama.ask("/v1/chat/completions", model="out", messages=messages, **one_token)
    assert reply["usage"]["prompt_tokens"] == len(trained_prompt(files.family, messages))

    inputs = transformers.AutoProcessor.from_pretrained(files.merged).apply_chat_template(
        turns([{"type": "image", "image": picture}, {"type": "text", "text": question}]),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(files.merged, dtype=torch.float32)
    wanted = model(**inputs).logits[0, -1].log_softmax(-1).topk(20).values.tolist()
    got = [one["logprob"] for one in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]
    warned = any("does not see pictures as training did" in note for note in files.outcome.notes)
    assert (got == pytest.approx(wanted, abs=0.01)) != warned
