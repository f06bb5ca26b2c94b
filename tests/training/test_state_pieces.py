"""A checkpoint's state goes in pieces of 1 GB, which the ranks write side by side."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from ranks import train_on
from safetensors.torch import load_file

from seetune.config.schema import HardwareSettings
from seetune.core.digests import file_digest
from seetune.distributed.process_group import join
from seetune.training.checkpoints.state import StateStore

NAMES, KEYS = "abcde", ("weight", "exp_avg")


class LargeShape(tuple):
    """It counts as a quarter of a piece, so that two parameters with their moments fill one."""

    def numel(self):
        return 2**26


def value_of(name, key):
    return torch.full((2, 3), ord(name) + KEYS.index(key) / 2)


def save_and_load(settings):
    folder, loaded, counts = Path(settings["output_dir"]), {}, []
    engine = SimpleNamespace(
        shapes=dict.fromkeys(NAMES, LargeShape((2, 3))),
        state_keys=KEYS,
        read=value_of,
        write=lambda name, key, value: loaded.update({(name, key): value}),
        set_update_count=counts.append,
    )
    with join(HardwareSettings(use_cpu=True)) as (ranks, watchdog):
        store = StateStore(engine, ranks, settings["writers"], watchdog)
        digests = store.save(folder, step=1)
        progress = SimpleNamespace(updates=7)
        store.load(SimpleNamespace(folder=folder, pieces=store.pieces(), format_version=2, progress=progress))
    assert counts == [7]
    assert digests == {file: file_digest(file) for file in folder.glob("state/*")}
    torch.testing.assert_close(loaded, {(name, key): value_of(name, key) for name in NAMES for key in KEYS})


@pytest.mark.parametrize("writers", [[0], [0, 1]], ids=str)
def test_every_piece_is_written_and_reaches_every_rank(tmp_path, writers):
    (tmp_path / "checkpoint").mkdir()
    train_on(2, work=save_and_load)({"output_dir": tmp_path / "checkpoint", "writers": writers})
    stored = [load_file(tmp_path / f"checkpoint/state/{number}.safetensors") for number in range(3)]
    assert [sorted({name[0] for name in piece}) for piece in stored] == [["a", "b"], ["c", "d"], ["e"]]
