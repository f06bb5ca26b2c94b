"""Whatever a file holds, each row ends as a sample or as a named problem, and input past a limit is refused quickly."""

import json
import struct
import subprocess
import sys
import zlib

import pytest
import toys
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from layouts import FILES, layouts
from toys import chat

from seetune.config.dialects.llamafactory import resolve
from seetune.data.corpus import Corpus
from seetune.data.formats.columns import FIELDS
from seetune.data.sources.limits import MAX_NESTING, MAX_ROW_BYTES
from seetune.families import load_family

KEYS = st.sampled_from(
    [
        *(name for names in FIELDS.values() for name in names),
        *("role", "content", "from", "value", "type", "text", "image_url", "url", "path", "bytes", "tool_calls", "fps"),
        *("function", "name", "arguments", "weight", "bbox", "ref", "image_id", "bbox_type", "chat_template_kwargs"),
        *("max_pixels", "min_pixels", "user", "assistant", "reasoning_content", "reasoning", "train", "human"),
        *("answers", "label", "solution", "image_path", "file_name", "image_1", "A", "B", "source", "base64", "other"),
        *("nframes", "video_start", "video_end", "resized_height", "resized_width", "total_pixels", "max_frames"),
    ]
)
WORDS = st.sampled_from(
    [
        *("user", "assistant", "system", "tool", "function_call", "text", "image", "video", "image_url", "norm1"),
        *("<image>", "<video>", "<bbox>", "<ref-object>", "<img>a.png</img>", "<|im_end|>", "a.png", "a.mp4", "."),
        *("[", "{}", "[1, 2, 3, 4]", "data:", "data:;base64,@", "file://", "\x00", "\ud83d", "", " "),
        *(
            "['a.png' 'a.png']",
            "{'a': {1}}",
            "['",
            "<image 1>",
            "<|vision_start|>a.mp4<|vision_end|>",
            "A. x B. y",
            "1",
        ),
    ]
)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | WORDS | st.text("ab 猫\n\\", max_size=5)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4), max_leaves=8
)
REUSING_FIXTURES = settings(suppress_health_check=list(HealthCheck))


@pytest.fixture
def read(job, tmp_path):
    toys.noise(tmp_path / "a.png", 60, 60)
    toys.clip(tmp_path / "a.mp4", 5)
    base = job(overwrite_cache=True)
    family = load_family(resolve(base)[0], lambda _: None)

    def rows_in(path):
        corpus = Corpus(resolve(base | {"dataset": str(path)})[0], family, lambda _: None, language_trains=True)
        (account,), problems = corpus.accounts, list(corpus.problems())
        unused = set(range(1, account.read + 1)) - {corpus.origin(sample_id).row for sample_id in corpus.kept()}
        assert unused <= {
            problem.row for problem in problems if problem.kind and problem.message.encode(errors="replace")
        }
        assert all(corpus.example(sample_id).sequences[0].learned.any() for sample_id in corpus.kept())
        return account.read

    return rows_in


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


SOUND = [
    *layouts(b"not a picture").values(),
    {"question": "<image 1>?", "image_1": "a.png", "choices": ["x", "y"], "answer": 1, "meta": {"tags": ["x"]}},
    {"problem": "Q", "file_name": "a.png", "A": "x", "B": "y", "answers": [{"answer": "A"}, {"answer": "x"}]},
    {"conversation": [{"system": "S", "human": "Q", "assistant": {"total": 1.5}}], "label": True},
    chat("<video>", "A", videos=["a.mp4"], fps=2, chat_template_kwargs={"max_pixels": 5000}),
    chat(
        "<image>",
        "<ref-object><bbox>",
        images=["a.png"],
        objects={"ref": ["x"], "bbox": [[1, 2, 3, 4]], "image_id": [0]},
    ),
    {
        "tools": [{"name": "f"}],
        "messages": [
            {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}], "weight": 1},
            {"role": "tool", "content": {"a": 1}},
            {"role": "function_call", "content": '{"name": "f"}'},
        ],
    },
]


