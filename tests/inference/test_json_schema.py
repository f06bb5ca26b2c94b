"""`json_schema`: every answer conforms, and no answer that conforms is out of a model's reach."""

import json
import random
import shutil

import faults
import jsonschema
import pytest
import toys
from answering import Toy
from architectures import TRAINED, folder_of, rows, stock
from factors import tiers
from harness import json_of
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer
from toys import chat
from transformers.convert_slow_tokenizer import TikTokenConverter

import seetune
from seetune.config.dialects.llamafactory import resolve
from seetune.config.schema import GenerationSettings
from seetune.core.conversation import Conversation, Turn, Visual
from seetune.core.events import ignore
from seetune.families import load_family
from seetune.families.chat.thought_marks import Marks
from seetune.families.qwen_vl import SPLIT_PATTERN
from seetune.inference.constraints import Constraints
from seetune.inference.generation import PROMPT_ORIGIN, Request, Sampling, ignore_warning, next_prompt
from seetune.inference.json_grammar import grammar_of

BYTES = LLTokenizer("byte")
SHORT = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "猫": {"type": "string", "maxLength": 2}, "n": {"enum": [1, 22]}},
    "required": ["ok", "猫"],
    "additionalProperties": False,
}
"""Its answers end, whatever the weights are."""
RECEIPT = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "$id": "urn:example:receipt",
    "$defs": {
        "a/line": {
            "type": "object",
            "properties": {"name": {"type": "string"}, "price": {"type": ["number", "null"], "title": "Price"}},
            "required": ["name", "price"],
            "additionalProperties": False,
        }
    },
    "type": "object",
    "properties": {
        "店": {"type": "string", "minLength": 1},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/a~1line"}, "minItems": 1, "maxItems": 3},
        "pair": {"type": "array", "prefixItems": [{"$ref": "#/$defs/a~1line"}], "items": False},
        "refund": {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
        "secret": False,
    },
    "required": ["店", "lines"],
}
A_RECEIPT = {
    "note": {"by": ["<think>"]},
    "lines": [{"price": 9.1, "name": 'é 3" nail\n'}, {"name": "<|box_start|>", "price": None}],
    "pair": [{"name": "", "price": 1}],
    "refund": {"lines": [{"price": -2, "name": "🙂"}], "店": "B"},
    "店": "猫",
}
STYLES = ({}, {"indent": 4}, {"indent": "\t"}, {"ensure_ascii": False, "separators": (",", ":")})


def matcher_of(schema, thought=None):
    return LLMatcher(BYTES, grammar_of(GenerationSettings(json_schema=schema).json_schema, thought), log_level=0)


def allows(schema, text, thought=None):
    matcher = matcher_of(schema, thought)
    steps = (matcher.compute_logit_bias()[byte] and matcher.consume_token(byte) for byte in text.encode())
    return all(steps) and matcher.is_accepting()


@pytest.mark.parametrize("style", STYLES)
def test_keys_come_in_any_order_and_with_any_usual_spacing(style):
    jsonschema.validate(A_RECEIPT, RECEIPT)
    assert allows(RECEIPT, f" {json.dumps(A_RECEIPT, **style)}\n")


@pytest.mark.parametrize(
    "members",
    [
        "",
        ', "店": ""',
        ', "店": "A", "店": "A"',
        ', "店": "A", "secret": 1',
        ', "店": "A", "\\u006cines": 1',
        ', "店": "A",',
    ],
)
def test_a_missing_repeated_or_forbidden_key_is_ruled_out(members):
    start = '{"lines": [{"name": "", "price": 1}]'
    assert allows(RECEIPT, start + ', "店": "A"}')
    assert not allows(RECEIPT, start + members + "}")


@pytest.mark.parametrize("space", [" ", "\n", "\t", "\n "])
def test_white_space_ends_everywhere(space):
    text = json.dumps(A_RECEIPT | {"lines": [{"name": "", "price": 1}]})
    for place in [0, *(n + after for n, sign in enumerate(text) if sign in "{}[],:" for after in (0, 1))]:
        matcher = matcher_of(RECEIPT)
        assert matcher.consume_tokens(list(text[:place].encode()))
        assert matcher.try_consume_tokens(list(space.encode() * 100)) < 20


def test_a_thought_is_free_and_the_answer_after_it_is_not():
    thought = "<think>\nIt is {not} JSON.\n</think>\n\n"
    assert allows(SHORT, thought + '{"猫": "", "ok": true}', Marks())
    assert not allows(SHORT, thought + "Yes.", Marks())
    assert not allows(SHORT, thought + '{"猫": "", "ok": true}')


