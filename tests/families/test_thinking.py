"""Thinking blocks: by the checkpoint's template, or by LLaMA-Factory's rules if one of its templates is named."""

import pytest
from harness import learned, problems_of
from toys import chat

OLD, NEW, EMPTY = (f"<think>\n{text}\n</think>\n\n" for text in ("Old.", "New.", ""))
END = "<|im_end|>\n"


@pytest.mark.parametrize(
    ("settings", "last", "wanted", "given"),
    [
        ({}, NEW, ["A", NEW + "B"], 0),
        ({}, "", ["A", "B"], 1),
        ({"enable_thinking": True}, "", ["A", EMPTY + "B"], 0),
        ({"enable_thinking": False}, NEW, ["A", "B"], 1),
        ({"preserve_thinking": True}, "", [OLD + "A", "B"], 1),
        ({"template": "qwen3_5"}, "", [OLD + "A", EMPTY + "B"], 0),
        ({"template": "qwen3_5", "enable_thinking": None}, "", [OLD + "A", "B"], 1),
        ({"template": "qwen3_5", "enable_thinking": False}, NEW, ["A", "B"], 2),
        ({"template": "qwen3_5_nothink"}, "", [OLD + "A", "B"], 0),
    ],
)
def test_what_is_learned_and_what_is_given(shown, settings, last, wanted, given):
    (row,) = shown(chat("Q", OLD + "A", "R", last + "B"), family="qwen3_5", **settings)
    assert learned(row) == [text + END for text in wanted]
    assert sum(text.endswith(EMPTY) for text, is_learned in row.spans if not is_learned) == given


@pytest.mark.parametrize("preserve", [False, True])
def test_mask_history_leaves_out_earlier_thoughts(shown, preserve):
    settings = {"template": "qwen3_5", "mask_history": True, "preserve_thinking": preserve}
    (row,) = shown(chat("Q", OLD + "A", "R", NEW + "B"), family="qwen3_5", **settings)
    assert ("Old." in row.text) == preserve


def test_a_thought_that_is_left_out_is_counted(job):
    assert problems_of(job("qwen3_5", [chat("Q", OLD + "A", "R", "B")])) == [(1, "warning", "dropped_thought")]


def test_a_thinking_template_on_an_instruct_model_warns(shown, capsys):
    assert learned(*shown(chat("Q", "A"), family="qwen3_vl")) == ["A" + END]
    assert "thinking block" not in capsys.readouterr().err
    assert learned(*shown(chat("Q", "A"), family="qwen3_vl", template="qwen3_vl")) == [EMPTY + "A" + END]
    assert "warning: template: qwen3_vl puts an empty thinking block" in capsys.readouterr().err
