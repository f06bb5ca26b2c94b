"""A row's or a part's own clip, frame count and size, and the further ways to give media."""

import base64
import re

import numpy as np
import pandas as pd
import pytest
import toys
from harness import problems_of
from PIL import Image
from toys import chat, clip

import seetune


def part_row(kind, source, **options):
    return chat([{"type": kind, kind: source, **options}, {"type": "text", "text": "Q"}], "A")


@pytest.fixture(params=["file", "list"])
def ten_seconds(request, tmp_path):
    """Two frames a second, of which number n is the grey 10 n."""
    if request.param == "file":
        return str(clip(tmp_path / "ten.mp4", 20, fps=2))
    for number in range(20):
        Image.new("L", (84, 56), 10 * number).save(tmp_path / f"{number}.png")
    return [f"{number}.png" for number in range(20)]


@pytest.fixture
def fed(job, tmp_path):
    return lambda row, **settings: next(seetune.show(job(rows=[row], **settings), pictures=tmp_path / "seen"))


def numbers_of(row):
    return [round(np.asarray(Image.open(file))[20:, 20:].mean() / 10) for file in row.pictures]


ASKED_FOR = [
    ({"video_start": 2, "video_end": 4}, [4, 5, 6, 7, 8]),
    ({"video_start": 8.2}, [17, 18, 19]),
    ({"video_start": 0, "video_end": 1}, [0, 1, 2]),
    ({"video_start": 9, "video_end": 10.4}, [18, 19]),
    ({"nframes": 4}, [0, 6, 12, 19]),
    ({"max_frames": 2}, [0, 19]),
    ({"video_start": 6, "video_end": 9, "nframes": 3}, [12, 15, 18]),
]


def test_the_frames_that_are_asked_for_are_fed(job, ten_seconds, tmp_path):
    rows = [part_row("video", ten_seconds, **options) for options, _ in ASKED_FOR]
    rows += [chat("<video>Q", "A", videos=[ten_seconds], **options) for options, _ in ASKED_FOR]
    fed = seetune.show(job(rows=rows), pictures=tmp_path / "seen")
    assert list(map(numbers_of, fed)) == [wanted for _, wanted in ASKED_FOR] * 2


def test_a_rows_counts_overrule_the_runs(fed, tmp_path):
    file = str(clip(tmp_path / "a.mp4", 20))
    assert len(fed(part_row("video", file, min_frames=10), video_maxlen=6).pictures) == 10
    assert len(fed(part_row("video", file, nframes=8), video_maxlen=6).pictures) == 8
    assert len(fed(part_row("video", file, max_frames=2), video_minlen=6).pictures) == 2


def test_time_stamps_count_from_the_start_of_the_whole_video(fed, ten_seconds):
    row = fed(part_row("video", ten_seconds, video_start=2, video_end=8, nframes=4), family="qwen3_vl")
    assert re.findall(r"<([\d.]+) seconds>", row.text) == ["3.0", "7.0"]


def test_clips_of_one_video_are_no_duplicates(job, ten_seconds):
    assert problems_of(job(rows=[part_row("video", ten_seconds, video_end=end) for end in (2, 4)])) == []


def test_an_empty_or_distant_clip_is_an_error(job, ten_seconds):
    clips = [(4, 2), (0, 0), (11, 12), (2.1, 2.2), (2, 4000)]
    rows = [part_row("video", ten_seconds, video_start=start, video_end=end) for start, end in clips]
    assert problems_of(job(rows=rows)) == [(row, "error", "invalid_clip") for row in range(1, 6)]


@pytest.mark.parametrize(
    ("family", "side", "grid"), [("qwen2_5_vl", 280, 20), ("qwen3_vl", 128, 8), ("qwen2_vl", 1000, 72)]
)
def test_a_size_overrules_the_runs_limits(fed, tmp_path, family, side, grid):
    toys.noise(tmp_path / "a.png", 1120, 840)
    row = fed(part_row("image", "a.png", resized_height=side, resized_width=side), family=family)
    assert row.image_grid_thw == [[1, grid, grid]]


def test_a_resized_picture_has_the_pixels_of_qwen_vl_utils(fed, tmp_path):
    original = Image.open(toys.noise(tmp_path / "a.png", 300, 200))
    (file,) = fed(part_row("image", "a.png", resized_height=280, resized_width=56)).pictures
    assert Image.open(file).tobytes() == original.resize((56, 280)).tobytes()


