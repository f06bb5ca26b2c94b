"""`seetune check`, and the index behind it."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from harness import command, flags, problems_of
from toys import chat, noise, write_rows

import seetune


def test_the_command_reports_all_in_one_pass_without_weights(job, checkpoint, tmp_path):
    shutil.copytree(checkpoint("qwen2_vl"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    noise(tmp_path / "a.png", 112, 112)
    missing = [chat("<image>", str(number), images=[f"{number}.png"]) for number in range(500)]
    rows = [chat("<image>", "A", images=["a.png"]), chat("Q", "A" * 300), chat("Q", ""), *missing]
    settings = flags(job(rows=rows, model_name_or_path=tmp_path / "model", cutoff_len=100))

    as_json = command("check", *settings, "--json")
    found = json.loads(as_json.stdout)
    assert (as_json.returncode, found["rows_read"], found["rows_kept"], len(found["problems"])) == (2, 503, 2, 502)
    assert found["problems"][1] == {
        "file": str(tmp_path / "rows.jsonl"),
        "row": 3,
        "severity": "error",
        "kind": "empty_answer",
        "message": "an answer is missing or empty; fill it in or remove the turn",
    }
    assert (found["lengths"], found["media_tokens"]) == ({"128": 1, "256": 0, "512": 1}, {"16": 1})
    assert found["cutoff_that_fits"] == 360

    readable = command("check", *settings, "on_bad_row=skip", "max_bad_share=1", "--quick")
    assert readable.returncode == 0
    assert len(readable.stdout.splitlines()) < 50
    assert all(
        text in readable.stdout for text in ("missing_media: 500 rows", "and 490 more", "2 of 503 rows are kept")
    )


@pytest.mark.parametrize("mistake", [{"lora_rnak": 4}, {"lora_target": "q_porj"}, {"lr_scheduler_kwargs": "{a: 1}"}])
def test_a_mistake_in_the_settings_is_a_problem_too(job, mistake):
    result = seetune.check(job(**mistake))
    assert [(problem.row, problem.kind) for problem in result.problems] == [(0, "config")]
    assert next(iter(mistake)) in result.refusal


def test_duplicates_and_rows_shared_with_evaluation(job, tmp_path, capsys):
    shutil.copy(noise(tmp_path / "a.png", 60, 60), tmp_path / "copy.png")
    noise(tmp_path / "other.png", 60, 60)
    a, copy, other = (chat("<image>", "A", images=[name]) for name in ("a.png", "copy.png", "other.png"))
    held_out = write_rows(tmp_path / "test.jsonl", [chat("New", "A"), chat("Q", "A")])
    settings = job(rows=[a, other, copy, chat("Q", "A"), a], eval_dataset=held_out)
    shared = (2, "warning", "shared_with_training")
    assert problems_of(settings) == [(3, "warning", "duplicate"), (5, "warning", "duplicate"), shared]
    assert problems_of(settings, quick=True) == problems_of(settings)
    seetune.train(settings, max_steps=1)
    assert "test.jsonl row 2: the row is also trained on" in capsys.readouterr().err


class TestTheIndex:
    @pytest.fixture
    def settings(self, job, tmp_path, monkeypatch):
        monkeypatch.setenv("SEETUNE_CACHE", str(tmp_path / "cache"))
        noise(tmp_path / "a.png", 112, 112)
        return job(
            rows=[chat("<image>", "A", images=["a.png"]), chat("<image>", "B", images=["b.png"])], on_bad_row="skip"
        )

    @staticmethod
    def grids(settings, **overrides):
        return [row.image_grid_thw[0] for row in seetune.show(settings, **overrides)]

    def test_it_is_reused(self, settings):
        def stamp(**overrides):
            self.grids(settings, **overrides)
            (index,) = Path(os.environ["SEETUNE_CACHE"]).glob("index/*.arrow")
            return index.stat().st_mtime_ns

        assert stamp() == stamp(learning_rate=1, seed=1) != stamp(overwrite_cache=True)

    def test_it_notices_media_that_change_or_appear(self, settings, tmp_path):
        assert self.grids(settings) == [[1, 8, 8]]
        noise(tmp_path / "a.png", 56, 112)
        assert self.grids(settings) == [[1, 8, 4]]
        noise(tmp_path / "b.png", 56, 56)
        assert self.grids(settings) == [[1, 8, 4], [1, 4, 4]]

    @pytest.mark.parametrize(
        "change",
        [
            *({"image_max_pixels": 4000}, {"image_min_pixels": 40000}, {"default_system": "Other"}),
            *({"train_on_prompt": True}, {"cutoff_len": 70, "on_overlong": "shrink"}, {"add_tokens": "helpful"}),
        ],
    )
    def test_it_notices_settings(self, settings, change):
        assert next(seetune.show(settings)).labels != next(seetune.show(settings, **change)).labels

    @pytest.mark.full
    def test_indexing_shows_progress_and_decodes_no_pixel(self, job, tmp_path, monkeypatch, capsys):
        noise(tmp_path / "large.jpg", 4000, 3000)
        monkeypatch.delattr("PIL.ImageFile.ImageFile.load_prepare")
        settings = job(rows=[chat("<image>", str(number), images=["large.jpg"]) for number in range(20_000)])
        assert seetune.check(settings, quick=True).rows_kept == 20_000
        assert re.search(r"indexing \S+rows.jsonl: 256 \(1%\)", capsys.readouterr().err)
