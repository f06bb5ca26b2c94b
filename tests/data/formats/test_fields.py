"""Every field of a row, a message or a part takes effect or is named."""

import base64
import copy
import json
import random

import pandas as pd
import pytest
import toys
from factors import tiers
from harness import command, learned, problems_of
from reading import ONE_PICTURE, QA, asked, corpus_of, only_error, register
from toys import chat, write_rows

import seetune
from seetune.config.dialects.llamafactory import resolve
from seetune.families import load_family


class TestPictures:
    @pytest.mark.parametrize("name", ["image_path", "image_url", "file_name", "img", "image_1", "Image Name", "photo"])
    def test_under_a_usual_name(self, shown, name):
        assert shown(QA | {name: "a.png"})[0].input_ids == shown(QA | {"images": ["a.png"]})[0].input_ids

    def test_a_file_name_that_is_no_picture_is_only_a_remark(self, job):
        (account,) = seetune.check(job(rows=[QA | {"file_name": "chapter1.txt"}])).datasets
        assert (account.kept, account.ignored) == (1, {"file_name": 1})

    @pytest.mark.parametrize(
        ("fields", "path"),
        [
            ({"scan": "a.png"}, "scan"),
            ({"Röntgen": ["a.PNG"]}, "Röntgen"),
            ({"meta": {"sources": [{"uri": "a.png", "size": 3}]}}, "meta.sources.uri"),
            ({"meta": '{"uri": "a.png"}'}, "meta.uri"),
            ({"input": "a.png"}, "input"),
        ],
    )
    def test_under_any_other_name_is_an_error_until_it_is_mapped_or_ignored(self, job, shown, tmp_path, fields, path):
        toys.noise(tmp_path / "a.PNG", 112, 112)
        problem = only_error(job(rows=[QA | fields]))
        assert (problem.kind, problem.row) == ("unread_media", 1)
        assert f"{{images: {path}}}" in problem.message
        assert shown(QA | fields, columns={"images": path})[0].image_grid_thw == ONE_PICTURE
        (blind,) = shown(QA | fields, ignore_columns=path)
        assert (blind.image_grid_thw, asked(blind)) == (None, QA["question"])

    def test_whatever_form_the_unread_medium_has(self, job, tmp_path):
        png = base64.b64encode(toys.noise(tmp_path / "a.png", 9, 9) and (tmp_path / "a.png").read_bytes()).decode()
        values = [png, f"data:image/png;base64,{png}", "clip.mp4", "voice.wav", "http://127.0.0.1:9/a.jpg?key=secret"]
        rows = [QA | {"extra": value} for value in values] + [QA | {"thumbnail": "http://127.0.0.1:9/17"}]
        problems = seetune.check(job(rows=rows)).problems
        assert [problem.kind for problem in problems] == ["unread_media"] * 6
        assert "secret" not in str(problems)
        pd.DataFrame([QA | {"scan": {"bytes": b"\x89PNG", "path": None}}]).to_parquet(tmp_path / "rows.parquet")
        assert "{images: scan}" in only_error(job(dataset=tmp_path / "rows.parquet")).message

    def test_a_second_picture_is_not_lost_but_the_same_one_may_be_named_twice(self, job, shown, tmp_path):
        first = chat("<image>Q", "A", images=[str(tmp_path / "a.png")])
        part = chat([{"type": "image", "image": "a.png"}], "A")
        rows = [first | {"mask": "masks/a.png"}, first | {"id": "a.png"}, part | {"images": ["b.png"]}]
        assert problems_of(job(rows=rows)) == [(1, "error", "unread_media"), (3, "error", "unread_media")]

    def test_several_fields_as_one_column(self, shown, tmp_path):
        toys.noise(tmp_path / "b.png", 56, 56)
        (row,) = shown(QA | {"back": "b.png", "front": "a.png"}, columns="{images: [front, back]}")
        assert row.image_grid_thw == [[1, 8, 8], [1, 4, 4]]

    def test_numbered_tags(self, shown, tmp_path):
        toys.noise(tmp_path / "b.png", 56, 56)
        (row,) = shown(
            {"question": "Is <image 2> like <image 1>?", "image_1": "a.png", "image_2": "b.png", "answer": "No"}
        )
        assert row.input_ids == shown(chat("Is <image> like <image>?", "No", images=["b.png", "a.png"]))[0].input_ids

    def test_in_the_text_or_on_the_message(self, shown, tmp_path):
        png = base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
        text = {"type": "text", "text": "Q"}
        ollama = chat("Q", "A")
        ollama["messages"][0]["images"] = [png]
        wanted, *rows = shown(
            chat("<image>Q", "A", images=["a.png"]),
            chat("<|vision_start|>a.png<|vision_end|>Q", "A"),
            chat("<image>a.png</image>Q", "A"),
            chat([{"type": "image", "base64": png}, text], "A"),
            chat([{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": png}}, text], "A"),
            ollama,
        )
        assert [row.input_ids for row in rows] == [wanted.input_ids] * 5


class TestColumns:
    OLD = {"conversations": [{"from": "human", "value": "Old?"}, {"from": "gpt", "value": "Old."}]}

    @pytest.mark.parametrize("registered", [False, True])
    def test_what_they_name_wins(self, job, shown, tmp_path, registered):
        write_rows(
            tmp_path / "set.jsonl", [self.OLD | {"q": "New?", "cot": "New.", "query": "SELECT 1", "answer": "7"}]
        )
        columns = {"prompt": "q", "response": "cot"}
        settings = {"dataset": tmp_path / "set.jsonl", "columns": columns}
        if registered:
            settings = register(tmp_path, mine={"file_name": "set.jsonl", "columns": columns})
        (row,) = shown(**settings)
        assert (asked(row), learned(row)) == ("New?", ["New.<|im_end|>\n"])
        (account,) = seetune.check(job(**settings)).datasets
        assert account.fields == {"prompt": ["q"], "response": ["cot"]}
        assert account.ignored == {"conversations": 1, "query": 1, "answer": 1}

    def test_a_mapped_answer_replaces_the_conversations_own(self, shown):
        (row,) = shown(self.OLD | {"better": "New."}, columns={"response": "better"})
        assert (asked(row), learned(row)) == ("Old?", ["New.<|im_end|>\n"])

    @pytest.mark.parametrize(
        ("columns", "hint"),
        [
            ({"response": "ouput_clean"}, "output_clean"),
            ({"images": "pics"}, "pic"),
            ({"system": "zzz"}, "instruction"),
        ],
    )
    def test_a_name_that_no_row_has_is_an_error(self, job, tmp_path, columns, hint):
        rows = [{"instruction": "Q", "output": "dirty", "output_clean": "clean", "pic": "a.png"}]
        write_rows(tmp_path / "set.jsonl", rows)
        entry = register(tmp_path, mine={"file_name": "set.jsonl", "columns": columns})
        for settings in (job(dataset=tmp_path / "set.jsonl", columns=columns), job(**entry)):
            refusal = seetune.check(settings).refusal
            assert f"{next(iter(columns.values()))}, but no row has that field" in refusal
            assert hint in refusal.partition("that field")[2]

    def test_a_row_without_the_mapped_answer_does_not_learn_another(self, job):
        rows = [QA | {"better": "Yes"}, QA, QA | {"better": ""}]
        found = problems_of(job(rows=rows, columns={"response": "better"}))
        assert found == [(2, "error", "empty_answer"), (3, "error", "empty_answer")]

    def test_a_reversed_map_is_explained_and_null_is_unset(self, job):
        assert "as in {prompt: question}" in seetune.check(job(rows=[QA], columns={"question": "prompt"})).refusal
        assert seetune.check(job(rows=[QA], columns={"images": None})).rows_kept == 1

    def test_a_mapped_column_may_be_blank_everywhere(self, job):
        assert seetune.check(job(rows=[QA | {"note": None}], columns={"system": "note"})).refusal is None

    def test_an_ignored_field_is_left_out_although_it_has_a_usual_name(self, shown):
        assert asked(shown(QA | {"input": "internal"}, ignore_columns="Input")[0]) == QA["question"]

    def test_settings_that_find_nothing_say_so(self, shown, capsys):
        shown(QA, ignore_columns="mask", prompt="Describe it.")
        said = capsys.readouterr().err
        assert "ignore_columns: no effect for mask" in said
        assert "prompt: no effect" in said

    @pytest.mark.parametrize(
        "row",
        [
            {"problem": "Q", "solution": "A"},
            {"prefix": "Q", "suffix": "A"},
            {"question": "Q", "answers": ["A"], "label": "other"},
            {"problem": "Q", "solution": "Long.", "answer": "A"},
            {"conversation": [{"human": "Q", "assistant": "A"}]},
            {"messages": [{"role": "user", "content": "Q"}], "solution": "A"},
            {"prompt": "Q", "completion": [{"role": "assistant", "content": "A"}]},
        ],
        ids=str,
    )
    def test_further_usual_names(self, shown, row):
        assert len({tuple(one.labels) + tuple(one.input_ids) for one in shown(row, chat("Q", "A"))}) == 1

    def test_one_group_may_be_typed_in_several_ways(self, job):
        rows = [QA | {"patient": value} for value in ("P01", " p01", 7, "007", "70")]
        groups = corpus_of(job(rows=rows, split_by="patient", val_size=1)).column("group").tolist()
        assert [groups.index(group) for group in groups] == [0, 0, 2, 2, 4]

    def test_a_label_never_stands_in_for_a_blank_answer(self, job):
        assert only_error(job(rows=[{"question": "Q", "answer": "", "label": "easy"}])).kind == "empty_answer"

    def test_an_instruction_is_joined_with_its_question(self, shown):
        joined, whole = shown(QA | {"instruction": "Be brief."}, QA | {"prompt": "Say: What is it?"})
        assert (asked(joined), asked(whole)) == ("Be brief.\nWhat is it?", "Say: What is it?")

    def test_the_key_prompt_asks_for_rows_without_a_question(self, shown):
        rows = shown({"image": "a.png", "caption": "A"}, chat("<image>", "A", image="a.png"), QA, prompt="Describe.")
        picture = "<|vision_start|><|vision_end|>"
        assert list(map(asked, rows)) == [f"{picture}Describe."] * 2 + [QA["question"]]

    def test_a_picture_without_a_question_is_pointed_out(self, job, shown):
        rows = [QA | {"question": "", "image": "a.png"}]
        assert (1, "warning", "no_question") in problems_of(job(rows=rows))

    def test_answers_that_are_marked_bad_are_never_learned(self, job, shown, tmp_path):
        rows = [chat("Q", "Good", label=True), chat("Q", "Bad", label=False), chat("Q", "Fine", label="true")]
        write_rows(tmp_path / "set.jsonl", [chat("Q", "Good", ok=1), chat("Q", "Bad", ok=0)])
        entry = register(tmp_path, kto={"file_name": "set.jsonl", "columns": {"kto_tag": "ok"}})
        assert problems_of(job(rows=rows)) == problems_of(job(**entry)) == [(2, "error", "bad_answer")]
        assert [row.row for row in shown(*rows, on_bad_row="skip")] == [1, 3]


class TestAnswers:
    BOXES = [{"bbox_2d": [1, 2, 30, 40], "text": "EXIT"}, {"bbox_2d": [5, 50, 30, 70], "text": "PUSH"}]

    @pytest.mark.parametrize(
        "value",
        [
            BOXES,
            BOXES[:1],
            {"total": "9.10", "商店": {"open": True, "tax": None}, "type": "receipt"},
            {"from": "Paris", "role": "origin"},
            [{"text": "EXIT"}, {"text": "PUSH"}],
            [{"type": "text", "text": "Title", "box": [1, 2, 3, 4]}],
            [{"type": "table", "text": "a|b"}],
            [10, 20, 30, 40],
            [["a", "b"], ["c", "d"]],
        ],
        ids=str,
    )
    def test_objects_are_learned_as_json(self, shown, value):
        rows = shown({"question": "Q", "answer": value}, chat("Q", value))
        assert list(map(learned, rows)) == [[json.dumps(value, ensure_ascii=False) + "<|im_end|>\n"]] * 2

    def test_numbers_within_them_stay_as_written(self, shown, tmp_path):
        (tmp_path / "set.jsonl").write_text('{"question": "Q", "answer": {"total": 9.10, "all": [1e3, 2]}}')
        assert learned(shown(dataset=tmp_path / "set.jsonl")[0]) == ['{"total": 9.10, "all": [1e3, 2]}<|im_end|>\n']

    @pytest.mark.parametrize(
        "fields",
        [
            {"answer": ["12.50", "$12.50"]},
            {"answers": ["12.50", "$12.50"]},
            {"answers": [{"answer": "12.50", "answer_id": 1}, {"answer": "$12.50", "answer_id": 2}]},
            {"answers": {"text": ["12.50", "$12.50"], "answer_start": [3, 2]}},
            chat("Q", ["12.50", "$12.50"]),
        ],
        ids=str,
    )
    def test_of_several_the_first_is_learned_and_the_others_are_kept(self, job, shown, fields):
        assert learned(shown({"question": "Q"} | fields)[0]) == ["12.50<|im_end|>\n"]
        assert corpus_of(job(rows=[{"question": "Q"} | fields])).example(0).accepted == ("$12.50",)

    def test_several_fields_hold_several_answers(self, job):
        settings = job(rows=[{"question": "Q", "one": "x", "other": "y"}], columns={"response": ["one", "other"]})
        assert corpus_of(settings).example(0).accepted == ("y",)

    def test_text_that_looks_like_a_list_stays_text(self, shown):
        texts = ["['a', 'b']", '["a","b"]', "[not JSON"]
        rows = shown(*({"question": "Q", "answer": text} for text in texts))
        assert list(map(learned, rows)) == [[f"{text}<|im_end|>\n"] for text in texts]

    @pytest.mark.parametrize("through_parquet", [False, True])
    def test_a_table_from_pandas_gives_what_its_rows_give(self, shown, tmp_path, through_parquet):
        """Parquet gives back NumPy arrays, which are printed without commas."""
        rows = [
            {"question": "Q", "images": ["a.png", "a.png"], "choices": ["x", "it's"], "answer": ["B", "it's"]},
            {"messages": chat("<image>Q", 'Say "A"')["messages"], "images": ["a.png"]},
        ]
        table = pd.DataFrame(rows)
        if through_parquet:
            table.to_parquet(tmp_path / "set.parquet")
            table = pd.read_parquet(tmp_path / "set.parquet")
        table.to_csv(tmp_path / "set.csv")
        assert [row.text for row in shown(dataset=tmp_path / "set.csv")] == [row.text for row in shown(*rows)]


class TestOptions:
    WANTED = "Which?\nA. RBC\nB. WBC"

    @pytest.mark.parametrize(
        "fields",
        [
            {"options": ["RBC", "WBC"]},
            {"choices": "['RBC', 'WBC']"},
            {"options": {"A": "RBC", "B": "WBC"}},
            {"options": ["(A) RBC", "(B) WBC"]},
            {"options": "A. RBC\nB. WBC"},
            {"choices": {"text": ["RBC", "WBC"], "label": ["A", "B"]}},
            {"A": "RBC", "B": "WBC", "C": None},
            {"Choice A": " A:RBC ", "Choice B": " B: WBC"},
            {"Choice 1": "RBC", "Choice 2": "WBC"},
            {"Choice 1": "A. RBC", "Choice 2": "B. WBC"},
            {"question": WANTED, "options": ["RBC", "WBC"]},
        ],
        ids=str,
    )
    def test_they_appear_in_the_question_once(self, shown, fields):
        (row,) = shown({"question": "Which?", "answer": "B"} | fields)
        assert (asked(row), learned(row)) == (self.WANTED, ["B<|im_end|>\n"])

    def test_an_index_is_learned_as_its_option(self, job, shown):
        rows = [
            {"question": "Which?", "choices": choices, "answer": answer}
            for choices, answer in [(["RBC", "WBC"], 1), (["RBC", "WBC"], 0), (["1", "2", "3"], "2"), ([5, 7], 7)]
        ]
        numbered = {"question": "Which?", "option1": "RBC", "option2": "WBC", "answer": 1}
        *got, last = shown(*rows, numbered)
        assert [learned(row)[0].removesuffix("<|im_end|>\n") for row in got] == ["WBC", "RBC", "2", "7"]
        assert (asked(last), learned(last)) == ("Which?\n1. RBC\n2. WBC", ["1<|im_end|>\n"])
        assert only_error(job(rows=[rows[0] | {"answer": 7}])).kind == "invalid_options"

    def test_answers_that_count_from_1_are_never_shifted(self, job, shown):
        rows = [{"question": "Which?", "choices": ["RBC", "WBC"], "answer": key} for key in (1, 1, 2)]
        assert "cannot be skipped" in seetune.check(job(rows=rows, on_bad_row="skip")).refusal
        got = shown(*rows, columns={"answer_number": "answer"})
        assert [learned(row)[0][:3] for row in got] == ["RBC", "RBC", "WBC"]
        lettered = {"question": "Which?", "A": "RBC", "B": "WBC", "answer": 1}
        assert only_error(job(rows=[lettered])).kind == "unclear_count"
        numbered = {"question": "Which?", "Opt1": "RBC", "Opt2": "WBC", "answer": 1}
        (row,) = shown(numbered, columns={"options": ["Opt1", "Opt2"]})
        assert (asked(row), learned(row)) == ("Which?\n1. RBC\n2. WBC", ["1<|im_end|>\n"])

    @pytest.mark.parametrize("columns", [{}, {"options": "A,B,C"}])
    def test_a_blank_option_moves_no_other(self, shown, columns):
        row = {"question": "Which?", "A": "RBC", "B": "", "C": "WBC", "answer": "C"}
        assert asked(shown(row, columns=columns)[0]) == "Which?\nA. RBC\nC. WBC"
        (by_index,) = shown(row | {"answer": 2}, columns=columns | {"answer_index": "answer"})
        assert learned(by_index) == ["WBC<|im_end|>\n"]

    def test_a_letter_must_mark_an_option_that_is_shown(self, job):
        rows = [{"options": ["RBC", "WBC"]}, {"options": "RBC; WBC; none"}, {"选项A": "x", "选项B": "y", "选项C": "z"}]
        problems = seetune.check(job(rows=[{"question": "Which?", "answer": "C"} | row for row in rows])).problems
        assert [problem.kind for problem in problems] == ["invalid_options", "invalid_options", "unread_options"]
        assert "{options: [选项A, 选项B, 选项C]}" in problems[2].message

    def test_a_number_that_may_be_an_index_or_an_option_is_refused(self, job, shown):
        row = {"question": "How many?", "choices": ["1", "2", "3"], "answer": 2}
        assert "answer_index" in only_error(job(rows=[row])).message
        assert learned(shown(row, columns={"answer_index": "answer"})[0]) == ["3<|im_end|>\n"]

    @pytest.mark.parametrize(
        ("fields", "path"),
        [
            ({"possible": ["RBC", "WBC"], "answer": "B"}, "possible"),
            ({"possible": ["RBC", "WBC"], "answer": 1}, "possible"),
            ({"meta": {"candidates": ["RBC", "WBC"]}, "answer": "WBC"}, "meta.candidates"),
            ({"menu": "A. RBC\nB. WBC", "answer": "B"}, "menu"),
        ],
    )
    def test_unread_ones_are_an_error_until_they_are_mapped_or_ignored(self, job, shown, fields, path):
        row = {"question": "Which?"} | fields
        problem = only_error(job(rows=[row]))
        assert problem.kind == "unread_options"
        assert f"{{options: {path}}}" in problem.message
        assert asked(shown(row, columns={"options": path})[0]) == self.WANTED
        assert asked(shown(row, ignore_columns=path)[0]) == "Which?"

    def test_other_lists_are_no_options(self, job):
        rows = [QA | {"tags": ["cat", "pet"], "options": {"temperature": 0}}, {**QA, "answer": 1, "size": [3, 4]}]
        assert problems_of(job(rows=rows)) == []


class TestMessages:
    CALL = {"role": "tool_call", "content": '{"name": "f", "arguments": {"a": 1}}'}

    @pytest.mark.parametrize("switch", [{"train": False}, {"training": False}, {"weight": 1, "Loss": "false"}])
    def test_further_loss_switches(self, shown, switch):
        row = chat("Q1", "A1", "Q2", "A2")
        row["messages"][1] |= switch
        assert learned(shown(row)[0]) == ["A2<|im_end|>\n"]

    def test_a_call_whose_loss_is_off_is_never_learned(self, job, shown):
        user, text, *rest = chat("Q", "Wait.", "3", "Three.")["messages"]
        off = {"loss": False}
        assert only_error(job(rows=[{"messages": [user, text, self.CALL | off, *rest]}])).kind == "loss_weight"
        rows = shown(*({"messages": [user, *some, self.CALL | off, *rest]} for some in ([], [text | off])))
        assert list(map(learned, rows)) == [["Three.<|im_end|>\n"]] * 2

    def test_a_calls_arguments_under_another_name(self, shown):
        other = self.CALL | {"content": self.CALL["content"].replace("arguments", "parameters")}
        usual, renamed = shown(*({"messages": [{"role": "user", "content": "Q"}, call]} for call in (self.CALL, other)))
        assert renamed.text == usual.text

    def test_a_thought_under_its_new_name_or_in_its_own_message(self, shown):
        user, answer = chat("Q", "A")["messages"]
        apart = {"role": "assistant", "content": "<think>\nHmm.\n</think>\n\n"}
        rows = shown({"messages": [user, answer | {"reasoning": "Hmm."}]}, {"messages": [user, apart, answer]})
        assert list(map(learned, rows)) == [["<think>\nHmm.\n</think>\n\nA<|im_end|>\n"]] * 2

    def test_a_key_without_effect_is_named(self, job, shown):
        parts = [{"type": "image_url", "image_url": {"url": "a.png", "detail": "low"}, "nframes": 4}, {"text": "Q"}]
        row = chat(parts, "A")
        row["messages"][0] |= {"loss": True, "reasoning": "Mine."}
        row["messages"][1] |= {"mood": "glad"}
        paths = ["messages.loss", "messages.reasoning", "messages.content.nframes"]
        paths += ["messages.content.image_url.detail", "messages.mood"]
        problems = seetune.check(job(rows=[row])).problems
        assert [(one.kind, one.message.split("'")[1]) for one in problems] == [("unused_setting", p) for p in paths]
        assert problems_of(job(rows=[row], ignore_columns="messages.loss,reasoning,nframes,detail,mood")) == []

    @pytest.mark.parametrize("question", [{"role": "user", "text": "Q"}, {"role": "user", "content": None}])
    def test_a_question_without_content_is_an_error(self, job, question):
        row = {"messages": [question, {"role": "assistant", "content": "A"}]}
        assert only_error(job(rows=[row])).kind == "empty_question"


@pytest.mark.parametrize("name", ["check", "train"])
def test_the_commands_show_what_became_of_each_field(job, shown, tmp_path, name):
    rows = [QA | {"image_name": "a.png", "qid": 1, "mask": "m.png"}, QA | {"qid": 2, "[red]organ": "eye"}]
    settings = job(rows=rows, ignore_columns="mask", max_steps=1)
    done = command(name, *(f"{key}={value}" for key, value in settings.items()))
    said = " ".join((done.stdout + done.stderr).split())
    assert done.returncode == 0
    assert "media in 1 of 2 rows" in said
    assert "question as prompt; answer as response; image_name as images" in said
    assert "Ignored qid, [red]organ (1 row)" in said
    assert "Left out mask" in said
    if name == "train":
        (stored,) = json.loads((tmp_path / "run/data_accounts.json").read_text())["datasets"]
        assert (stored["with_media"], stored["ignored"]) == (1, {"qid": 2, "[red]organ": 1})


def test_a_set_without_any_media_is_pointed_out(shown, capsys):
    shown(QA | {"image_id": 17})
    assert "has a picture or a video" in capsys.readouterr().err


SOUND_ROWS = [
    {"instruction": "Look.", "input": "<image>Closely.", "output": "A", "image": "a.png", "system": "Be brief."},
    {"question": "Which?", "choices": ["x", "y"], "answer": "B", "image_path": "a.png", "max_pixels": 4000},
    {"query": "Q", "response": "A", "history": [{"user": "Q0", "assistant": "A0"}], "videos": ["a.mp4"], "fps": 4},
    {"conversations": [{"from": "human", "value": "<image>Q"}, {"from": "gpt", "value": "A"}], "images": ["a.png"]},
    chat(
        [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "Q"}],
        [{"type": "text", "text": "A"}],
        [{"type": "video", "video": "a.mp4", "nframes": 4}],
        "B",
    ),
    {
        "messages": [
            {"role": "user", "content": "Q"},
            {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}]},
            {"role": "tool", "content": "3"},
            {"role": "assistant", "content": "A", "reasoning_content": "Hmm."},
        ],
    },
    chat("<image>Q", "<ref-object><bbox>", images=["a.png"], objects={"ref": ["x"], "bbox": [[9, 9, 60, 60]]}),
]
KNOWN_NAMES = [
    *("question", "instruction", "prompt", "input", "query", "answer", "response", "output", "solution", "label"),
    *("system", "history", "images", "image", "image_path", "file_name", "video", "options", "choices", "messages"),
    *("content", "value", "text", "role", "type", "url", "path", "loss", "weight", "train", "reasoning", "thinking"),
    *("name", "arguments", "fps", "nframes", "video_start", "max_pixels", "resized_height", "detail", "objects"),
    *("ref", "bbox", "tools"),
]
NEW_VALUES = ["b.png", ["b.png"], "Other.", ["u", "v"], {"deep": {"er": "b.png"}}, {"k": "v"}, False, 0, 1, 2, 6000]


