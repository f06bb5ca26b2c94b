"""The scores of classes, boxes and JSON are those of scikit-learn, pycocotools and the published definitions."""

import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy.stats import binomtest
from sklearn import metrics as sklearn

from seetune.core.task import Task
from seetune.metrics.attempts import Attempt, mean_of
from seetune.metrics.bootstrap import interval_of, resampled
from seetune.metrics.classes import named_in
from seetune.metrics.constant import best_constant
from seetune.metrics.fields import compared
from seetune.metrics.table import details_of, goodness, measured, row_scores, summary
from seetune.metrics.verdict import Contest

BOXES, JSON, SHORT = Task(kind="boxes"), Task(kind="json"), Task(short_answers=True)
NAMES = ("cat", "dog", "hot dog", "owl")
CLASSES = Task(kind="classes", classes=NAMES)


def scores(task, *rows):
    return summary(measured([Attempt(answer, labels) for answer, *labels in rows], task))


@pytest.mark.parametrize("seed", range(5))
def test_class_scores_are_scikit_learns(seed):
    random = np.random.default_rng(seed)
    true, said = random.choice(NAMES[:3], 40).tolist(), random.choice([*NAMES, "no idea"], 40).tolist()
    attempts = [Attempt(answer, [label]) for answer, label in zip(said, true, strict=True)]
    measures, details = measured(attempts, CLASSES), details_of(attempts, CLASSES)
    assert measures["class_accuracy"].value == pytest.approx(sklearn.accuracy_score(true, said))
    for weights in (np.ones(40), random.integers(1, 4, 40)):
        wanted = sklearn.f1_score(true, said, labels=NAMES, average="macro", sample_weight=weights, zero_division=0)
        assert measures["macro_f1"].total(weights[None])[0] == pytest.approx(wanted)
    by_class = [[line[key] for line in details["classes"]] for key in ("precision", "recall", "f1", "count")]
    assert np.allclose(by_class, sklearn.precision_recall_fscore_support(true, said, labels=NAMES, zero_division=0))
    cells = {(cell["label"], cell["answer"]): cell["count"] for cell in details["confusion"]}
    matrix = [[cells.get((label, answer), 0) for answer in (*NAMES, None)] for label in (*NAMES, None)]
    assert matrix == sklearn.confusion_matrix(true, said, labels=[*NAMES, "no idea"]).tolist()


@pytest.mark.parametrize(
    ("answer", "classes", "wanted"),
    [
        ("It is a Hot dog.", NAMES, "hot dog"),
        ("cat or dog", NAMES, None),
        ("This is not a cat.", NAMES, None),
        ("a catfish", NAMES, None),
        ("golden retriever", ("golden_retriever", "pug"), "golden_retriever"),
        ("The digit is seven.", ("1", "7"), "7"),
        ("17", ("1", "7"), None),
        ("-1", ("1", "7"), None),
        ("a", ("A", "a"), "a"),
        ("It is a B.", ("A", "B"), "B"),
        ("No tumor.", ("tumor", "no tumor"), "no tumor"),
        ("这是一只猫。", ("猫", "狗"), "猫"),
        ("", NAMES, None),
    ],
)
def test_the_class_that_an_answer_names(answer, classes, wanted):
    assert named_in(answer, classes) == wanted


def drawn_boxes(seed):
    random = np.random.default_rng(seed)

    def box():
        corner = random.uniform(0, 70, 2)
        return {"label": str(random.choice(NAMES)), "bbox": [*corner, *(corner + random.uniform(10, 40, 2))]}

    attempts = []
    for _ in range(25):
        true = [box() | ({"ignored": "crowd"} if random.random() < 0.15 else {}) for _ in range(random.integers(7))]
        near = [{"label": one["label"], "bbox": (one["bbox"] + random.normal(0, 1.5, 4)).tolist()} for one in true * 2]
        found = [one | {"confidence": random.random()} for one in (*near, box(), box()) if random.random() < 0.6]
        attempts.append(Attempt("", [""], boxes=found, true_boxes=true))
    return attempts


def by_pycocotools(attempts):
    def annotations(side):
        for row, attempt in enumerate(attempts):
            for box in getattr(attempt, side):
                x, y, right, bottom = box["bbox"]
                place = {
                    "image_id": row,
                    "category_id": NAMES.index(box["label"]),
                    "bbox": [x, y, right - x, bottom - y],
                }
                yield place | {"area": 1, "iscrowd": int("ignored" in box), "score": box.get("confidence")}

    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": row} for row in range(len(attempts))],
        "categories": [{"id": number} for number in range(len(NAMES))],
        "annotations": [one | {"id": number} for number, one in enumerate(annotations("true_boxes"), 1)],
    }
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(list(annotations("boxes"))), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    pictures = [one for one in evaluation.evalImgs if one and one["aRng"] == evaluation.params.areaRng[0]]
    counted = np.concatenate([one["dtMatches"][0][one["dtIgnore"][0] == 0] for one in pictures])
    right, true = np.count_nonzero(counted), sum(int((one["gtIgnore"] == 0).sum()) for one in pictures)
    found = {"box_precision": right / len(counted), "box_recall": right / true}
    return found | {
        "map": evaluation.stats[0],
        "map50": evaluation.stats[1],
        "box_f1": 2 * right / (true + len(counted)),
    }


