"""`eval --endpoint` against scripted servers: what is sent, how replies are read, and what is said of faults."""

import base64
import gzip
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import av
import numpy as np
import pytest
import toys
import transformers
from endpoints import ROWS, StandIn, colour_in, colour_run, completion, files_in, pictures_in, stock_tokens, swatch
from harness import command, json_of
from PIL import Image
from ranks import free_port
from toys import chat

import seetune

TOOL = {"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": {"type": "object"}}}
LLAMA_CPP = [{"id": "model.gguf", "owned_by": "llamacpp"}]


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


@pytest.fixture(scope="module")
def trained(checkpoint):
    return colour_run(checkpoint("qwen2_vl"))


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.fixture(scope="module")
def count(trained):
    processor, lock = transformers.AutoProcessor.from_pretrained(trained), threading.Lock()

    def tokens(request, **options):
        with lock:
            return stock_tokens(processor, request, **options)

    return tokens


def evaluated(run, server, **options):
    with server:
        return seetune.eval(run, endpoint=server.url, loss=False, **options)


def test_a_faithful_server_has_lost_nothing_and_gets_the_files_themselves(run, count):
    server = StandIn(lambda request: completion(colour_in(request), count(request)))
    result = evaluated(run, server)
    endpoint = result.endpoint
    assert result.served == result.tuned
    assert result.served["class_accuracy"] == 1
    assert (endpoint.equal_answers, endpoint.equal_prompts, endpoint.lost) == (1, 1, False)
    assert (endpoint.causes, endpoint.notes, endpoint.failed, result.warnings, result.base) == ({}, [], [], [], {})
    assert endpoint.difference_intervals["class_accuracy"] == (0, 0)
    assert [answer.row for answer in result.served_answers] == [answer.row for answer in result.answers]
    sent = sorted(file for request in server.requests for file in files_in(request))
    assert sent == sorted(("image/png", Path(answer.media[0]).read_bytes()) for answer in result.answers)
    request = server.requests[0]
    assert request | {"messages": []} == {"model": "toy", "messages": [], "max_tokens": 2, "temperature": 0}
    assert [message["role"] for message in request["messages"]] == ["user"]  # the default system prompt is the server's
    assert server.authorizations == {None}


@pytest.mark.full
def test_a_loss_is_printed_stored_and_reported_beside_the_runs_own_scores(run):
    seetune.eval(run, rows=8)
    before = json_of(run, "evaluation.json")
    with StandIn(lambda request: completion("<b>" if colour_in(request) != "r" else "r")) as server:
        printed = command("eval", run, "--endpoint", f"{server.url}/").stdout
        shown = json.loads(command("eval", run, "--endpoint", server.url, "--rows", 4, "--json").stdout)
    assert "Serving has lost quality. Accuracy is 33.3% from the server and 100.0% from the run" in printed
    assert "-66.7% (" in printed
    assert "The server reports no usage for 9 rows" in printed
    assert shown["rows"] == 4
    assert shown["served"]["class_accuracy"] == shown["endpoint"]["equal_answers"] < 1
    assert (shown["endpoint"]["lost"], shown["endpoint"]["equal_prompts"]) == (None, None)  # too few rows to be sure
    after = json_of(run, "evaluation.json")
    (served,) = after.pop("served")
    assert (after, served["metrics"]["served"]) == (before, shown["served"])
    seetune.eval(run, base=False)
    assert json_of(run, "evaluation.json")["served"] == [served]
    page = (run / "report.html").read_text()
    assert "Serving may have lost quality" in page
    assert "<td>&lt;b&gt;" in page
    assert str(run.parent) not in page


