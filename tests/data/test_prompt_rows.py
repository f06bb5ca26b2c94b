"""Rows that are read as prompts: other tools' layouts, what rewards get of them, and the room for a completion."""

import json
import shutil
from pathlib import Path

import datasets
import labelled_sets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import toys
from harness import command, flags, processor_of
from PIL import Image
from toys import chat

import seetune
from seetune.commands.inputs import read_inputs
from seetune.config.dialects.llamafactory import resolve
from seetune.core.errors import ConfigError, DataError
from seetune.data.augmenter import Augmenter
from seetune.data.duplicates import conflict_problems, duplicate_problems
from seetune.inference.tasks import label_of

QUESTION = [{"role": "user", "content": "Q"}]


def ignore(event):
    pass


@pytest.fixture
def picture(tmp_path):
    return str(toys.noise(tmp_path / "a.png", 112, 56))


@pytest.fixture
def prompts(job, tmp_path):
    (tmp_path / "rewards.py").write_text("def own(completions, **_):\n    return [len(str(c)) for c in completions]\n")
    usual = {"stage": "grpo", "reward_funcs": f"{tmp_path}/rewards.py:own", "max_completion_length": 16}
    return lambda rows, family="qwen2_5_vl", **changes: job(family, rows, **usual | changes)


def opened(settings):
    family, _, corpus = read_inputs(*resolve(settings), ignore)
    return family, corpus


def examples(settings):
    _, corpus = opened(settings)
    assert list(corpus.problems()) == []
    return [corpus.example(one) for one in corpus.kept()]


def kinds(settings):
    return [(problem.row, problem.kind) for problem in opened(settings)[1].problems()]


def test_each_tools_layout_gives_the_prompt_of_the_supervised_row_and_its_own_solution(prompts, job, picture):
    parts = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Q"}]}]
    tagged = [{"role": "user", "content": "<image>Q"}]
    vlm_r1 = [{"from": "human", "value": "<image>Q"}, {"from": "gpt", "value": "seven"}]
    solved = [
        ({"prompt": "Q", "image": picture}, None),
        ({"prompt": parts, "images": [picture], "solution": 0}, 0),
        ({"prompt": QUESTION, "image": picture, "problem": "other words", "solution": False}, False),
        ({"prompt": "Q", "image": picture, "a": 2, "b": 3, "solution": 2.5}, 2.5),
        ({"messages": tagged, "images": [picture], "solution": {"count": [1]}}, {"count": [1]}),
        ({"messages": tagged, "images": [picture], "solution": []}, []),
        (chat("<image>Q", "last", images=[picture], solution=["x", "y"]), ["x", "y"]),
        (chat("<image>Q", "", images=[picture]), None),
        ({"problem": "<image>Q", "answer": "48", "solution": "steps", "images": [picture]}, "48"),
        ({"prompt": tagged, "images": [{"image": picture}], "reward_model": {"ground_truth": "9"}}, "9"),
        ({"conversations": vlm_r1, "image": picture, "id": 1}, "seven"),
        ({"question": "Q", "image": picture, "answer": "3 + 4\n#### 7"}, "3 + 4\n#### 7"),
        ({"prompt": "Q", "image": picture, "chosen": "good", "rejected": "bad"}, "good"),
    ]
    (supervised,) = seetune.show(job(rows=[chat("<image>Q", "A", images=[picture])]))
    wanted = [token for token, label in zip(supervised.input_ids, supervised.labels, strict=True) if label < 0]
    found = examples(prompts([row for row, _ in solved]))
    for example, (row, solution) in zip(found, solved, strict=True):
        (sequence,) = example.sequences
        assert sequence.input_ids[: sequence.answer_start].tolist() == wanted
        assert repr(example.written.solution) == repr(solution)
        assert example.written.fields.keys() == row.keys()
        assert (len(example.label) == 0) == (solution is None)
    assert [example.written.prompt for example in found[:5]] == ["Q", parts, QUESTION, "Q", tagged]


