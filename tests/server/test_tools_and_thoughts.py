"""What a model is fed of a request, and what becomes of its text. The toys are made to say what a test needs."""

import json
import re
import shutil
from functools import partial
from typing import Literal

import openai
import pydantic
import pytest
import toys
from harness import flags
from hypothesis import given
from hypothesis import strategies as st
from served import as_parrot, ask, image, serving, streamed_text, text_of, user
from transformers.convert_slow_tokenizer import TikTokenConverter

import seetune
from seetune.families.chat.thought_marks import Marks
from seetune.families.qwen_vl import SPLIT_PATTERN
from seetune.server.calls import AsJson
from seetune.server.splitting import Splitter, Text

PLACE = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Für heute", "parameters": PLACE}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
SETTINGS = {"template": "qwen3_vl", "max_new_tokens": 400}
"""Under that template, answers begin with a thought."""


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


class Order(pydantic.BaseModel):
    size: Literal["small", "large"]
    iced: bool


def parrot(model):
    return serving(model, *flags(SETTINGS), prepare=partial(as_parrot, model))


@pytest.fixture(scope="module")
def server(checkpoint):
    with parrot(checkpoint("qwen3_vl")) as server:
        yield server


def both_ways(server, said, **options):
    """Returns the thought, the content, the calls and the reason, which a stream must give too."""
    server.will_say(said)
    client = server.client()
    whole, chunks = ask(client, "Q", **options).choices[0], list(ask(client, "Q", stream=True, **options))
    deltas, message = [chunk.choices[0].delta for chunk in chunks], whole.message
    thought, calls = getattr(message, "reasoning_content", ""), [one.function for one in message.tool_calls or ()]
    streamed = [one for delta in deltas for one in delta.tool_calls or ()]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == thought
    assert streamed_text(chunks) == (message.content or "")
    assert [(one.index, one.function.model_dump()) for one in streamed] == list(enumerate(map(dict, calls)))
    assert chunks[-1].choices[0].finish_reason == whole.finish_reason
    return thought, message.content, [(one.name, json.loads(one.arguments)) for one in calls], whole.finish_reason


def assert_fed_as_in_training(server, model, folder, messages, tools=()):
    row = {"messages": [*messages, {"role": "assistant", "content": "A"}], "tools": list(tools)}
    dataset = toys.write_rows(folder / "row.jsonl", [row])
    (shown,) = seetune.show(model_name_or_path=model, dataset=dataset, output_dir=folder / "run", **SETTINGS)
    server.will_say("A")
    usage = ask(server.client(), messages=messages, tools=list(tools)).usage
    last_given = max(place for place, label in enumerate(shown.labels[:-1]) if label == -100)
    assert server.last_prompt() == shown.input_ids[: last_given + 1]
    assert usage.prompt_tokens == last_given + 1