def test_the_rows_that_val_size_held_out_of_several_files_are_the_ones_sent(job, tmp_path):
    """The pairs of a preference run, with a bad row before them that must not shift the others."""
    pairs = [{"prompt": f"Q{n}", "chosen": f"A{n}", "rejected": "B"} for n in range(12)]
    files = [toys.write_rows(tmp_path / f"{n}.jsonl", [{"prompt": "?"}, *pairs[n::2]]) for n in range(2)]
    settings = {"stage": "dpo", "val_size": 6, "max_steps": 1, "max_new_tokens": 1, "on_bad_row": "skip"}
    run = seetune.train(job(dataset=list(map(str, files)), **settings)).output_dir
    server = StandIn(lambda request: completion(request["messages"][-1]["content"].replace("Q", "A")))
    result = evaluated(run, server)
    assert len({answer.file for answer in result.answers}) == 2
    assert [answer.predict for answer in result.served_answers] == [answer.label for answer in result.answers]
    assert result.served["exact_match"] == 1 > result.tuned["exact_match"]
    assert (result.endpoint.lost, result.endpoint.differences["exact_match"]) == (None, 1)


def limits(fewest, most):
    return {"size": {"shortest_edge": fewest, "longest_edge": most}}


def no_template(request):
    return sum(len(message["content"]) for message in request["messages"]) + 4 * len(files_in(request))


@pytest.mark.parametrize(
    ("cause", "options", "words"),
    [
        ("upper_pixel_limit_too_high", limits(3136, 10**6), "--image-max-tokens 16`"),
        ("upper_pixel_limit_too_low", limits(3136, 3136), "--image-max-tokens 16`"),
        ("lower_pixel_limit_too_high", limits(6000, 12544), "--image-min-tokens 4 "),
        ("system_prompt", {"template": toys.QWEN3_TEMPLATE}, "--jinja"),
        ("template", {"template": toys.QWEN_TEMPLATE + "Answer: "}, "--jinja"),
        ("picture_markers", {"template": toys.QWEN_TEMPLATE.replace("end|>' }}", "end|>\n' }}")}, "--jinja"),
        ("no_template", None, "--jinja"),
    ],
)
def test_other_token_counts_get_their_cause_and_the_engines_flag(run, count, cause, options, words):
    tokens = partial(count, **options) if options else no_template
    result = evaluated(run, StandIn(lambda request: completion(colour_in(request), tokens(request)), LLAMA_CPP))
    causes = result.endpoint.causes
    assert cause in causes
    assert len(causes) == 1 or cause == "no_template"  # that stand-in gives all pictures one size
    assert words in causes[cause]
    assert "vLLM" not in causes[cause]
    assert result.warnings == list(causes.values())
    assert result.endpoint.lost is None
    assert "does not write prompts as training did" in result.endpoint.verdict


@pytest.mark.full
def test_causes_that_come_together_are_told_apart_and_an_unknown_engine_gets_all_flags(run, count, tmp_path):
    wrong = {"template": toys.QWEN3_TEMPLATE} | limits(3136, 10**6)
    rows = [
        chat("<image>Colour?", "r", images=[swatch(tmp_path / "large.png", "r", (280, 280))]),
        chat("Colour?", "r", tools=[TOOL]),
    ]
    server = StandIn(lambda request: completion("r", count(request, **wrong)))
    causes = evaluated(run, server, eval_dataset=rows).endpoint.causes
    assert set(causes) == {"upper_pixel_limit_too_high", "system_prompt", "tools"}
    for flag in ("--mm-processor-kwargs", "--mm-process-config", "--image-max-tokens", "image_max_pixels=12544"):
        assert flag in causes["upper_pixel_limit_too_high"]


@pytest.mark.full
def test_tiling_is_named(checkpoint, tmp_path):
    base = checkpoint("smolvlm")
    processor = transformers.AutoProcessor.from_pretrained(base)
    tile = processor.image_processor.max_image_size["longest_edge"]
    rows = [chat("<image>Colour?", "r", images=[swatch(tmp_path / "a.png", "r", (200, 200))])]
    model = {"model_name_or_path": str(base), "eval_dataset": rows, "image_size": tile, "max_new_tokens": 1}
    server = StandIn(lambda request: completion("r", stock_tokens(processor, request)))
    assert list(evaluated(model, server).endpoint.causes) == ["tiling"]


