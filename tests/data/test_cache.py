"""What is kept in SEETUNE_CACHE: that it is current, that its faults are explained, and that it harms nothing."""

import ctypes
import os
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from harness import assert_identical
from PIL import Image
from reading import corpus_of, picture_row
from torch.nn.modules.module import register_module_forward_pre_hook
from toys import chat, noise

import seetune
from seetune.core.errors import DataError, ResourceError

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's forks and capabilities")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SEETUNE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def settings(job, tmp_path):
    """Its second step has the first one's features."""
    noise(tmp_path / "a.png", 56, 56)
    return job(rows=[chat("<image>Q", "A <|vision_pad|>", images=["a.png"])], num_train_epochs=2)


def ids(settings, **overrides):
    return [row.input_ids for row in seetune.show(settings, **overrides)]


@contextmanager
def read_only(folder):
    """Root may write anywhere, so this thread gives up its capabilities meanwhile."""
    paths, libc = [folder, *folder.rglob("*")], ctypes.CDLL(None)
    header, own = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    libc.capget(header, own)
    for path in paths:
        path.chmod(0o555)
    libc.capset(header, (ctypes.c_uint32 * 6)(0, *own[1:]))
    try:
        yield
    finally:
        libc.capset(header, own)
        for path in paths:
            path.chmod(0o755)


def test_a_special_token_that_the_tokenizer_has_already_makes_another_index(settings):
    before = ids(settings)
    after = ids(settings, add_special_tokens="<|vision_pad|>")
    assert before != after == ids(settings, add_special_tokens="<|vision_pad|>", overwrite_cache=True)


@pytest.mark.parametrize("damage", ["cut off", "empty", "zeroed tokens"])
def test_a_damaged_index_is_rebuilt(settings, cache, damage):
    wanted, tokens = ids(settings), corpus_of(settings).example(0).sequences[0].input_ids.tobytes()
    (index,) = cache.glob("index/*.arrow")
    whole = index.read_bytes()
    index.unlink()
    index.write_bytes({"cut off": whole[:-100], "empty": b""}.get(damage, whole.replace(tokens, bytes(len(tokens)))))
    assert ids(settings) == wanted


@on_linux
def test_a_read_only_cache_serves_a_current_index_and_explains_a_stale_one(settings, cache, tmp_path):
    wanted = seetune.train(settings, feature_cache_size=0, output_dir=tmp_path / "wanted").output_dir
    (tmp_path / "a.png").touch()
    with read_only(cache):
        assert_identical(seetune.train(settings).output_dir, wanted)
        noise(tmp_path / "a.png", 60, 60)
        with pytest.raises(ResourceError, match="Permission denied.*SEETUNE_CACHE"):
            ids(settings)


def before_a_picture_is_opened(act, monkeypatch):
    plain = Image.open

    def opened(*arguments, **options):
        act()
        return plain(*arguments, **options)

    monkeypatch.setattr(Image, "open", opened)


def test_a_data_file_that_changes_while_it_is_read_is_not_indexed(settings, monkeypatch):
    def append():
        with Path(settings["dataset"]).open("a") as file:
            file.write("\n")

    before_a_picture_is_opened(append, monkeypatch)
    with pytest.raises(DataError, match="rows.jsonl changed while it was being read"):
        corpus_of(settings)


@on_linux
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), r"killed for memory while indexing from \S+ row \d+ to \S+ row"),
        (lambda: bytearray(2**60), r"memory ran out at \S+rows.jsonl row 300\b"),
    ],
)
def test_a_worker_that_fails_is_explained(job, cache, tmp_path, monkeypatch, fault, message):
    parent, rows = os.getpid(), [chat("Q", "A")] * 600
    rows[299] = picture_row(noise(tmp_path / "a.png", 30, 30))

    def fail_in_a_worker():
        if os.getpid() != parent:
            fault()

    before_a_picture_is_opened(fail_in_a_worker, monkeypatch)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    with pytest.raises(ResourceError, match=message):
        corpus_of(job(rows=rows))
    assert not [*cache.glob("index/*.arrow"), *cache.glob("index/*.partial")]


def test_only_our_own_features_are_removed(settings, cache):
    name = "0" * 32
    ours = [f"seetune-{name}/{name}", f"seetune-{'1' * 32}/{name}.partial"]
    theirs = ["mine/notes.txt", f"{name}/{name}", f"seetune-{name}/notes.txt"]
    for file in (cache / "features" / file for file in ours + theirs):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
        os.utime(file.parent, (0, 0))
    seetune.train(settings)
    assert {str(file.relative_to(cache / "features")) for file in cache.glob("features/*/*")} == set(theirs)


def test_files_follow_the_umask(settings, cache):
    modes = {}

    def note(*_):
        modes.update({path: path.stat().st_mode & 0o666 for path in cache.rglob("*") if path.is_file()})

    before = os.umask(0o002)
    try:
        with register_module_forward_pre_hook(note):
            seetune.train(settings)
    finally:
        os.umask(before)
    assert {path.relative_to(cache).parts[0] for path in modes} >= {"index", "features"}
    assert set(modes.values()) == {0o664}
