"""Pictures as they really come: turned, transparent, deep, thin, huge, broken, or far away."""

import numpy as np
import pytest
import toys
from factors import tiers
from harness import ALL_FULL, assert_matches_reference, json_of, problems_of
from PIL import ExifTags, Image, ImageOps
from ranks import ENGINES, start, train_on
from reading import picture_row

import seetune


@pytest.fixture
def seen(job, tmp_path):
    """The picture that the model gets for a file."""

    def of(image, name, **options):
        image.save(tmp_path / name, **options)
        (row,) = seetune.show(job(rows=[picture_row(name)]), pictures=tmp_path / "seen")
        return np.asarray(Image.open(row.pictures[0]), dtype=float)

    return of


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tiff"])
@pytest.mark.parametrize("orientation", [2, 3, 6, 7])
def test_exif_rotation_is_applied(seen, name, orientation):
    stored = Image.new("RGB", (112, 56), "white")
    stored.paste("black", (0, 0, 28, 28))
    exif = stored.getexif()
    exif[ExifTags.Base.Orientation] = orientation
    stored.info["exif"] = exif.tobytes()
    wanted = np.asarray(ImageOps.exif_transpose(stored))
    got = seen(stored, name, exif=exif)
    assert got.shape == wanted.shape
    assert np.abs(got - wanted).mean() < 3


def half_transparent(mode):
    image = Image.new("RGBA", (56, 56), (0, 0, 0, 0))
    image.paste((0, 0, 0, 255), (0, 0, 28, 56))
    return image.quantize() if mode == "P" else image.convert(mode)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_goes_on_white(seen, mode):
    got = seen(half_transparent(mode), "a.png")
    assert (got[:, :28].max(), got[:, 28:].min()) == (0, 255)


@pytest.mark.parametrize("name", ["a.png", "a.tiff"])
def test_16_bits_are_scaled_not_clipped(seen, name):
    ramp = np.tile(np.linspace(0, 65535, 56).astype(np.uint16), (56, 1))
    np.testing.assert_allclose(seen(Image.fromarray(ramp), name)[0, :, 0], np.linspace(0, 255, 56), atol=1)


def test_a_palette_is_resolved_before_resizing(seen):
    checkerboard = Image.fromarray((np.indices((2000, 2000)).sum(0) % 2 * 255).astype(np.uint8)).convert("P")
    assert seen(checkerboard, "a.png").mean() == pytest.approx(127.5, abs=2)


def test_cmyk_under_a_wrong_extension(seen):
    got = seen(Image.new("CMYK", (56, 56), (0, 255, 255, 0)), "a.png", format="JPEG")
    np.testing.assert_allclose(got.mean((0, 1)), (255, 0, 0), atol=2)


ODD_SIZES = {(1, 1): [1, 4, 4], (3, 3): [1, 4, 4], (27, 29): [1, 6, 4], (20, 300): [1, 22, 2], (2100, 10): [1, 2, 56]}


@pytest.mark.parametrize("family", ["qwen2_5_vl", "smolvlm"])
def test_tiny_and_thin_pictures_train(job, tmp_path, family):
    settings = job(
        family, [picture_row(toys.noise(tmp_path / f"{w}x{h}.png", w, h)) for w, h in ODD_SIZES], max_steps=1
    )
    assert seetune.train(settings, **ALL_FULL).metrics["skipped_steps"] == 0
    if family != "smolvlm":
        assert [row.image_grid_thw[0] for row in seetune.show(settings)] == list(ODD_SIZES.values())
        assert problems_of(settings) == [(5, "warning", "padded")]


def test_a_huge_picture_is_scaled_to_the_limit(shown, tmp_path):
    Image.new("1", (12_000, 9_000)).save(tmp_path / "huge.png")
    own_limit = picture_row("huge.png") | {"chat_template_kwargs": {"max_pixels": 12 * 28 * 28}}
    assert [row.image_grid_thw for row in shown(picture_row("huge.png"), own_limit)] == [[[1, 46, 62]], [[1, 6, 8]]]


@pytest.fixture
def with_half_a_jpeg(tmp_path):
    """Eight rows, of which the sixth has a sound header and half a body."""
    rows = toys.drawn_rows(tmp_path, [1, 0, 1, 2, 1, 0, 0, 1])
    whole = toys.noise(tmp_path / "half.jpg", 200, 200).read_bytes()
    (tmp_path / "half.jpg").write_bytes(whole[: len(whole) // 2])
    rows[5] = picture_row(tmp_path / "half.jpg")
    return rows


def test_only_a_full_check_finds_half_a_jpeg(job, with_half_a_jpeg):
    settings = job(rows=with_half_a_jpeg)
    assert problems_of(settings, quick=True) == []
    assert problems_of(settings) == [(6, "error", "damaged_media")]
    assert seetune.check(settings).rows_kept == 7


def test_a_file_that_breaks_mid_run_stops_all_ranks(job, with_half_a_jpeg):
    running = start(job(rows=with_half_a_jpeg, per_device_train_batch_size=1, disable_shuffling=True), 2)
    assert running.finish() == [2, 2]
    assert running.output.count("rows.jsonl row 6: ") == 1


@pytest.mark.parametrize("engine", tiers(quick=[("fsdp3",)], full=[(engine,) for engine in ENGINES]))
def test_skipping_it_gives_the_update_without_that_row(job, with_half_a_jpeg, engine):
    settings = job(
        rows=with_half_a_jpeg, on_bad_row="skip", per_device_train_batch_size=2, **ALL_FULL, **ENGINES[engine]
    )
    assert_matches_reference(settings, with_half_a_jpeg[:5] + with_half_a_jpeg[6:], train_on(2))
    (failure,) = json_of(settings["output_dir"], "data_accounts.json")["failed_to_decode"]
    assert "rows.jsonl row 6: " in failure
