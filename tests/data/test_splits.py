"""What `val_size` keeps on one side, and the pictures that evaluation shares with training."""

import re
import shutil
from itertools import combinations

import numpy as np
import pytest
from harness import json_of
from hypothesis import given
from hypothesis import strategies as st
from reading import corpus_of
from toys import chat, clip, noise, write_rows

import seetune
from seetune.data.splitting import hold_out


@pytest.fixture
def about(tmp_path):
    """A row about the pictures of those names, which are drawn if need be."""

    def row(answer, *names, **fields):
        for name in names:
            if not (tmp_path / f"{name}.png").exists():
                noise(tmp_path / f"{name}.png", 30, 30)
        return chat("<image>" * len(names) + "Q", str(answer), images=[f"{name}.png" for name in names], **fields)

    return row


def held(settings, **changes):
    return sorted(corpus_of(settings | changes).held_out().tolist())


def splits(settings):
    return {tuple(held(settings, seed=seed)) for seed in range(12)}


def test_rows_that_share_a_picture_stay_on_one_side(job, about, tmp_path):
    shutil.copy(noise(tmp_path / "a.png", 30, 30), tmp_path / "copy.png")
    rows = [about(0, "a"), about(1, "b"), about(2, "c"), about(3, "copy", "c"), about(4, "b"), about(5, "d", "b")]
    assert splits(job(rows=rows, val_size=3)) == {(0, 2, 3), (1, 4, 5)}


def test_so_do_equal_rows_and_rows_that_share_a_video_across_data_sets(job, tmp_path):
    clip(tmp_path / "v.mp4", 4)
    one, other = (chat("<video>", answer, videos=["v.mp4"]) for answer in "AB")
    second = write_rows(tmp_path / "second.jsonl", [other, {"instruction": "Q", "output": "A"}])
    settings = job(rows=[one, chat("Q", "A")], val_size=2)
    assert splits(settings | {"dataset": [settings["dataset"], str(second)]}) == {(0, 2), (1, 3)}


def test_a_set_that_is_named_twice_trains_on_no_held_out_row(job):
    settings = job(rows=[chat("Q", str(number)) for number in range(10)], val_size=0.4)
    ids = held(settings, dataset=[settings["dataset"]] * 2)
    assert (len(ids), ids[4:]) == (8, [number + 10 for number in ids[:4]])


def test_a_picture_in_a_turn_that_is_cut_off_counts_and_a_cut_makes_no_rows_equal(job, about):
    about(0, "a")
    long = [chat("Q", "A" * 200 + str(number)) for number in range(2)]
    later = chat("Q", "B" * 50, "<image>", "B", images=["a.png"])
    assert splits(job(rows=[later, about(1, "a"), *long], val_size=2, cutoff_len=90, default_system="")) == {
        *((0, 1), (2, 3))
    }


@pytest.mark.parametrize("seed", [0, 42])
def test_rows_that_share_nothing_and_split_by_row_are_drawn_as_datasets_draws_them(job, about, seed):
    from datasets import Dataset

    wanted = sorted(Dataset.from_dict({"n": range(200)}).train_test_split(90, seed=seed)["test"]["n"])
    assert held(job(rows=[chat("Q", str(number)) for number in range(200)], val_size=90, seed=seed)) == wanted
    assert held(job(rows=[about(0, "a")] * 200, val_size=90, seed=seed, split_by="row")) == wanted


@given(sizes=st.lists(st.integers(1, 12), min_size=2, max_size=7), share=st.floats(0, 1), seed=st.integers(0, 9))
def test_no_choice_of_groups_comes_nearer(sizes, share, seed):
    wanted, groups = 1 + round(share * (sum(sizes) - 2)), np.repeat(np.cumsum(sizes) - sizes, sizes)
    out = hold_out(groups, wanted, seed)
    sums = [sum(some) for count in range(1, len(sizes)) for some in combinations(sizes, count)]
    assert out.sum() in sums
    assert abs(out.sum() - wanted) == min(abs(total - wanted) for total in sums)
    assert not set(groups[out]) & set(groups[~out])


def test_another_size_is_said_and_one_group_is_refused(job, about, capsys):
    assert seetune.check(job(rows=[about(n, n % 2) for n in range(6)], val_size=2)).datasets[0].held_out == 3
    assert "val_size holds out 3 rows, not 2" in capsys.readouterr().err
    assert "split_by: row" in seetune.check(job(rows=[about(n, n, n + 1) for n in range(6)], val_size=2)).refusal


def test_without_val_size_the_key_is_noted(job, capsys):
    seetune.check(job(split_by="row"), quick=True)
    assert "split_by: no effect" in capsys.readouterr().err


