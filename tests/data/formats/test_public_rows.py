"""Rows in the shapes of public data sets are learned as they were meant, or refused with advice that works."""

import json
import re
import time

import pandas as pd
import pytest
import toys
from harness import learned, problems_of
from reading import ONE_PICTURE, QA, asked, only_error, register
from toys import chat, write_rows

import seetune
from seetune.data.formats.media_names import Files

END = "<|im_end|>\n"
TWO = ["table", "form"]


def advised(problem):
    """The two settings that an error about an unread field proposes."""
    columns = re.search(r"add (\{.*?\}) to columns", problem.message)[1]
    return {"columns": columns}, {"ignore_columns": problem.message.rpartition("ignore_columns: ")[2]}


def test_lists_beside_a_short_answer_are_not_taken_for_options(job):
    rows = [
        {"question": "Which page?", "question_types": TWO, "answers": ["1"]},  # DocVQA
        {"question": "Which letter?", "ocr_tokens": TWO, "answers": ["B", "b"]},  # TextVQA
        {"question": "Which?", "options": "['x', 'y']", "img_type": str(TWO), "answer": "B"},  # MMMU
        {"question": "How many?", "options": "[]", "img_type": str(TWO), "answer": "1"},
        {"question": "How long?", "metadata": {"skills": TWO}, "answer": "1"},  # MathVista
        {"texts": [{"user": "Q", "assistant": "B"}] * 2, "relevance_ratings": [4, 5]},  # FineVision
        chat("Which one?\nA. x\nB. y", "B", size=[640, 480]),
    ]
    assert problems_of(job(rows=rows)) == []


def test_an_index_in_a_table_still_points_to_unread_options(job, tmp_path):
    pd.DataFrame([{"question": "Which?", "possible": TWO, "answer": 1}]).to_csv(tmp_path / "set.csv")
    assert only_error(job(dataset=tmp_path / "set.csv")).kind == "unread_options"


@pytest.mark.parametrize(
    ("question", "answer"),
    [("Which?\n1. table\n2. form", "1"), ("Which? (a) table (b) form", "b"), ("0) table 1) form", "1")],
)
def test_options_that_the_question_lists_keep_its_marks(shown, question, answer):
    rows = shown(chat(question, answer, options=TWO), {"question": question, "options": TWO, "answer": answer})
    assert [(asked(row), learned(row)) for row in rows] == [(question, [answer + END])] * 2


def test_options_are_never_written_below_a_later_question(job, shown):
    listed = chat("Which?\nA. table\nB. form", "B", "Why?", "1")
    assert len({row.text for row in shown(listed, listed | {"options": TWO})}) == 1
    assert only_error(job(rows=[chat("Which?", "B", "Why?", "Lines.", options=TWO)])).kind == "invalid_options"


def test_an_index_counts_blank_options_too(job, shown):
    row = {"question": "Which?", "options": ["x", None, "z"]}
    (last,) = shown(row | {"answer": 2})
    assert (asked(last), learned(last)) == ("Which?\nA. x\nC. z", ["z" + END])
    assert only_error(job(rows=[row | {"answer": 1}])).kind == "invalid_options"


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"options": TWO, "answer": ["A", "B"]}, "invalid_options"),
        ({"options": ["left.png", "right.png"], "answer": "B"}, "unread_media"),
        ({"scan": "s3://scans/a.png?version=2"}, "unread_media"),
        ({"answer": [None, None]}, "empty_answer"),
    ],
    ids=str,
)
def test_rows_that_would_lose_their_meaning(job, fields, kind):
    assert only_error(job(rows=[QA | fields])).kind == kind


def test_the_options_that_mmbench_leaves_empty(shown):
    (row,) = shown({"question": "Which?", "A": "x", "B": "y", "C": "nan", "D": "nan", "answer": "A"})
    assert asked(row) == "Which?\nA. x\nB. y"


def test_fields_that_only_look_like_options_can_be_left_out(job, shown):
    row = {"question": "2 + 3?", "a": 2, "b": 3, "answer": 5}
    assert only_error(job(rows=[row])).message.endswith("set ignore_columns: a,b")
    assert learned(shown(row, ignore_columns="a,b")[0]) == ["5" + END]


def test_a_numbered_tag_stands_for_the_field_of_that_number(shown, tmp_path):
    toys.noise(tmp_path / "b.png", 56, 56)
    row = {"question": "<image 3> or <image 2>?", "image_1": None, "image_2": "a.png", "image_3": "b.png"}
    got, wanted = shown(row | {"answer": "No"}, chat("<image> or <image>?", "No", images=["b.png", "a.png"]))
    assert got.input_ids == wanted.input_ids


def test_either_advice_on_further_pictures_works_at_once(job, shown, tmp_path):
    toys.noise(tmp_path / "b.png", 56, 56)
    row = QA | {"image": "a.png", "image_path": "b.png", "source": {"file": "b.png"}}
    show_it, leave_it = advised(only_error(job(rows=[row])))
    assert shown(row, **show_it)[0].image_grid_thw == [[1, 8, 8], [1, 4, 4]]
    assert shown(row, **leave_it)[0].image_grid_thw == ONE_PICTURE


