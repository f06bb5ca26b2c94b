"""Frames are taken by true time, and the model is told that time."""

import os
import resource
import struct
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import psutil
import pytest
from harness import ALL_FULL, assert_matches_reference, modes, problems_of
from PIL import Image
from ranks import ENGINES, train_on
from toys import chat, clip

import seetune
from seetune.commands.inputs import read_inputs
from seetune.config.dialects.llamafactory import resolve
from seetune.core.errors import BadRow
from seetune.data.batching.collation import decode
from seetune.data.media.decoder import decode_video, probe_video
from seetune.data.media.frame_sampling import Sampling


def video_row(source, **fields):
    return chat("<video>", "A", videos=[source if isinstance(source, list) else str(source)], **fields)


def levels_at(file, numbers):
    """Of those frames, by decoding the whole file."""
    with av.open(str(file)) as container:
        levels = [frame.to_ndarray(format="rgb24")[20:, 20:].mean() for frame in container.decode(video=0)]
    return [levels[int(number)] for number in numbers]


@pytest.fixture
def taken(job):
    """The grey level of each frame that is taken, and each video step's time position, from 0."""

    def of(row, **settings):
        family, _, corpus = read_inputs(*resolve(job(rows=[row], **settings)), lambda _: None)
        (sample,) = corpus.example(0).sequences
        (media,) = sample.media
        times = family.vision.positions(sample)[0][sample.input_ids == family.config.video_token_id]
        levels = [np.asarray(frame)[20:, 20:].mean() for frame in decode(media, timeout=60)]
        return levels, (times[:: len(times) // media.grid[0]] - times[0]).tolist()

    return of


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "mpeg4"),
        ("a.mkv", "mpeg4"),
        ("a.avi", "mpeg4"),
        ("b.mp4", "libx264"),
        ("a.ts", "libx264"),
        ("a.webm", "libvpx"),
    ],
)
def test_the_container_does_not_matter(taken, tmp_path, name, codec):
    levels, times = taken(video_row(file := clip(tmp_path / name, 40, codec=codec)))
    assert levels == levels_at(file, np.linspace(0, 39, 8))
    assert times == [0, 2, 4, 6]


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.ts", "libx264"),
        pytest.param("a.mp4", "libx264", marks=pytest.mark.full),
        pytest.param("a.mkv", "mpeg4", marks=pytest.mark.full),
    ],
)
def test_a_capped_clip_is_still_seen_to_its_end(taken, tmp_path, name, codec):
    minute = clip(tmp_path / name, 1800, fps=30, codec=codec)
    levels, times = taken(video_row(minute), video_maxlen=8)
    assert levels == levels_at(minute, np.linspace(0, 1799, 8))
    assert times == [0, 30, 60, 90]  # 15 s a step, at two positions a second


def test_an_uneven_frame_rate(taken, tmp_path):
    # Ten frames in the first second, then one a second.
    uneven = clip(tmp_path / "a.mkv", 14, times=[*range(10), 10, 20, 30, 40])
    assert taken(video_row(uneven), video_maxlen=5)[0] == levels_at(uneven, [0, 10, 11, 12, 13])


def test_time_positions_rise_above_two_frames_a_second(taken, tmp_path):
    file = clip(tmp_path / "a.mp4", 20)
    assert taken(video_row(file), video_fps=4)[1] == taken(video_row(file, fps=4))[1] == [0, 1, 2, 3]


def test_a_list_of_frames_keeps_its_declared_rate(taken, tmp_path):
    frames = [str(tmp_path / f"{number}.png") for number in range(8)]
    for number, frame in enumerate(frames):
        Image.new("L", (84 + number, 56), 30 * number).save(frame)
    assert taken(video_row(frames, fps=0.5)) == ([30 * number for number in range(8)], [0, 8, 16, 24])
    assert taken(chat("<video>", "A", video=frames))[1] == [0, 2, 4, 6]


def test_a_phones_rotation_is_applied(tmp_path):
    video = bytearray(clip(tmp_path / "a.mp4", 5).read_bytes())
    # The track header's matrix, for a quarter turn counter-clockwise. So the bright corner goes to the lower left.
    struct.pack_into(">9i", video, video.index(b"tkhd") + 44, 0, -(2**16), 0, 2**16, 0, 0, 0, 0, 2**30)
    (tmp_path / "turned.mp4").write_bytes(video)
    width, height, times, *_ = probe_video(str(tmp_path / "turned.mp4"), Sampling(2, 1, 8), timeout=60)
    (frame,) = decode_video(str(tmp_path / "turned.mp4"), times, (width, height), (width, height), timeout=60)
    assert (frame.size, frame.getpixel((2, 81))[0] > 200, frame.getpixel((2, 2))[0] < 50) == ((56, 84), True, True)


@pytest.mark.parametrize("family", [pytest.param("qwen2_vl", marks=pytest.mark.full), "qwen2_5_vl"])
def test_images_and_video_in_one_row_match_the_reference(job, rows_with_video, family):
    assert_matches_reference(job(family, rows_with_video, **ALL_FULL), rows_with_video)


@pytest.mark.parametrize("engine", ["fsdp3", pytest.param("deepspeed3", marks=pytest.mark.full)])
def test_one_rank_with_video_and_one_without(job, rows_with_video, engine):
    settings = job(rows=rows_with_video, per_device_train_batch_size=1, **modes("frozen", "frozen", "full"))
    assert_matches_reference(settings | ENGINES[engine], rows_with_video, train_on(2), step_rows=2)


def test_smolvlm_takes_each_frame_as_one_tile(job, rows_with_video):
    settings = job("smolvlm", rows_with_video, max_steps=1, **ALL_FULL)
    assert next(seetune.show(settings, row=4)).text.count("<global-img>") == 9
    assert seetune.train(settings).metrics["skipped_steps"] == 0


def test_broken_files_are_named(job, tmp_path):
    for name in ("cut.mp4", "cut.mkv"):
        os.truncate(file := clip(tmp_path / name, 300), file.stat().st_size // 2)
    (tmp_path / "text.mp4").write_text("not a video")
    rows = [video_row(name) for name in ("cut.mp4", "cut.mkv", "text.mp4")]
    assert problems_of(job(rows=rows), quick=True) == [(row, "error", "damaged_media") for row in (1, 2, 3)]


def own_children():
    return set(psutil.Process().children())


def test_a_decoder_that_never_returns_is_killed(tmp_path):
    os.mkfifo(tmp_path / "silent.mp4")  # opening it waits for a writer
    sound, before = str(clip(tmp_path / "a.mp4", 10)), own_children()
    with ThreadPoolExecutor(1) as thread:  # its decoder is new, so it is not among those from before
        with pytest.raises(BadRow, match="takes over media_timeout"):
            thread.submit(probe_video, str(tmp_path / "silent.mp4"), Sampling(2, 1, 8), timeout=0.3).result()
        assert own_children() <= before
        assert thread.submit(probe_video, sound, Sampling(2, 1, 8), timeout=60).result()[:2] == (84, 56)


def test_files_are_closed(tmp_path):
    file, before = str(clip(tmp_path / "a.mp4", 5)), own_children()

    def read():
        width, height, times, *_ = probe_video(file, Sampling(2, 1, 8), timeout=60)
        return decode_video(file, times, (width, height), (28, 28), timeout=60)

    with ThreadPoolExecutor(1) as thread:  # a new thread gets a decoder of its own
        thread.submit(read).result()
        (decoder,) = own_children() - before
        decoder.rlimit(resource.RLIMIT_NOFILE, (32, 32))
        assert [len(thread.submit(read).result()) for _ in range(50)] == [1] * 50