def test_check_train_and_eval_name_the_pictures_that_evaluation_shares(job, about, tmp_path, capsys):
    shutil.copy(noise(tmp_path / "a.png", 30, 30), tmp_path / "copy.png")
    tests = write_rows(tmp_path / "test.jsonl", [about(5, "copy"), about(6, "new"), about(7, "new", "b", "copy")])
    settings = job(rows=[about(0, "a"), about(1, "b"), about(2, "c")], eval_dataset=tests, max_steps=1)

    def assert_named():
        said = capsys.readouterr().err
        assert "shares 2 pictures with training, so the scores of 2 rows are too good" in said
        assert [name in said for name in ("copy.png", "b.png", "new.png")] == [True, True, False]

    found = [(problem.row, problem.kind) for problem in seetune.check(settings).problems]
    assert found == [(1, "picture_in_training"), (3, "picture_in_training")]
    assert_named()
    run = seetune.train(settings).output_dir
    assert_named()
    assert [(one["row"], one["kind"]) for one in json_of(run, "data_accounts.json")["problems"]] == found
    (tmp_path / "rows.jsonl").unlink()
    assert seetune.eval(run, base=False, max_new_tokens=1).shared_pictures == ["copy.png", "b.png"]
    assert_named()
    assert "3 held-out rows, with 2 pictures that the model was trained on" in (run / "report.html").read_text()


def test_twenty_rows_that_come_three_times_each_train_on_none_that_is_held_out(job):
    ids = held(job(rows=[chat("Q", str(number)) for number in range(20)] * 3, val_size=10))
    assert (len(ids), len({number % 20 for number in ids})) == (9, 3)


def test_an_export_draws_the_rows_that_its_run_held_out(job, about, tmp_path):
    settings = job(rows=[about(number, number % 4) for number in range(12)], val_size=3, max_steps=1)
    export = seetune.export(seetune.train(settings).output_dir, tmp_path / "export").folder
    answers = seetune.eval(export, base=False, dataset=settings["dataset"], val_size=3, max_new_tokens=1).answers
    assert [answer.row - 1 for answer in answers] == held(settings) != held(settings, split_by="row")


def test_a_field_groups_by_its_values_alone(job, about):
    rows = [about(number, "a", patient=patient) for number, patient in enumerate((7, 0, "7", 0))]
    assert splits(job(rows=rows, val_size=2, split_by="patient")) == {(0, 2), (1, 3)}
    assert "no row has the field 'patent'" in seetune.check(job(rows=rows, val_size=2, split_by="patent")).refusal
    assert "split_by: row" in seetune.check(job(rows=rows[::2], val_size=1, split_by="patient")).refusal


def test_a_row_without_the_field_stays_with_those_that_share_its_picture(job, about, capsys):
    rows = [about(0, "a", patient=1), about(1, "b", patient=2), about(2, "a"), about(3, "b", patient=None)]
    settings = job(rows=rows, val_size=2, split_by="patient")
    assert splits(settings) == {(0, 2), (1, 3)}
    seetune.check(settings)
    assert "'patient' is missing in 2 rows, such as" in capsys.readouterr().err


def test_eval_reads_rows_with_the_keys_of_its_run(job, about, tmp_path):
    about(0, "a", "b")
    rows = [{"photo": f"{name}.png", "mask": "a.png", "says": "猫", "origin": f"{name}.png"} for name in "ab"]
    reading = {"columns": {"images": "photo", "response": "says"}, "ignore_columns": "mask", "prompt": "Tell."}
    settings = job(rows=rows, val_size=1, split_by="origin", encoding="gbk", max_steps=1, max_new_tokens=1, **reading)
    file = tmp_path / "rows.jsonl"
    file.write_bytes(file.read_text().encode("gbk"))
    run = seetune.train(settings).output_dir
    for own, count in (({}, 1), ({"eval_dataset": file}, 2)):
        answers = seetune.eval(run, base=False, **own).answers
        assert [(answer.label, "Tell." in answer.prompt) for answer in answers] == [("猫", True)] * count


@pytest.mark.full
def test_vqa_rad_trains_with_its_pictures_and_those_in_both_splits_are_named(
    checkpoint, data_folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(data_folder / "vqa-rad")
    train, test = ({row["image_name"] for row in json_of(".", name)} for name in ("trainset.json", "testset.json"))
    settings = {"model_name_or_path": checkpoint("smolvlm"), "dataset": "trainset.json", "eval_dataset": "testset.json"}

    def named():
        return set(re.findall(r"synpic\d+\.jpg", capsys.readouterr().err.partition("shares 8 pictures")[2]))

    assert seetune.check(settings).refusal is None
    assert named() == train & test
    run = seetune.train(settings, output_dir=tmp_path / "run", num_train_epochs=1, use_cpu=True).output_dir
    assert named() == train & test
    accounts = json_of(run, "data_accounts.json")["datasets"]
    assert [(one["read"], one["kept"], one["with_media"]) for one in accounts] == [(64, 64, 64), (16, 16, 16)]
    result = seetune.eval(run, base=False, max_new_tokens=1)
    assert named() == set(result.shared_pictures) == train & test
    assert len(train & test) == 8
