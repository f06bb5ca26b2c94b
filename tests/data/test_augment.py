"""What `augment` does to pictures and their boxes. Shapes are drawn, and found again by their colour."""

import json
import re

import numpy as np
import pytest
import toys
from harness import command, flags, learned, problems_of
from PIL import Image, ImageDraw, ImageOps
from toys import chat

import seetune

ALL = "hflip,vflip,crop=0.5,scale=0.4,rotate=30,color,blur,jpeg"
SIZE = 280, 168
GREEN, BLUE = (0, 200, 0), (0, 0, 200)
SHAPES = {GREEN: [30, 20, 110, 70], BLUE: [170, 90, 230, 150]}


@pytest.fixture
def shapes(tmp_path):
    picture = Image.new("RGB", SIZE)
    for colour, (left, top, right, bottom) in SHAPES.items():
        ImageDraw.Draw(picture).rectangle([left, top, right - 1, bottom - 1], colour)
    picture.save(tmp_path / "shapes.png")
    return str(tmp_path / "shapes.png")


def extent(picture, colour):
    """The box around the pixels of that colour, in thousandths, or None."""
    values = np.asarray(picture.convert("RGB")).astype(int)
    own = values[..., int(np.argmax(colour))]
    ys, xs = np.nonzero(2 * own - values.sum(-1) > 90)
    corners = [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1] if len(xs) else None
    return corners and [1000 * value / picture.size[n % 2] for n, value in enumerate(corners)]


def numbers(row):
    """The lists of numbers in the last answer."""
    return [json.loads(found) for found in re.findall(r"\[[\d, ]+\]", learned(row)[-1])]


def with_objects(image, count, **fields):
    objects = {"bbox": list(SHAPES.values())}
    return [
        chat(f"<image>Find {n}.", "<bbox> and <bbox>", images=[image], objects=objects, **fields) for n in range(count)
    ]


def pictured(settings, tmp_path, **options):
    rows = seetune.show(settings, pictures=tmp_path / "shown", **options)
    return [(row, *map(Image.open, row.pictures)) for row in rows]


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl"])
@pytest.mark.parametrize("written", ["objects", "text"])
def test_the_learned_boxes_lie_on_the_shapes(job, shapes, tmp_path, family, written):
    rows = with_objects(shapes, 24)
    if written == "text":
        rows = [chat(f"<image>Find {n}.", str(list(SHAPES.values())), images=[shapes]) for n in range(24)]
    settings = job(family, rows, augment=ALL, box_frame="pixels", image_max_pixels=224 * 140)
    shown = pictured(settings, tmp_path)
    for row, picture in shown:
        scale = (1, 1) if family == "qwen3_vl" else [1000 / side for side in picture.size]
        for colour, box in zip(SHAPES, numbers(row), strict=True):
            box, seen = [value * scale[n % 2] for n, value in enumerate(box)], extent(picture, colour)
            assert box == pytest.approx(seen, abs=40), row.augmented  # the red outline hides the shape's edge
    for change in ("hflip", "vflip", "rotated", "zoomed", "color", "blur", "JPEG"):
        assert 4 <= sum(change in (row.augmented or "") for row, _ in shown) <= 22, change


def test_an_object_list_has_what_is_left_in_the_picture(job, shapes, tmp_path):
    objects = {"ref": ["green", "blue"], "bbox": list(SHAPES.values())}
    rows = [chat(f"<image>Find {n}.", "<object-list>", images=[shapes], objects=objects) for n in range(40)]
    counts = set()
    for row, picture in pictured(job("qwen3_vl", rows, augment="hflip,vflip,crop=0.7,rotate=20"), tmp_path):
        listed = json.loads(re.search(r"(?s)\[.*\]", learned(row)[0])[0])
        boxes = {one["label"]: one["bbox_2d"] for one in listed}
        assert list(boxes.values()) == sorted(boxes.values(), key=lambda box: box[1])
        for name, colour in zip(objects["ref"], SHAPES, strict=True):
            seen = extent(picture, colour)
            if name in boxes:
                assert boxes[name] == pytest.approx(seen, abs=40), row.augmented
            else:
                assert not seen or min(seen) == 0 or max(seen) == 1000
        counts.add(len(boxes))
    assert counts >= {1, 2}