def test_a_prompt_that_thinks_is_named(tmp_path):
    tokenizer = toys.byte_tokenizer(toys.QWEN_SPECIALS, eos_token="<|im_end|>")
    config, processor = toys.qwen_parts("qwen2_5_vl", tokenizer, toys.THINKING_TEMPLATE)
    toys.save_checkpoint(tmp_path / "base", config, processor)
    thinks = toys.THINKING_TEMPLATE.replace("~ empty if add_gen", "~ '<think>\\n' if add_gen")
    model = {"model_name_or_path": str(tmp_path / "base"), "eval_dataset": [chat("Q", "A")], "max_new_tokens": 1}
    server = StandIn(lambda request: completion("A", stock_tokens(processor, request, thinks)), LLAMA_CPP)
    causes = evaluated(model, server).endpoint.causes
    assert list(causes) == ["thinking"]
    assert "--reasoning off" in causes["thinking"]


@pytest.mark.full
def test_other_answers_to_equal_prompts_get_their_causes(run, count, tmp_path):
    turned = Image.Exif()
    turned[274] = 3
    Image.new("RGBA", (56, 56), (220, 20, 20, 250)).save(tmp_path / "clear.png")
    files = {
        "exif": swatch(tmp_path / "turned.jpg", "r", exif=turned),
        "transparency": str(tmp_path / "clear.png"),
        "resizing": swatch(tmp_path / "odd.png", "r", (70, 60)),
    }
    rows = [chat("<image>Colour?", "r", images=[file]) for file in files.values()]
    steady = StandIn(lambda request: completion("x", count(request)), [{"id": "toy", "owned_by": "vllm"}])
    causes = evaluated(run, steady, eval_dataset=rows).endpoint.causes
    assert list(causes) == [*files, "weights"]
    for number, cause in enumerate(files, start=1):
        assert causes[cause].endswith(f"row {number}.")
    assert "For vLLM, start it with `--dtype float32`" in causes["weights"]
    varying = StandIn(lambda request: completion(str(len(varying.requests)), count(request)))
    assert "sampling" in evaluated(run, varying, eval_dataset=rows).endpoint.causes
    parsing = StandIn(lambda request: completion(None, count(request), reasoning=colour_in(request)))
    assert list(evaluated(run, parsing).endpoint.causes) == ["reasoning_parser"]
    endless = StandIn(lambda request: completion(colour_in(request) * 2, count(request), "length"))
    assert list(evaluated(run, endless).endpoint.causes) == ["end_token"]


def test_the_end_of_an_answer_is_read_alike_however_a_server_tells_it(run):
    """transformers says "length" for a stop token in the last place, and llama-server's --special writes the token."""
    result = evaluated(run, StandIn(lambda request: completion(f"{colour_in(request)}<|im_end|>", finish="length")))
    assert (result.served, result.endpoint.equal_answers) == (result.tuned, 1)
    assert any("end with <|im_end|>" in note for note in result.endpoint.notes)