def test_an_object_with_more_keys_than_a_rule_has_bits_keeps_the_order_of_the_schema():
    for count, in_any_order in ((64, True), (65, False)):
        answer = {f"k{number}": 1 for number in range(count)}
        schema = {"properties": {key: {"type": "integer"} for key in answer}, "required": list(answer)}
        assert allows(schema, json.dumps(answer))
        assert allows(schema, json.dumps(dict(reversed(answer.items())))) == in_any_order


def objects_of(inner):
    names = st.sampled_from(["a", "ab", "é", 'q"', "~/"])
    parts = {"properties": st.dictionaries(names, inner | st.booleans(), max_size=3), "type": st.just("object")}
    return st.fixed_dictionaries(
        parts,
        optional={"required": st.lists(names, max_size=2, unique=True), "additionalProperties": inner | st.booleans()},
    )


def arrays_of(inner):
    limits = {"minItems": st.integers(0, 2), "maxItems": st.integers(0, 3)}
    return st.fixed_dictionaries(
        {"type": st.sampled_from(["array", ["array", "null"]]), "items": inner}, optional=limits
    )


LEAVES = [
    {"type": "integer", "minimum": 3},
    {"type": "string", "maxLength": 2},
    {"enum": [1, 12, "a"]},
    {"type": "null"},
]
SCHEMAS = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        objects_of(inner) | arrays_of(inner) | st.lists(inner, min_size=1, max_size=3).map(lambda some: {"anyOf": some})
    ),
    max_leaves=6,
)


@settings(max_examples=40, phases=[Phase.generate])  # shrinking a failure would take minutes
@given(objects_of(SCHEMAS) | arrays_of(SCHEMAS), st.integers())
def test_every_walk_through_a_grammar_ends_in_a_valid_answer(schema, seed):
    if LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema)):  # nothing can satisfy it
        with pytest.raises(ValueError, match="Unsatisfiable"):
            matcher_of(schema)
        return
    start, draws = matcher_of(schema), random.Random(seed)
    for _ in range(3):
        matcher, written = start.deep_copy(), []
        while not matcher.is_accepting() and len(written) < 150:  # an open object may never get its required key
            allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:255]) if bias]
            assert allowed, bytes(written)
            written += draws.choices(allowed, [60 if byte in b'"}],' else 1 for byte in allowed])
            assert matcher.consume_token(written[-1])
        if matcher.is_accepting():
            jsonschema.validate(json.loads(bytes(written)), schema)


NUMBER = {"type": "integer", "minimum": 1, "maximum": 999}
WORD = {"type": "string", "minLength": 3, "maxLength": 6}


def requests_of(toy, schema=WORD, **keys):
    settings = GenerationSettings(json_schema=schema, max_new_tokens=600, **keys)
    return [Request(prompt, Sampling(settings, seed, with_log_probs=True)) for seed, prompt in enumerate(toy.prompts)]


@pytest.mark.parametrize("name", tiers(quick=["qwen2_5_vl"], full=["llava15", "smolvlm", "qwen3_5", "llama32_vision"]))
def test_both_paths_give_valid_answers_with_the_models_own_probabilities(name, tmp_path):
    """Qwen's toy has a head that is wider than its tokenizer, and LLaVA's has SentencePiece's tokens."""
    toy, model = Toy(name, rows.mixed(name)[:3], tmp_path), stock.load(name)
    ways = ({}, {"temperature": 2, "top_p": 1}, {"num_beams": 2}, {"num_beams": 2, "do_sample": True})
    answers = [toy.answers(requests_of(toy, **keys), at_once=2) for keys in ways]
    toy.runner.model.stock.generation_config.max_time = 1e6  # only the stock `generate` knows this rule
    assert not toy.runner.runs_on_engine(GenerationSettings())
    by_stock = [toy.answers(requests_of(toy, **keys), at_once=2) for keys in ways[:2]]
    assert [[one.text for one in some] for some in by_stock] == [[one.text for one in some] for some in answers[:2]]
    for some in (*answers, *by_stock):
        for answer in some:
            assert answer.finish_reason == "stop"
            jsonschema.validate(json.loads(answer.text), WORD)
        tokens = some[1].token_ids
        wanted = toy.stock_log_softmax(model, 1, tokens)[range(len(tokens)), tokens]
        assert some[1].log_probs == pytest.approx(wanted.tolist(), abs=2e-4)