def test_points_and_polygons_follow_and_stay_in_the_picture(job, shapes, tmp_path):
    answer = '{"point_2d": [40, 30]} <quad>(180,100),(220,100),(220,140),(180,140)</quad>'
    rows = [chat(f"<image>Find {n}.", answer, images=[shapes]) for n in range(16)]
    settings = job("qwen3_vl", rows, augment="hflip,vflip,crop=0.6,rotate=40", box_frame="pixels")
    for row, picture in pictured(settings, tmp_path):
        values = list(map(int, re.findall(r"(?<=[\[(, ])\d+", learned(row)[0])))
        for colour, x, y in zip([GREEN] + [BLUE] * 4, values[::2], values[1::2], strict=True):
            x, y = x * picture.width // 1000, y * picture.height // 1000
            assert extent(picture.crop((x - 5, y - 5, x + 6, y + 6)), colour), row.augmented
            assert picture.getpixel((min(x, picture.width - 1), min(y, picture.height - 1))) == (255, 0, 0)


def test_a_flip_gives_the_row_of_the_flipped_file(job, tmp_path):
    plain = toys.noise(tmp_path / "plain.png", 90, 60)
    ImageOps.mirror(Image.open(plain)).save(tmp_path / "mirrored.png")

    def shown(name, box, **settings):
        row = chat("<image>Where?", "<bbox>", images=[name], objects={"bbox": [box]})
        ((row, picture),) = pictured(job("smolvlm", [row], **settings), tmp_path)
        return row.input_ids, row.labels, picture.tobytes()

    assert shown("plain.png", [9, 6, 45, 30], augment="hflip=1") == shown("mirrored.png", [45, 6, 81, 30])


def test_each_epoch_and_seed_has_its_own_changes_wherever_the_row_stands(job, shapes):
    rows = with_objects(shapes, 6)

    def drawn(rows, **options):
        return [(row.augmented, row.text) for row in seetune.show(job(rows=rows, augment=ALL), **options)]

    first = drawn(rows)
    assert drawn(rows[::-1]) == first[::-1]
    assert len({*first, *drawn(rows, epoch=2), *drawn(rows, seed=1), *drawn(rows, data_seed=2)}) == 24


@pytest.mark.parametrize("held_out", [{"val_size": 3, "split_by": "row"}, {"eval_dataset": "others.jsonl"}])
def test_evaluation_rows_are_never_changed(job, shapes, tmp_path, monkeypatch, held_out):
    monkeypatch.chdir(tmp_path)
    rows = with_objects(shapes, 8)
    toys.write_rows(tmp_path / "others.jsonl", rows[5:])
    settings = job(rows=rows if "val_size" in held_out else rows[:5], **held_out)
    both = zip(pictured(settings, tmp_path), pictured(settings, tmp_path, augment="vflip=1"), strict=True)
    same = [(one.text == other.text, a.tobytes() == b.tobytes()) for (one, a), (other, b) in both]
    assert sorted(same) == [(False, False)] * 5 + [(True, True)] * 3


@pytest.mark.parametrize(
    ("question", "answer", "box_frame"),
    [
        ("Where?", "[100, 120, 400, 420]", "model"),
        ("Where?", "At 70 across and 45 down.", "model"),
        ("Where?", "[100, 120, 400, 420]", None),
        ("What is in [100, 120, 400, 420]?", "A square.", None),
        ("Where?", "Click (70, 45).", "pixels"),
        ("Where?", '<point x="25.0" y="26.8">square</point>', "pixels"),
        ("Where?", "click(x=0.25, y=0.27)", None),
        ("Where?", "<loc_107><loc_119><loc_392><loc_416>", None),
        ("Where?", "square 0.25 0.27 0.29 0.30", "fractions"),
    ],
)
def test_a_picture_stays_in_place_if_its_coordinates_cannot_follow(job, shapes, tmp_path, question, answer, box_frame):
    rows = [chat(f"<image>{question}", answer, images=[shapes]), chat("<image>What?", "Shapes.", images=[shapes])]
    settings = job("qwen3_vl", rows, box_frame=box_frame, augment="hflip=1,vflip=1,crop")
    (fixed, picture), (free, _) = pictured(settings, tmp_path)
    (plain, original), _ = pictured(settings, tmp_path, augment="")
    assert (fixed.text, picture.tobytes()) == (plain.text, original.tobytes())
    assert free.augmented.startswith("hflip, vflip")
    assert [row for row, _, kind in problems_of(settings) if kind == "not_moved"] == [1]


