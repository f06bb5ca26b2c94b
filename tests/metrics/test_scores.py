"""No wrong answer gets a perfect score, and every right one does."""

import json
import unicodedata

import pytest

from seetune.core.task import Task
from seetune.metrics.attempts import Attempt
from seetune.metrics.table import measured, row_scores, summary

BY_WORDS = ("bleu-4", "rouge-1", "rouge-2", "rouge-l")
PERFECT = {"exact_match": 1, "anls": 1, "cer": 0} | dict.fromkeys(BY_WORDS, 100)
A, B = "[10, 10, 60, 60]", "[70, 70, 90, 90]"


def score(answer, label, accepted=()):
    scores = row_scores(measured([Attempt(answer, [label, *accepted])], Task()), 0)
    assert scores.pop("stop_rate") == 1
    return scores


@pytest.mark.parametrize(
    ("answer", "label"),
    [
        ("वह काम करता है", "वह काम करती है"),
        ("ป่า", "ป้า"),
        ("كَتَبَ", "كُتِبَ"),
        ("பல்", "பால்"),
        (unicodedata.normalize("NFD", "má"), unicodedata.normalize("NFD", "mà")),
        ("-5", "5"),
        ("it is \u22125 degrees", "it is 5 degrees"),
        (".5", "5"),
        ("1.5", "5.1"),
        ("1.500", "1,500"),
        ("1/2", "1:2"),
        ("3 - 2", "3 2"),
        ("x < 3", "x > 3"),
        ("$5", "€5"),
        ("5%", "5"),
        ("type A-", "type A"),
        ("type A+", "type A"),
        ("C#", "C"),
        ("good 👍", "good 👎"),
        ("?", "!"),
        ("", "..."),
    ],
)
def test_a_wrong_answer_is_perfect_in_no_metric(answer, label):
    scores = score(answer, label)
    assert [name for name, best in PERFECT.items() if scores[name] == pytest.approx(best)] == []


def test_a_word_keeps_its_marks():
    scores = score("वह काम करता है", "वह काम करती है")
    assert (scores["rouge-1"], scores["rouge-2"]) == pytest.approx((75, 100 / 3))


@pytest.mark.parametrize("text", ["café crème", "Tiếng Việt", "한국어", "がっこう", "-1.5", "ป่า"])
def test_composed_and_decomposed_letters_are_the_same(text):
    assert score(unicodedata.normalize("NFD", text), text) == pytest.approx(PERFECT)


@pytest.mark.parametrize(("answer", "label"), [("**Yes**, it is.", "yes it is"), ("a well-fed cat", "a well fed cat")])
def test_case_and_sentence_marks_do_not_count_as_words(answer, label):
    assert [score(answer, label)[name] for name in BY_WORDS] == pytest.approx([100] * 4)


def test_the_error_rate_of_a_set_counts_characters_and_the_other_metrics_count_rows():
    rows = [("b", "a"), ("a" * 9, "a" * 9)]
    values = summary(measured([Attempt(said, [label]) for said, label in rows], Task()))
    assert (values["cer"], values["exact_match"]) == pytest.approx((0.1, 0.5))
    assert "box_iou" not in values


def test_any_accepted_answer_is_right():
    assert score("RM 31.00", "31.00", ["31", "RM 31.00"]) == pytest.approx(PERFECT)
    assert score(B, A, [B])["box_iou"] == 1
    assert "box_iou" not in score("None.", A, ["None."])


def test_bleu_takes_all_answers_as_its_references():
    answer, label, other = "a b c d e", "a b c d x", "x b c d e"
    assert score(answer, label, [other])["bleu-4"] == pytest.approx(100)
    assert score(answer, label, [other])["rouge-1"] == pytest.approx(80)


def as_json(*objects, key="label"):
    return json.dumps([{"bbox_2d": json.loads(box), key: name} for name, box in objects])


def qwen2(name, *corners):
    boxes = (f"<|box_start|>({c},{c}),({c + 9},{c + 9})<|box_end|>" for c in corners)
    return f"<|object_ref_start|>{name}<|object_ref_end|>{''.join(boxes)}"