def test_turns_tools_and_settings_are_sent_as_a_program_would(run, tmp_path):
    first, second = swatch(tmp_path / "a.png", "r"), swatch(tmp_path / "b.jpg", "g")
    calls = [{"function": {"name": "look", "arguments": {"at": side}}} for side in ("left", "右")]
    messages = [
        {"role": "system", "content": "Be kind."},
        {"role": "user", "content": "<image> or <image>?"},
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "content": "red"},
        {"role": "tool", "content": "green"},
        {"role": "assistant", "content": "THE LABEL"},
    ]
    schema, server = {"enum": ["r", "g"]}, StandIn()
    rows = [{"messages": messages, "images": [first, second], "tools": [TOOL]}]
    result = evaluated(run, server, eval_dataset=rows, json_schema=schema, temperature=0.5, top_k=3, max_new_tokens=7)
    request = server.requests[0]
    system, user, assistant, *results = request["messages"]
    assert system == messages[0]
    assert [part.get("text") for part in user["content"]] == [None, " or ", None, "?"]
    assert files_in(request) == [("image/png", Path(first).read_bytes()), ("image/jpeg", Path(second).read_bytes())]
    assert assistant["reasoning_content"] == "Hm."
    sent = assistant["tool_calls"]
    assert [json.loads(call["function"]["arguments"]) for call in sent] == [{"at": "left"}, {"at": "右"}]
    assert results == [messages[3 + n] | {"tool_call_id": call["id"]} for n, call in enumerate(sent)]
    assert (request["tools"], request["response_format"]["json_schema"]["schema"]) == ([TOOL], schema)
    assert (request["temperature"], request["top_p"], request["max_tokens"]) == (0.5, 0.7, 7)
    assert 0 <= request["seed"] < 2**31
    assert "The OpenAI API has no top_k, so the server has used its own." in result.endpoint.notes
    assert list(result.endpoint.causes) == ["json_schema"]


@pytest.mark.full
def test_media_that_an_engine_cannot_take_are_converted_at_their_own_size(run, tmp_path):
    pages = [Image.new("RGB", (90, 60), colour) for colour in ("red", "blue")]
    pages[0].save(tmp_path / "two.tiff", save_all=True, append_images=pages[1:])
    pages[1].save(tmp_path / "page.pdf", resolution=72)
    Image.fromarray(np.full((60, 90), 2048, np.uint16)).save(tmp_path / "deep.png")
    webp = swatch(tmp_path / "a.webp", "g", (90, 60), lossless=True)
    names = "two.tiff", "page.pdf", "deep.png", "a.webp"
    rows = [chat(f"<image>{name}", "r", images=[str(tmp_path / name)]) for name in names]
    other, llama = StandIn(), StandIn(models=LLAMA_CPP)
    evaluated(run, other, eval_dataset=rows[3:])
    assert files_in(other.requests[0]) == [("image/webp", Path(webp).read_bytes())]
    notes = evaluated(run, llama, eval_dataset=rows, pixel_range="0,4095").endpoint.notes
    sent = {request["messages"][0]["content"][-1]["text"]: request for request in llama.requests}
    assert {kind for request in llama.requests for kind, _ in files_in(request)} == {"image/png"}
    sizes = {name: pictures_in(request)[0].size for name, request in sent.items()}
    assert sizes == dict.fromkeys(names, (90, 60)) | {"page.pdf": (250, 167)}  # at 200 dots per inch
    assert [picture.getpixel((0, 0)) for picture in pictures_in(sent["two.tiff"])] == [(255, 0, 0), (0, 0, 255)]
    assert pictures_in(sent["deep.png"])[0].getpixel((0, 0)) == (128, 128, 128)
    for words in ("TIFF pictures", "pages of a PDF", "pictures of more than 8 bits", "WEBP pictures"):
        assert any(note.startswith(f"In 1 row, {words}") for note in notes)


@pytest.mark.full
def test_a_video_goes_as_its_file_and_frames_as_a_video(run, tmp_path):
    clip = toys.clip(tmp_path / "a.mp4", 20)
    frames = [swatch(tmp_path / f"{name}.png", name) for name in "rgbg"]
    rows = [chat("<video>file", "r", videos=[str(clip)]), chat("<video>frames", "r", videos=[frames])]
    server = StandIn(lambda request: completion("r", 500 if files_in(request, "video_url") else None))
    causes = evaluated(run, server, eval_dataset=rows, endpoint_requests=1).endpoint.causes
    assert files_in(server.requests[0], "video_url") == [("video/mp4", clip.read_bytes())]
    with av.open(io.BytesIO(files_in(server.requests[1], "video_url")[0][1])) as video:
        shown = [(frame.time, frame.to_image().tobytes()) for frame in video.decode(video=0)]
    assert shown == [(number / 2, Image.open(file).tobytes()) for number, file in enumerate(frames)]
    assert "--media-io-kwargs" in causes["video"]
    llama = StandIn(models=LLAMA_CPP)
    evaluated(run, llama, eval_dataset=rows)
    assert [len(files_in(request)) for request in llama.requests[:2]] == [4, 4]