def test_a_videos_size(fed, ten_seconds):
    row = fed(part_row("video", ten_seconds, resized_height=112, resized_width=84, nframes=4))
    assert row.video_grid_thw == [[2, 8, 6]]
    assert np.asarray(Image.open(row.pictures[0]))[-9:].max() < 9  # stretched, not padded with white
    assert fed(part_row("video", ten_seconds, total_pixels=10 * 2 * 28 * 28)).video_grid_thw == [[10, 2, 2]]


def test_options_without_effect_are_named(job, tmp_path):
    file, frames = str(clip(tmp_path / "a.mp4", 10)), [str(toys.noise(tmp_path / "a.png", 56, 56))] * 2
    rows = {
        "fps": part_row("video", file, fps=1, nframes=4),
        "nframes": part_row("video", file, nframes=40),
        "min_frames": part_row("video", frames, min_frames=4),
        "resized_height": part_row("image", "a.png", resized_height=280),
        "max_pixels": part_row("image", "a.png", resized_height=280, resized_width=280, max_pixels=9999),
    }
    problems = seetune.check(job(rows=[row | {"system": name} for name, row in rows.items()])).problems
    assert [(problem.kind, problem.message.split()[0]) for problem in problems] == [("unused_setting", n) for n in rows]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen_vl", {"resized_height": 280, "resized_width": 280}),
        ("qwen_vl", {"max_pixels": 100}),
        ("kimi_vl", {"min_pixels": 500_000}),
        ("smolvlm", {"min_pixels": 500_000}),
    ],
)
def test_a_size_that_the_model_cannot_take_is_named(job, tmp_path, family, options):
    rows = [part_row("image", str(toys.noise(tmp_path / "a.png", 112, 112)), **options)]
    (problem,) = seetune.check(job(family, rows)).problems
    assert (problem.kind, next(iter(options)) in problem.message) == ("unused_setting", True)
    assert problems_of(job(rows=rows)) == []


def test_a_folder_is_its_frames_in_natural_order_and_is_watched(job, fed, tmp_path):
    def add(number):
        Image.new("L", (56, 56), 10 * number).save(tmp_path / "frames" / f"frame{number}.PNG")

    row = chat("<video>", "A", videos=["frames"])
    assert problems_of(job(rows=[row])) == [(1, "error", "missing_media")]
    (tmp_path / "frames").mkdir()
    assert problems_of(job(rows=[row])) == [(1, "error", "invalid_media")]
    for number in (10, 2, 1):
        add(number)
    for name in ("._frame1.PNG", "Thumbs.db"):
        (tmp_path / "frames" / name).write_text("no picture")
    assert numbers_of(fed(row)) == [1, 2, 10]
    add(3)
    assert numbers_of(fed(row)) == [1, 2, 3, 10]
    (tmp_path / "frames/frame2.PNG").unlink()
    assert numbers_of(fed(row)) == [1, 3, 10]


@pytest.mark.parametrize(
    "encode", [base64.b64encode, base64.encodebytes, lambda b: base64.urlsafe_b64encode(b).strip(b"=")]
)
@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.bmp"])
def test_bare_base64(fed, tmp_path, encode, name):
    Image.new("L", (56, 56), 70).save(tmp_path / name)
    assert numbers_of(fed(chat("<image>", "A", images=[encode((tmp_path / name).read_bytes()).decode()]))) == [7]


def test_base64_in_a_table_that_pandas_wrote(job, tmp_path):
    picture = toys.noise(tmp_path / "a.png", 280, 280)
    cells = {
        "index": [0],
        "image": [base64.b64encode(picture.read_bytes()).decode()],
        "question": ["Q"],
        "answer": ["A"],
    }
    pd.DataFrame(cells).to_csv(tmp_path / "rows.tsv", sep="\t", index=False)
    (row,) = seetune.show(job(dataset=str(tmp_path / "rows.tsv")), pictures=tmp_path / "seen")
    assert Image.open(row.pictures[0]).tobytes() == Image.open(picture).tobytes()


def test_a_name_in_the_letters_of_base64_stays_a_path(job):
    assert problems_of(job(rows=[chat("<image>", "A", images=["objects/" + "ab12" * 16])])) == [
        (1, "error", "missing_media")
    ]


def test_a_png_with_a_large_colour_profile(fed, tmp_path):
    Image.new("RGB", (56, 56), (70, 70, 70)).save(tmp_path / "a.png", icc_profile=bytes(3 * 2**20))
    assert numbers_of(fed(chat("<image>", "A", images=["a.png"]))) == [7]
