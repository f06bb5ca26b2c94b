"""Pictures of more than 8 bits keep their contrast."""

import struct
import zlib

import av
import numpy as np
import pytest
from harness import problems_of
from observing import pixels_of_answer
from PIL import Image
from toys import chat

import seetune
from seetune.commands.inputs import read_inputs
from seetune.config.dialects.llamafactory import resolve
from seetune.data.batching.collation import decode

FULL = np.linspace(0, 255, 56)


def ramp(low, high, dtype=np.uint16):
    return np.tile(np.linspace(low, high, 56).astype(dtype), (56, 1))


def write(path, values):
    Image.fromarray(values).save(path)
    return chat("<image>", "A", images=[str(path)])


def write_by_ffmpeg(path, frames, layout, codec, **options):
    """Pillow writes no 16-bit colour."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=2, width=56, height=56, pix_fmt=layout, options=options)
        for values in frames:
            frame = av.VideoFrame(56, 56, layout)
            rows = np.zeros((56, frame.planes[0].line_size // 2), ">u2" if layout.endswith("be") else "<u2")
            rows[:, : values[0].size] = values.reshape(56, -1)
            frame.planes[0].update(rows.tobytes())
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return str(path)


@pytest.fixture
def media_of(job):
    def of(row, **settings):
        _, _, corpus = read_inputs(*resolve(job(rows=[row], **settings)), lambda _: None)
        return corpus.example(0).media

    return of


@pytest.fixture
def fed(media_of):
    """The first line of each picture or frame."""
    return lambda row, **settings: [
        np.asarray(frame, dtype=float)[0] for media in media_of(row, **settings) for frame in decode(media, 60)
    ]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.png", ramp(0, 4095)),
        ("a.png", ramp(0, 1023)),
        ("a.pgm", ramp(0, 4095)),
        ("a.tiff", ramp(0, 16383).astype(">u2")),
        ("a.tiff", ramp(0, 255, np.int32)),
        ("a.tiff", ramp(0, 10**9, np.int32)),
        ("a.tiff", ramp(-1024, 3071, np.int32)),
        ("a.tiff", ramp(0, 1, np.float32)),
        ("a.tiff", ramp(-1, 1, np.float32)),
        ("a.tiff", ramp(0, 4095, np.float32)),
    ],
)
def test_the_bits_in_use_span_black_to_white(fed, tmp_path, name, values):
    np.testing.assert_allclose(fed(write(tmp_path / name, values))[0][:, 0], FULL, atol=1)


@pytest.mark.parametrize(
    ("name", "layout", "options"),
    [
        ("a.png", "rgb48be", {"pred": "paeth"}),
        ("a.png", "rgba64be", {}),
        ("a.png", "ya16be", {"pred": "sub"}),
        ("a.ppm", "rgb48be", {}),
        ("a.tiff", "rgb48le", {"compression_algo": "raw"}),
        ("a.tiff", "rgb48le", {"compression_algo": "lzw"}),
    ],
)
def test_16_bit_colour_keeps_its_low_bytes(fed, tmp_path, name, layout, options):
    colours = [ramp(0, 4095)] if layout == "ya16be" else [ramp(0, 4095), ramp(4095, 0), ramp(0, 2000)]
    values = np.dstack([*colours, *[ramp(65535, 65535)] * ("a" in layout)])
    file = write_by_ffmpeg(tmp_path / name, [values], layout, name[2:], **options)
    wanted = np.broadcast_to(np.dstack(colours)[0] * (255 / 4095), (56, 3))
    np.testing.assert_allclose(fed(chat("<image>", "A", images=[file]))[0], wanted, atol=0.51)


def packed_tiff(path, planes):
    """Big-endian and compressed, which neither Pillow nor FFmpeg writes. Each plane has the same values."""
    data, (count, *_) = zlib.compress(planes[0].tobytes()), planes.shape
    kind = {"u": 1, "i": 2, "f": 3}[planes.dtype.kind]
    tags = {256: 56, 257: 56, 258: 8 * planes.itemsize, 259: 8, 262: min(count, 2), 277: count, 278: 56, 339: kind}
    entries = {tag: struct.pack(">HHIH2x", tag, 3, 1, value) for tag, value in (tags | {284: min(count, 2)}).items()}
    for tag, value, place in ((273, 32, 8), (279, len(data), 20)):
        entries[tag] = struct.pack(">HHII", tag, 4, count, place if count > 1 else value)
    data += bytes(len(data) % 2)
    head = b"MM\0*" + struct.pack(">7I", 32 + len(data), *[32] * 3, *[len(data)] * 3)
    path.write_bytes(head + data + struct.pack(">H", len(entries)) + b"".join(sorted(entries.values())) + bytes(4))
    return chat("<image>", "A", images=[str(path)])


@pytest.mark.parametrize("dtype", [">i2", ">i4", ">f4"])
def test_compressed_big_endian_numbers_are_not_swapped(fed, tmp_path, dtype):
    row = packed_tiff(tmp_path / "a.tiff", ramp(-1024, 3071, dtype)[None])
    np.testing.assert_allclose(fed(row)[0][:, 0], FULL, atol=1)


@pytest.mark.parametrize("values", [ramp(0, 255, np.uint8), ramp(0, 4095), ramp(0, 1, np.float32)])
@pytest.mark.parametrize("orientation", [1, 3])
def test_a_tiff_may_say_that_zero_is_white(fed, tmp_path, values, orientation):
    file, tag = tmp_path / "a.tiff", bytes.fromhex("0601030001000000")
    Image.fromarray(values).save(file, tiffinfo={274: orientation})
    file.write_bytes(file.read_bytes().replace(tag + b"\1", tag + b"\0"))
    wanted = FULL[::-1] if orientation == 1 else FULL
    np.testing.assert_allclose(fed(chat("<image>", "A", images=[str(file)]))[0][:, 0], wanted, atol=1)


def test_colour_planes_are_refused_if_their_low_bytes_matter(job, tmp_path):
    rows = [packed_tiff(tmp_path / f"{top}.tiff", ramp(0, top, ">u2")[None].repeat(3, 0)) for top in (4095, 65535)]
    assert problems_of(job(rows=rows)) == [(1, "error", "unsupported_media")]


def test_a_full_range_picture_keeps_its_pixels_and_its_identity(job, media_of, fed, tmp_path):
    row = write(tmp_path / "a.png", values := ramp(3000, 50000))
    assert fed(row)[0][:, 0].tolist() == (values[0] / 257).round().tolist()
    assert (len(media_of(row)[0].identity), problems_of(job(rows=[row]))) == (6, [])


@pytest.mark.parametrize("as_file", [False, True])
def test_frames_share_one_scale(fed, tmp_path, as_file):
    frames = [ramp(0, 1000), ramp(0, 4095)]
    video = [write(tmp_path / f"{n}.png", values)["images"][0] for n, values in enumerate(frames)]
    video = write_by_ffmpeg(tmp_path / "a.mkv", frames, "gray16le", "ffv1") if as_file else video
    assert [line.max() for line in fed(chat("<video>", "A", videos=[video]))] == [62, 255]


def with_hot_pixel():
    values = ramp(0, 4095)
    values[9, 9] = 65535
    return values


@pytest.mark.parametrize("values", [ramp(29000, 30000), with_hot_pixel(), ramp(0, 0.01, np.float32)])
def test_a_picture_that_would_be_flat_is_refused_before_training(job, fed, tmp_path, values):
    row = write(tmp_path / "a.tiff", values)
    with pytest.raises(seetune.DataError, match="set pixel_range"):
        seetune.train(job(rows=[row]))
    np.testing.assert_allclose(fed(row, pixel_range=f"{values[0, 0]},{values[0, -1]}")[0][:, 0], FULL, atol=1)


def test_the_key_decides_and_makes_another_picture(job, media_of, fed, tmp_path):
    row = write(tmp_path / "a.png", ramp(1000, 2000))
    ranges = [None, "0,8000", [1500, 1600], "image"]
    ends = [fed(row, pixel_range=given)[0][[0, -1], 0].tolist() for given in ranges]
    assert ends == [[62, 125], [32, 64], [0, 255], [0, 255]]
    assert len({media_of(row, pixel_range=given)[0].identity for given in ranges}) == 4
    found = [problems_of(job(rows=[row], pixel_range=given)) for given in (None, "image", "0,65535", "0,255")]
    assert found == [[(1, "warning", "deep_picture")], [], *[[(1, "warning", "flat_picture")]] * 2]


def test_a_full_check_names_white_on_transparent_and_keeps_the_row(job, tmp_path):
    rows = [
        write(tmp_path / f"{ink}.png", np.dstack([ramp(ink, ink), ramp(0, 255)]).astype(np.uint8)) for ink in (0, 255)
    ]
    settings = job(rows=[*rows, write(tmp_path / "plain.png", ramp(255, 255, np.uint8))])
    assert (problems_of(settings), seetune.check(settings).rows_kept) == ([(2, "warning", "flat_picture")], 3)


def test_what_is_not_a_number_is_black_and_sets_no_scale(fed, tmp_path):
    values = ramp(-5, 5, np.float32)
    values[0, 20:22] = np.nan, np.inf
    assert fed(write(tmp_path / "a.tiff", values))[0][[0, 20, 21, 28, 55], 0].tolist() == [0, 0, 255, 130, 255]


@pytest.mark.parametrize("given", ["4095", "4095,0", "0,inf", "auto", "0,1,2", True])
def test_a_wrong_range_is_refused(job, given):
    with pytest.raises(seetune.ConfigError, match="pixel_range.*0,4095"):
        seetune.train(job(pixel_range=given))


def test_chat_uses_the_range_of_the_run(job, tmp_path):
    row = write(tmp_path / "a.png", ramp(29000, 30000))
    settings = job(rows=[row], pixel_range="29000,30000", max_steps=1)
    seetune.train(settings)
    talk = seetune.Chat(settings["output_dir"], max_new_tokens=2)
    Image.fromarray(((ramp(29000, 30000) - 29000) * 0.255).round().astype(np.uint8)).save(tmp_path / "plain.png")
    deep, plain = (pixels_of_answer(talk, image=tmp_path / name) for name in ("a.png", "plain.png"))
    np.testing.assert_allclose(deep, plain, atol=0.02)  # one level of 255, after normalising