def taught(job, rows, **settings):
    """A run that knows its rows by heart, and is evaluated on them."""
    settings = job(rows=rows, finetuning_type="full", learning_rate=1e-2, max_steps=120, max_new_tokens=90, **settings)
    return seetune.train(settings | {"eval_dataset": settings["dataset"]}).output_dir


@pytest.mark.full
def test_thoughts_and_calls_that_a_server_has_parsed_equal_the_runs_text(job):
    text = '<think>\nHm.\n</think>\n\n<tool_call>\n{"name": "f", "arguments": {"a":"é b"}}\n</tool_call>'
    run = taught(job, [chat("Q", text)])

    def answered(arguments):
        calls = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}]
        reply = completion(None, finish="tool_calls", reasoning_content="Other thoughts.", tool_calls=calls)
        return evaluated(run, StandIn(lambda _: reply))

    same = answered('{"a": "\\u00e9 b"}')
    assert same.answers[0].predict == text
    assert (same.endpoint.equal_answers, same.served) == (1, same.tuned)
    assert same.served_answers[0].predict == text.replace("Hm.", "Other thoughts.")
    assert answered('{"a": "éb"}').endpoint.equal_answers == answered('{"a": ').endpoint.equal_answers == 0


@pytest.mark.full
def test_boxes_are_read_as_the_runs_and_stripped_tokens_are_named(job, tmp_path):
    picture = swatch(tmp_path / "a.png", "r", (400, 200))
    objects = {"ref": ["cat"], "bbox": [[100, 50, 300, 150]]}
    rows = [chat("<image>Where?", "<ref-object><bbox>", images=[picture], objects=objects)]
    run = taught(job, rows, box_tokens=True, image_max_pixels=112 * 56, task="boxes")
    label = seetune.eval(run, base=False).answers[0].label
    same = evaluated(run, StandIn(lambda _: completion(label)))
    assert (same.served, same.served["box_f1"]) == (same.tuned, 1)
    assert same.served_answers[0].boxes == same.answers[0].boxes
    stripped = completion("cat" + label.partition("<|box_start|>")[2].removesuffix("<|box_end|>"))
    causes = evaluated(run, StandIn(lambda _: stripped, [{"id": "toy", "owned_by": "sglang"}])).endpoint.causes
    assert list(causes) == ["special_tokens"]
    assert '"skip_special_tokens": false' in causes["special_tokens"]


def test_rows_without_an_answer_are_named_and_count_as_wrong(run):
    def answer(request):
        if pictures_in(request)[0].size != (56, 56):
            return completion(colour_in(request))
        refusal = 400, {"error": {"message": "too \x1b[2Jred" + "!" * 1000}}
        return {"r": refusal, "g": server.stall, "b": {"choices": []}}[colour_in(request)]

    server = StandIn(answer)
    result = evaluated(run, server, endpoint_timeout=1.5, endpoint_requests=2, stall_timeout=4)
    failed = result.endpoint.failed
    assert [(problem.row, problem.kind) for problem in failed] == [(1, "refused"), (2, "timed_out"), (3, "unreadable")]
    assert failed[0].message.startswith("the server answered with status 400: too [2Jred!")
    assert len(failed[0].message) < 400
    assert {answer.row: answer.predict for answer in result.served_answers} == dict(
        enumerate([""] * 3 + [*"rgbrgb"], 1)
    )
    assert result.tuned["class_accuracy"] == 1
    assert result.served["class_accuracy"] == result.endpoint.equal_answers == pytest.approx(6 / 9)
    assert result.endpoint.differences["class_accuracy"] == pytest.approx(-3 / 9)
    assert len(server.requests) == ROWS + 2  # the client tries twice more after a time-out, and never after a 400
    assert server.most_at_once <= 2
    assert result.endpoint.lost
    assert result.endpoint.verdict.startswith("Serving has lost rows: the server did not answer 3 of 9.")
    page = (run / "report.html").read_text()
    assert "test.jsonl row 2: the server did not answer in 1.5 s" in page
    assert "cut off at" not in page


