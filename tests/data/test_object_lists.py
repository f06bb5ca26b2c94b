"""`<object-list>` is written in each family's own format, and an answer in that format is read back."""

import json
import math
import random
from dataclasses import replace

import pytest
from harness import learned
from PIL import Image
from toys import chat

import seetune
from seetune.config.dialects.llamafactory import resolve
from seetune.core.conversation import Object, ObjectList, Visual
from seetune.data.corpus import Corpus
from seetune.data.detections import detections_in, read_boxes
from seetune.families import load_family
from seetune.families.declared import DECLARED

OBJECTS = {"ref": ["cat", "dog", "cat"], "bbox": [[0, 56, 56, 84], [28, 28, 84, 56], [56, 0, 84, 28]]}
CLASSES = (
    *("WBC", "0", "white-king", '3" nail', "can of beer", "St. Bernard", "box", "the end", "a", "type A+", "猫"),
    *("it's {new}", "A, B; C", "back\\slash", "Platelets (small)", "-", "none", "in"),
    *("1. Healthy", "- x", "A*", "this is fine", "Total:", "[x]", '"quoted"', "{", "**b**", "look at"),
)
SQUARE = Visual("image", (), 1000, 1000)


def listed(objects=OBJECTS, answer="<object-list>", images=("a.png",)):
    return chat("<image>" * len(images) + "Find.", answer, images=list(images), objects=objects)


@pytest.fixture
def family_of(job):
    """A declared model's format is put on InternVL's toy, since all of them use the same class."""

    def load(name, **settings):
        family = load_family(resolve(job("internvl" if name in DECLARED else name, **settings))[0], print)
        if name in DECLARED and name != "internvl":
            family.vision.boxes = DECLARED[name].boxes
        return family

    return load


def qwen2(label, *boxes):
    return f"<|object_ref_start|>{label}<|object_ref_end|>" + "".join(f"<|box_start|>{b}<|box_end|>" for b in boxes)


LINES = "cat [500, 0, 750, 250]\ndog [250, 250, 750, 500]\ncat [0, 500, 500, 750]"


def as_json(*boxes, key="bbox_2d"):
    return json.dumps([{key: box, "label": label} for box, label in zip(boxes, ("cat", "dog", "cat"), strict=True)])


@pytest.mark.parametrize(
    ("family", "settings", "wanted", "empty"),
    [
        ("smolvlm", {}, f" {LINES}", " none"),
        ("qwen2_5_vl", {}, as_json([56, 0, 84, 28], [28, 28, 84, 56], [0, 56, 56, 84]), "[]"),
        (
            "qwen2_5_vl",
            {"box_tokens": True},
            qwen2("cat", "(56,0),(84,28)", "(0,56),(56,84)") + "\n" + qwen2("dog", "(28,28),(84,56)"),
            "none",
        ),
        (
            "qwen2_vl",
            {},
            qwen2("cat", "(500,0),(750,250)", "(0,500),(500,750)") + "\n" + qwen2("dog", "(250,250),(750,500)"),
            "none",
        ),
        (
            "qwen2_vl",
            {"box_tokens": False},
            as_json([500, 0, 750, 250], [250, 250, 750, 500], [0, 500, 500, 750]),
            "[]",
        ),
        (
            "internvl",
            {},
            "<ref>cat</ref><box>[[500, 0, 750, 250], [0, 500, 500, 750]]</box>\n"
            "<ref>dog</ref><box>[[250, 250, 750, 500]]</box>",
            "none",
        ),
        ("internvl", {"box_format": "list"}, LINES, "none"),
    ],
)
def test_a_row_is_written_in_its_familys_format(shown, family, settings, wanted, empty):
    rows = shown(listed(), listed({"ref": [], "bbox": [], "bbox_type": "real"}), family=family, **settings)
    ends = ("<|im_end|>\n", "<end_of_utterance>\n")
    assert [learned(row)[0].removesuffix(ends[0]).removesuffix(ends[1]) for row in rows] == [wanted, empty]