@pytest.mark.parametrize(("schema", "reason"), [({"const": [1]}, "stop"), ({"const": 12}, "stop"), (NUMBER, "length")])
def test_an_answer_that_has_completed_its_schema_needs_no_stop_token(schema, reason, tmp_path):
    """A bare number could have had more digits."""
    toy = Toy("qwen2_5_vl", [chat("Q", "A")], tmp_path)
    (request,) = requests_of(toy, schema)
    (whole,) = toy.answers([request], 1)
    texts = [toy.runner.family.renderer.text_of(whole.token_ids[:end]).strip() for end in range(len(whole.token_ids))]
    needed = texts.index(whole.text) if reason == "stop" else next(n for n, text in enumerate(texts) if text)
    for limit, wanted in ((needed, reason), (needed - 1, "length"))[: 2 if needed > 1 else 1]:
        settings = GenerationSettings(json_schema=schema, max_new_tokens=limit)
        (answer,) = toy.answers([Request(request.prompt, Sampling(settings, 0))], 1)
        assert (answer.text, answer.finish_reason) == (texts[limit], wanted)


def test_an_answer_at_a_dead_end_is_not_called_finished(tmp_path):
    """llguidance takes this schema, and gives up only where the many choices begin."""
    choices = [{"type": "array", "prefixItems": [{"const": number}], "items": False} for number in range(2100)]
    schema = {"type": "array", "prefixItems": [{"const": 1}, {"anyOf": choices}], "minItems": 2, "items": False}
    toy = Toy("qwen2_5_vl", [chat("Q", "A")], tmp_path)
    for keys in ({}, {"num_beams": 2}):
        assert [answer.finish_reason for answer in toy.answers(requests_of(toy, schema, **keys), 1)] == ["schema"]


def assert_reachable(model, before="", **keys):
    """The tokens that training would teach are all allowed, and each stop token only after the last of them."""
    config = resolve({"model_name_or_path": str(model), "json_schema": RECEIPT, **keys}, needs_data=False)[0]
    family = load_family(config, ignore)
    stops, width = [family.stop_id, len(family.tokenizer)], len(family.tokenizer) + 100
    picture = [Visual("image", ("a.png",), 112, 112)] if family.vision.kinds else []
    question, constraints = Turn("user", (*picture, "Q")), Constraints(family, stops)
    request = Request(next_prompt([question], family), Sampling(config.generation, 0))
    for style in STYLES:
        answer = Turn("assistant", (before + json.dumps(A_RECEIPT, **style),))
        row = family.renderer.arrange(Conversation(PROMPT_ORIGIN, (question, answer)), ignore_warning)
        ids = family.renderer.render(row)[1][-1].answer.ids
        constraint = constraints.start(request)
        for place, token in enumerate(ids[: ids.index(family.stop_id)]):
            allowed = constraint.allowed(width)
            assert allowed[token], family.renderer.text_of(ids[: place + 1])
            assert not allowed[[*family.vision.slot_ids, width - 1]].any()
            assert not allowed[stops].any() or family.renderer.text_of(ids[:place]).rstrip().endswith("}")
            constraint.advance(token)
        assert constraint.allowed(width)[stops].all()


def test_what_training_teaches_a_thinking_model_is_allowed(checkpoint):
    assert_reachable(checkpoint("qwen3_5"))
    assert_reachable(checkpoint("qwen3_5"), "<think>\nHm, {.\n</think>\n\n", enable_thinking=True)
    with pytest.raises(AssertionError, match="<think>"):  # its prompt ends with an empty thought
        assert_reachable(checkpoint("qwen3_5"), "<think>\nHm")


@pytest.mark.parametrize("name", tiers(quick=["llava15"], full=TRAINED))
def test_what_training_teaches_is_allowed(name):
    assert_reachable(folder_of(name))


def test_what_training_teaches_is_allowed_with_smolvlms_real_tokenizer(real_smolvlm):
    assert_reachable(real_smolvlm)


@pytest.mark.full
def test_what_training_teaches_is_allowed_with_qwens_real_vocabulary(reference_folder, tmp_path):
    core = TikTokenConverter(str(reference_folder / "qwen.tiktoken"), pattern=SPLIT_PATTERN).converted()
    core.add_special_tokens(toys.QWEN_SPECIALS)
    tokenizer = toys.transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<|endoftext|>")
    for part in toys.qwen_parts("qwen2_5_vl", tokenizer):
        part.save_pretrained(tmp_path)
    assert_reachable(tmp_path)