def raw(status, headers="", content=b""):
    return lambda handler: handler.wfile.write(f"HTTP/1.0 {status} .\r\n{headers}\r\n".encode() + content)


@pytest.mark.full
@pytest.mark.parametrize("failure", [(500, "oops"), raw(429, "Retry-After: 20\r\n")], ids=["500", "429"])
def test_a_busy_server_is_asked_again_also_after_more_than_the_time_out(run, failure):
    server = StandIn(lambda request: failure if len(server.requests) == 1 else completion(colour_in(request)))
    assert evaluated(run, server, endpoint_requests=1, endpoint_timeout=1).endpoint.lost is False


@pytest.mark.full
def test_a_server_that_dies_is_given_up(run):
    server = StandIn(lambda request: completion(colour_in(request)) if len(server.requests) == 1 else lambda _: None)
    failed = evaluated(run, server, endpoint_requests=1).endpoint.failed
    assert [problem.kind for problem in failed] == ["unreachable"] * 5 + ["given_up"] * 3


@pytest.mark.full
def test_a_server_that_is_silent_on_many_rows_in_turn_gets_the_others(run):
    def answer(request):
        number = int(request["messages"][0]["content"])
        return (lambda _: None) if 2 <= number < 14 else completion(f"A{number}")

    result = evaluated(run, StandIn(answer), eval_dataset=[chat(str(n), f"A{n}") for n in range(20)])
    assert [problem.row for problem in result.endpoint.failed] == list(range(3, 15))
    assert result.served["exact_match"] == pytest.approx(8 / 20)


def test_a_server_that_refuses_every_row_does_not_get_them_all(run):
    server = StandIn(lambda _: (400, "no"))
    with pytest.raises(seetune.ConfigError, match="has answered no row"):
        evaluated(run, server, eval_dataset=[chat(str(n), "A") for n in range(200)], endpoint_requests=1)
    assert len(server.requests) == 100


@pytest.mark.full
def test_each_try_of_a_server_that_drips_its_reply_meets_the_time_out(run):
    def drip(handler):
        raw(200)(handler)
        while not server.closing.wait(0.1):
            handler.wfile.write(b" ")

    server = StandIn(lambda _: drip)
    with pytest.raises(seetune.ConfigError, match="did not answer in 1 s. Raise --endpoint-timeout"):
        evaluated(run, server, rows=1, endpoint_timeout=1)
    assert len(server.requests) == 3


def test_a_compressed_reply_is_read_and_an_endless_one_is_not(run):
    def endless(handler):
        raw(200)(handler)
        for _ in range(100):
            handler.wfile.write(b" " * 2**20)
        ended.append(True)

    ended, packed = [], raw(200, "Content-Encoding: gzip\r\n", gzip.compress(json.dumps(completion("r")).encode()))
    server = StandIn(lambda request: packed if request["messages"][0]["content"] == "short" else endless)
    result = evaluated(run, server, eval_dataset=[chat("short", "r"), chat("long", "r")])
    assert [problem.message for problem in result.endpoint.failed] == ["the server's reply is above the limit of 8 MB"]
    assert (result.served["exact_match"], ended) == (0.5, [])


def test_an_answer_of_many_open_quotations_is_compared(run):
    """With a time that grows as the square of its length, this would take hours."""
    server = StandIn(lambda _: completion('"' + '\\"' * 500_000))
    assert evaluated(run, server, eval_dataset=[chat("Q", '{"a": 1}')], task="json").served["valid_json"] == 0


