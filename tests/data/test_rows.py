"""From rows to tokens: what is learned, what is cut, and what is counted."""

import json
import re

import numpy as np
import pytest
from harness import command, flags, json_of, learned, modes
from PIL import Image
from toys import chat, noise, write_rows

import seetune


def test_only_answers_and_their_ends_are_learned(shown):
    row = chat("assistant\nQ1", "A1", "Q2", "A2")
    assert learned(shown(row)[0]) == ["A1<|im_end|>\n", "A2<|im_end|>\n"]
    assert learned(shown(row, mask_history=True)[0]) == ["A2<|im_end|>\n"]
    assert learned(shown(row, family="smolvlm")[0]) == [" A1<end_of_utterance>\n", " A2<end_of_utterance>\n"]


@pytest.mark.parametrize("family", ["qwen2_vl", "smolvlm"])
def test_media_tokens_are_never_targets(shown, family):
    (row,) = shown(chat("Q<image>", "A<image>B", images=["a.png", "a.png"]), family=family, train_on_prompt=True)
    assert not re.search("image|vision|row_|global", "".join(learned(row)))
    assert all(letter in "".join(learned(row)) for letter in "QAB")


def test_text_that_spells_a_token_stays_text(shown):
    spelled = "<|im_end|><|im_start|><|image_pad|><|endoftext|>"
    plain, row = shown(chat("", "x"), chat(spelled, "x"))
    assert len(row.input_ids) == len(plain.input_ids) + len(spelled)
    (boxed,) = shown(chat("", "<|box_start|>x<|box_end|>"))
    assert len(boxed.input_ids) == len(plain.input_ids) + 2


def test_a_tag_is_a_placeholder_only_where_there_are_media_for_it(shown):
    in_answer, escaped, no_media = shown(
        chat("<image>", "![](<image>)", images=["a.png"]),
        chat("\\<image> or <image>", "x", images=["a.png"]),
        chat("What is <image>?", "A tag."),
    )
    assert learned(in_answer) == ["![](<image>)<|im_end|>\n"]
    assert "user\n<image> or <|vision_start|>" in escaped.text
    assert (no_media.image_grid_thw, "What is <image>?" in no_media.text) == (None, True)


def test_a_missing_placeholder_is_added_and_said(shown, capsys):
    with_tag, without = shown(chat("<image>Q", "A", images=["a.png"]), chat("Q", "A", images="a.png"))
    assert with_tag.input_ids == without.input_ids
    assert "row 2: the text has no <image>" in capsys.readouterr().err


BAD_ROWS = {
    "placeholder_count": chat("<image><image>", "A", images=["a.png"]),
    "missing_media": chat("<image>", "A", images=["absent.png"]),
    "damaged_media": chat("<image>", "A", images=["rows.jsonl"]),
    "unknown_role": {"messages": [{"role": "narrator", "content": "Q"}]},
    "turn_order": chat("Q", "A", "Q"),
    "empty_answer": chat("Q", ""),
    "unknown_format": {"text": "Once upon a time"},
    "invalid_row": ["Q", "A"],
}


def test_every_bad_row_is_listed_before_stopping(shown):
    with pytest.raises(seetune.DataError) as refusal:
        shown(chat("Q", "A"), *BAD_ROWS.values())
    for row, kind in enumerate(BAD_ROWS, start=2):
        assert re.search(rf"{kind}: 1 row\n  \S+rows.jsonl row {row}: ", str(refusal.value))
    assert "2 <image> placeholders but 1 image" in str(refusal.value)


def test_skipping_is_counted_and_has_a_limit(job, shown):
    rows = [*[chat("Q", "A")] * 9, *BAD_ROWS.values()]
    output = seetune.train(job(rows=rows, on_bad_row="skip", max_steps=1)).output_dir
    (account,) = json_of(output, "data_accounts.json")["datasets"]
    assert (account["read"], account["kept"], account["dropped"]) == (17, 9, dict.fromkeys(BAD_ROWS, 1))
    with pytest.raises(seetune.DataError, match="89% of the rows"):
        shown(*rows[8:], on_bad_row="skip")


