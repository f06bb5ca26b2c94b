"""Host memory does not grow with a step's pictures, and running out of it names the row."""

import gc
import itertools
import re
import resource
import shutil

import faults
import numpy as np
import psutil
import pytest
import torch
import toys
from harness import ALL_FULL, assert_identical, assert_matches_reference, modes
from PIL import Image
from ranks import start, train_on
from torch.nn.modules.module import register_module_forward_hook
from toys import FAMILIES, chat

import seetune
from seetune.commands.inputs import read_inputs
from seetune.config.dialects.llamafactory import resolve
from seetune.data.batching import collation, shelf
from seetune.model.packed import PackedModel

SIDE, WIDTH = 224, 32
BYTES = 3 * SIDE**2
PACK = 8 * BYTES
"""One picture as Qwen's vision encoder takes it: in float32, and twice."""


def pictures(folder, count):
    return [
        chat("<image>", "A", images=[str(toys.noise(folder / f"p{number}.png", SIDE, SIDE))]) for number in range(count)
    ]


def peak_of_live_tensors(settings, counts=lambda tensor: True):
    """After every fifth pass, in all threads. What was there before the run does not count."""
    found, passes = [], itertools.count()

    def live():
        tensors = (one for one in gc.get_objects() if type(one) is torch.Tensor and one.is_cpu and counts(one))
        return sum({one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in tensors}.values())

    def hook(module, *_):
        if isinstance(module, PackedModel) and next(passes) % 5 == 0:
            found.append(live())

    gc.collect()
    gc.freeze()
    with register_module_forward_hook(hook):
        seetune.train(settings | {"overwrite_output_dir": True})
    return max(found)


def seem_larger(factor, change):
    """Pictures and their features report more bytes than they have, so that toys reach the bounds on host memory."""

    def nbytes(tensor):
        is_media = tensor.dtype == torch.uint8 or (tensor.ndim == 2 and tensor.shape[1] == WIDTH)
        is_held = type(tensor) is torch.Tensor and tensor.is_cpu
        return tensor.numel() * tensor.element_size() * (factor if is_media and is_held else 1)

    change(torch.Tensor, "nbytes", property(nbytes))


def all_on_disk(_rank=None, change=setattr):
    seem_larger(2**14, change)


@pytest.fixture
def on_disk(monkeypatch):
    all_on_disk(change=monkeypatch.setattr)