def test_the_key_follows_no_redirect_and_no_other_variable(run, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-of-the-test")
    with StandIn() as other:
        monkeypatch.setenv("OPENAI_BASE_URL", other.url)
        first = StandIn(lambda _: raw(307, f"Location: {other.url}/chat/completions\r\n"))
        assert evaluated(run, first, rows=1).endpoint.lost is False
    assert (first.authorizations, other.authorizations) == ({"Bearer sk-of-the-test"}, {None})


@pytest.mark.parametrize(("listing", "name"), [((404, "no"), None), ((501, "<html>"), None), ("ok", "mine")])
def test_a_server_without_a_list_of_models_is_scored(run, listing, name):
    server = StandIn()
    server.listing = listing
    assert evaluated(run, server, rows=2, endpoint_model=name).served["class_accuracy"] == 1
    assert {request["model"] for request in server.requests} == {name or "run"}


@pytest.fixture
def unloadable(run):
    """Any error but the endpoint's would be about its weights."""
    (run / "model.safetensors").write_bytes(b"")
    return run


@pytest.mark.parametrize(
    ("url", "listing", "words"),
    [
        ("{host}/v1", None, "must begin with http://"),
        ("", None, "must begin with http://"),
        ("http://127.0.0.1:port/v1", None, "no valid host and port"),
        ("http://127.0.0.1111:8000/v1", None, "no valid host and port"),
        ("http://{host}", None, "usually ends in /v1, as in http://{host}/v1"),
        ("http://{host}/v1/chat/completions/", None, "Use http://{host}/v1$"),
        ("http://127.0.0.1:{dead}/v1", None, "the connection failed .* Check that the server runs"),
        ("http://{host}/v1", "<!doctype html><title>Sign in</title>", "not the API's, but an HTML page"),
        ("http://{host}/v1", (401, {"error": "no key"}), "status 401: no key. Set OPENAI_API_KEY"),
        ("http://{host}/v1", (503, {"error": {"message": "Loading model"}}), "Loading model. Wait until"),
        ("http://{host}/v1", {"data": None}, "lists no model"),
        ("http://{host}/v1", {"data": [{"id": "a"}, {"id": "b"}]}, "'a', 'b'. Choose with --endpoint-model"),
    ],
)
def test_a_wrong_endpoint_is_refused_before_the_model_loads(unloadable, url, listing, words):
    with StandIn() as server:
        server.listing = listing or server.listing
        with pytest.raises(seetune.ConfigError, match=f"^--endpoint: .*{words.format(host=server.host)}"):
            seetune.eval(unloadable, endpoint=url.format(host=server.host, dead=free_port()))


def test_a_proxy_in_the_way_is_named(run, monkeypatch):
    with StandIn(lambda _: (404, "no")) as proxy:
        monkeypatch.setenv("http_proxy", f"http://{proxy.host}")
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(seetune.ConfigError, match="went through a proxy"):
            seetune.eval(run, rows=1, endpoint=f"http://127.0.0.1:{free_port()}/v1")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"endpoint_model": "toy"}, "need --endpoint URL"),
        ({"endpoint": "http://127.0.0.1/v1", "endpoint_timeout": float("nan")}, "--endpoint-timeout must be"),
        ({"endpoint": "http://127.0.0.1/v1", "endpoint_requests": 0}, "--endpoint-requests must be"),
    ],
)
def test_wrong_options_are_refused(options, words):
    with pytest.raises(seetune.ConfigError, match=words):
        seetune.eval("no such run", **options)


@pytest.mark.parametrize(
    ("reply", "words", "most_requests"),
    [
        ((401, {"error": "Invalid API Key"}), "Set OPENAI_API_KEY", 4),  # llama-server lists its models to anyone
        ((404, {"error": "no such model"}), "Give --endpoint-model one of these: 'toy'", 4),
        ((400, {"detail": "no pictures"}), "test.jsonl row 1, the server answered with status 400: no pictures", ROWS),
    ],
)
def test_a_server_that_answers_no_row_is_an_error(run, reply, words, most_requests):
    server = StandIn(lambda _: reply)
    with pytest.raises(seetune.ConfigError, match=f"has answered no row.*{words}"):
        evaluated(run, server, endpoint_model="tyo")
    assert len(server.requests) <= most_requests
    assert not (run / "evaluation.json").exists()