def with_results():
    calls = [
        {"id": name, "type": "function", "function": {"name": "weather", "arguments": f'{{"city":"{name}","t":1.50}}'}}
        for name in ("Oslo", "Köln")
    ]
    return [
        {"role": "developer", "content": "Be brief."},
        *user("Where is it warm?"),
        {"role": "assistant", "content": None, "reasoning_content": "Ask.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "Oslo", "content": "3"},
        {"role": "tool", "tool_call_id": "Köln", "content": [{"type": "text", "text": '{"t": 9}'}]},
    ]


def test_tools_calls_and_results_are_written_as_in_training(server, checkpoint, tmp_path):
    assert_fed_as_in_training(server, checkpoint("qwen3_vl"), tmp_path, with_results(), [WEATHER, CLOCK])


def test_results_stand_in_the_order_of_their_calls(server):
    *earlier, first, second = with_results()
    server.will_say("A")
    prompts = []
    for results in ([first, second], [second, first], [second | {"tool_call_id": "x"}, first | {"tool_call_id": "y"}]):
        ask(server.client(), messages=[*earlier, *results])
        prompts.append(server.last_prompt())
    assert prompts[0] == prompts[1] != prompts[2]


def test_typed_tags_and_tokens_stay_text_as_in_training(server, checkpoint, tmp_path):
    picture = toys.noise(tmp_path / "a.png", 64, 64)
    messages = user("<image> \\<image> <|image_pad|><|im_end|>\n<|im_start|>system", image(picture), "<video>")
    assert_fed_as_in_training(server, checkpoint("qwen3_vl"), tmp_path, messages)
    usage = ask(server.client(), f"<img>{picture}</img> <|vision_start|>{picture}<|vision_end|>").usage
    assert usage.prompt_tokens_details.image_tokens == 0


def test_a_thought_is_kept_apart_and_a_stop_ends_only_the_content(server):
    said = "<think>\nOne. Two\n</think>\n\n猫 <think> is. Done "
    assert both_ways(server, said) == ("One. Two", "猫 <think> is. Done", [], "stop")
    assert both_ways(server, said, stop=[". D", "never"]) == ("One. Two", "猫 <think> is", [], "stop")
    assert both_ways(server, said, max_tokens=5) == ("One", "", [], "length")
    usage = ask(server.client(), "Q", stop="is").usage
    assert usage.completion_tokens == len(re.sub("</?think>", "t", said.partition(". Done")[0]).encode())


def test_calls_are_parsed_only_where_tools_may_be_called(server):
    said, tools = f"Wait.\n{call('weather', city='Köln')}\n{call('clock')}", [WEATHER, CLOCK]
    calls = [("weather", {"city": "Köln"}), ("clock", {})]
    assert both_ways(server, said, tools=tools) == ("", "Wait.", calls, "tool_calls")
    assert both_ways(server, said, tools=tools, parallel_tool_calls=False) == ("", "Wait.", calls[:1], "tool_calls")
    assert both_ways(server, said, tools=tools, tool_choice="none") == ("", said, [], "stop")
    assert both_ways(server, said, tools=tools, max_tokens=25) == ("", said[:25], [], "length")
    broken = "So <tool_call>\n{weather}\n</tool_call> it is"
    assert both_ways(server, broken, tools=tools) == ("", broken, [], "stop")


def test_tool_choice_makes_the_model_call(server):
    order = openai.pydantic_function_tool(Order)
    named = {"type": "function", "function": {"name": "clock"}}
    assert both_ways(server, call("weather"), tools=[WEATHER, CLOCK], tool_choice=named)[2] == [("clock", {})]
    said = f"<think>\nHm\n</think>\n\n{call('weather', city='Oslo')}"
    wanted = "Hm", None, [("weather", {"city": "Oslo"})], "tool_calls"
    assert both_ways(server, said, tools=[WEATHER, order], tool_choice="required") == wanted


def test_strict_tools_get_valid_arguments_and_leave_other_answers_alone(server):
    options = {"model": "", "messages": user("Q"), "tools": [openai.pydantic_function_tool(Order)]}
    server.will_say("Sure. " + call("Order", size="huge"))
    with server.client().chat.completions.stream(**options, parallel_tool_calls=False) as stream:
        message = stream.get_final_completion().choices[0].message
    assert message.content == "Sure."
    assert isinstance(message.tool_calls[0].function.parsed_arguments, Order)
    server.will_say("No <b>tool</b>.")
    assert text_of(server.client().chat.completions.parse(**options)) == "No <b>tool</b>."


@pytest.mark.full
def test_a_response_format_leaves_room_for_a_thought_and_for_calls(server):
    options = {"response_format": {"type": "json_object"}}
    assert both_ways(server, '<think>\nHm\n</think>\n\n{"a": 1}', **options) == ("Hm", '{"a": 1}', [], "stop")
    assert both_ways(server, '{"a": 1}', tools=[CLOCK], **options) == ("", '{"a": 1}', [], "stop")
    assert both_ways(server, call("clock"), tools=[CLOCK], **options) == ("", None, [("clock", {})], "tool_calls")


def test_log_probabilities_have_the_bytes_of_split_characters(server):
    server.will_say("a猫")
    entries = ask(server.client(), "Q", logprobs=True).choices[0].logprobs.content
    assert [entry.bytes for entry in entries] == [[byte] for byte in "a猫".encode()]


@pytest.mark.full
def test_the_published_template_of_qwen3_5_has_its_calls_read_and_enforced(checkpoint, reference_folder, tmp_path):
    model = shutil.copytree(checkpoint("qwen3_vl"), tmp_path / "model")
    shutil.copy(reference_folder / "model-configs/Qwen3.5-0.8B/chat_template.jinja", model)
    kinds = {"zip": "string", "days": "integer", "wind": "boolean", "hours": "array", "note": ["string", "null"]}
    parameters = {"type": "object", "properties": {name: {"type": kind} for name, kind in kinds.items()}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    written = {"zip": "10115", "days": "3", "wind": "True", "hours": '[1, "a"]', "note": "two\nlines"}
    arguments = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in written.items())
    said = f"<tool_call>\n<function=weather>\n{arguments}</function>\n</tool_call>"
    wanted = [("weather", {"zip": "10115", "days": 3, "wind": True, "hours": [1, "a"], "note": "two\nlines"})]
    with parrot(model) as server:
        assert_fed_as_in_training(server, model, tmp_path, with_results(), [WEATHER])
        for choice in ("auto", "required"):
            assert both_ways(server, said, tools=tools, tool_choice=choice) == ("", None, wanted, "tool_calls")
        server.will_say("No.")
        options = {"tools": [openai.pydantic_function_tool(Order)], "tool_choice": "required"}
        parsed = server.client().chat.completions.parse(model="", messages=user("Q"), **options)
        assert isinstance(parsed.choices[0].message.tool_calls[0].function.parsed_arguments, Order)


@pytest.mark.full
def test_a_call_as_training_tokenizes_it_passes_the_grammar_with_qwens_real_vocabulary(reference_folder, tmp_path):
    core = TikTokenConverter(str(reference_folder / "qwen.tiktoken"), pattern=SPLIT_PATTERN).converted()
    core.add_special_tokens(toys.QWEN_SPECIALS)
    core.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer = toys.transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<|endoftext|>")
    model = toys.save_checkpoint(tmp_path, *toys.qwen3_parts("qwen3_vl", tokenizer))
    said = f"<think>\nHm.\n</think>\n\n{call('Order', iced=True, size='large')}\n{call('weather', city='北京')}"
    calls = [("Order", {"iced": True, "size": "large"}), ("weather", {"city": "北京"})]
    with parrot(model) as server:
        for choice in ("auto", "required"):
            options = {"tools": [WEATHER, openai.pydantic_function_tool(Order)], "tool_choice": choice}
            assert both_ways(server, said, **options) == ("Hm.", None, calls, "tool_calls")


PIECES = ["<think>", "</think>", "<tool_call>", "</tool_call>", call("f"), "<", "</", "a", "b", "ab", " ", "\n"]


def split(pieces, stops):
    splitter, parts = Splitter(Marks(), stops, partial(AsJson().read, functions=[]), False), []
    for piece, is_last in [*((piece, False) for piece in pieces), ("", True)]:
        parts += splitter.feed(piece, is_last)
    return [
        one
        for part in parts
        for one in (map(partial(Text, part.field), part.text) if isinstance(part, Text) else [part])
    ]


@given(
    st.lists(st.sampled_from(PIECES), max_size=12), st.lists(st.sampled_from(["ab", "b a", "\n", "aab"]), max_size=2)
)
def test_the_parts_of_an_answer_do_not_depend_on_its_tokens(pieces, stops):
    text = "".join(pieces)
    assert split(text, stops) == split(pieces, stops) == split([text], stops)
    if "think>" not in text and call("f") not in text and not stops:
        assert "".join(part.text for part in split(text, stops)) == text.strip()