@pytest.mark.parametrize("seed", range(6))
def test_box_scores_are_pycocotools(seed):
    attempts = drawn_boxes(seed)
    wanted, measures = by_pycocotools(attempts), measured(attempts, BOXES)
    assert 0.1 < wanted["map"] < wanted["map50"] < 0.9
    assert {name: measures[name].value for name in wanted} == pytest.approx(wanted)
    is_drawn = np.arange(len(attempts)) % 3 > 0
    wanted = by_pycocotools([one for one, drawn in zip(attempts, is_drawn, strict=True) if drawn])
    assert {name: measures[name].total(is_drawn[None] * 1.0)[0] for name in wanted} == pytest.approx(wanted)


def test_boxes_without_confidence_score_the_same_in_any_order_of_the_rows():
    attempts = [one._replace(boxes=[box | {"confidence": 1} for box in one.boxes]) for one in drawn_boxes(0)]
    assert summary(measured(attempts, BOXES)) == pytest.approx(summary(measured(attempts[::-1], BOXES)))


CAT, FAR = {"label": "cat", "bbox": [0, 0, 10, 10]}, {"label": "cat", "bbox": [50, 50, 60, 60]}


@pytest.mark.parametrize(
    ("found", "true", "malformed", "wanted"),
    [
        ([CAT | {"label": "Cat"}], [CAT], 0, 1),
        ([CAT | {"label": "dog"}], [CAT], 0, 0),
        ([CAT], [CAT | {"label": ""}], 0, 1),
        ([CAT, CAT], [CAT], 0, 2 / 3),
        ([CAT], [CAT], 1, 2 / 3),
        ([CAT], [], 0, 0),
        ([], [], 0, 1),
        ([CAT, FAR], [CAT, FAR | {"ignored": "difficult"}], 0, 1),
        ([CAT], [CAT, FAR | {"ignored": "difficult"}], 0, 1),
    ],
)
def test_box_f1(found, true, malformed, wanted):
    attempt = Attempt("", [""], boxes=found, true_boxes=true, malformed_boxes=malformed)
    assert summary(measured([attempt], BOXES))["box_f1"] == pytest.approx(wanted)


RECEIPT = {"shop": "Corner Shop", "total": "9.10", "items": [{"name": "tea"}, {"name": "rice"}], "note": ""}


@pytest.mark.parametrize(
    ("answer", "wanted"),
    [
        (json.dumps(RECEIPT, sort_keys=True, indent=2), (1, 1, 1)),
        (f"Here it is:\n```json\n{json.dumps(RECEIPT | {'note': None})}\n```", (1, 1, 1)),
        (json.dumps(RECEIPT | {"items": RECEIPT["items"][::-1]}), (1, 1, 1)),
        (json.dumps(RECEIPT | {"total": "9.70"}), (0.75, 0, 1)),
        (json.dumps(RECEIPT | {"items": RECEIPT["items"] * 2}), (0.8, 0, 1)),
        (json.dumps(RECEIPT)[:-1], (0, 0, 0)),
        ('{"total": NaN}', (0, 0, 0)),
        ('{"total": 1e999999999999999999999}', (0, 0, 1)),
        pytest.param("[" * 100_000, (0, 0, 0), id="deep"),
        ("{}", (0, 0, 1)),
        ("9", (0, 0, 0)),
    ],
)
def test_json_is_scored_by_its_fields(answer, wanted):
    found = scores(JSON, (answer, json.dumps(RECEIPT)))
    assert (found["field_f1"], found["all_fields_right"], found["valid_json"]) == pytest.approx(wanted)
    assert "anls" not in found


def test_no_json_for_a_label_without_fields_is_among_the_worst_answers():
    rows = [Attempt("Hm.", ["{}"]), Attempt('{"a": 1}', ['{"a": 1, "b": 2}']), Attempt("{}", ["{}"])]
    measures = measured(rows, JSON)
    assert [goodness(row_scores(measures, row))[0] for row in range(3)] == pytest.approx([0, 2 / 3, 1])


