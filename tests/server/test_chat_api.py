"""OpenAI's own client against a server with a tuned toy, whose answers must be those of `chat`."""

import base64
import json
import math
import os
from typing import Literal
from urllib.parse import quote

import numpy as np
import openai
import pydantic
import pytest
import toys
from architectures import folder_of
from factors import tiers
from harness import flags
from PIL import Image
from served import ask, at, image, serving, streamed_text, text_of, tuned_toy, user, video

import seetune


@pytest.fixture(scope="module")
def run(checkpoint):
    return tuned_toy(checkpoint("qwen2_5_vl"))


@pytest.fixture(scope="module")
def client(run):
    with serving(run) as server:
        yield server.client()


@pytest.fixture(scope="module")
def talk(run):
    return seetune.Chat(run, use_cpu=True)


@pytest.fixture
def picture(tmp_path):
    return toys.noise(tmp_path / "a.png", 300, 200)


def alone(talk, prompt, **media):
    talk.clear()
    return talk.ask(prompt, **media)


def log_probs(completion):
    return [entry.logprob for entry in completion.choices[0].logprobs.content]


def test_the_run_and_its_base_are_listed_and_no_other(client):
    assert [model.id for model in client.models.list()] == ["mine", "base"]
    assert client.models.retrieve("base").id == "base"
    with pytest.raises(openai.NotFoundError, match="'mine' and 'base'"):
        ask(client, "Q", model="gpt-4o")


def test_the_run_also_answers_to_its_path_and_to_no_other(client, run):
    for name in (str(run), f"{run}/", os.path.relpath(run)):
        assert ask(client, "Q", model=name, max_tokens=1).model == "mine"
    with pytest.raises(openai.NotFoundError):
        ask(client, "Q", model="elsewhere/mine")


def test_an_empty_system_message_leaves_the_runs_own_in_place(client):
    def answer(*system):
        return log_probs(ask(client, messages=[*system, *user("Q")], logprobs=True, max_tokens=1))

    empty = [answer({"role": "system", "content": content}) for content in ("", None, [])]
    assert empty == [answer({"role": "system", "content": "Be brief."})] * 3
    assert empty[0] != answer({"role": "system", "content": "Be long."})


def test_base64_is_read_as_people_write_it_or_its_fault_is_named(client, picture):
    def answer(encoded, start="data:image/png;base64,"):
        return log_probs(ask(client, at(start + encoded), logprobs=True, max_tokens=1))

    content = picture.read_bytes()
    plain = base64.b64encode(content).decode()
    others = base64.encodebytes(content).decode(), base64.urlsafe_b64encode(content).decode().rstrip("=")
    assert [*map(answer, others), answer(plain, "data:image/jpeg; base64, ")] == [answer(plain)] * 3
    for encoded, sign in ((str(plain.encode()), "'"), (quote(plain), "%")):
        with pytest.raises(openai.BadRequestError, match=f"holds .{sign}., which is not base64"):
            answer(encoded)


def test_text_pictures_and_video_get_the_answers_of_chat(client, talk, picture, tmp_path):
    clip = toys.clip(tmp_path / "a.mp4", 25)
    wanted = [
        alone(talk, "Q"),
        alone(talk, "Q", image=picture),
        alone(talk, "A<video>B<image>", video=clip, image=picture),
    ]
    asked = [("Q",), (image(picture), "Q"), ("A", video(clip), "B", image(picture))]
    assert [text_of(ask(client, *parts, model="mine")) for parts in asked] == wanted
    assert len(set(wanted)) == 3


def test_a_conversation_goes_on_as_in_chat(client, talk, picture):
    first = client.chat.completions.create(model="mine", messages=user(image(picture), "Q")).choices[0].message
    assert first.content == alone(talk, "Q", image=picture)
    assert text_of(ask(client, messages=[*user(image(picture), "Q"), first, *user("Why?")])) == talk.ask("Why?")


def test_the_base_has_its_own_answers_between_those_of_the_adapter(client, checkpoint, picture):
    settings = {"default_system": "Be brief.", "image_max_pixels": 112 * 112, "max_new_tokens": 12, "use_cpu": True}
    wanted = seetune.chat(checkpoint("qwen2_5_vl"), "Q", image=picture, **settings)
    tuned, base, again = (text_of(ask(client, image(picture), "Q", model=name)) for name in ("mine", "base", "mine"))
    assert base == wanted != tuned == again


def test_pictures_are_turned_upright_and_put_on_white(client, picture, tmp_path):
    pixels = np.array(Image.open(picture).convert("RGBA"))
    pixels[:100, :, 3] = 0
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels).rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    pixels[:100] = 255
    Image.fromarray(pixels[..., :3]).save(tmp_path / "plain.webp", lossless=True)
    turned, plain, other = (
        log_probs(ask(client, image(file), "Q", logprobs=True))
        for file in (tmp_path / "turned.png", tmp_path / "plain.webp", picture)
    )
    assert turned == plain != other