@pytest.mark.full
def test_ten_times_the_accumulation(job, tmp_path, monkeypatch):
    settings = job(rows=pictures(tmp_path, 80), pack_tokens=1, per_device_train_batch_size=1, max_steps=2)
    few = peak_of_live_tensors(settings | {"gradient_accumulation_steps": 4})
    many = settings | {"gradient_accumulation_steps": 40}
    # How far the threads are ahead varies, by the packs that they may hold.
    assert peak_of_live_tensors(many) < few + 2 * 36 * BYTES + 6 * PACK
    seem_larger(shelf.IN_MEMORY // (4 * BYTES), monkeypatch.setattr)
    assert peak_of_live_tensors(many) < few + 6 * PACK


@pytest.mark.full
def test_a_round_of_evaluation(job, tmp_path):
    settings = job(rows=pictures(tmp_path, 41), pack_tokens=1, max_steps=1, do_eval=True, per_device_train_batch_size=1)
    few, many = (peak_of_live_tensors(settings | {"val_size": rows}) for rows in (4, 40))
    assert many < few + 36 * BYTES + 6 * PACK


@pytest.mark.full
def test_features_do_not_pile_up(job, tmp_path, on_disk):
    """The first step writes them, and the second reads them."""
    settings = job(rows=pictures(tmp_path, 40), pack_tokens=1, per_device_train_batch_size=40, num_train_epochs=2)
    tokens = (SIDE // 28) ** 2
    peak = peak_of_live_tensors(settings, counts=lambda tensor: tensor.shape == (tokens, WIDTH))
    assert 0 < peak <= 6 * tokens * WIDTH * 4


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_keeps_pictures_as_bytes(job, tmp_path, family):
    family, _, corpus = read_inputs(*resolve(job(family, rows=pictures(tmp_path, 1))), lambda _: None)
    (media,) = corpus.example(0).media
    assert family.vision.resized(media, collation.decode(media, 60)).dtype == torch.uint8


@pytest.mark.parametrize("ranks", [0, pytest.param(2, marks=pytest.mark.full)])
def test_pictures_from_disk_give_the_reference_update(job, mixed_rows, on_disk, ranks):
    settings = job(**ALL_FULL, pack_tokens=1)
    if ranks:
        settings |= {"per_device_train_batch_size": 4, "zero_stage": 3}
    assert_matches_reference(
        settings, mixed_rows, train_on(2, all_on_disk) if ranks else seetune.train, 8 if ranks else 4
    )


@pytest.mark.full
def test_where_things_wait_changes_no_bit_even_in_a_step_that_is_tried_again(job, tmp_path, monkeypatch):
    settings = job(rows=pictures(tmp_path, 6), pack_tokens=1, per_device_train_batch_size=6, num_train_epochs=2)
    settings |= modes("frozen", "full", "lora")
    with faults.on_row(6, faults.nan_gradient_on_fast_kernel):
        seetune.train(settings, output_dir=tmp_path / "in memory")
        all_on_disk(change=monkeypatch.setattr)
        seetune.train(settings)
    assert_identical(tmp_path / "in memory", tmp_path / "run")


def test_a_cache_that_is_emptied_or_cannot_be_written_ends_no_step(job, tmp_path, monkeypatch, on_disk, capsys):
    monkeypatch.setenv("SEETUNE_CACHE", str(tmp_path / "cache"))
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/pictures").touch()
    rows = pictures(tmp_path, 6)

    def empty(model, batch, log_probs):
        if batch.cached is not None:
            shutil.rmtree(tmp_path / "cache/features", ignore_errors=True)

    with faults.on_row(6, empty), faults.on_row(1, empty):
        assert_matches_reference(
            job(rows=rows * 2, pack_tokens=1, **modes("frozen", "full", "full")), rows * 2, step_rows=6
        )
    assert "cannot wait on disk" in capsys.readouterr().err


def little_memory(rank):
    """Once training has begun, room for ordinary work but not for one very large picture."""

    def limit(*_):
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 400 * 2**20, -1))

    faults.on_row(1, limit)
    faults.on_row(2, limit)


@pytest.mark.parametrize("ranks", [pytest.param(0, marks=pytest.mark.full), 2])
def test_memory_that_runs_out_names_the_row(job, tmp_path, ranks):
    Image.new("1", (13_000, 13_000)).save(tmp_path / "huge.png")
    rows = pictures(tmp_path, 10)
    rows[8] = chat("<image>", "A", images=[str(tmp_path / "huge.png")])
    rows[0] = chat("<image>" + "Long. " * 50, "A", images=rows[0]["images"])  # so that the rehearsal takes this one
    settings = job(rows=rows, disable_shuffling=True, per_device_train_batch_size=1, image_max_pixels=SIDE**2)
    running = start(settings | {"dataloader_num_workers": 1}, ranks, little_memory)
    assert set(running.finish()) == {5}, running.output
    assert re.search(r"rows.jsonl row 9: Host memory ran out while decoding \S+huge.png", running.output)


@pytest.mark.parametrize("shape", [(400_000, 1), (1, 400_000)])
def test_a_very_thin_picture_is_resized_before_it_is_padded(job, tmp_path, shape):
    Image.new("RGB", shape, "red").save(tmp_path / "thin.png")
    rows = [chat("<image>", "A", images=[str(tmp_path / "thin.png")])]
    _, _, corpus = read_inputs(*resolve(job(rows=rows)), lambda _: None)
    (media,) = corpus.example(0).media
    (picture,) = collation.decode(media, 60)
    assert picture.size == media.size
    values = np.asarray(picture) if shape[1] == 1 else np.asarray(picture).swapaxes(0, 1)
    assert (values[0] == (255, 0, 0)).all()
    assert (values[1:] == 255).all()