def test_an_index_among_options_is_solved_by_its_text_and_columns_can_name_the_solution(prompts):
    row = {"question": "Q", "choices": ["red", "blue"], "answer": 1, "solution": "The sky is.", "gold": {"n": 4}}
    (example,) = examples(prompts([row]))
    assert (example.written.solution, example.accepted, example.written.fields["answer"]) == ("blue", ("B",), 1)
    assert example.written.prompt == "Q\nA. red\nB. blue"
    rows = [{"prompt": "Q", "answer": "no", "gold": {"n": 4}}, {"prompt": "R", "answer": "no"}]
    assert [one.written.solution for one in examples(prompts(rows, columns={"solution": "gold.n"}))] == [4, None]


@pytest.mark.parametrize("kept_as", ["parquet", "list", "Dataset"])
def test_columns_keep_their_types_and_embedded_pictures_become_files(prompts, picture, tmp_path, kept_as):
    extra = {"index": 3, "weights": [0.5, 2.0], "tags": ["x"], "hard": True, "note": None}
    row = {"prompt": QUESTION, "data_source": "geo", "reward_model": {"ground_truth": "9"}, "extra_info": extra}
    content = Path(picture).read_bytes()
    if kept_as == "parquet":
        data = str(tmp_path / "rows.parquet")
        pq.write_table(pa.Table.from_pylist([row | {"images": [{"bytes": content, "path": "a.png"}]}]), data)
    else:
        data = [row | {"images": [Image.open(picture).copy()]}]
        data = datasets.Dataset.from_list(data) if kept_as == "Dataset" else data
    (shown,) = seetune.show(prompts([], dataset=data))
    _, corpus = opened(prompts([], dataset=data if kept_as == "parquet" else shown.file))
    fields = dict(corpus.example(0).written.fields)
    (file,) = fields.pop("images")
    assert Image.open(file).tobytes() == Image.open(picture).tobytes()
    assert json.dumps(fields) == json.dumps(row)
    (account,) = corpus.accounts
    assert account.fields["for the rewards"] == ["data_source", "extra_info"]
    assert (account.fields["solution"], account.ignored) == (["reward_model.ground_truth"], {})


def test_only_the_field_that_shows_a_picture_becomes_its_path(prompts, picture):
    row = {"prompt": "Q", "image": "a.png", "id": "a.png", "solution": "a.png"}
    (example,) = examples(prompts([row], augment="hflip"))
    assert (example.written.fields, example.written.solution) == (row | {"image": picture}, "a.png")


def test_a_picture_that_is_not_shown_is_refused_unless_a_function_may_read_it(prompts, picture):
    rows = [{"prompt": "Q", "image": picture, "mask": "m.png"}, {"prompt": "R", "scan": picture}]
    assert [(one.row, one.severity, one.kind) for one in opened(prompts(rows))[1].problems()] == [
        (2, "warning", "unread_media")
    ]
    assert [one.severity for one in opened(prompts(rows, reward_funcs="accuracy"))[1].problems()] == ["error"] * 2
    assert [*examples(prompts(rows[:1], ignore_columns="mask"))[0].written.fields] == ["prompt", "image"]


def test_rows_without_a_prompt_and_bad_answers_are_named(prompts):
    rows = [{"text": "Q"}, {"messages": [{"role": "system", "content": "S"}]}]
    rows += [{"prompt": "Q", "completion": "A", "label": False}, {"prompt": [{"role": "usr", "content": "Q"}]}]
    assert kinds(prompts(rows)) == [
        (1, "empty_question"),
        (2, "empty_question"),
        (3, "bad_answer"),
        (4, "unknown_role"),
    ]
    with pytest.raises(DataError, match=r"no prompt is among \['text'\].*\{prompt: \.\.\.\}"):
        seetune.show(prompts(rows))


