"""Rows and media are known by what they hold, never by a file's name, size or time."""

import hashlib
import os
import pickle
import shutil
import time

import pytest
import toys
from observing import pixels_fed
from PIL import Image, ImageFile
from reading import corpus_of
from toys import chat

import seetune
from seetune.core.errors import BadRow
from seetune.data.batching.collation import decode
from seetune.data.media import finder as media_files


def paint(path, colour):
    """Every such file has the same size and mtime."""
    Image.new("RGB", (56, 56), colour).save(path, "BMP")
    os.utime(path, ns=(0, 0))
    return str(path)


@pytest.fixture
def settled(monkeypatch):
    """The clock is a minute ahead, so each file is older than the coarsest file system's tick."""
    now = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: now() + 60 * 10**9)


@pytest.fixture
def reads(monkeypatch):
    """The names of the files that are read for their digest, but for seetune's code and a new index."""
    names, read = [], hashlib.file_digest

    def noted(file, digest):
        if not os.fspath(file.name).endswith((".py", ".partial")):
            names.append(os.fspath(file.name)[-5:])
        return read(file, digest)

    monkeypatch.setattr(hashlib, "file_digest", noted)
    return names


def stop_the_clock_of(path, monkeypatch):
    """As on a file system whose times are so coarse that the file changes within one tick."""
    status, stat = path.stat(), os.stat
    monkeypatch.setattr(time, "time_ns", lambda: status.st_ctime_ns)
    monkeypatch.setattr(os, "stat", lambda name, **options: status if name == str(path) else stat(name, **options))


@pytest.mark.parametrize("coarse_clock", [False, True])
def test_a_picture_of_equal_size_and_mtime_is_another_row(job, tmp_path, monkeypatch, coarse_clock):
    if coarse_clock:
        paint(tmp_path / "a.bmp", "red")
        stop_the_clock_of(tmp_path / "a.bmp", monkeypatch)
    settings = job(rows=[chat("<image>", "A", images=[paint(tmp_path / "a.bmp", "red")])])
    red = corpus_of(settings)
    paint(tmp_path / "a.bmp", "blue")
    blue = corpus_of(settings)
    assert red.column("digest") != blue.column("digest")
    assert red.column("content") != blue.column("content")
    with pytest.raises(BadRow, match="a.bmp has changed"):
        decode(red.example(0).media[0], 60)


def test_a_data_file_of_equal_size_and_mtime_is_read_again(job):
    for animal in ("cat", "dog"):
        settings = job(rows=[chat("Q", animal)])
        os.utime(settings["dataset"], ns=(0, 0))
        (row,) = seetune.show(settings)
        assert row.spans[1][0].startswith(animal)


@pytest.mark.parametrize("video", ["a.mp4", ["a.bmp", "b.bmp"]])
def test_a_video_that_is_replaced_is_a_bad_row(job, tmp_path, video):
    toys.clip(tmp_path / "a.mp4", 5), paint(tmp_path / "a.bmp", "red"), paint(tmp_path / "b.bmp", "red")
    (media,) = corpus_of(job(rows=[chat("<video>", "A", videos=[video])])).example(0).media
    assert decode(media, 60)
    toys.clip(tmp_path / "a.mp4", 6), paint(tmp_path / "b.bmp", "blue")
    with pytest.raises(BadRow, match="has changed") as raised:
        decode(media, 60)
    assert raised.value.kind == "damaged_media"


def test_a_touched_or_copied_picture_is_the_same(job, tmp_path):
    original = corpus_of(job(rows=[chat("<image>", "A", images=[paint(tmp_path / "a.bmp", "red")])]))
    (tmp_path / "a.bmp").touch()
    assert decode(original.example(0).media[0], 60)
    copy = shutil.copy(tmp_path / "a.bmp", tmp_path / "b.bmp")
    copied = corpus_of(job(rows=[chat("<image>", "A", images=[str(copy)])]))
    for column in ("digest", "content", "first_media"):
        assert original.column(column) == copied.column(column)


def test_each_picture_is_read_once_and_a_second_start_reads_none(job, tmp_path, settled, reads):
    a, b = paint(tmp_path / "a.bmp", "red"), paint(tmp_path / "b.bmp", "blue")
    settings = job(rows=[chat("<image>", f"A{number}", images=[name]) for number, name in enumerate([a, b, a, a])])
    corpus_of(settings)
    assert reads == ["jsonl", "a.bmp", "b.bmp"]
    media_files._digest_once.cache_clear()  # as in a new process
    corpus_of(settings)
    assert reads[3:] == ["jsonl", "arrow"]


def test_a_video_that_rows_share_is_read_once(job, tmp_path, monkeypatch, settled, reads):
    requests, send = [], pickle.dump  # to the decoder's process
    monkeypatch.setattr(pickle, "dump", lambda request, pipe: requests.append(request) or send(request, pipe))
    toys.clip(tmp_path / "a.mp4", 5)
    corpus_of(job(rows=[chat("<video>", str(number), videos=["a.mp4"]) for number in range(3)]))
    assert (reads.count("a.mp4"), sum("a.mp4" in str(request) for request in requests)) == (1, 1)


def test_a_rows_content_is_the_same_for_any_model_and_settings(job, tmp_path):
    toys.noise(tmp_path / "a.png", 200, 200), toys.clip(tmp_path / "a.mp4", 20)
    box = {"ref": ["cat"], "bbox": [[1, 2, 30, 40]]}
    rows = [
        chat("<image>", "<ref-object><bbox>", images=["a.png"], objects=box),
        chat("<image>", "<ref-object><bbox>", images=["a.png"], objects=box | {"bbox": [[1, 2, 30, 41]]}),
        chat("<image>", "<ref-object><bbox>", images=["a.png"], objects=box | {"ref": ["dog"]}),
        chat("<video>", "A", videos=["a.mp4"]),
        chat("Q", "A"),
        chat("Q", "A", system="S"),
        chat("Q", "A", tools=[{"name": "f"}]),
        chat("QA", "A"),
    ]
    content = corpus_of(job(rows=rows)).column("content").tolist()
    assert len(set(content)) == len(rows)
    other = job("smolvlm", rows, default_system="Be brief.", cutoff_len=40, video_fps=5, mask_history=True)
    assert corpus_of(other).column("content").tolist() == content
    parts = [{"type": "text", "text": letter} for letter in "QA"]
    assert corpus_of(job(rows=[chat(parts, "A")])).column("content").tolist() == content[-1:]


def test_a_pairs_content_has_both_sides(job):
    rows = [{"prompt": "Q", "chosen": chosen, "rejected": rejected} for chosen, rejected in ("AB", "AC", "CB", "BA")]
    assert len(set(corpus_of(job(rows=rows, stage="dpo")).column("content"))) == 4


def test_chat_sees_a_rewritten_file_anew_and_decodes_the_same_one_once(checkpoint, tmp_path, monkeypatch):
    decoded, prepare = [], ImageFile.ImageFile.load_prepare
    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", lambda image: decoded.append(1) or prepare(image))
    talk, counts = seetune.Chat(model_name_or_path=checkpoint("qwen2_5_vl"), max_new_tokens=1, use_cpu=True), []
    with pixels_fed() as calls:
        for colour in ("red", "blue", "blue"):
            talk.ask("What?", image=paint(tmp_path / "a.bmp", colour))
            counts.append(len(decoded))
    assert [(patches[:, 0] > 0).tolist() for patches in calls] == [[True] * 16, [False] * 16]  # the red channel
    assert 0 < counts[0] < counts[1] == counts[2]