@pytest.mark.parametrize(
    ("answer", "label", "wanted"),
    [
        ("[1,2,3,4] and [1,2,3,4]", "[1,2,3,4]", 0.5),
        (A, f"{A} {A}", 0.5),
        (f"RBC {A}", f"WBC {A}", 0),
        (f"A {A}", f"B {A}", 0),
        (f"B {A}", f"A {A}", 0),
        (f"type A- {A}", f"type A+ {A}", 0),
        (f"car {A}", f"police car {A}", 0),
        (A, f"WBC {A}", 0),
        (f"WBC {A}", A, 1),
        (f"The wbc is at {A}.", f"WBC: {A}", 1),
        (f"The cat is at {A}.", f"The dog is at {A}.", 0),
        (f"RBC {A}, WBC {B}", f"WBC {B}; RBC {A}", 1),
        (f"RBC {B}, WBC {A}", f"RBC {A}, WBC {B}", 0),
        (f"1. RBC {A}\n2. WBC {B}", f"1. WBC {B}\n2. RBC {A}", 1),
        (f"RBC {A} and {B}", f"RBC {A}\nRBC {B}", 1),
        (f"WBC {A} and {B}", f"WBC {A}\nRBC {B}", 0.5),
        (f"{A} RBC\n{B} WBC", f"{B} WBC\n{A} RBC", 1),
        (f"{A} RBC", f"{A} WBC", 0),
        (f"1. {A} RBC\n2. {B} RBC", f"1. {A} RBC\n2. {B} WBC", 0.5),
        (f"1) RBC {A}\n2) WBC {B}", f"1) WBC {B}\n2) RBC {A}", 1),
        (f"Cells:\n{A} RBC\n{B} RBC", f"Cells:\n{A} RBC\n{B} WBC", 0.5),
        (f"RBC:\n{A}\nThat is all.", f"RBC:\n{A}", 1),
        (f"Table {A}", f"Picture {A}", 0),
        (f"Text {A}\nText {B}", f"Text {A}\nPicture {B}", 0.5),
        (f"bottle {A} and {B}", f"bottle {A} and can {B}", 0.5),
        (f"cat {A}", f"The box is at {A} in the picture.", 1),
        (as_json(("RBC", A), ("WBC", B)), as_json(("WBC", B), ("RBC", A)), 1),
        (as_json(("RBC", A), ("WBC", B)), as_json(("WBC", A), ("WBC", B)), 0.5),
        (as_json(("box", A)), as_json(("image", A)), 0),
        (as_json(("RBC", A), key="cell"), as_json(("WBC", A), key="cell"), 0),
        (as_json(("RBC", A), ("WBC", B), key="cell"), as_json(("WBC", B), ("RBC", A), key="cell"), 1),
        (as_json((1, A), key="category_id"), as_json((2, A), key="category_id"), 0),
        (f'```json\n[{{"label": "WBC", "bbox_2d": {A}, "score": 0.9', as_json(("WBC", A)), 1),
        (f"WBC {A}", as_json(("WBC", A)), 1),
        (json.dumps([{"bbox_2d": json.loads(A), "label": "猫"}]), f"猫 {A}", 1),
        (f'{{"RBC": [{A}, {B}]}}', f'{{"RBC": [{A}], "WBC": [{B}]}}', 0.5),
        (qwen2("RBC", 0, 20), qwen2("RBC", 0) + qwen2("WBC", 20), 0.5),
        ("I see " + qwen2("RBC", 0, 20), qwen2("RBC", 20) + qwen2("RBC", 0), 1),
        ("<ref>cat</ref><box>(0,0),(9,9)</box>", "<ref>dog</ref><box>(0,0),(9,9)</box>", 0),
        (A, "There is none.", 0),
        (A, "[]", 0),
        ("[60, 60, 10, 10]", "[]", 0),
        (f"{A} [90, 90, 70, 70]", A, 0.5),
        (f"{A} [-5, 0, 9, 9]", A, 0.5),
        (f"{A} [1, 2, 3]", A, 0.5),
        (f"{A} [1, 2, 3, 4, 5]", A, 0.5),
        (f"{A} [70, 70, 9", A, 0.5),
        (f"{A} [5, 5, 5, 5]", f"{A} [5, 5, 5, 5]", 1),
        ("[]", "[]", None),
        ("[4, 3, 2, 1]", "[4, 3, 2, 1]", None),
        ("[1, 2, 3]", "six", None),
    ],
)
def test_box_iou(answer, label, wanted):
    assert score(answer, label).get("box_iou") == wanted


@pytest.mark.parametrize(
    ("answer", "label", "wanted"),
    [
        ("kitten", "sitting", {"exact_match": 0, "anls": 4 / 7, "cer": 3 / 7}),
        ("CAT", "cat", {"exact_match": 0, "anls": 1, "rouge-1": 100}),
        ("abxy", "abcd", {"anls": 0}),
        ("", "cat", {"cer": 1, "bleu-4": 0, "rouge-l": 0}),
        ("+", "+", {"bleu-4": 100, "rouge-2": 100}),
        ("the cat sat on a mat", "the cat sat on the mat", {"bleu-4": 100 * (5 / 6 * 3 / 5 * 2 / 4 * 1 / 3) ** 0.25}),
        ("一只黑猫在睡觉。", "一只白猫在睡觉", {"rouge-1": 600 / 7, "rouge-2": 400 / 6, "rouge-l": 600 / 7}),
        ("一只黑猫在睡觉", "一只白猫在睡觉", {"bleu-4": 100 * (6 / 7 * 4 / 6 * 2 / 5 * 1 / 4) ** 0.25}),
        ("<box>(0,0),(10,10)</box>", "<box>(5,0),(15,10)</box>", {"box_iou": 1 / 3}),
        ("[20, 20, 30, 30] [0, 0, 9, 9] [50, 50, 60, 60]", "[0, 0, 9, 9] [20, 20, 30, 30]", {"box_iou": 2 / 3}),
        ("nothing", "[0, 0, 9, 9]", {"box_iou": 0}),
    ],
)
def test_scores(answer, label, wanted):
    scores = score(answer, label)
    assert {name: scores[name] for name in wanted} == pytest.approx(wanted)
    assert ("box_iou" in scores) == ("box_iou" in wanted)