def test_the_digest_follows_solutions_and_columns_but_not_the_place_of_the_files(prompts, picture, tmp_path):
    def digest(**changes):
        _, corpus = opened(prompts([{"prompt": "Q", "image": picture, "solution": "x" * 40, "level": 1} | changes]))
        return corpus.digest(corpus.train)

    moved = str(shutil.copy(picture, tmp_path / "moved.png"))
    assert digest() == digest(image=moved) == digest(absent=None)
    assert len({digest(), digest(level=2), digest(level="1"), digest(solution="x" * 39 + "y")}) == 4


def test_repeats_and_splits_do_not_depend_on_an_id_and_a_missing_solution_is_no_conflict(prompts, picture):
    rows = [{"prompt": "Q", "image": picture, "id": n} for n in range(2)] + [{"prompt": "R"}, {"prompt": "S"}]
    rows += [{"prompt": "Q", "image": picture, "solution": "A"}]
    _, corpus = opened(prompts(rows))
    found = [*duplicate_problems(corpus, ignore), *conflict_problems(corpus, ignore)]
    assert [(problem.row, problem.kind) for problem in found] == [(2, "duplicate")]
    assert opened(prompts(rows, val_size=3))[1].held_out().tolist() == [0, 1, 4]


def test_a_completion_needs_room_and_a_solution_does_not(prompts, picture):
    short = chat("<image>Q", "A" * 500, images=[picture])
    rows = [short, chat("R" * 200, "S", "<image>Q", images=[picture]), chat("<image>R", "S", "Q", images=[picture])]
    length = examples(prompts([short]))[0].sequences[0].answer_start
    family, corpus = opened(prompts(rows, cutoff_len=length + 16))
    assert [(one.row, one.kind) for one in corpus.problems()] == [(2, "trimmed_turns"), (3, "overlong")]
    first, second = (corpus.example(one) for one in corpus.kept())
    assert first.sequences[0].input_ids[:length].tolist() == second.sequences[0].input_ids[:length].tolist()
    assert (len(first.sequences[0]), label_of(first, family)) == (length + 16, "A" * 500)
    assert kinds(prompts([short], cutoff_len=length + 16, max_completion_length=17)) == [(1, "overlong")]
    assert kinds(prompts([short], cutoff_len=length + 14, on_overlong="shrink", image_min_pixels=1)) == [(1, "shrunk")]
    with pytest.raises(ConfigError, match="Raise or remove cutoff_len, or lower max_completion_length"):
        resolve(prompts(rows, cutoff_len=16))
    with pytest.raises(ConfigError, match="leaves no room for a prompt"):
        opened(prompts(rows, max_completion_length=family.context))


@pytest.mark.parametrize(("family", "thinks"), [("qwen2_5_vl", None), ("qwen3_5", None), ("qwen3_5", True)])
def test_a_prompt_is_the_templates_own_whatever_its_solution_has(prompts, family, thinks):
    earlier = chat("R", "S", "Q")["messages"]
    begun = [*QUESTION, {"role": "assistant", "content": "I see"}]
    rows = [{"prompt": earlier}, {"prompt": earlier, "solution": "<think>\nso\n</think>\n\nA"}]
    rows += [{"prompt": begun, "solution": "A"}]
    settings = prompts(rows, family, enable_thinking=thinks)

    def template(messages, **options):
        typed = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
        return processor_of(settings["model_name_or_path"]).apply_chat_template(typed, **options)

    plain, thought, prefilled = (row.text for row in seetune.show(settings))
    assert plain == thought
    whole = template([*earlier, {"role": "assistant", "content": "END"}]).partition("END")[0]
    assert plain == (whole.partition("<think>")[0] if thinks else whole)
    assert prefilled == template(begun, continue_final_message=True)


