"""`seetune demo`, and its digits."""

import json

import huggingface_hub
import pytest
import toys
from toys import SMOLVLM

import seetune
from seetune.commands.digits import digit_in, write_digits


def test_the_demos_test_images_are_held_out(tmp_path):
    write_digits(tmp_path)
    trained, held_out = (
        {json.loads(line)["images"][0] for line in (tmp_path / name).read_text().splitlines()}
        for name in ("train.jsonl", "test.jsonl")
    )
    assert (len(trained), len(held_out)) == (320, 100)
    assert held_out.isdisjoint(trained)


@pytest.mark.parametrize(
    ("answer", "digit"),
    [("7", 7), ("It is a Seven.", 7), ("This one is 3.", 3), ("1 or 7", None), ("Someone", None), ("17", 17)],
)
def test_the_demo_counts_a_digit_in_any_wording(answer, digit):
    assert digit_in(answer) == digit


@pytest.fixture
def toy_on_the_hub(tmp_path_factory, monkeypatch):
    """A toy under the name of the demo's model, in a hub cache of its own. Nothing is fetched."""
    hub, commit = tmp_path_factory.mktemp("hub"), "1" * 40
    repository = hub / f"models--{SMOLVLM.replace('/', '--')}"
    config, processor = toys.smol_parts("Idefics3")
    config.vision_config.image_size, config.vision_config.patch_size = 256, 64
    processor.image_processor.max_image_size = {"longest_edge": 256}
    toys.save_checkpoint(repository / "snapshots" / commit, config, processor)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(hub))


@pytest.mark.full
@pytest.mark.usefixtures("toy_on_the_hub")
def test_the_demos_steps_on_a_toy(tmp_path):
    assert seetune.demo(tmp_path).test_rows == 100
    assert json.loads((tmp_path / "demo_results.json").read_text()).keys() >= {"accuracy_before", "accuracy_after"}
    assert (tmp_path / "report.html").read_text().count("<img") == 50


def test_the_demo_does_not_replace_a_file_that_was_edited(tmp_path):
    (tmp_path / "digits.yaml").write_text("dataset: mine.jsonl")
    with pytest.raises(seetune.ConfigError, match="would replace .*digits.yaml"):
        seetune.demo(tmp_path)
    assert (tmp_path / "digits.yaml").read_text() == "dataset: mine.jsonl"
