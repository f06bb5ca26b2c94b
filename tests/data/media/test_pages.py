"""Every page of a TIFF or PDF is a picture, and what is no page is none."""

import io

import numpy as np
import pypdfium2
import pytest
from harness import ALL_FULL, learned, log_of, problems_of
from observing import pixels_of_answer
from PIL import Image, TiffImagePlugin
from toys import chat

import seetune
from seetune.core.errors import BadRow
from seetune.data.media.images import decode_image, read_header

COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]


def book(path, colours=COLOURS, size=(112, 56), **options):
    first, *rest = (Image.new("RGB", size, colour) for colour in colours)
    first.save(path, save_all=True, append_images=rest, **options)
    return path


def colours_of(row):
    return [tuple(255 * (value > 127) for value in Image.open(file).getpixel((9, 9))) for file in row.pictures]


@pytest.fixture
def fed(job, tmp_path):
    return lambda *rows, **settings: list(seetune.show(job(rows=rows, **settings), pictures=tmp_path / "seen"))


@pytest.mark.parametrize("name", ["a.tiff", "a.pdf"])
def test_one_tag_gives_all_pages_in_its_place(fed, tmp_path, name):
    book(tmp_path / name, resolution=200)
    (row,) = fed(chat("Before<image>After", "A", images=[name]))
    assert colours_of(row) == COLOURS
    assert row.image_grid_thw == [[1, 4, 8]] * 3
    assert row.text.partition("Before")[2].partition("After")[0].count("<|vision_start|>") == 3


def test_each_page_may_have_its_own_tag(job, fed, tmp_path):
    images = [str(book(tmp_path / "a.pdf")), str(book(tmp_path / "b.png", COLOURS[:1]))]
    (row,) = fed(chat("1<image>2<image>3<image>", "A", "4<image>", "B", images=images))
    assert colours_of(row) == [*COLOURS, COLOURS[0]]
    assert all(f"{number}<|vision_start|>" in row.text for number in "1234")
    assert problems_of(job(rows=[chat("<image>" * 3, "A", images=images)])) == [(1, "error", "placeholder_count")]


@pytest.mark.parametrize("name", ["a.tiff", "a.pdf"])
def test_pages_under_videos_are_frames(fed, tmp_path, name):
    book(tmp_path / name)
    (row,) = fed(chat("<video>", "A", videos=[name]))
    assert (colours_of(row), len(row.video_grid_thw)) == (COLOURS, 1)


def test_pages_train_as_their_pictures_do_with_cached_features(job, tmp_path):
    book(tmp_path / "a.tiff")
    singles = [str(book(tmp_path / f"{number}.png", [colour])) for number, colour in enumerate(COLOURS)]
    losses = []
    for images in (["a.tiff"], singles):
        output = tmp_path / f"run{len(images)}"
        rows = [chat("<image>" * len(images), answer, images=images) for answer in "AB"]
        seetune.train(job(rows=rows, max_steps=3, output_dir=str(output)))
        losses.append([line["loss"] for line in log_of(output) if "loss" in line])
    assert losses[0] == losses[1]
    assert len(losses[0]) == 3


def test_thumbnails_pyramid_levels_and_masks_are_no_pages(fed, tmp_path):
    frames = [("RGB", 28, "white", 1), ("RGB", 112, "red", 2), ("RGB", 56, "white", 1), ("1", 112, 1, 4)]
    with TiffImagePlugin.AppendingTiffWriter(str(tmp_path / "a.tiff"), new=True) as file:
        for mode, side, colour, kind in [*frames, ("RGB", 56, "blue", 2)]:
            Image.new(mode, (side, side), colour).save(file, "TIFF", tiffinfo={254: kind})
            file.newFrame()
    # A mask's photometric interpretation is 4, which Pillow does not write.
    tag, content = bytes.fromhex("0601030001000000"), (tmp_path / "a.tiff").read_bytes()
    assert content.count(tag + b"\1") == 1
    (tmp_path / "a.tiff").write_bytes(content.replace(tag + b"\1", tag + b"\4"))
    (row,) = fed(chat("<image>", "A", images=["a.tiff"]))
    assert (colours_of(row), row.image_grid_thw) == ([(255, 0, 0), (0, 0, 255)], [[1, 8, 8], [1, 4, 4]])


@pytest.mark.parametrize("mode", ["L", "P", "I;16", "RGB", "RGBA", "CMYK"])
@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_a_turned_tiffs_pages_are_upright(tmp_path, mode, compression):
    values = np.random.default_rng(0).integers(256, size=(20, 40), dtype=np.uint8)
    page, file = Image.fromarray(values).convert(mode), str(tmp_path / "a.tiff")
    page.save(file, save_all=True, append_images=[page.copy()], tiffinfo={274: 6}, compression=compression)
    for number in range(2):
        assert np.array_equal(np.asarray(decode_image(file, number, (0, 255)))[..., 0], np.rot90(values, -1))


