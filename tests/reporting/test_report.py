"""The HTML report, in a real browser, and the trackers, through their own clients."""

import sys

import faults
import pytest
import toys
from harness import command, flags, json_of, log_of, modes
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import chat

import seetune
from seetune.reporting import charts

HOSTILE = "<script>document.title='run'</script><img src=x onerror=alert(1)></p>&amp;"


@pytest.fixture
def run(job, tmp_path):
    image = str(toys.noise(tmp_path / "a.png", 90, 60))
    rows = [chat(f"<image>{HOSTILE}", HOSTILE, images=[image]), chat("Q", "A"), chat("Q2", "B")]
    settings = job(rows=rows, per_device_train_batch_size=1, max_steps=6, **modes("lora", "full", "lora"))
    settings |= {"output_dir": tmp_path / "<b>run", "eval_dataset": settings["dataset"], "max_new_tokens": 3}
    with faults.on_row(2, faults.nan_loss(2)):
        return seetune.train(settings).output_dir


@pytest.mark.full
def test_in_a_browser(browser, run, tmp_path):
    seetune.eval(run)
    (tmp_path / "a.png").unlink()
    alone = seetune.report(run, tmp_path / "alone/page.html")
    with browser.new_page(viewport={"width": 400, "height": 800}, offline=True) as page:
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(alone.as_uri())
        assert (page.title(), fetched, page.locator("script").count()) == ("<b>run", [alone.as_uri()], 0)
        assert page.locator("article", has_text=HOSTILE).locator("img").evaluate("image => image.naturalWidth") == 90
        assert [page.locator(f"article .{model}").count() for model in ("base", "tuned")] == [3, 3]
        assert page.locator("figure", has_text="Gradient norm").locator("polyline").count() == 3
        assert (page.locator("#skipped td:last-child").count(), page.locator("line.alarm").count()) == (2, 2)
        assert "teacher-forced" in page.locator("#metrics").inner_text()
        assert "LoRA on" in page.locator("#parts").inner_text()
        assert page.evaluate("document.documentElement.scrollWidth") <= 400


@pytest.mark.full
def test_answers_of_earlier_weights_are_not_shown(run):
    assert "<article>" not in (run / "report.html").read_text()
    seetune.eval(run)
    assert "<article>" in (run / "report.html").read_text()
    seetune.train(run / "seetune_config.yaml", overwrite_output_dir=True)
    assert "<article>" not in (run / "report.html").read_text()


def test_a_run_that_broke_off_and_a_file_that_is_not_ours(job, tmp_path):
    settings = job(per_device_train_batch_size=1, max_nonfinite_steps=1, disable_shuffling=True)
    with faults.on_row(3, faults.nan_loss(3)), pytest.raises(seetune.NonFiniteError):
        seetune.train(settings)
    with (tmp_path / "run/trainer_log.jsonl").open("a") as log:
        log.write('{"current_st')
    (tmp_path / "run/report.html").write_text("mine")
    assert command("report", tmp_path / "run").stdout == f"{tmp_path}/run/seetune-report.html\n"
    assert "Not finished: logged up to step 3 of 33" in (tmp_path / "run/seetune-report.html").read_text()
    assert (tmp_path / "run/report.html").read_text() == "mine"


@pytest.mark.parametrize("values", [[0.0], [5e-5] * 3, [-2, 1e30], [float(n % 7) for n in range(100_000)]], ids=len)
def test_a_curve_stays_inside_its_chart(values):
    (curve,) = charts.chart("", {"": list(enumerate(values, 1))}).curves
    assert 0 < len(curve.points) <= charts.MOST_POINTS
    assert all(0 <= x <= charts.WIDTH and 0 <= y <= charts.HEIGHT for x, y in curve.points)


class TestTrackers:
    def test_tensorboard(self, job):
        output = seetune.train(job(report_to="TensorBoard", val_size=1)).output_dir
        events = EventAccumulator(str(output / "runs")).Reload()
        losses = [line["loss"] for line in log_of(output) if "loss" in line]
        assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(losses)
        assert len(events.Scalars("eval/loss")) == 1

    @pytest.mark.full
    @pytest.mark.long
    def test_wandb_and_swanlab_offline(self, job, tmp_path, monkeypatch):
        for variable in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "SWANLAB_SAVE_DIR", "HOME"):
            monkeypatch.setenv(variable, str(tmp_path))
        monkeypatch.setenv("WANDB_MODE", "offline")
        settings = job(report_to="wandb", use_swanlab=True, swanlab_mode="offline", run_name="named", max_steps=2)
        result = command("train", *(f"{key}={value}" for key, value in settings.items()))
        assert (result.returncode, "report_to:" in result.stderr) == (0, False), result.stderr
        assert result.stdout.startswith('{"epoch"')
        for pattern in ("*.wandb", "*.swanlab"):
            assert b"train/grad_norm" in next((tmp_path / "run/runs").rglob(pattern)).read_bytes()

    @pytest.mark.full
    def test_a_resumed_run_continues_each_trackers_run(self, job, tmp_path, monkeypatch):
        for variable in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "SWANLAB_SAVE_DIR", "HOME"):
            monkeypatch.setenv(variable, str(tmp_path))
        monkeypatch.setenv("WANDB_MODE", "offline")
        settings = job(report_to="all", swanlab_mode="offline", max_steps=3, save_strategy="steps", save_steps=1)
        output = tmp_path / "run"
        for resume in ([], [f"resume_from_checkpoint={output}/checkpoint-1"]):
            result = command("train", *flags(settings), *resume)
            assert (result.returncode, "report_to:" in result.stderr) == (0, False), result.stderr
        run_id = json_of(output, "run.json")["run_id"]
        for pattern in ("*.wandb", "*.swanlab"):
            assert [run_id in file.name for file in (output / "runs").rglob(pattern)] == [True, True]
        events = EventAccumulator(str(output / "runs")).Reload()
        assert [event.step for event in events.Scalars("train/loss")] == [1, 2, 3]

    def test_a_failure_only_warns(self, job, tmp_path, capsys, monkeypatch):
        (tmp_path / "file").touch()
        monkeypatch.setitem(sys.modules, "wandb", None)
        settings = job(report_to="tensorboard,wandb,mlflow", logging_dir=tmp_path / "file", max_steps=1)
        assert seetune.train(settings).metrics["skipped_steps"] == 0
        error = capsys.readouterr().err
        assert all(f"warning: report_to: {name} gets no" in error for name in ("tensorboard", "wandb", "mlflow"))