@pytest.mark.parametrize(
    ("family", "wanted"),
    [
        ("qwen_vl", "<ref>cat</ref><box>(100,200),(500,999)</box><box>(600,700),(800,900)</box>"),
        ("paligemma", "<loc0205><loc0102><loc1023><loc0512> cat ; <loc0717><loc0614><loc0922><loc0819> cat"),
        ("gemma4", '[{"box_2d": [200, 100, 1000, 500], "label": "cat"}, {"box_2d": [700, 600, 900, 800], '),
        ("glm4v", '[{"label": "cat", "bbox_2d": [100,200,500,1000]}, {'),
        ("kimi_vl", '[{"bbox_2d": [0.1, 0.2, 0.5, 1.0], "label": "cat"}, {'),
        ("qwen3_vl", '[{"bbox_2d": [100, 200, 500, 1000], "label": "cat"}, {'),
    ],
)
def test_the_other_formats(family_of, family, wanted):
    objects = Object("cat", (0.6, 0.7, 0.8, 0.9)), Object("cat", (0.1, 0.2, 0.5, 1))
    assert family_of(family).vision.list_text(ObjectList(SQUARE, objects)).startswith(wanted)


@pytest.mark.parametrize(
    "family",
    ["smolvlm", "qwen_vl", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "kimi_vl", "internvl", "paligemma", "gemma4", "glm4v"],
)
def test_what_is_written_is_read_back(family_of, family):
    vision, draw = family_of(family).vision, random.Random(0)
    plain, thin = Visual("image", (), 1920, 1080), Visual("image", (), 6000, 20)
    for image in (plain, thin, replace(plain, width=280, height=560, resized_from=(1920, 1080))):
        media, _ = vision.measure(image, 1)
        scale = vision.box_scale(media)
        steps = media.on_source([10 ** -(vision.boxes.decimals or 0) / side for side in scale])
        slack = [1.01 * step * side + 0.01 for step, side in zip(steps, image.file_size, strict=True)] * 2
        for labels in ([], *([label] for label in CLASSES), draw.sample(CLASSES, len(CLASSES))):
            corners = [[draw.uniform(0, 0.45) + half for half in (0, 0, 0.55, 0.55)] for _ in labels]
            text = vision.list_text(ObjectList(image, tuple(map(Object, labels, map(tuple, corners)))))
            found, malformed = read_boxes(text, media, vision)
            assert (sorted(one["label"] for one in found), malformed) == (sorted(labels), 0), text
            for one in found:
                wanted = image.in_pixels(corners[labels.index(one["label"])])
                assert all(abs(a - b) <= most for a, b, most in zip(one["bbox"], wanted, slack, strict=True)), text
        specks = Object("dot", (0.5, 0.5, 0.5001, 0.5001)), Object("dot", (0.9999, 0.1, 1, 0.2))
        assert len(detections_in(vision.list_text(ObjectList(image, specks)), media, vision)) == 2


A, B = [10, 10, 60, 60], [70, 70, 90, 90]


def test_chatty_and_cut_off_answers(family_of):
    vision = family_of("smolvlm").vision
    media, _ = vision.measure(SQUARE, 1)
    for text, wanted, malformed in [
        (f"The white cell is at {A}, and there is a Red Cell at {B}.", [("white cell", A), ("Red Cell", B)], 0),
        (f"Sure!\n\n1. **WBC**: {A}\n2. RBC {B}\n\nThat is all.", [("WBC", A), ("RBC", B)], 0),
        (f"- can {A}\n- tin can {B}", [("can", A), ("tin can", B)], 0),
        (f"WBC {A}\nRBC [70, 70, 9", [("WBC", A)], 1),
        (f'```json\n[\n\t{{"bbox_2d": {A}, "label": "a"}},\n\t{{"bbox_2d": {B}, "la', [("a", A), ("", B)], 0),
        (f"<|begin_of_box|>[{{'label': 'cat', 'bbox_2d': {A}}}]<|end_of_box|>", [("cat", A)], 0),
        (f'[{{"bbox_2d": {A}, "label": "\\ud83d"}}]', [("?", A)], 0),
        ("<loc0000><loc0256><loc0512><loc0768><seg001> cat ; <loc0001><loc0002>", [("cat", [250, 0, 750, 500])], 1),
        ("a [900, 0, 1200, 50]\nb [1100, 0, 1200, 50]\nc [60, 60, 10, 10]", [("a", [900, 0, 1000, 50])], 2),
        (str(A), [("", A)], 0),
        ("I see no cell.", [], 0),
    ]:
        reading = read_boxes(text, media, vision)
        assert ([(one["label"], one["bbox"]) for one in reading.detections], reading.malformed) == (wanted, malformed)