def test_an_animation_that_is_cut_anywhere_is_read_or_named(tmp_path):
    whole, kinds = book(tmp_path / "a.gif", size=(8, 8)).read_bytes(), set()
    for length in range(len(whole)):
        (tmp_path / "cut.gif").write_bytes(whole[:length])
        try:
            read_header(str(tmp_path / "cut.gif"))
        except BadRow as bad:
            kinds.add(bad.kind)
    assert kinds == {"damaged_media"}


def test_a_phones_photo_is_one_picture(job, fed, tmp_path):
    book(tmp_path / "a.jpg", format="MPO")
    row = chat("<image>", "A", images=["a.jpg"])
    assert (colours_of(*fed(row)), problems_of(job(rows=[row]))) == (COLOURS[:1], [])


@pytest.mark.full
@pytest.mark.parametrize("name", ["a.gif", "a.webp", "a.png"])
def test_an_animation_is_named_as_an_image_and_played_as_a_video(job, fed, tmp_path, name):
    book(tmp_path / name, duration=[500, 500, 3000])
    rows = [chat("<image>", "A", images=[name]), chat("<video>", "A", videos=[name])]
    assert [colours_of(row) for row in fed(*rows)] == [COLOURS[:1], COLOURS]
    assert problems_of(job(rows=rows)) == [(1, "warning", "first_frame")]


def test_a_pdfs_page_is_turned_and_has_200_dots_per_inch(fed, tmp_path):
    page, written = Image.new("RGB", (224, 112), "blue"), io.BytesIO()
    page.paste("red", (0, 56, 56, 112))
    page.save(written, "PDF", resolution=200)
    document = pypdfium2.PdfDocument(written.getvalue())
    document[0].set_rotation(90)
    document.save(tmp_path / "no-suffix")
    (row,) = fed(chat("<image>", "A", images=["no-suffix"]))
    assert (Image.open(row.pictures[0]).size, colours_of(row)) == ((112, 224), [(255, 0, 0)])


def test_a_huge_page_is_drawn_at_the_limit(shown, tmp_path):
    document = pypdfium2.PdfDocument.new()
    document.new_page(14_000, 140)
    document.save(tmp_path / "a.pdf")
    (row,) = shown(chat("<image>", "A", images=["a.pdf"]))
    assert row.image_grid_thw == [[1, 4, round(5000 / 28) * 2]]


LOCKED = b"""%%PDF-1.4
1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj
2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj
3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 72 72]>>endobj
4 0 obj<</Filter/Standard/V 1/R 2/P -4/O<%s>/U<%s>>>endobj
trailer<</Root 1 0 R/Encrypt 4 0 R/ID[<00><00>]>>
""" % (b"11" * 32, b"22" * 32)


def test_locked_cut_and_endless_files_are_named(job, tmp_path):
    (tmp_path / "locked.pdf").write_bytes(LOCKED)
    (tmp_path / "cut.pdf").write_bytes(book(tmp_path / "a.pdf").read_bytes()[:300])
    document = pypdfium2.PdfDocument.new()
    for _ in range(2001):
        document.new_page(72, 72)
    document.save(tmp_path / "long.pdf")
    rows = [chat("<image>", "A", images=[name]) for name in ("locked.pdf", "cut.pdf", "long.pdf")]
    problems = seetune.check(job(rows=rows), quick=True).problems
    assert [problem.kind for problem in problems] == ["unsupported_media", "damaged_media", "limit"]
    assert "password" in problems[0].message


@pytest.mark.full
def test_many_threads_render_pdfs(job, tmp_path):
    rows = [chat("<image>", "A", images=[str(book(tmp_path / f"{n}.pdf", size=(30 + n, 30)))]) for n in range(12)]
    settings = job(rows=rows, dataloader_num_workers=4, max_steps=2, **ALL_FULL)
    assert seetune.train(settings).metrics["skipped_steps"] == 0


def test_image_id_counts_pages(shown, tmp_path):
    Image.new("L", (56, 56)).save(tmp_path / "b.tiff", save_all=True, append_images=[Image.new("L", (224, 112))])
    objects = {"bbox": [[0.5, 0.5, 1, 1]], "bbox_type": "norm1", "image_id": [1]}
    (row,) = shown(chat("<image>", "<bbox>", images=["b.tiff"], objects=objects))
    assert learned(row) == ["[112, 56, 224, 112]<|im_end|>\n"]


def test_chat_sees_every_page(job, tmp_path):
    singles = [str(book(tmp_path / f"{number}.png", [colour])) for number, colour in enumerate(COLOURS)]
    model = job()["model_name_or_path"]
    talk = seetune.Chat(model, max_new_tokens=1, use_cpu=True)
    pages = pixels_of_answer(talk, image=book(tmp_path / "a.tiff"))
    assert pages == pixels_of_answer(talk, image=singles)
    assert len(set(map(tuple, pages))) == 3
