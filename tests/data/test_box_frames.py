"""Boxes in plain text are converted from the frame that box_frame names, and refused where it is needed."""

import pytest
from harness import learned, problems_of
from observing import tokens_fed
from PIL import Image
from toys import chat, clip
from transformers import AutoTokenizer

import seetune
from seetune.commands.inputs import read_inputs
from seetune.config.dialects.llamafactory import resolve

SMALL = {"image_max_pixels": 262144}
"""Qwen2.5-VL then sees the photo at 672 x 364."""


@pytest.fixture(autouse=True)
def photos(tmp_path):
    for name, size in (("photo", (1920, 1080)), ("twin", (1920, 1080)), ("square", (112, 112))):
        Image.new("RGB", size, "white" if name == "photo" else "grey").save(tmp_path / f"{name}.jpg")


def about(answer, *names, question=""):
    return chat("<image>" * len(names or [0]) + question, answer, images=[f"{n}.jpg" for n in names or ["photo"]])


@pytest.fixture
def answers(shown):
    return lambda *rows, **settings: [
        learned(row)[-1].partition("<|im_end|>")[0] for row in shown(*rows, **SMALL | settings)
    ]


@pytest.fixture
def errors(job):
    def of(*rows, **settings):
        problems = seetune.check(job(rows=rows, **SMALL | settings), quick=True).problems
        return {problem.row: problem.message for problem in problems if problem.severity == "error" and problem.row}

    return of


FORMS = [
    "It is at [{0}, {1}, {2}, {3}].",
    "[{0},{1},{2},{3}] and ({0}, {1}, {2}, {3})",
    "<|box_start|>({0},{1}),({2},{3})<|box_end|>",
    '```json\n[{{"bbox_2d": [\n  {0},\n  {1},\n  {2},\n  {3}\n], "label": "No. 7"}}]\n```',
    '{{"point_2d": [{0}, {1}], "size": [12, 34]}}',
    '{{"point_2d": [[{0}, {1}], [{2}, {3}]]}}',
    "<bbox>{0} {1} {2} {3}</bbox>",
    '{{"x1": {0}, "y1": {1}, "x2": {2}, "y2": {3}}} or xmin={0}, ymin={1}, xmax={2}, ymax={3}',
    '{{"bbox": [{0}, {1}, {2}, {1}, {2}, {3}, {0}, {3}]}}',
    "<quad>({0},{1}),({2},{1}),({2},{3}),({0},{3})</quad>",
]
WRITTEN = {"pixels": (960, 270, 1920, 1080), "fractions": (0.5, 0.25, 1, 1.0), "thousandths": (500, 250, 1000, 1000)}


@pytest.mark.parametrize(
    ("family", "frame", "wanted"),
    [
        *(("qwen2_5_vl", frame, (336, 91, 672, 364)) for frame in WRITTEN),
        ("qwen3_vl", "pixels", (500, 250, 1000, 1000)),
        ("qwen2_vl", "fractions", (500, 250, 1000, 1000)),
        ("kimi_vl", "thousandths", (0.5, 0.25, 1.0, 1.0)),
    ],
)
def test_only_the_numbers_change(answers, family, frame, wanted):
    forms = [form for form in FORMS if family != "kimi_vl" or "<|" not in form]
    got = answers(*(about(form.format(*WRITTEN[frame])) for form in forms), family=family, box_frame=frame)
    assert got == [form.format(*wanted) for form in forms]


def test_questions_thoughts_and_calls_are_converted(shown):
    row = about("A", question="What is in [960, 540, 1920, 1080]?")
    call = {"function": {"name": "zoom", "arguments": {"bbox_2d": [0, 0, 960, 540]}}}
    row["messages"][1] |= {"reasoning_content": "Look at [0, 540, 960, 1080].", "tool_calls": [call]}
    (fed,) = shown(row, box_frame="pixels", **SMALL)
    assert all(box in fed.text for box in ("[336, 182, 672, 364]", "[0, 182, 336, 364]", "[0, 0, 336, 182]"))


def test_unset_it_is_refused_only_where_pixels_are_resized(errors, answers):
    rows = [about(form.format(40, 20, 90.5, 50)) for form in FORMS]
    refused = errors(*rows)
    assert [row for row, message in refused.items() if "set box_frame" in message] == list(range(1, len(rows) + 1))
    as_written = [row["messages"][1]["content"] for row in rows]
    assert answers(*rows, box_frame="model") == answers(*rows, family="qwen3_vl") == as_written
    assert answers(*(about(text, "square") for text in as_written)) == as_written


def test_pixels_that_cannot_be_thousandths_are_refused(errors):
    assert "set box_frame" in errors(about("[960, 540, 1920, 1080]"), family="qwen3_vl")[1]


@pytest.mark.parametrize(("family", "doubted"), [("qwen2_5_vl", [1, 2, 3]), ("qwen2_vl", [1, 2])])
def test_in_the_models_frame_they_stay_and_get_a_warning_if_they_cannot_be_right(job, answers, family, doubted):
    texts = ['{"bbox_2d": [960, 540, 1920, 1080]}', "[0.5, 0.5, 1.0, 1.0]", "(500,500),(999,999)", "[10, 10, 300, 300]"]
    rows, settings = list(map(about, texts)), {"family": family, "box_frame": "model"}
    assert problems_of(job(rows=rows, **SMALL, **settings)) == [(row, "warning", "doubtful_box") for row in doubted]
    assert answers(*rows, **settings) == texts