def test_a_stream_has_the_role_first_the_usage_last_and_the_same_answer(client, picture):
    whole = ask(client, image(picture), "Q", logprobs=True)
    chunks = list(ask(client, image(picture), "Q", logprobs=True, stream=True, stream_options={"include_usage": True}))
    assert chunks[0].choices[0].delta.role == "assistant"
    assert streamed_text(chunks) == text_of(whole)
    assert [chunk.choices[0].finish_reason for chunk in chunks[:-1]] == [None] * (len(chunks) - 2) + ["length"]
    assert (chunks[-1].choices, chunks[-1].usage) == ([], whole.usage)
    assert whole.usage.prompt_tokens - ask(client, "Q").usage.prompt_tokens == 12 + 2
    assert whole.usage.prompt_tokens_details.image_tokens == 12
    with client.chat.completions.stream(model="mine", messages=user(image(picture), "Q"), logprobs=True) as stream:
        final = stream.until_done().current_completion_snapshot
    assert (text_of(final), log_probs(final)) == (text_of(whole), log_probs(whole))


@pytest.mark.parametrize("key", ["max_tokens", "max_completion_tokens"])
def test_both_keys_limit_the_answer(client, key):
    completion = ask(client, "Q", **{key: 3})
    assert (completion.usage.completion_tokens, completion.choices[0].finish_reason) == (3, "length")


def test_log_probabilities_spell_the_answer_and_rank_the_alternatives(client):
    completion = ask(client, "Q", logprobs=True, top_logprobs=20, temperature=2, seed=1, max_tokens=200)
    entries = completion.choices[0].logprobs.content
    assert any(entry.logprob < entry.top_logprobs[0].logprob for entry in entries)
    for entry in entries:
        ranked = [other.logprob for other in entry.top_logprobs]
        assert len(ranked) == 20
        assert ranked == sorted(ranked, reverse=True)
        assert entry.logprob <= ranked[0]
        assert sum(map(math.exp, ranked)) <= 1
    greedy = ask(client, "Q", logprobs=True, top_logprobs=1).choices[0]
    assert all(entry.bytes == entry.top_logprobs[0].bytes for entry in greedy.logprobs.content)
    spelled = b"".join(bytes(entry.bytes) for entry in greedy.logprobs.content)
    assert spelled.decode(errors="replace").strip() == greedy.message.content


def test_a_seed_repeats_a_sample_and_a_temperature_alone_cuts_off_no_tokens(client, run):
    def sampled(**options):
        return text_of(ask(client, "Q", temperature=1.5, **options))

    assert sampled(seed=7) == sampled(seed=7) != sampled(seed=-7)
    assert sampled() != sampled()
    assert sampled(seed=7) == seetune.chat(run, "Q", temperature=1.5, top_p=1, top_k=0, seed=7, use_cpu=True)
    assert sampled(top_p=0) == text_of(ask(client, "Q", temperature=0)) == text_of(ask(client, "Q", seed=3))


class Verdict(pydantic.BaseModel):
    colour: Literal["red", "blue"]
    sure: bool


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # from the client, as it sends a parsed message back
def test_answers_follow_a_response_format(client):
    parsed = client.chat.completions.parse(model="mine", messages=user("Q"), response_format=Verdict, max_tokens=900)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    assert text_of(ask(client, "Q", response_format={"type": "json_object"}, max_tokens=60)).startswith("{")
    assert text_of(ask(client, "Q", response_format={"type": "text"})) == text_of(ask(client, "Q"))
    assert ask(client, messages=[*user("Q"), parsed.choices[0].message, *user("Sure?")]).choices


def test_values_that_ask_for_nothing_are_accepted(client):
    neutral = {"n": 1, "frequency_penalty": 0.0, "presence_penalty": 0, "logit_bias": {}, "user": "u", "store": False}
    neutral |= {"stop": None, "seed": None, "tools": [], "stream": False, "extra_body": {"audio": None}}
    assert text_of(ask(client, "Q", **neutral)) == text_of(ask(client, "Q"))


def schema(content):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": content}}}


@pytest.mark.parametrize(
    ("given", "param"),
    [
        ({"n": 2}, "n"),
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"top_k": 5}, "top_k"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"temperature": 3}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 10**9}, "max_tokens"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"stop": ["a"] * 17}, "stop"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools[0].type"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        (schema({"type": "colour"}), "response_format"),
        (schema({"$ref": "file:///nowhere/schema.json"}), "response_format"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "Q"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": "Q", "images": ["a.png"]}]}, "messages[0].images"),
        ({"messages": [*user("Q"), {"role": "assistant", "content": "A"}]}, "messages[1].role"),
        ({"messages": [*user("Q"), {"role": "system", "content": "S"}, *user("Q")]}, "messages[1].role"),
        ({"messages": user({"type": "input_audio", "input_audio": {}})}, "messages[0].content[0].type"),
        ({"messages": user("Q", image(b"\x89PNG and no more"))}, "messages[0].content[1]"),
        ({"messages": user(video(b"no video"))}, "messages[0].content[0]"),
        ({"messages": user(at("data:image/png;base64,é"))}, "messages[0].content[0]"),
    ],
)
def test_all_else_is_refused_by_name(client, given, param):
    with pytest.raises(openai.BadRequestError) as refused:
        ask(client, "Q", extra_body=given)
    assert (refused.value.param, refused.value.type) == (param, "invalid_request_error")
    assert refused.value.body["message"].startswith(f"{param}: ")
    assert "/proc/" not in json.dumps(refused.value.body)


