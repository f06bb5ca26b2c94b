"""Structured boxes are converted after the final resize."""

import json

import pytest
from harness import learned, problems_of
from PIL import ExifTags, Image
from toys import chat

import seetune

LOWER_RIGHT = [960, 540, 1920, 1080]


@pytest.fixture(autouse=True)
def photo(tmp_path):
    Image.new("RGB", (1920, 1080), "white").save(tmp_path / "photo.jpg")


def boxed(*boxes, images=("photo.jpg",), **objects):
    answer = "<ref-object>" + "<bbox>" * len(boxes)
    return chat("<image>" * len(images), answer, images=list(images), objects={"ref": ["cat"], "bbox": boxes} | objects)


@pytest.mark.parametrize(
    ("family", "wanted"),
    [
        ("qwen2_5_vl", "cat[336, 182, 672, 364][168, 91]<|im_end|>\n"),
        (
            "qwen2_vl",
            "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(500,500),(1000,1000)<|box_end|>"
            "<|box_start|>(250,250)<|box_end|><|im_end|>\n",
        ),
        ("smolvlm", " cat[500, 500, 1000, 1000][250, 250]<end_of_utterance>\n"),
    ],
)
def test_each_familys_convention(shown, family, wanted):
    pixels, fractions = boxed(LOWER_RIGHT, [480, 270]), boxed([0.5, 0.5, 1, 1], [0.25, 0.25], bbox_type="norm1")
    assert [learned(row) for row in shown(pixels, fractions, family=family, image_max_pixels=262144)] == [[wanted]] * 2


def test_a_box_follows_its_own_upright_image(shown, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (120, 60)).save(tmp_path / "turned.jpg", exif=exif)
    (row,) = shown(boxed([30, 60, 60, 120], images=["photo.jpg", "turned.jpg"], image_id=[1]))
    assert learned(row) == ["cat[28, 56, 56, 112]<|im_end|>\n"]


def test_a_box_follows_a_shrunk_image(shown):
    (row,) = shown(boxed(LOWER_RIGHT), on_overlong="shrink", cutoff_len=200)
    _, rows, columns = row.image_grid_thw[0]
    assert learned(row) == [f"cat[{7 * columns}, {7 * rows}, {14 * columns}, {14 * rows}]<|im_end|>\n"]


def test_wrong_structured_boxes_are_errors(job):
    rows = [boxed([0, 0, 3000, 10]), boxed([50, 50, 20, 20]), boxed([1, 2, 3]), boxed(LOWER_RIGHT, image_id=[1])]
    rows.append(boxed(LOWER_RIGHT, ref=["cat", "dog"]))
    assert [kind for _, _, kind in problems_of(job(rows=rows))] == ["invalid_box"] * 4 + ["placeholder_count"]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (chat("<image>", "<bbox>", images=["photo.jpg"]), "no objects"),
        (chat("Find <ref-object>.", "A"), "no objects"),
        (boxed([0.1, 0.2, 0.5, 0.9]), "norm1"),
        (boxed([0, 0, 1, 1]), "norm1"),
        (boxed([0.1, 0.2], bbox_type="real"), "norm1"),
        (boxed([504, 337, 504, 337]), "no area"),
        (boxed([-0.4, 0, 0.5, 0.5], bbox_type="norm1"), "within its upright"),
        (boxed([-40, 0, 50, 50]), "within its upright"),
    ],
)
def test_what_would_be_learned_wrongly_is_refused(job, row, words):
    (problem,) = [problem for problem in seetune.check(job(rows=[row])).problems if problem.row]
    assert (problem.severity, words in problem.message) == ("error", True)


def test_a_closed_or_escaped_tag_is_text(shown):
    rows = shown(chat("Answer in <bbox> tags.", "<bbox>1,2,3,4</bbox>"), chat("Q", "Write \\<bbox>."))
    assert [learned(row) for row in rows] == [["<bbox>1,2,3,4</bbox><|im_end|>\n"], ["Write <bbox>.<|im_end|>\n"]]


def test_thousandths_and_corners_just_outside(shown):
    rows = boxed([-0.4, -3, 1922, 540]), boxed([0, 0, 1000, 500], bbox_type="norm1000")
    assert [learned(row) for row in shown(*rows, image_max_pixels=262144)] == [["cat[0, 0, 672, 182]<|im_end|>\n"]] * 2


def test_a_name_is_escaped_in_json_and_nowhere_else(shown):
    name, answer = '3" nail \\ 钉', '[{"bbox_2d": <bbox>, "label": "a <ref-object>"}, {"label": "<ref-object>"}]'
    objects = {"ref": [name] * 3, "bbox": [LOWER_RIGHT]}
    (row,) = shown(chat('<image>Find: "<ref-object>"', answer, images=["photo.jpg"], objects=objects))
    assert [item["label"] for item in json.loads(learned(row)[0].partition("<|im_end|>")[0])] == [f"a {name}", name]
    assert f'Find: "{name}"' in row.text


def test_pictures_show_boxes_where_the_model_reads_them(job, tmp_path):
    for frame, box in (("model", [336, 182, 672, 364]), ("pixels", LOWER_RIGHT)):
        rows = [boxed(LOWER_RIGHT), chat("<image>", str(box), images=["photo.jpg"])]
        for row in seetune.show(job(rows=rows, image_max_pixels=262144, box_frame=frame), pictures=tmp_path / "seen"):
            seen = [Image.open(row.pictures[0]).getpixel((x, 300)) for x in (330, 336, 345)]
            assert seen == [(255, 255, 255), (255, 0, 0), (255, 255, 255)]


def test_a_name_is_escaped_in_a_piece_of_json(shown):
    (row,) = shown(chat("<image>", '"label": "<ref-object>"', images=["a.png"], objects={"ref": ['3" nail']}))
    assert learned(row) == ['"label": "3\\" nail"<|im_end|>\n']
