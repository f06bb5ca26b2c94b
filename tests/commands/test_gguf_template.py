"""With the template in model.gguf, llama-server's own Jinja and tokenizer write the tokens of training."""

import base64
import json
import re

import pytest
import toys
import transformers
from factors import tiers
from gguf import GGUFReader
from gguf_seeing_toys import converted, make_checkpoint
from gguf_toys import needs_server
from serving import template_in

from seetune.commands.export.engines import LLAMA_CPP, pixel_flags
from seetune.commands.export.gguf.overview import substitutes_of
from seetune.config.datasets import DatasetSpec
from seetune.config.schema import MediaSettings
from seetune.data.conversations import to_conversation
from seetune.data.media.finder import PromptFinder
from seetune.inference.generation import PROMPT_ORIGIN, ignore_warning, prompt_before_answer

AWKWARD = 'Say "{{ 7 }}" -%}\n #} \\n \x01猫🐈.'
PICTURE = object()
EMPTY_SYSTEM = {"role": "system", "content": ""}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "Adds 猫.", "parameters": {"type": "object", "properties": {}}},
    }
    for name in ("add", "sum")
]
CALLS = [
    {"type": "function", "function": {"name": "add", "arguments": json.dumps({"a": number, "b": "猫"})}}
    for number in (1, 2)
]


def turn(role, *parts, **fields):
    return {"role": role, "content": list(parts), **fields}


CONVERSATIONS = {
    "a question": [turn("user", AWKWARD)],
    "two texts": [turn("user", "One.", "Two.")],
    "blank lines": [turn("user", "A\n\nB\n\n\nC \n\nD\n\n E\n\n1.\n\n")],
    "a system prompt": [turn("system", " Be brief.\n"), turn("user", " Hi. ")],
    "an empty system prompt": [EMPTY_SYSTEM, turn("user", "Hi.")],
    "tools and an empty system prompt": [EMPTY_SYSTEM, turn("user", "Add.")],
    "thoughts": [turn("user", "A"), turn("assistant", "<think>\nHm.\n</think>\n\nB "), turn("user", "C")],
    "a picture": [turn("user", PICTURE, " What?\n")],
    "a picture alone": [turn("system", "S"), turn("user", PICTURE)],
    "a later picture": [turn("user", PICTURE, "A"), turn("assistant", "B"), turn("user", PICTURE, "<__media_ C")],
    "pictures among text": [turn("user", "This ", PICTURE, PICTURE, " and\n", PICTURE)],
    "tools": [turn("user", "Add.")],
    "tools and calls": [
        *(turn("system", "S"), turn("user", "Add."), turn("assistant", "Wait.", tool_calls=CALLS)),
        *(turn("tool", "1"), turn("tool", "2")),
    ],
}
CASES = {
    "Qwen2.5-VL": ("qwen2_5_vl", "Qwen2.5-VL-3B-Instruct", {}),
    "Qwen2-VL without a system prompt": ("qwen2_vl", "Qwen2-VL-7B-Instruct", {"default_system": ""}),
    "Qwen3-VL": ("qwen3_vl", "Qwen3-VL-4B-Instruct", {"default_system": AWKWARD, "strip_text": True}),
    "Qwen3.5": ("qwen3_5", "Qwen3.5-0.8B", {}),
    "Qwen3.5 that thinks": ("qwen3_5", "Qwen3.5-0.8B", {"enable_thinking": True, "preserve_thinking": True}),
    "Qwen3.5 that does not": ("qwen3_5", "Qwen3.5-0.8B", {"enable_thinking": False, "default_system": "S"}),
    "a toy's own": ("qwen2_vl", None, {"default_system": AWKWARD, "strip_text": True}),
    "SmolVLM with tiles": ("smolvlm", None, {"default_system": "S"}),
    "SmolVLM with one tile": ("smolvlm", None, {"image_size": 32}),
    "Gemma 3": ("gemma3", None, {"default_system": "S"}),
}


def as_request(messages, url):
    def part(item):
        return {"type": "image_url", "image_url": {"url": url}} if item is PICTURE else {"type": "text", "text": item}

    return [message | {"content": [part(item) for item in message["content"]] or ""} for message in messages]


def trained_ids(family, messages, tools):
    record = json.loads(json.dumps({"messages": [*messages, {"role": "assistant", "content": "A"}], **tools}))
    finder = PromptFinder(["."], MediaSettings(), ignore_warning)
    row = to_conversation(record, PROMPT_ORIGIN, DatasetSpec(name="", files=(), media_roots=()), finder, ignore_warning)
    return prompt_before_answer(family.renderer.arrange(row, ignore_warning), family, ignore_warning).input_ids.tolist()


def with_template(folder, published):
    (folder / "chat_template.jinja").write_text(template_in(published))


@needs_server
@pytest.mark.parametrize("case", tiers(["a toy's own", "SmolVLM with one tile", "Qwen3.5 that does not"], CASES))
def test_llama_server_writes_the_prompts_of_training(case, tmp_path, request):
    name, published, settings = CASES[case]
    base = make_checkpoint(name, tmp_path / "base")
    if published:
        with_template(base, request.getfixturevalue("reference_folder") / "model-configs" / published)
    files = converted(base, tmp_path, gguf_check_seconds=0, **settings)
    family, substitutes = files.family, substitutes_of(files.family)
    url = f"data:image/png;base64,{base64.b64encode(toys.noise(tmp_path / 'a.png', 90, 60).read_bytes()).decode()}"
    markup = family.tokenizer.decode(trained_ids(family, as_request([turn("user", "[", PICTURE, "]")], url), {}))
    markup = markup.rpartition("[")[2].partition("]")[0].strip()
    with files.served(*pixel_flags(family).get(LLAMA_CPP, [])) as server:
        for title, conversation in CONVERSATIONS.items():
            messages, tools = as_request(conversation, url), {"tools": TOOLS} if "tools" in title else {}
            wanted = trained_ids(family, messages, tools)
            if "picture" not in title:
                written = [substitutes.read_as.get(token, token) for token in server.prompt_ids(messages, **tools)]
                assert family.tokenizer.decode(written) == family.tokenizer.decode(wanted), title
                assert written == wanted, title
                continue
            # Without tiles, SmolVLM has one token more for each picture that does not begin its message.
            more = 3 if substitutes.absorbed and title == "pictures among text" else 0
            assert server.first_token(messages).prompt_tokens == len(wanted) + more, title
            text = server.ask("/apply-template", {"messages": messages})["prompt"]
            text = (substitutes.absorbed * (not more) + markup).join(re.split(r"<__media_\w+__>", text))
            assert text == family.tokenizer.decode(wanted), title


def test_the_template_also_runs_in_pythons_jinja(tmp_path):
    files = converted(make_checkpoint("qwen2_vl", tmp_path / "base"), tmp_path, gguf_check_seconds=0, strip_text=True)
    template = GGUFReader(files.model).fields["tokenizer.chat_template"].contents()
    tokenizer = transformers.AutoTokenizer.from_pretrained(files.merged)
    for title in ("a system prompt", "thoughts", "tools"):
        messages, tools = as_request(CONVERSATIONS[title], ""), {"tools": TOOLS} if "tools" in title else {}
        options = {"chat_template": template, "add_generation_prompt": True, "tokenize": False} | tools
        wanted = tokenizer.decode(trained_ids(files.family, messages, tools))
        assert tokenizer.apply_chat_template(messages, **options) == wanted