def test_such_a_picture_still_gets_the_other_changes(job, shapes):
    rows = [chat(f"<image>Find {n}.", "[100, 120, 400, 420]", images=[shapes]) for n in range(12)]
    drawn = {row.augmented for row in seetune.show(job("qwen3_vl", rows, augment="hflip,rotate,color"))}
    assert drawn == {None, "color"}
    assert problems_of(job("qwen3_vl", rows, augment="color")) == []


def test_a_plain_box_among_pictures_of_other_proportions_stays(job, shapes, tmp_path):
    others = [str(toys.noise(tmp_path / f"{width}.png", width, 84)) for width in (84, 140)]
    rows = [chat("<image><image>Where?", "[100, 120, 400, 420]", images=[shapes, other]) for other in others]
    fixed, moved = seetune.show(job("qwen3_vl", rows, box_frame="thousandths", augment="hflip=1"))
    assert (numbers(fixed), numbers(moved)) == ([[100, 120, 400, 420]], [[600, 120, 900, 420]])


def test_each_box_follows_its_own_picture(job, shapes, tmp_path):
    Image.open(shapes).resize((140, 280)).save(tmp_path / "tall.png")
    objects = {"bbox": [[107, 119, 393, 417], [607, 536, 821, 893]], "bbox_type": "norm1000", "image_id": [0, 1]}
    rows = [chat(f"<image><image>{n}", "<bbox><bbox>", images=[shapes, "tall.png"], objects=objects) for n in range(8)]
    for row, *pictures in pictured(job("qwen3_vl", rows, augment="vflip,rotate=12"), tmp_path):
        for box, picture, colour in zip(numbers(row), pictures, SHAPES, strict=True):
            assert box == pytest.approx(extent(picture, colour), abs=30)


@pytest.mark.parametrize("as_file", [False, True])
def test_all_frames_of_a_video_get_the_same_change(job, shapes, tmp_path, as_file):
    video = str(toys.clip(tmp_path / "clip.mp4", 10)) if as_file else [shapes] * 4
    rows = [chat(f"<video>Find {n}.", "[107, 119, 393, 417]", videos=[video]) for n in range(6)]
    settings = job("qwen3_vl", rows, box_frame="thousandths")
    ((_, *plain),) = pictured(settings, tmp_path, row=1)
    ((_, *flipped),) = pictured(settings, tmp_path, row=1, augment="vflip=1")
    for one, other in zip(plain, flipped, strict=True):
        assert np.mean(np.asarray(ImageOps.flip(one)) == np.asarray(other)) > 0.97  # all but the drawn box
        assert np.mean(np.asarray(one) == np.asarray(other)) < 0.97
    for row, *frames in () if as_file else pictured(settings, tmp_path, augment="hflip,rotate,scale,color"):
        assert len({frame.tobytes() for frame in frames}) == 1
        assert numbers(row)[0] == pytest.approx(extent(frames[0], GREEN), abs=30)


@pytest.mark.parametrize("size", [(1, 1), (2, 300), (900, 3)])
def test_tiny_and_padded_pictures(job, tmp_path, size):
    Image.new("RGB", size, GREEN).save(tmp_path / "thin.png")
    whole = {"bbox": [[0, 0, 1, 1]], "bbox_type": "norm1"}
    rows = [chat(f"<image>{n}", "<bbox>", images=["thin.png"], objects=whole) for n in range(8)]
    settings = job("qwen3_vl", rows)
    plain = [numbers(row) for row in seetune.show(settings)]
    assert [numbers(row) for row, _ in pictured(settings, tmp_path, augment="hflip,vflip,color,blur=9,jpeg")] == plain