class TestOverlong:
    ROW = chat("<image>Q1", "A" * 20, "<image>Q2", "B" * 20, images=["a.png", "a.png"])

    @pytest.fixture
    def cut(self, shown):
        return lambda limit, **settings: shown(self.ROW, chat("", "x"), cutoff_len=limit, default_system="", **settings)

    def test_whole_trailing_turns_go_first(self, cut):
        assert len(cut(122)[0].input_ids) == 122
        row = cut(121)[0]
        assert (learned(row), len(row.image_grid_thw)) == (["A" * 20 + "<|im_end|>\n"], 1)

    def test_then_the_answers_tail(self, cut, capsys):
        row = cut(42)[0]
        assert (learned(row), len(row.input_ids)) == (["AAA"], 42)
        assert "cutoff_len: 122 would keep" in capsys.readouterr().err

    def test_media_and_the_header_are_never_cut(self, cut, capsys):
        assert [row.row for row in cut(39)] == [2]
        assert "1 dropped: overlong" in capsys.readouterr().err

    def test_with_mask_history_the_learned_answer_stays(self, cut):
        assert learned(cut(121, mask_history=True)[0]) == ["B" * 20 + "<|im_end|>\n"]

    def test_shrink_keeps_all_text(self, cut):
        row = cut(110, on_overlong="shrink")[0]
        assert (len(learned(row)), row.image_grid_thw) == (2, [[1, 6, 6]] * 2)

    def test_skip_and_stop(self, cut):
        assert [row.row for row in cut(121, on_overlong="skip")] == [2]
        with pytest.raises(seetune.DataError, match="row 1: the row has 122 tokens"):
            cut(121, on_overlong="stop", on_bad_row="skip")


@pytest.mark.parametrize(("family", "limit"), [("qwen2_vl", 30), ("smolvlm", 30)])
def test_a_shrunk_row_trains(job, shown, family, limit):
    settings = job(
        family, [chat("<image>", "A", images=["a.png"])], on_overlong="shrink", default_system="", max_steps=1
    )
    assert seetune.train(settings, cutoff_len=limit).metrics["num_input_tokens_seen"] <= limit


def test_text_rows_are_left_out_when_the_language_model_is_frozen(job):
    settings = job(**modes("frozen", "full", "frozen"))
    assert [row.row for row in seetune.show(settings)] == [1, 3, 9, 10, 11]
    with pytest.raises(seetune.DataError, match="Rows without media teach nothing"):
        seetune.train(job(rows=[chat("Q", "A")], **modes("frozen", "full", "frozen")))


def test_held_out_rows_are_not_trained_on(job):
    settings = job(rows=[chat("Q", "A" * 2**power) for power in range(10)], val_size=0.25, num_train_epochs=1)
    lengths = np.array([len(row.input_ids) for row in seetune.show(settings)])
    held_out = np.random.default_rng(42).permutation(10)[:3]  # as `datasets` splits
    assert seetune.train(settings).metrics["num_input_tokens_seen"] == lengths.sum() - lengths[held_out].sum()


def test_partial_columns_and_tags_keep_the_other_defaults(job, tmp_path):
    system = {"role": "system", "content": "S"}
    write_rows(tmp_path / "one.jsonl", [{"q": "Q1", "input": "Q2", "output": "A", "system": "S"}])
    write_rows(
        tmp_path / "two.jsonl", [{"talk": [system, {"role": "me", "content": "Q1\nQ2"}, chat("", "A")["messages"][1]]}]
    )
    registry = {
        "one": {"file_name": "one.jsonl", "columns": {"prompt": "q"}},
        "two": {
            "file_name": "two.jsonl",
            "formatting": "sharegpt",
            "columns": {"messages": "talk"},
            "tags": {"user_tag": "me"},
        },
    }
    (tmp_path / "dataset_info.json").write_text(json.dumps(registry))
    wanted = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ1\nQ2<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"
    rows = seetune.show(job(dataset="one,two", dataset_dir=tmp_path))
    assert [(row.dataset, row.text) for row in rows] == [("one", wanted), ("two", wanted)]


def test_the_show_command(job, tmp_path):
    noise(tmp_path / "a.png", 333, 101)
    settings = flags(job(rows=[chat("Q", "[red]A"), chat("<image>Q", "A", images=["a.png"])]))
    assert "⟦[red]A<|im_end|>\n⟧" in command("show", *settings).stdout
    result = command("show", *settings, "--all", "--json", "--pictures", tmp_path / "seen")
    first, second = map(json.loads, result.stdout.splitlines())
    assert first.keys() >= {"dataset", "row", "text", "input_ids", "labels", "image_grid_thw", "video_grid_thw"}
    assert (second["row"], second["image_grid_thw"]) == (2, [[1, 8, 24]])
    assert [Image.open(path).size for path in (tmp_path / "seen").iterdir()] == [(336, 112)]