def test_fields_are_compared_one_by_one():
    answer, label = '{"a": 9.10, "b": {"c": "x"}, "e": 100.0}', '{"a": 9.1, "b": {"c": "y"}, "d": true, "e": 100}'
    assert [(one.path, one.right) for one in compared(answer, label)] == [("a", 1), ("b.c", 0), ("d", 0), ("e", 1)]
    lines = details_of([Attempt(answer, [label]), Attempt(label, [label])], JSON)["fields"]
    assert {line["name"]: line["recall"] for line in lines} == {"a": 1, "b.c": 0.5, "d": 0.5, "e": 1}


@pytest.mark.parametrize(("votes", "wanted"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (10, 1)])
def test_vqa_accuracy_leaves_one_annotator_out(votes, wanted):
    labels = ["2 dogs"] * votes + ["cats"] * (10 - votes)
    assert scores(SHORT, ("The two dogs.", *labels))["vqa_accuracy"] == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("answer", "label", "wanted"),
    [
        ("no", "No", (1, 1)),
        ("No.", "no", (1, 0)),
        ("105", "100", (0, 1)),
        ("106", "100", (0, 0)),
        ("1,000", "1000", (1, 1)),
        ("50%", "0.5", (0, 1)),
        ("0.0", "0", (0, 1)),
        ("-5", "5", (0, 0)),
        ("nan", "inf", (0, 0)),
        ("A", "B", (0, 0)),
    ],
)
def test_short_answers(answer, label, wanted):
    found = scores(SHORT, (answer, label))
    assert (found["vqa_accuracy"], found["relaxed_accuracy"]) == wanted


def test_an_interval_is_the_binomial_one_and_wider_for_rows_about_one_picture():
    measures = {"score": mean_of([1.0] * 280 + [0.0] * 120)}
    alone, grouped = (interval_of(resampled(measures, np.arange(400) // size)["score"]) for size in (1, 4))
    assert alone == pytest.approx(binomtest(280, 400).proportion_ci(), abs=0.008)
    assert grouped == pytest.approx(binomtest(70, 100).proportion_ci(), abs=0.02)


def test_the_constant_answer_is_the_label_that_scores_best():
    assert best_constant(CLASSES, ["owl", "dog", "Cat", "cat"], []).text == "Cat"
    assert best_constant(SHORT, ["yes", "No", "yes", "no", "no."], []).text == "No"
    assert best_constant(Task(), ["two birds fly", "a blue car", "a red car", "one red bus"], []).text == "a red car"
    labels = ['{"a": 1, "b": 5}', '{"a": 2, "b": 6}', '{"a": 2, "b": 5}', '{"a": 3, "b": 7}']
    assert best_constant(JSON, labels, []).text == labels[2]
    assert best_constant(BOXES, list("vwxyz"), [[], [FAR], [CAT, FAR], [CAT], [CAT]]).text == "x"  # F1 2/3, and y 3/5


def judged(right, rows=40):
    """Each model is right on so many of the first rows."""
    attempts = {
        model: [Attempt(NAMES[(n + (n >= count)) % 4], [NAMES[n % 4]]) for n in range(rows)]
        for model, count in right.items()
    }
    measures = {model: measured(own, CLASSES) for model, own in attempts.items()}
    return Contest(CLASSES, attempts["tuned"], range(rows), measures).judged()


def test_a_model_has_learned_only_if_it_beats_both_controls_beyond_chance():
    clear = judged({"tuned": 36, "constant": 10, "shuffled": 12})
    assert (clear["learned"], clear["warnings"]) == (True, [])
    assert "accuracy is 90.0%, against 25.0% for the best constant answer and 30.0% with" in clear["verdict"]
    blind = judged({"tuned": 36, "constant": 10, "shuffled": 35})
    assert blind["learned"] is False
    assert ["shuffled" in text and "not proven" in text for text in blind["warnings"]] == [True]
    assert "worse" in judged({"tuned": 30, "base": 40, "constant": 10})["warnings"][0]
    few = judged({"tuned": 3, "constant": 0, "shuffled": 0}, rows=3)
    assert (few["learned"], "too few" in few["warnings"][0]) == (None, True)


def test_one_answer_for_all_rows_has_not_learned_although_it_beats_the_constant_of_training():
    labels = ["cat"] * 30 + ["dog"] * 10
    attempts = {
        model: [Attempt(said, [label]) for label in labels] for model, said in (("tuned", "cat"), ("constant", "dog"))
    }
    measures = {model: measured(own, CLASSES) for model, own in attempts.items()}
    found = Contest(CLASSES, attempts["tuned"], range(40), measures, constant_from_training=True).judged()
    assert (found["learned"], found["warnings"]) == (False, ["The model gives one and the same answer to all 40 rows."])
    assert "against 25.0% for the training rows' best constant answer" in found["verdict"]