def test_a_prompt_may_have_tools_and_video_and_its_solution_may_be_a_call(prompts, tmp_path):
    call = {"type": "function", "function": {"name": "look", "arguments": {"at": 1}}}
    tools = [{"type": "function", "function": {"name": "look", "parameters": {}}}]
    called = [*QUESTION, {"role": "assistant", "tool_calls": [call]}]
    rows = [{"messages": called, "tools": tools}, {"messages": [*called, {"role": "tool", "content": "7"}]}]
    rows += [{"prompt": "<video>Q", "videos": [str(toys.clip(tmp_path / "a.mp4", 25))]}]
    first, second, third = seetune.show(prompts(rows))
    assert first.solution == '<tool_call>\n{"name": "look", "arguments": {"at": 1}}\n</tool_call>'
    assert "<tools>" in first.text
    assert (second.solution, "<tool_response>\n7" in second.text) == (None, True)
    assert third.video_grid_thw


def test_format_prompt_wraps_the_last_question_around_its_media(prompts, picture, tmp_path):
    (tmp_path / "math.jinja").write_text("Solve: {{ content | trim }} Use \\boxed{}.\n")
    parts = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "{{ 1 + 1 }} "}]}]
    rows = [{"problem": "<image>{{ 1 + 1 }} ", "images": [picture]}, {"prompt": parts, "image": picture}]
    tagged, typed = seetune.show(prompts(rows, format_prompt=str(tmp_path / "math.jinja")))
    (wanted,) = seetune.show(prompts([{"prompt": "Solve: <image>{{ 1 + 1 }} Use \\boxed{}.", "image": picture}]))
    assert tagged.text == typed.text == wanted.text
    for template, fault in (("gone.jinja", "no file"), ("{{ question }}", "only variable"), ("{{ 1 }}", "leaves")):
        with pytest.raises(ConfigError, match=f"format_prompt.*{fault}"):
            resolve(prompts(rows, format_prompt=template))


def test_show_marks_nothing_as_learned(prompts):
    settings = prompts([{"prompt": "Q", "solution": [1, 2]}, {"prompt": "R"}])
    assert {label for row in seetune.show(settings) for label in row.labels} == {-100}
    printed = command("show", *flags(settings), "--all").stdout
    assert "solution, not learned: [1, 2]" in printed
    assert "no solution" in printed
    assert "⟦" not in printed


def test_a_label_folder_has_the_supervised_label_and_its_boxes_follow_the_picture(prompts, job, tmp_path):
    labelled_sets.write_coco(tmp_path / "coco")
    keys = {"dataset": str(tmp_path / "coco"), "augment": "hflip=1"}
    (family, corpus), (_, supervised) = opened(prompts([], **keys)), opened(job(**keys))
    with_boxes = [one for one in corpus.train.tolist() if corpus.example(one).objects]
    assert with_boxes
    for one in with_boxes:
        moved, wanted = (Augmenter(own, family).augmented(one, own.example(one), 0) for own in (corpus, supervised))
        assert (moved.label.tolist(), moved.objects) == (wanted.label.tolist(), wanted.objects)
        assert moved.written.solution == moved.written.fields["answer"] == label_of(wanted, family)
        assert moved.written.solution != corpus.example(one).written.solution
        assert "objects" not in moved.written.fields


def test_a_picture_stays_still_if_a_function_could_read_a_stale_box(prompts, picture):
    rows = [{"prompt": "Q", "image": picture, "solution": [12, 10, 50, 40]}]
    rows += [{"prompt": "Q", "image": picture, "target": {"x": 12, "y": 9}}, {"prompt": "Q", "image": picture, "id": 7}]
    keys = {"augment": "hflip=1", "box_frame": "pixels"}
    assert kinds(prompts(rows, **keys)) == [(1, "not_moved"), (2, "not_moved")]
    family, corpus = opened(prompts(rows, **keys, reward_funcs="box_iou"))
    moved = Augmenter(corpus, family).augmented(0, corpus.example(0), 0)
    assert (corpus.example(0).written.solution, moved.written.solution) == ([12, 10, 50, 40], [62, 10, 100, 40])