def test_each_box_has_the_confidence_of_its_own_tokens(family_of):
    family = family_of("qwen2_5_vl")
    parts = {f"<think>猫 {B}</think>\n\n猫 ": 0.01, str(A): 0.9, "\n狗 ": 0.02, str(B): 0.4, "<|im_end|>": 0.03}
    tokens = [(token, math.log(chance)) for text, chance in parts.items() for token in family.tokenizer.encode(text)]
    ids, log_probs = zip(*tokens, strict=True)
    text = family.renderer.without_thought(family.renderer.text_of(ids))
    spans = family.renderer.token_spans(ids, log_probs, text)
    found = detections_in(text, family.vision.measure(SQUARE, 1)[0], family.vision, spans)
    assert {one["label"]: one["confidence"] for one in found} == pytest.approx({"猫": 0.9, "狗": 0.4})


def test_the_index_keeps_the_exact_boxes_and_a_crowd_is_not_learned(job, tmp_path):
    Image.new("RGB", (1920, 1080)).save(tmp_path / "a.png")
    objects = {"ref": ["c", "b", "a"], "bbox": [[1, 503, 77.5, 900], [9, 3, 50, 60], [2, 3, 400, 500]]}
    rows = [listed(objects | {"ignored": ["crowd", "difficult", None]}), listed({"bbox": []}), chat("Q", "A")]
    config, _ = resolve(job(rows=rows))
    family = load_family(config, print)
    first, empty, plain = map(Corpus(config, family, print, language_trains=True).example, range(3))
    assert first.objects == (
        {"label": "a", "bbox": [2, 3, 400, 500]},
        {"label": "b", "bbox": [9, 3, 50, 60], "ignored": "difficult"},
        {"label": "c", "bbox": [1, 503, 77.5, 900], "ignored": "crowd"},
    )
    assert [one["label"] for one in json.loads(family.renderer.text_of(first.label))] == ["a", "b"]
    assert (len(first.media[0].boxes), empty.objects, plain.objects) == (2, (), None)


def test_lists_that_would_be_learned_wrongly_are_refused(job, shown):
    cases = {
        "no objects to fill": chat("<image>", "<object-list>", images=["a.png"]),
        "has no bbox": listed({"boxes": [A], "labels": ["cat"]}),
        "are 3 and 1": listed(OBJECTS | {"ref": ["cat"]}),
        "are 3 and 2": listed(OBJECTS | {"ref": ["cat", " ", "dog"]}),
        "no points": listed({"ref": ["cat"], "bbox": [[5, 5]]}),
        "difficult or crowd": listed(OBJECTS | {"ignored": [True, None, None]}),
        "needs one image": listed(images=["a.png"] * 2),
        "takes all objects": listed(answer="<object-list><bbox>"),
    }
    problems = [problem for problem in seetune.check(job(rows=list(cases.values()))).problems if problem.row]
    assert [words in problem.message for words, problem in zip(cases, problems, strict=True)] == [True] * len(cases)
    assert learned(*shown(chat("Q", "Write \\<object-list>."))) == ["Write <object-list>.<|im_end|>\n"]