@pytest.mark.parametrize(
    ("models", "engine"),
    [
        ([{"id": "it", "owned_by": "seetune"}, {"id": "base", "owned_by": "seetune"}], "seetune"),
        ([{"id": "a", "status": {"value": "unloaded"}}, {"id": "it", "status": {"value": "loaded"}}], "transformers"),
        ([{"id": "base", "owned_by": "vllm"}, {"id": "it", "owned_by": "vllm", "parent": "base"}], "vLLM"),
        ([{"id": "other:latest", "owned_by": "library"}, {"id": "run:latest", "owned_by": "library"}], "Ollama"),
    ],
)
def test_the_engine_and_the_model_are_found_in_the_list(run, models, engine):
    endpoint = evaluated(run, StandIn(models=models), rows=1).endpoint
    assert (endpoint.engine, endpoint.model) == (engine, "run:latest" if engine == "Ollama" else "it")


@pytest.mark.parametrize("ranks", ["1", pytest.param("2", marks=pytest.mark.full)])
def test_no_secret_is_printed_or_stored(run, ranks):
    login = base64.b64encode(b"me:pass/word").decode()
    secrets = "sk-of-the-test", "pass/word", "pass%2Fword", "in-the-query", login

    def answer(request):
        return (400, {"error": " ".join(secrets)}) if colour_in(request) == "r" else completion(colour_in(request))

    with StandIn(answer) as server:
        url = f"http://me:pass%2Fword@{server.host}/v1?key=in-the-query"
        environment = os.environ | {"OPENAI_API_KEY": secrets[0], "NPROC_PER_NODE": ranks}
        done = command("eval", run, "--endpoint", url, "--endpoint-model", "007", "--json", env=environment)
    assert done.returncode == 0, done.stderr
    assert (server.authorizations, len(server.requests)) == ({f"Basic {login}"}, ROWS)
    assert server.paths == {"/v1/models?key=in-the-query", "/v1/chat/completions?key=in-the-query"}
    endpoint = json.loads(done.stdout)["endpoint"]
    assert (endpoint["url"], endpoint["model"], len(endpoint["failed"])) == (server.url, "007", 3)
    assert endpoint["equal_answers"] == pytest.approx(6 / 9)
    written = b"".join([done.stdout.encode(), done.stderr.encode(), *map(Path.read_bytes, run.iterdir())])
    assert [secret for secret in secrets if secret.encode() in written] == []


def test_the_key_comes_from_the_environment(run, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-of-the-test\n")
    server = StandIn(lambda _: (401, {"error": {"message": "Incorrect key: sk-of-the-test"}}))
    with pytest.raises(seetune.ConfigError, match=r"Incorrect key: \*\*\*\. Check OPENAI_API_KEY"):
        evaluated(run, server)
    assert server.authorizations == {"Bearer sk-of-the-test"}


@pytest.mark.full
@pytest.mark.parametrize("ranks", ["1", "2"])
def test_ctrl_c_ends_the_wait_for_a_stalled_server(run, ranks):
    asked = threading.Event()
    with StandIn(lambda _: asked.set() or server.stall) as server:
        arguments = [sys.executable, "-m", "seetune", "eval", run, "--endpoint", server.url]
        with subprocess.Popen(arguments, env=os.environ | {"NPROC_PER_NODE": ranks}, stderr=subprocess.PIPE) as process:
            try:
                assert asked.wait(200)
                process.send_signal(signal.SIGINT)
                errors = process.communicate(timeout=60)[1]
            finally:
                process.kill()
    assert (process.returncode, b"Traceback" in errors) == (130, False)
