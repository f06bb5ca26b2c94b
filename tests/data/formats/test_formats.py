"""One conversation, in every layout and file type that people bring, gives the same tokens."""

import json
import shutil
import sys
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import learned, problems_of
from layouts import FILES, LINES, PLAIN, ROWS, TEXT_ONLY, embedded, layouts
from reading import register
from toys import chat, write_rows

import seetune


def fed(rows):
    return [(row.row, row.input_ids, row.labels, row.image_grid_thw) for row in rows]


def test_every_layout_even_within_one_file(shown, tmp_path):
    (wanted,) = shown(PLAIN)
    rows = layouts((tmp_path / "a.png").read_bytes())
    got = {name: (row.input_ids, row.labels) for name, row in zip(rows, shown(*rows.values()), strict=True)}
    assert got == dict.fromkeys(rows, (wanted.input_ids, wanted.labels))


@pytest.mark.parametrize("name", FILES)
def test_every_file_type_as_people_save_it(shown, tmp_path, name):
    wanted = shown(*ROWS)
    FILES[name](tmp_path / name)
    assert fed(shown(dataset=tmp_path / name)) == fed(wanted)


@pytest.mark.parametrize(
    ("name", "content", "row", "cause"),
    [
        ("title.jsonl", f"My data\n\n{LINES[0]}".encode(), 1, "line 1 is not JSON"),
        ("python.jsonl", f"{LINES[0]}\n\n{TEXT_ONLY!r}".encode(), 2, "line 3 is not JSON"),
        ("gbk.jsonl", LINES[1].encode("gbk"), 1, "the key encoding"),
        ("wide.json", json.dumps(ROWS).encode("utf-16-le"), 1, "the key encoding"),
        ("gbk.csv", "instruction,output\n这,那".encode("gbk"), 1, "the key encoding"),
        ("comma.json", f"[{LINES[0]},]".encode(), 2, "cannot be read from this row on"),
        ("cut.json", f"[{LINES[0]}, {LINES[0][:30]}".encode(), 2, "cannot be read from this row on"),
        ("unquoted.csv", b"instruction,output\nQ,Yes, sure", 1, "more cells than the header"),
        ("headless.csv", b"Q,A\nQ,A", 1, "no header names the columns"),
        ("stray.csv", b"Our list, new\nP,Q,A\n1,2,3\n4,5,6,7\n7,8,9", 1, "only ['P', 'Q', 'A']"),
        ("fake.parquet", b"version https://git-lfs", 1, "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value else "",
)
def test_an_unclear_file_is_explained(job, tmp_path, name, content, row, cause):
    (tmp_path / name).write_bytes(content)
    (problem,) = seetune.check(job(dataset=tmp_path / name)).problems
    assert (problem.file, problem.row) == (str(tmp_path / name), row)
    assert cause in problem.message


def test_an_unreadable_rest_of_a_file_is_never_skipped(job, tmp_path):
    (tmp_path / "cut.json").write_text(f"[{','.join([LINES[0]] * 9)}, {{")
    assert "cannot be skipped" in seetune.check(job(dataset=tmp_path / "cut.json", on_bad_row="skip")).refusal


def test_an_image_row_after_thousands_without(shown):
    rows = shown(*[TEXT_ONLY | {"images": []}] * 2000, PLAIN, preprocessing_num_workers=2)
    assert [row.row for row in rows] == list(range(1, 2002))
    assert [row.image_grid_thw for row in rows[-2:]] == [None, [[1, 8, 8]]]


@pytest.mark.parametrize(
    ("call_ids", "result_ids", "order"),
    [("ab", "ab", "12"), ("ab", "ba", "21"), ("ab", "xy", "12"), ("aa", "aa", "12")],
)
def test_results_stand_in_the_order_of_their_calls(shown, call_ids, result_ids, order):
    def row(results):
        calls = [{"id": name, "function": {"name": f"f{n}", "arguments": {}}} for n, name in enumerate(call_ids)]
        question, answer = TEXT_ONLY["messages"]
        return {"messages": [question, {"role": "assistant", "tool_calls": calls}, *results, answer]}

    with_ids = [
        {"role": "tool", "tool_call_id": name, "content": text} for name, text in zip(result_ids, "12", strict=True)
    ]
    written, meant = shown(row(with_ids), row({"role": "tool", "content": text} for text in order))
    assert written.input_ids == meant.input_ids


def test_tool_calls_in_every_vocabulary(shown):
    tool = {"name": "add", "parameters": {"type": "object"}}
    calls = [{"name": "add", "arguments": {"a": 1.5, "b": "二"}}, {"name": "add", "arguments": {}}]
    openai_calls = [
        {"id": "1", "type": "function", "function": c | {"arguments": json.dumps(c["arguments"])}} for c in calls
    ]

    def turns(*pairs):
        return [
            {"role": "user", "content": "Q"},
            *({"role": r, "content": c} for r, c in pairs),
            TEXT_ONLY["messages"][1],
        ]

    results = [("tool", "3"), ("tool", "4")]
    openai = turns(("assistant", None), *results)
    openai[1]["tool_calls"] = openai_calls
    swift = turns(*(("tool_call", json.dumps(call)) for call in calls), ("tool_response", "3"), ("tool_response", "4"))
    rows = shown(
        {"messages": openai, "tools": [{"type": "function", "function": tool}]},
        {"messages": swift, "tools": json.dumps([tool])},
        {"messages": turns(("function_call", json.dumps(calls)), *results), "tools": json.dumps([tool])},
    )
    assert len({row.text for row in rows}) == 1
    assert learned(rows[0]) == [
        '<tool_call>\n{"name": "add", "arguments": {"a": 1.5, "b": "二"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "add", "arguments": {}}\n</tool_call><|im_end|>\n',
        "Hello<|im_end|>\n",
    ]
    assert "user\n<tool_response>\n3\n</tool_response>\n<tool_response>\n4\n</tool_response><|im_end|>" in rows[0].text


def test_thoughts_are_learned_before_their_answer(shown):
    field = chat("Q", "A")
    field["messages"][1]["reasoning_content"] = "Hmm."
    part = chat("Q", [{"type": "reasoning", "value": "Hmm."}, {"type": "text", "value": "A"}])
    rows = shown(field, part, chat("Q", "<think>\nHmm.\n</think>\n\nA"))
    assert [learned(row) for row in rows] == [["<think>\nHmm.\n</think>\n\nA<|im_end|>\n"]] * 3


@pytest.mark.parametrize("switch", [{"loss": False}, {"weight": 0}, {"loss_weight": 0.0}, {"loss_scale": 0}])
def test_a_turn_with_its_loss_switched_off(shown, job, switch):
    row, only, scaled = chat("Q1", "A1", "Q2", "A2"), chat("Q", "A"), chat("Q", "A")
    row["messages"][1] |= switch
    only["messages"][1] |= switch
    scaled["messages"][1] |= dict.fromkeys(switch, 0.5)
    assert learned(shown(row)[0]) == ["A2<|im_end|>\n"]
    assert problems_of(job(rows=[row, only, scaled])) == [
        (2, "warning", "nothing_to_learn"),
        (3, "error", "loss_weight"),
    ]


def test_turns_need_not_alternate(shown):
    user, assistant = TEXT_ONLY["messages"]
    twice, alone = shown({"messages": [user, user, assistant, assistant]}, {"messages": [assistant]})
    assert (twice.text.count("<|im_start|>user"), learned(twice)) == (2, ["Hello<|im_end|>\n"] * 2)
    assert learned(alone) == ["Hello<|im_end|>\n"]


def test_a_media_field_that_the_entry_misses_is_used_and_flagged(job, shown, tmp_path):
    write_rows(tmp_path / "set.jsonl", [PLAIN])
    settings = register(tmp_path, mine={"file_name": "set.jsonl", "columns": {"messages": "messages"}})
    assert problems_of(job(**settings)) == [(1, "warning", "unmapped_media")]
    assert shown(**settings)[0].image_grid_thw == [[1, 8, 8]]


@pytest.fixture
def repository(shown, tmp_path):
    """Laid out as on the hub, with a named subset. `datasets` loads a folder as it loads a repository."""
    folder = tmp_path / "repository"
    (folder / "en").mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(embedded(tmp_path / "a.png") * 2), folder / "en/test.parquet")
    (folder / "README.md").write_text(
        "---\nconfigs:\n- config_name: en\n  data_files:\n  - split: test\n    path: en/test.parquet\n---\n"
    )
    return str(folder)


def test_a_hub_set_with_subset_and_split(shown, repository, tmp_path):
    settings = register(tmp_path, hub={"hf_hub_url": repository, "subset": "en", "split": "test[:2]"})
    assert fed(shown(**settings, cache_dir=tmp_path / "hub")) == fed(shown(*ROWS))
    with pytest.raises(seetune.DataError, match="Check its name, subset and split"):
        shown(**register(tmp_path, hub={"hf_hub_url": repository, "subset": "zh"}), cache_dir=tmp_path / "hub")


@pytest.fixture
def modelscope(tmp_path, monkeypatch):
    """Its service cannot run in a test, so a stand-in for its one download function copies local folders."""
    folders = {}

    def snapshot_download(name, revision, cache, repo_type, token, ignore_patterns=None):
        left_out = shutil.ignore_patterns(*ignore_patterns or ())
        return shutil.copytree(folders[name, repo_type], tmp_path / name, ignore=left_out, dirs_exist_ok=True)

    monkeypatch.setitem(sys.modules, "modelscope", SimpleNamespace(snapshot_download=snapshot_download))
    monkeypatch.setenv("USE_MODELSCOPE_HUB", "1")
    return folders


@pytest.mark.full
def test_modelscope_serves_weights_only_when_they_are_needed_and_adapters_too(job, checkpoint, modelscope, tmp_path):
    modelscope["org/model", "model"] = checkpoint("qwen2_5_vl")
    settings = job(model_name_or_path="org/model", max_steps=1)
    assert seetune.check(settings).rows_kept == 11
    assert seetune.estimate(settings).fits
    assert list((tmp_path / "org/model").glob("*.safetensors")) == []
    modelscope["org/adapter", "model"] = seetune.train(settings).output_dir
    continued = seetune.train(settings, adapter_name_or_path="org/adapter", output_dir=tmp_path / "continued")
    assert continued.metrics["skipped_steps"] == 0


@pytest.mark.full
def test_a_run_on_an_adapter_in_a_subfolder_of_modelscope_opens_again(job, modelscope, tmp_path):
    seetune.train(job(max_steps=1), output_dir=tmp_path / "repository/inside")
    modelscope["org/adapter", "model"] = tmp_path / "repository"
    below = {"adapter_name_or_path": "org/adapter", "adapter_folder": "inside", "create_new_adapter": True}
    run = seetune.train(job(max_steps=1), **below).output_dir
    answer = seetune.chat(run, "Hi", max_new_tokens=2, use_cpu=True)
    local = tmp_path / "repository"
    assert answer == seetune.chat(run, "Hi", max_new_tokens=2, use_cpu=True, adapter_name_or_path=local)


@pytest.mark.full
def test_modelscope_serves_the_model_and_the_data(shown, repository, checkpoint, tmp_path, modelscope):
    wanted = fed(shown(*ROWS))
    modelscope |= {("org/model", "model"): checkpoint("qwen2_5_vl"), ("org/data", "dataset"): repository}
    settings = register(
        tmp_path, hub={"hf_hub_url": "other", "ms_hub_url": "org/data", "split": "test[:2]", "subset": "en"}
    )
    assert fed(shown(**settings, model_name_or_path="org/model", cache_dir=tmp_path / "hub")) == wanted


class TestMixing:
    @pytest.fixture
    def accounts(self, job, tmp_path):
        for name, size in (("small", 10), ("large", 100)):
            write_rows(tmp_path / f"{name}.jsonl", [chat(name, str(number)) for number in range(size)])

        def of(small=None, **settings):
            entries = {
                "small": {"file_name": "small.jsonl", "num_samples": small},
                "large": {"file_name": "large.jsonl"},
            }
            result = seetune.check(job(**register(tmp_path, **entries), **settings))
            assert all(one.read == one.kept + sum(one.dropped.values()) for one in result.datasets)
            return [(one.kept, one.repeated, one.dropped) for one in result.datasets]

        return of

    def test_strategies(self, accounts):
        assert accounts() == accounts(mix_strategy="interleave_once") == [(10, 0, {}), (100, 0, {})]
        assert accounts(mix_strategy="interleave_under") == [(10, 0, {}), (10, 0, {"interleave_under": 90})]
        assert accounts(mix_strategy="interleave_over") == [(10, 90, {}), (100, 0, {})]

    def test_shares(self, accounts):
        (kept, repeated, _), large = accounts(mix_strategy="interleave_over", interleave_probs="0.8,0.2")
        assert large == (100, 0, {})
        assert kept + repeated == pytest.approx(400, rel=0.25)

    def test_num_samples_and_max_samples(self, accounts):
        assert accounts(small=4)[0] == (4, 0, {"num_samples": 6})
        assert accounts(small=25)[0] == (10, 15, {})
        assert accounts(small=25, max_samples=12) == [(10, 2, {}), (12, 0, {"max_samples": 88})]

    def test_max_samples_is_said_loudly_and_streaming_is_noted(self, shown, capsys):
        assert len(shown(*[TEXT_ONLY] * 5, max_samples=2, streaming=True)) == 2
        assert "warning: max_samples leaves out 3 rows" in (error := capsys.readouterr().err)
        assert "streaming: no effect, because rows are read from an index on disk" in error