@pytest.mark.parametrize("on_overlong", ["shrink", "trim"])
def test_a_row_that_is_too_long_anyway_is_flipped_too(job, shapes, tmp_path, on_overlong):
    row = chat("<image>Where?", "<bbox>" + " and so on" * 9, images=[shapes], objects={"bbox": [SHAPES[GREEN]]})
    settings = job(rows=[row], augment="hflip=1", on_overlong=on_overlong)
    cutoff_len = len(next(seetune.show(settings)).input_ids) - 20
    ((shown, picture),) = pictured(settings, tmp_path, cutoff_len=cutoff_len)
    assert (shown.augmented, len(shown.input_ids) <= cutoff_len) == ("hflip", True)
    box = [1000 * value / picture.size[n % 2] for n, value in enumerate(numbers(shown)[0])]
    assert box == pytest.approx(extent(picture, GREEN), abs=40)
    assert box[0] > 500


def test_longer_numbers_never_get_a_row_cut(job, shapes):
    row = chat("<image>Where?", "<bbox>", images=[shapes], objects={"bbox": [[1, 1, 9, 9]]})
    settings = job("qwen3_vl", [row], augment="hflip=1")
    (plain,) = seetune.show(settings, augment="")
    (tight,), (roomy,) = (seetune.show(settings, cutoff_len=len(plain.input_ids) + more) for more in (2, 3))
    assert (tight.text, tight.augmented) == (plain.text, None)
    assert numbers(roomy) == [[968, 6, 996, 54]]


@pytest.mark.parametrize("change", ["color", "blur", "jpeg"])
def test_a_change_is_seen_in_a_picture_that_is_scaled_far_down(job, tmp_path, change):
    Image.open(toys.noise(tmp_path / "large.png", 28, 28)).resize((1120, 1120), 0).save(tmp_path / "large.png")
    rows = [chat(f"<image>{n}", "A", images=["large.png"]) for n in range(6)]
    settings = job(rows=rows, image_max_pixels=56 * 56)
    ((_, plain),) = pictured(settings, tmp_path, row=1)
    errors = {
        bool(row.augmented): np.abs(np.asarray(picture).astype(int) - np.asarray(plain)).mean()
        for row, picture in pictured(
            settings, tmp_path, augment={"color": "color", "blur": "blur=2"}.get(change, change)
        )
    }
    assert errors[False] == 0
    assert errors[True] > 2


@pytest.mark.parametrize(
    "written",
    [
        "hflip,rotate=5,color",
        "Colour, flip, rotation: 5",
        "[color_jitter, horizontal-flip, rotate(5)]",
        "RandomHorizontalFlip; RandomRotation 5; ColorJitter",
        ["hflip", {"rotate": 5}, "color=0.2"],
        {"color": None, "hflip": True, "rotate": "5", "vflip": False, "blur": 0},
        '{"rotate": 5, "color": 0.2, "hflip": 0.5}',
    ],
)
def test_spellings(job, shapes, written):
    result = seetune.check(job(rows=with_objects(shapes, 2), augment=written), quick=True)
    assert result.augment == "hflip=0.5, rotate=5, color=0.2 in 2 training rows with media"


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("hflip,rotat", "'rotat' is not a change.*rotate"),
        (True, "Name some of hflip, vflip"),
        ("crop=20", "share of a side that is cut off, from 0 to 0.8"),
        ("rotate=-5", "from 0 to 180"),
        ({"rotate": [-5, 5]}, "largest angle"),
        ({"blur": "nan"}, "largest radius"),
        ("flip,hflip=1", "hflip is named twice"),
    ],
)
def test_refusals(job, written, message):
    with pytest.raises(seetune.ConfigError, match=f"(?s)augment.*{message}"):
        seetune.show(job(augment=written))


@pytest.mark.full
def test_the_commands_say_what_is_augmented(job, shapes):
    rows = [*with_objects(shapes, 2), chat("<image>Where?", "[10, 12, 40, 42]", images=[shapes]), chat("Q", "A")]
    settings = flags(job("qwen3_vl", rows, augment="hflip=1"))
    checked = " ".join(command("check", *settings).stdout.split())
    assert "Augmented: hflip=1 in 3 training rows with media, but nothing moves in 1 whose" in checked
    assert "augmented: hflip\n" in command("show", "--epoch", 2, *settings).stdout