def objects_in(value):
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(inner)


def one_change(row, draw):
    """A key, and a function that gives a copy of the row with a value for it. Without one, it has the drawn value."""
    number = draw.randrange(len(list(objects_in(row))))
    holder, how = list(objects_in(row))[number], draw.choice(["add", "rename", "change"])
    old = draw.choice(list(holder))
    names = [name for name in (*KNOWN_NAMES, *(f"own_{n}" for n in range(15))) if name not in holder]
    key = old if how == "change" else draw.choice(names)
    drawn = holder[old] if how == "rename" else draw.choice([v for v in NEW_VALUES if v != holder.get(key)])

    def changed(value=drawn):
        copied = copy.deepcopy(row)
        own = list(objects_in(copied))[number]
        own.pop(old if how == "rename" else key, None)
        own[key] = value
        return copied

    return key, changed


@pytest.mark.parametrize("seed", tiers(quick=[(0,)], full=[(seed,) for seed in range(5)]))
def test_any_one_change_reaches_the_model_or_is_named(job, tmp_path, seed):
    toys.noise(tmp_path / "a.png", 112, 112)
    toys.noise(tmp_path / "b.png", 84, 56)
    toys.clip(tmp_path / "a.mp4", 30)
    draw, family = random.Random(seed), load_family(resolve(job())[0], lambda _: None)

    def read(row):
        corpus = corpus_of(job(rows=[row]), family)
        return corpus.digest(corpus.kept()), corpus.accounts[0], list(corpus.problems())

    def effect(row, key, original):
        fed, account, problems = read(row)
        if not account.kept:
            return "refused" if problems else None
        if fed != original:
            return "fed"
        if any(key in path.split(".") for path in account.ignored) or any(key in one.message for one in problems):
            return "named"
        return (
            "read" if any(path.split(".")[-1] == key for paths in account.fields.values() for path in paths) else None
        )

    originals = [read(row) for row in SOUND_ROWS]
    assert [(account.kept, account.ignored) for _, account, _ in originals] == [(1, {})] * len(SOUND_ROWS)
    seen = set()
    for _ in range(300):
        row, (original, _, _) = draw.choice(list(zip(SOUND_ROWS, originals, strict=True)))
        key, changed = one_change(row, draw)
        seen.add(found := effect(changed(), key, original))
        assert found, f"{key} in {changed()}"
        # A synonym, or a value such as `loss: true`, feeds the same. Another value must show that the key is read.
        if found == "read":
            assert {effect(changed(value), key, original) for value in NEW_VALUES} != {"read"}, f"{key} in {changed()}"
    assert seen == {"refused", "fed", "named", "read"}
