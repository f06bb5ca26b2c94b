"""An export's commands have the flags that make each engine answer as training did, and are safe in a shell."""

import json
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import architectures
import httpx2
import pytest
import toys
import transformers
from gguf_seeing_toys import make_checkpoint
from gguf_toys import text_toy
from harness import ALL_FULL, command, json_of
from serving import opened, side_files, template_in
from toys import chat

import seetune
from seetune.commands.export.engines import GgufEngines, StockEngines, context_for, pixel_flags
from seetune.commands.export.gguf.llama_server import LlamaServer, find_llama_server
from seetune.core.events import ignore
from seetune.families import load_family

AWKWARD = '-it\'s a "points" $(touch x); `id` ```=模型'


def family_of(name, **settings):
    return load_family(opened(architectures.folder_of(name), **settings).config, ignore)


def stock(name, dtype="bfloat16", **settings):
    model_type = json_of(architectures.folder_of(name), "config.json")["model_type"]
    return StockEngines(family_of(name, **settings), model_type, dtype, has_gguf=False)


def words_of(engines, folder="out"):
    return {engine: shlex.split(line) for engine, line in engines.commands(Path(folder)).items()}


def value(words, flag):
    return words[words.index(flag) + 1] if flag in words else None


def test_pixel_limits_as_each_engine_takes_them():
    flags = pixel_flags(family_of("qwen2_5_vl", image_min_pixels=5000, image_max_pixels=100_000))
    limits = {"min_pixels": 5000, "max_pixels": 100_000}
    assert json.loads(value(flags["vLLM"], "--mm-processor-kwargs")) == {"images_kwargs": limits}
    assert json.loads(value(flags["SGLang"], "--mm-process-config")) == {"image": limits}
    assert flags["llama.cpp"] == ["--image-min-tokens", "7", "--image-max-tokens", "127"]  # of 28 x 28 pixels each
    assert pixel_flags(family_of("smolvlm")) == {}


def test_both_engines_get_the_type_the_host_and_the_video_settings():
    words = words_of(stock("qwen2_5_vl", "float32", video_fps=0.5, video_maxlen=9))
    assert list(words) == ["seetune", "vLLM", "SGLang"]
    frames = {"fps": 0.5, "min_frames": 2, "max_frames": 10}
    assert json.loads(value(words["vLLM"], "--media-io-kwargs")) == {"video": frames}
    assert json.loads(value(words["SGLang"], "--mm-process-config"))["video"].items() > frames.items()
    assert value(words["SGLang"], "--chat-template") == "out/chat_template.jinja"
    assert value(words["SGLang"], "--attention-backend") == "triton"
    for engine in ("vLLM", "SGLang"):
        assert [value(words[engine], flag) for flag in ("--dtype", "--host")] == ["float32", "127.0.0.1"]
        assert not {"--trust-remote-code", "--reasoning-parser"} & set(words[engine])


@pytest.mark.parametrize(
    ("name", "engines", "flag", "note"),
    [
        ("smolvlm", ["vLLM"], None, "no command for this kind of model in SGLang."),
        ("qwen_vl", [], None, "only up to version 0.23.0"),
        ("kimi_vl", ["vLLM", "SGLang"], "--trust-remote-code", None),
        ("gemma3", ["vLLM", "SGLang"], "--enable-multimodal", None),
        ("got_ocr2", [], None, "in vLLM or SGLang."),
    ],
)
def test_only_an_engine_that_runs_the_model_has_a_command(name, engines, flag, note):
    found = stock(name)
    words = words_of(found)
    assert list(words) == ["seetune", *engines]
    assert not flag or flag in words["SGLang"]
    assert note in found.notes()[0] if note else found.notes() == []


def test_linear_attention_is_not_asked_for_in_float32():
    engines = stock("qwen3_5", "float32")
    assert value(words_of(engines)["vLLM"], "--dtype") == "bfloat16"
    assert "ask for bfloat16" in engines.notes()[0]


@pytest.mark.parametrize(("thinks", "parser", "switch"), [(True, "qwen3", "on"), (None, None, "off")])
def test_thinking_is_on_only_for_a_model_that_learned_it(thinks, parser, switch):
    engines = stock("qwen3_5", enable_thinking=thinks)
    assert {value(words, "--reasoning-parser") for words in list(words_of(engines).values())[1:]} == {parser}
    assert value(words_of(GgufEngines(engines.family, 512))["llama.cpp"], "--reasoning") == switch