def test_a_question_may_end_in_the_name_of_a_file(job, shown):
    assert asked(shown({"question": "请描述a.png", "answer": "A"})[0]) == "请描述a.png"
    row = {"instruction": "Convert it.", "input": "song.wav", "output": "A"}
    assert "{query: input}" in only_error(job(rows=[row])).message
    assert asked(shown(row, columns="{query: input}")[0]) == "Convert it.\nsong.wav"


def test_many_names_of_files_are_compared_quickly():
    names = [f"clips/{number}/0.png" for number in range(10_000)]
    start = time.process_time()
    files = Files(names)
    assert all(f"/data/{name}" in files and name[6:] in files for name in names)
    assert time.process_time() - start < 5
    assert "other/0.png" not in files


def test_several_questions_are_never_glued_into_one(job, shown):
    pairs = [{"question": "Who?", "answer": "Bob"}, {"question": "What?", "answer": "A book"}]
    lists = {"questions": ["Who?", "What?"], "answers": ["Bob", "A book"]}  # OCR-VQA
    for row, columns in [
        (lists, {"prompt": "questions"}),
        ({"qa": pairs}, {"prompt": "qa.question", "response": "qa.answer"}),
    ]:
        assert "several questions" in only_error(job(rows=[row], columns=columns)).message
    assert len({row.text for row in shown({"messages": pairs}, chat("Who?", "Bob", "What?", "A book"))}) == 1


def test_a_question_in_several_languages(job, shown):
    row = {"query": {"en": "What?", "de": "Was?"}, "answers": ["A"]}
    assert "{query: query.en}" in only_error(job(rows=[row])).message
    assert asked(shown(row, columns="{query: query.en}")[0]) == "What?"


def test_a_caption_does_not_answer_a_question(job, shown):
    row = {"question": "Is it safe?", "caption": "A road."}
    assert only_error(job(rows=[row])).kind == "empty_answer"
    assert learned(shown(row | {"label": "No"})[0]) == ["No" + END]


def test_text_that_spells_messages_is_learned_as_text(shown):
    dialogue = json.dumps(chat("Hi.", "Hello.")["messages"])
    texts = [dialogue, '{"role": "assistant", "content": "Hi."}', '{"name": "Bob", "role": "user"}']
    rows = shown(*({"instruction": dialogue, "output": text} for text in texts))
    assert [(asked(row), learned(row)) for row in rows] == [(dialogue, [text + END]) for text in texts]


def test_a_prompt_and_its_completion_may_be_messages_in_cells(shown, tmp_path):
    user, answer = chat("Q", "A")["messages"]
    pd.DataFrame([{"prompt": [user], "completion": json.dumps([answer])}]).to_csv(tmp_path / "set.csv")
    assert shown(dataset=tmp_path / "set.csv")[0].text == shown(chat("Q", "A"))[0].text


def test_one_object_is_json_whatever_its_keys_are_called(shown):
    values = [
        {"name": "Bob", "role": "developer"},
        {"type": "document", "title": "Lease"},
        {"type": "text", "language": "en", "text": "EXIT"},
        {"image": "a dog", "text": "Beware"},
        {"text": "EXIT"},
    ]
    rows = [row for value in values for row in ({"question": "Q", "answer": value}, chat("Q", value))]
    assert list(map(learned, shown(*rows))) == [[json.dumps(value) + END] for value in values for _ in range(2)]


@pytest.mark.parametrize("mark", [-1, "bad"])
def test_only_an_answer_that_is_marked_good_is_learned(job, mark):
    assert only_error(job(rows=[QA | {"kto_tag": mark}])).kind == "bad_answer"


def test_a_system_message_comes_before_the_column_of_a_registered_set(shown, tmp_path):
    row = chat("Q", "A", rules="Column.")
    row["messages"].insert(0, {"role": "system", "content": "Own."})
    write_rows(tmp_path / "set.jsonl", [row])
    entry = register(tmp_path, mine={"file_name": "set.jsonl", "columns": {"system": "rules"}})
    assert "system\nOwn." in shown(**entry)[0].text
    assert "system\nColumn." in shown(row, columns={"system": "rules"})[0].text


def test_a_header_is_known_by_a_field_that_columns_leads_into(shown, tmp_path):
    pd.DataFrame([{"gt": json.dumps({"q": "Q", "a": "A"})}]).to_csv(tmp_path / "set.csv", index=False)
    (row,) = shown(dataset=tmp_path / "set.csv", columns="{prompt: gt.q, response: gt.a}")
    assert (asked(row), learned(row)) == ("Q", ["A" + END])


def test_half_an_emoji_does_no_harm_in_an_ignored_field(job, tmp_path):
    row = QA | {"note \ud83d": "x", "candidates": ["cut \ud83d", "off"]}
    (tmp_path / "set.jsonl").write_text(json.dumps(row))
    assert problems_of(job(dataset=tmp_path / "set.jsonl")) == []


def test_of_two_answers_the_one_that_is_left_out_is_named(job):
    (account,) = seetune.check(job(rows=[QA | {"response": "A dog."}])).datasets
    assert (account.fields["response"], account.ignored) == (["response"], {"answer": 1})