def test_lists_that_are_no_boxes_stay(job, answers, tmp_path):
    texts = ["[1, 2, 3, 4]", "[45, 30, 15, 10]", "(1, 2), (3, 4)", "[10, 20]", "[10, 20, 30, 40, 50]"]
    assert answers(*map(about, texts), box_frame="pixels") == texts
    assert problems_of(job(rows=[about(texts[0])], box_frame="pixels")) == [(1, "warning", "doubtful_box")]
    times = chat("<video>", "[12, 20, 31, 40]", videos=[str(clip(tmp_path / "a.mp4", 4, size=(100, 60)))])
    others = [about("[1990, 2000, 2010, 2020]"), chat("Sort it.", "[10, 20, 30, 40]"), times]
    assert answers(*map(about, texts), *others) == [*texts, *(row["messages"][1]["content"] for row in others)]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_a_charts_values_and_a_graphs_points_need_no_frame(answers, family):
    texts = ["Sales were [120, 340, 980, 2500].", "(1.5, 2), (3, 4.5)", "(2, 3), (5, -1), (12, 4)", "(960, 540)"]
    assert answers(*map(about, texts), family=family) == texts


def test_what_stays_as_written_while_boxes_are_converted_is_named(job):
    texts = ["click(960, 540)", '{"bbox": [10, 20, 30, 40, 0.9, 3]}', '{"point_2d": [960, 540]}', "[10, 20, 30]"]
    rows = list(map(about, texts))
    assert problems_of(job(rows=rows, box_frame="pixels")) == [(row, "warning", "doubtful_box") for row in (1, 2)]
    assert problems_of(job(rows=rows[:2])) == []


def test_a_box_that_its_frame_cannot_hold_is_an_error(errors, tmp_path):
    Image.new("RGB", (200, 200)).save(tmp_path / "a.pdf")
    texts = [
        "[960, 540, 2500, 1080]",
        '{"bbox": [900, 500, 40, 40]}',
        '{"bbox": [50, 50, 50, 90]}',
        "[0.1, 0.1, 0.5, 0.5]",
    ]
    rows = [*map(about, texts), chat("<image>", "[10, 10, 50, 50]", images=["a.pdf"])]
    assert list(errors(*rows, box_frame="pixels")) == [1, 2, 3, 4, 5]
    assert list(errors(about("[96, 54, 192, 108]"), box_frame="fractions")) == [1]
    assert list(errors(about("[10, 10, 300, 100]", "square"))) == [1]


def test_with_several_pictures_it_must_be_clear_or_not_matter(errors, answers):
    box = "[56, 54, 96, 108]"
    assert "image_id" in errors(about(box, "photo", "square"), box_frame="pixels")[1]
    first_turn = chat("<image>", box, "<image>", "B", images=["photo.jpg", "square.jpg"])
    assert errors(first_turn, box_frame="pixels") == {}
    assert answers(about(box, "photo", "twin"), box_frame="pixels") == ["[20, 18, 34, 36]"]
    fractions = about("[0.5, 0.5, 1, 1]", "photo", "square")
    assert answers(fractions, box_frame="fractions", family="qwen3_vl") == ["[500, 500, 1000, 1000]"]


@pytest.mark.parametrize(
    ("frame", "name", "box"), [("pixels", "photo", "[960, 540, 1920, 1080]"), (None, "fit", "[280, 280, 560, 560]")]
)
def test_a_box_follows_a_shrunk_picture(shown, tmp_path, frame, name, box):
    Image.new("RGB", (560, 560)).save(tmp_path / "fit.jpg")
    (row,) = shown(about(box, name), box_frame=frame, on_overlong="shrink", cutoff_len=200)
    _, rows, columns = row.image_grid_thw[0]
    assert learned(row) == [f"[{7 * columns}, {7 * rows}, {14 * columns}, {14 * rows}]<|im_end|>\n"]


def test_accepted_answers_are_converted_like_the_learned_one(job):
    row = {"image": "photo.jpg", "question": "Where?", "answer": ["[0, 0, 960, 540]", "At [960, 540, 1920, 1080]."]}
    _, _, corpus = read_inputs(*resolve(job(rows=[row], box_frame="pixels", **SMALL)), lambda _: None)
    assert corpus.example(0).accepted == ("At [336, 182, 672, 364].",)


def test_a_part_with_its_own_size(answers):
    def sized(side, box):
        return chat([{"type": "image", "image": "photo.jpg", "resized_height": side, "resized_width": side}], box)

    rows = sized(280, "[140, 140, 280, 280]"), sized(300, "[150, 150, 300, 300]")
    assert answers(*rows) == ["[140, 140, 280, 280]", "[154, 154, 308, 308]"]
    assert answers(sized(280, "[960, 540, 1920, 1080]"), box_frame="pixels") == ["[140, 140, 280, 280]"]


def test_paligemmas_boxes_have_y_first(answers, errors):
    row = about("<loc0256><loc0512><loc0768><loc1023> cat ; <loc0000><loc0000><loc0512><loc0256> dog")
    assert answers(row) == ["[336, 91, 671, 273] cat ; [0, 0, 168, 182] dog"]
    assert answers(row, box_frame="model") == [row["messages"][1]["content"]]
    assert list(errors(about("<loc0256><loc0512><loc0768><loc1023><seg001> cat"), about("<loc0256> cat"))) == [1, 2]


def test_a_chat_converts_its_questions_as_training_did(job, tmp_path):
    question = "What is in [960, 540, 1920, 1080]?"
    settings = job(rows=[about("A", question=question)], box_frame="pixels", max_steps=1, **SMALL)
    seetune.train(settings)
    seetune.export(settings["output_dir"], to=tmp_path / "export")
    for model in (settings["output_dir"], tmp_path / "export"):
        with tokens_fed() as calls:
            seetune.chat(model, question, image=tmp_path / "photo.jpg", max_new_tokens=1)
        assert "[336, 182, 672, 364]?" in AutoTokenizer.from_pretrained(model).decode(calls[-1].flatten())