@pytest.mark.parametrize(
    ("name", "published", "parsers"),
    [
        ("qwen2_5_vl", "Qwen2.5-VL-3B-Instruct", [None, None]),  # its template leaves a request's tools out
        ("qwen3_vl", "Qwen3-VL-4B-Instruct", ["hermes", "qwen"]),
        ("qwen3_5", "Qwen3.5-0.8B", ["qwen3_coder", "qwen3_coder"]),
    ],
)
def test_the_tool_parser_fits_the_published_template(reference_folder, tmp_path, name, published, parsers):
    base = shutil.copytree(architectures.folder_of(name), tmp_path / "base")
    (base / "chat_template.jinja").write_text(template_in(reference_folder / "model-configs" / published))
    words = words_of(StockEngines(load_family(opened(base).config, ignore), name, "bfloat16", has_gguf=True))
    assert [value(words[engine], "--tool-call-parser") for engine in ("vLLM", "SGLang")] == parsers
    assert ("--enable-auto-tool-choice" in words["vLLM"]) == any(parsers)


def test_a_system_prompt_survives_the_way_that_sglang_reads_a_template_file(tmp_path):
    system = "Write \\n for a new line.\nC:\\\\new"
    side_files(architectures.folder_of("qwen2_vl"), tmp_path, default_system=system)
    as_read = (tmp_path / "chat_template.jinja").read_text().strip("\n").replace("\\n", "\n")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    question = [{"role": "user", "content": "Q"}]
    assert system in tokenizer.apply_chat_template(question, chat_template=as_read, tokenize=False)


@pytest.mark.parametrize(
    ("longest", "limit", "wanted"), [(100, 10**6, 16384), (30_000, 10**6, 31_024), (30_000, 8192, 8192)]
)
def test_the_context_holds_the_longest_row_and_an_answer(longest, limit, wanted):
    assert context_for(opened("any", {"traits": {"longest_row": longest}}), limit) == wanted


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    rows = toys.write_rows(folder / "rows.jsonl", [chat("Q", "A")])
    base = text_toy("smollm2", folder / "base")
    settings = {"model_name_or_path": str(base), "dataset": str(rows), "max_steps": 1, "use_cpu": True}
    return seetune.train(settings, output_dir=folder / "run").output_dir


def as_a_shell_reads(line, folder):
    """Returns the words that the program would get."""
    shown = subprocess.run(["sh", "-c", f"printf '%s\\0' {line}"], cwd=folder, capture_output=True, check=True)
    return shown.stdout.decode().split("\0")[:-1]


@pytest.mark.parametrize(
    ("format", "programs", "others"),
    [
        ("safetensors", ["seetune", "vllm", "sglang"], "For llama.cpp and Ollama, export it as GGUF (`--format"),
        pytest.param("gguf", ["llama-server", "ollama"], "vLLM and SGLang, export it as", marks=pytest.mark.full),
    ],
)
def test_an_export_prints_its_commands_and_has_them_in_its_card(run, tmp_path, format, programs, others):
    result = command("export", str(run), f"--to={AWKWARD}", "--format", format, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    lines = [line.strip() for line in result.stdout.splitlines() if line.startswith("  ")]
    card = (tmp_path / AWKWARD / "README.md").read_text()
    assert [line.split()[0] for line in lines] == programs
    for line in lines:
        paths = [word for word in as_a_shell_reads(line, tmp_path) if "touch x" in word]
        assert paths
        assert all((tmp_path / path).exists() and not path.startswith("-") for path in paths)
        assert f"````sh\n{line}\n````" in card
    assert [path.name for path in tmp_path.iterdir()] == [AWKWARD]
    assert others in card
    assert others in " ".join(result.stderr.split())
    assert str(tmp_path) not in card


@pytest.mark.full
@pytest.mark.skipif(not find_llama_server(), reason="llama-server is not installed")
def test_the_cards_call_gets_the_learned_answer_from_the_cards_command(tmp_path):
    base, picture = make_checkpoint("qwen2_vl", tmp_path / "base"), toys.noise(tmp_path / "picture.jpg", 112, 56)
    rows = toys.write_rows(tmp_path / "rows.jsonl", [chat("<image>What?", "Noise.", images=[str(picture)])] * 2)
    settings = ALL_FULL | {"max_steps": 100, "learning_rate": 1e-2, "save_strategy": "no", "use_cpu": True}
    run = seetune.train(settings, model_name_or_path=str(base), dataset=str(rows), output_dir=tmp_path / "run")
    out = seetune.export(run.output_dir, tmp_path / "my model", format="gguf", gguf_check_seconds=0).folder
    call, line, _ = re.findall(r"```(?:python|sh)\n(.*?)\n```", (out / "README.md").read_text(), re.DOTALL)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log = tmp_path / "log"
    with log.open("wb") as file, httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
        words = [*shlex.split(line), "--port", str(port), "--threads", "1", "--no-warmup"]
        process = subprocess.Popen(words, cwd=tmp_path, stdout=file, stderr=file)
        try:
            LlamaServer(process, client, log, 120).wait_until_ready()
            code = call.replace(":8080/", f":{port}/")
            answer = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
        finally:
            process.kill()
            process.wait()
    assert answer == "Noise.\n"