@pytest.mark.full
@REUSING_FIXTURES
@given(st.data())
def test_rows_with_one_value_replaced(read, tmp_path, data):
    rows = json.loads(json.dumps(SOUND))
    for row in rows:
        holder, key = data.draw(st.sampled_from(list(places(row))))
        holder[data.draw(st.just(key) | KEYS) if isinstance(holder, dict) else key] = data.draw(VALUES)
    (tmp_path / "drawn.jsonl").write_text("\n".join(map(json.dumps, rows + data.draw(st.lists(VALUES, max_size=5)))))
    assert read(tmp_path / "drawn.jsonl") >= len(rows)


@pytest.mark.full
@pytest.mark.parametrize("name", ["array.json", "数据 集.jsonl", "excel.csv", "images.parquet", "stream.arrow"])
@REUSING_FIXTURES
@given(st.floats(0, 1), st.integers(0, 30), st.binary(max_size=4))
def test_files_with_some_bytes_replaced(read, tmp_path, name, where, removed, inserted):
    FILES[name](path := tmp_path / name)
    content = bytearray(path.read_bytes())
    start = int(where * len(content))
    content[start : start + removed] = inserted
    path.write_bytes(content)
    assert read(path) <= 5


def png_header(width, height):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
        + chunk(b"IDAT", b"")
    )


def endless(start, filler):
    """One row of three times the limit."""

    def write(path):
        with path.open("wb") as file:
            file.write(start)
            for _ in range(3 * MAX_ROW_BYTES >> 20):
                file.write(filler * (2**20 // len(filler)))

    return write


PAST_A_LIMIT = {
    "string.json": (endless(b'[{"output": "', b"a"), "above the limit of 64 MB"),
    "values.json": (endless(b"[[", b"[],"), "more than 1,000,000 values"),
    "deep.json": (endless(b"", b"["), f"more than {MAX_NESTING} levels"),
    "line.jsonl": (endless(b'{"output": "', b"a"), "above the limit of 64 MB"),
    "values.jsonl": (lambda path: path.write_bytes(b"[" + b"[]," * 20_000_000 + b"0]"), "more than 1,000,000 values"),
    "deep.jsonl": (lambda path: path.write_text("[" * 65 + "]" * 65), f"more than {MAX_NESTING} levels"),
    "deeper.jsonl": (lambda path: path.write_text("[" * 900_000), f"more than {MAX_NESTING} levels"),
    "cell.csv": (endless(b"instruction,output\nQ,", b"a"), "above the limit of 64 MB"),
    "cells.csv": (endless(b"instruction,output\n", b"ab,"), "above the limit of 64 MB"),
    "text.jsonl": (lambda path: toys.write_rows(path, [chat("Q", "a b" * 20_000_000)]), "4,000,000 characters"),
    "pixels.jsonl": (
        lambda path: toys.write_rows(path, [chat("<image>", "A", images=["bomb.png"])]),
        "178,956,970 pixels",
    ),
    "media.jsonl": (lambda path: toys.write_rows(path, [chat("", "A", images=["a.png"] * 500_000)]), "10,000 media"),
}
# Imports first, then a cap of 1 GB on top of what they took, and a cap on processor time, which load does not affect.
CAPPED_CHECK = """
import json, resource, sys, time, psutil, seetune, seetune.commands.check
settings = json.loads(sys.argv[1])
seetune.check(settings)
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**30,) * 2)
for file in sys.argv[2:]:
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 20, resource.RLIM_INFINITY))
    print(json.dumps([problem.message for problem in seetune.check(settings, dataset=file).problems]), flush=True)
"""


@pytest.mark.long
@pytest.mark.full
def test_input_past_each_limit_is_refused_under_a_memory_cap(job, tmp_path):
    (tmp_path / "bomb.png").write_bytes(png_header(14_000, 14_000))
    toys.noise(tmp_path / "a.png", 30, 30)
    for name, (write, _) in PAST_A_LIMIT.items():
        write(tmp_path / name)
    arguments = [sys.executable, "-c", CAPPED_CHECK, json.dumps(job()), *PAST_A_LIMIT]
    result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    for name in PAST_A_LIMIT:
        (tmp_path / name).unlink()
    assert result.returncode == 0, f"{result.stdout}\n{result.stderr}"
    found = dict(zip(PAST_A_LIMIT, map(json.loads, result.stdout.splitlines()), strict=True))
    assert {name: messages for name, messages in found.items() if PAST_A_LIMIT[name][1] not in messages[0]} == {}