def test_a_refusal_says_what_takes_the_place_of_another_servers_parameter(client):
    with pytest.raises(openai.BadRequestError, match="as a part of the type image_url"):
        ask(client, "Q", extra_body={"messages": [{"role": "user", "content": "Q", "images": ["a.png"]}]})


TELLING = {"temperature": 1, "top_p": 1, "top_k": 0, "seed": 1, "max_new_tokens": 16, "use_cpu": True}
"""A toy's greedy answer may repeat one broken byte. A sample depends on all of its scores."""
OTHERS = ("qwen_vl", "qwen3_5", "gemma3", "smolvlm2", "kimi_vl", "paligemma", "phi3_text", "qwen3_text")


@pytest.mark.parametrize("name", tiers(quick=["llama32_vision"], full=OTHERS))
def test_other_families_answer_as_in_chat_on_the_engine_or_without_it(name, picture):
    pictures = [] if name.endswith("text") else [picture]
    wanted = seetune.chat(folder_of(name), "Q", image=pictures, **TELLING)
    assert len(set(wanted)) > 2
    with serving(folder_of(name), *flags(TELLING)) as server:
        parts = server.client(), *map(image, pictures), "Q"
        assert text_of(ask(*parts)) == streamed_text(ask(*parts, stream=True, seed=TELLING["seed"])) == wanted
        first = ask(*parts, logprobs=True, top_logprobs=2, temperature=0).choices[0].logprobs.content[0]
        assert first.logprob >= first.top_logprobs[1].logprob
        assert text_of(ask(*parts, max_tokens=200, **schema({"type": "boolean"}))) in ("true", "false")


@pytest.mark.full
@pytest.mark.parametrize("keys", [{"num_beams": 2}, {"temperature": 1.2}, {"json_schema": '{"enum": [1, 22]}'}])
def test_a_run_keeps_its_own_decoding(run, keys):
    with serving(run, *flags(keys)) as server:
        assert text_of(ask(server.client(), "Q")) == seetune.chat(run, "Q", use_cpu=True, **keys)


@pytest.mark.full
def test_a_box_in_a_question_is_converted_as_in_chat(run, client, picture):
    question = "What is at [100, 50, 280, 190]?"
    with serving(run, "box_frame=pixels") as server:
        converted = ask(server.client(), image(picture), question)
    assert text_of(converted) == seetune.chat(run, question, image=picture, box_frame="pixels", use_cpu=True)
    assert converted.usage.prompt_tokens < ask(client, image(picture), question).usage.prompt_tokens


@pytest.mark.full
def test_an_export_is_served_alone_and_a_base_beside_an_adapter_that_cannot_be_switched_off(job, tmp_path):
    settings = job(additional_target="norm", learning_rate=0.05, max_steps=3, max_new_tokens=8)
    trained = seetune.train(settings).output_dir
    wanted = [seetune.chat(one, "Q", **TELLING) for one in (trained, settings["model_name_or_path"])]
    with serving(trained, *flags(TELLING)) as server:
        assert [text_of(ask(server.client(), "Q", model=name, seed=1)) for name in ("run", "base")] == wanted
    assert wanted[0] != wanted[1]
    with serving(seetune.export(trained, tmp_path / "merged").folder, *flags(TELLING)) as server:
        assert [model.id for model in server.client().models.list()] == ["merged"]
        assert text_of(ask(server.client(), "Q")) == wanted[0]


@pytest.mark.full
def test_the_real_smolvlm_answers_as_in_chat(real_smolvlm, tmp_path):
    picture = Image.new("RGB", (320, 240), "white")
    picture.paste("red", (80, 60, 240, 180))
    picture.save(tmp_path / "red.jpg")
    settings = {"model_name_or_path": real_smolvlm, "image_size": 256, "max_new_tokens": 8}
    question = "What colour is the shape?"
    wanted = seetune.chat(settings, question, image=tmp_path / "red.jpg", use_cpu=True)
    assert "red" in wanted.lower()
    with serving(*flags(settings)) as server:
        parts = server.client(), image(tmp_path / "red.jpg"), question
        completion = ask(*parts, model=real_smolvlm, logprobs=True)
        assert text_of(completion) == streamed_text(ask(*parts, stream=True)) == wanted
        assert "".join(entry.token for entry in completion.choices[0].logprobs.content).strip() == wanted
        colour = schema(
            {
                "type": "object",
                "properties": {"colour": {"enum": ["red", "blue"]}},
                "required": ["colour"],
                "additionalProperties": False,
            }
        )
        assert json.loads(text_of(ask(*parts, max_tokens=40, **colour))).keys() == {"colour"}