def chain_of(links):
    parts = {f"d{number}": {"items": {"$ref": f"#/$defs/d{number + 1}"}, "type": "array"} for number in range(links)}
    return json.dumps({"$ref": "#/$defs/d0", "$defs": parts | {f"d{links}": {"type": "null"}}})


def test_the_longest_chain_of_references_that_is_allowed_can_be_enforced(checkpoint):
    settings = {"json_schema": chain_of(499), "max_new_tokens": 8, "use_cpu": True}
    assert seetune.chat(checkpoint("qwen2_5_vl"), "Q", **settings).startswith("[")


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "no such file"),
        ('{"type": "object",}', "not JSON"),
        ('{"total": "9.10"}', "no JSON Schema"),
        ('{"type": "text"}', "Invalid type: text"),
        ('{"type": "array", "uniqueItems": true}', "uniqueItems"),
        ('{"type": "integer", "minimum": 3, "maximum": 1}', "Unsatisfiable"),
        ('{"type": "array", "items": {"$ref": "other.json"}}', "nothing is fetched"),
        ('{"$ref": "#/$defs/none"}', "does not exist"),
        ('{"type": "array", "x-guidance": {"lenient": true}}', "x-guidance"),
        pytest.param('{"items": ' * 50_000, "nested too deeply", id="deep"),
        pytest.param(chain_of(5000), "limit of 1,000 levels", id="chain"),
        pytest.param(" " * 1_000_001, "limit of 1 MB", id="large"),
    ],
)
def test_a_bad_schema_is_refused_with_the_settings(content, reason, tmp_path):
    if content:
        (tmp_path / "mine.json").write_text(content)
    with pytest.raises(seetune.ConfigError, match=f"json_schema: .*mine.json.*{reason}"):
        seetune.Chat(model_name_or_path="never/read", json_schema=tmp_path / "mine.json")


def test_a_tokenizer_that_llguidance_cannot_read_is_refused_before_the_weights(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("llava"), tmp_path / "model")
    (model / "tokenizer.json").write_text(json.dumps(json_of(model, "tokenizer.json") | {"decoder": {"type": "Fuse"}}))
    with faults.no_loading(), pytest.raises(seetune.ConfigError, match="cannot read this model's tokenizer"):
        seetune.chat(prompt="Q", model_name_or_path=model, json_schema=SHORT, use_cpu=True)


def test_a_run_keeps_its_schema_by_content(job, mixed_rows, tmp_path):
    file = tmp_path / "private" / "schema.json"
    file.parent.mkdir()
    file.write_text(json.dumps(SHORT, indent=2), "utf-16")  # as PowerShell saves it
    held_out = toys.write_rows(tmp_path / "test.jsonl", mixed_rows[:2])
    run = seetune.train(job(max_steps=1, eval_dataset=held_out, do_predict=True, json_schema=file)).output_dir
    file.unlink()
    in_run = (run / "generated_predictions.jsonl").read_text().split("\n")[:-1]
    evaluated = [answer.predict for answer in seetune.eval(run, base=False, loss=False).answers]
    for answer in (*(json.loads(line)["predict"] for line in in_run), *evaluated, seetune.chat(run, "Q")):
        jsonschema.validate(json.loads(answer), SHORT)
    assert json_of(run, "evaluation.json")["changed"] == []
    assert not [one for one in run.iterdir() if one.is_file() and b"private" in one.read_bytes()]

    file.write_text('{"type": "boolean"}')
    answers = seetune.eval(run, base=False, loss=False, json_schema=file).answers
    assert {answer.predict for answer in answers} <= {"true", "false"}
    assert json_of(run, "evaluation.json")["changed"] == ["json_schema"]


@pytest.mark.full
def test_a_model_that_has_learned_to_think_answers_as_it_would_without_the_schema(job):
    """Its chat template knows no thoughts, and its keys are in another order than the schema's."""
    answer = '<think>Hm</think>{"猫":"", "ok":true}'
    teaching = {"learning_rate": 1e-2, "max_steps": 60, "lora_rank": 16, "additional_target": "lm_head"}
    settings = job(rows=[chat("Q", answer)], max_new_tokens=60, **teaching)
    run = seetune.train(settings).output_dir
    evaluated = seetune.eval(run, eval_dataset=settings["dataset"], base=False, json_schema=SHORT)
    assert evaluated.answers[0].predict == seetune.chat(run, "Q", json_schema=SHORT) == answer
