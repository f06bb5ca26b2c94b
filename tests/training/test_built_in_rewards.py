"""The built-in rewards, and the ways in which a model could game them."""

import json

import pytest
import toys
from labelled_sets import picture
from reward_bench import bench, source_file
from toys import chat

import seetune
from seetune.config.reward_names import BUILT_IN_NAMES
from seetune.training.rewards.built_in import BUILT_IN

THOUGHTFUL = "<think>3 and 4</think>\n<answer>7</answer>"


def test_the_settings_know_each_name():
    assert sorted(BUILT_IN_NAMES) == sorted(BUILT_IN)


def test_accuracy_takes_the_one_answer_after_the_thought(job):
    rows = [{"prompt": "Sum?", "answer": "3 + 4\n#### 7"}, {"prompt": "City?", "answers": ["NYC", "New York"]}]
    with bench(job(rows=[*rows, {"prompt": "A poem."}], reward_funcs="accuracy")) as rewards:
        right = [
            THOUGHTFUL,
            "<think>The answer is 3.</think>7.",
            "Only the end is marked: 3</think> 7",
            (1, "New York."),
        ]
        assert rewards(*right) == {"accuracy": [1] * 4}
        wrong = ["<think>The answer is 7", "<think>7</think>", "<think>7</think>3", "", "6 7 8", (1, "York")]
        assert rewards(*wrong) == {"accuracy": [0] * 6}
        assert rewards((2, "Roses")) == {"accuracy": [None]}


def test_a_class_counts_in_a_sentence_but_not_in_a_list(job):
    rows = [chat("Which animal?", name) for name in ("cat", "dog", "hot dog") * 3]
    with bench(job(rows=rows, reward_funcs="accuracy,class_accuracy")) as rewards:
        found = rewards("I see a cat.", "cat, dog", "no cat", (1, "A hot dog"), (2, "A hot dog"))
    assert found == {key: [1, 0, 0, 0, 1] for key in ("accuracy", "class_accuracy")}


@pytest.mark.parametrize("solution", ["5", "B", 1], ids=["text", "letter", "index"])
def test_an_option_counts_by_its_letter_or_its_text_but_one_answer_chooses_no_two(job, solution):
    with bench(job(rows=[{"question": "Sum?", "choices": [3, 5], "answer": solution}], reward_funcs="accuracy")) as of:
        assert of("B", "5", "B. 5", "It is 5.", "The answer is (B).") == {"accuracy": [1] * 5}
        assert of("A", "3", "A. 3", "A. 5", "A or B", "") == {"accuracy": [0] * 6}


def test_format_wants_one_real_thought_and_one_answer(job):
    gamed = ["<think></think><answer>7</answer>", "<think> ... </think><answer>7</answer>", "<answer>7</answer>"]
    gamed += ["<think>Hm</think><answer> </answer>", f"{THOUGHTFUL}<answer>8</answer>", f"{THOUGHTFUL} Or 8."]
    gamed += [THOUGHTFUL * 2, "<answer>7</answer><think>Hm</think>", THOUGHTFUL[:-1], ""]
    with bench(job(rows=[{"prompt": "Sum?"}], reward_funcs="format")) as rewards:
        assert rewards(THOUGHTFUL, *gamed) == {"format": [1] + [0] * len(gamed)}


def test_a_thought_that_the_prompt_has_opened_is_part_of_the_turn(job, tmp_path):
    file = source_file(tmp_path / "own.py", f"def whole(answer, label): return answer == {THOUGHTFUL!r}")
    opened = [{"role": "user", "content": "Sum?"}, {"role": "assistant", "content": "<think>"}]
    settings = job("qwen3_5", rows=[{"prompt": opened, "solution": "7"}], stage="grpo")
    with bench(settings | {"reward_funcs": f"format,accuracy,{file}:whole"}) as rewards:
        assert rewards(THOUGHTFUL.removeprefix("<think>"), "7") == {key: [1, 0] for key in rewards.rewards.names}
    tried = seetune.check(settings, reward_funcs="format,accuracy").rewards
    assert [(one.solution, one.warning) for one in tried] == [(0, ""), (1, "")]


@pytest.mark.parametrize("thinks", [True, False])
def test_check_says_when_the_prompt_leaves_no_room_for_a_thought(job, thinks):
    settings = job("qwen3_5", rows=[chat("Sum?", "7")], stage="grpo", enable_thinking=thinks)
    form, accuracy = seetune.check(settings, reward_funcs="format,accuracy").rewards
    assert ("enable_thinking: true" in form.warning, accuracy.solution) == (not thinks, 1)


def listed(*objects, key="bbox_2d"):
    return json.dumps([{key: list(corners), "label": label} for label, *corners in objects])


def test_boxes_pay_only_for_the_right_class_and_number(job, tmp_path):
    for name in "ab":
        picture(tmp_path / f"pets/{name}.png", size=(200, 100))
    images = [{"id": n, "file_name": f"{name}.png", "width": 200, "height": 100} for n, name in enumerate("ab")]
    annotations = [{"id": 1, "image_id": 0, "category_id": 1, "bbox": [20, 10, 80, 40]}]
    categories = [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]
    file = tmp_path / "pets/labels.json"
    file.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    cat = ("cat", 100, 100, 500, 500)  # this family writes thousandths
    cases = {
        listed(cat): (1, 1, 1),
        f"<think>[1, 2, 3, 4]</think><answer>```json\n{listed(cat)}\n```</answer>": (1, 1, 1),
        listed(("dog", *cat[1:])): (0, 0, 0),
        listed(*[cat] * 30): (1 / 30, 2 / 31, 1 / 30),
        listed(cat, ("cat", 500, 500, 100, 100)): (1 / 2, 2 / 3, 1 / 2),
        listed(cat, ("dog", 600, 600, 900, 900)): (1 / 2, 2 / 3, 1 / 2),
        f"<answer>{listed(cat)}</answer><answer>{listed(('cat', 0, 0, 9, 9))}</answer>": (1 / 2, 2 / 3, 1 / 2),
        listed(("cat", 0, 0, 1000, 1000)): (0.16, 0, 1),
        listed(("cat", 0, 100, 1000, 1000)): (0.16 / 0.9, 0, 0),
        listed(("cat", 290, 290, 310, 310)): (0.0025, 0, 1),
        f"<think>{listed(cat)}": (0, 0, 0),
        "[]": (0, 0, 0),
        (1, "[]"): (1, 1, 1),
        (1, listed(cat)): (0, 0, 0),
        (1, ""): (0, 0, 0),
    }
    with bench(job("qwen3_vl", dataset=str(file), reward_funcs="box_iou,box_f1,point_in_box")) as rewards:
        for answer, expected in cases.items():
            assert rewards.scores(answer).values[0].tolist() == pytest.approx(expected), answer
        points = ["(120, 480)", listed(("cat", 120, 480), key="point_2d"), '<points x1="120" y1="480">cat</points>']
        points += ['{"x": 120, "y": 480}', "[90, 480]", listed(("dog", 120, 480), key="point_2d")]
        points += ["[[120, 480], [700, 700], [130, 470], [0, 0]]"]
        assert rewards(*points)["point_in_box"] == [1, 1, 1, 1, 0, 0, 0.25]


def test_boxes_are_in_the_coordinates_of_the_family_and_other_rows_get_none(job, tmp_path):
    image = str(toys.noise(tmp_path / "one.png", 224, 112))
    boxed = chat("<image>Where?", "<bbox>", images=[image], objects={"ref": [], "bbox": [[56, 28, 112, 84]]})
    rows = [boxed, chat("<image>What?", "Noise.", images=[image]), chat("Why?", "Because.")]
    rows += [chat("Where is it, without a picture?", "[0, 0, 10, 10]")]
    with bench(job(rows=rows, reward_funcs="box_iou", image_max_pixels=112 * 56)) as rewards:
        answers = ["[28, 14, 56, 42]", "[56, 28, 112, 84]", (1, "Noise."), (2, "[1, 2, 3, 4]"), (3, "[0, 0, 5, 10]")]
        assert rewards(*answers) == {"box_iou": [1, 0, None, None, 0.5]}


def test_text_scores_do_not_pay_for_a_denial_or_several_answers(job):
    letter = "Dear Sir, you have asked us twice, and the answer is that we cannot send you the parts before May"
    names = "anls,rouge-l,exact_match,vqa_accuracy,relaxed_accuracy"
    rows = [chat("Where?", "The answer is left"), chat("How much?", "100"), chat("Read.", letter)]
    with bench(job(rows=rows, reward_funcs=names)) as rewards:
        gamed = ["The answer is not left", "<answer>right</answer><answer>left</answer>", "left or right", ""]
        assert rewards.scores("<answer>left</answer>", *gamed).values.tolist() == [[1] * 5] + [[0] * 5] * 4
        assert rewards.scores("Left").values.tolist() == [[1, 1, 0, 1, 1]]
        assert rewards("lefd")["anls"] == [0.75]
        assert rewards((1, "104"), (1, "106"))["relaxed_accuracy"] == [1, 0]
        whole, end = rewards((2, letter), (2, letter[letter.index("the answer") :]))["anls"]
    assert whole == 1 > end


def test_json_pays_for_fields_and_not_for_an_empty_object(job):
    rows = [chat("Read.", '{"a": 1, "b": 2}'), chat("Why?", "Because.")]
    with bench(job(rows=rows, reward_funcs="field_f1,all_fields_right,valid_json")) as rewards:
        answers = ['<answer>{"b": 2, "a": 1}</answer>', '{"a": 1}', '{"a": [1, 2, 3, 4, 5, 6]}', "{}", '{"a": 1']
        assert rewards(*answers, (1, '{"a": 1}')) == {
            "field_f1": [1, 2 / 3, 1 / 4, 0, 0, None],
            "all_fields_right": [1, 0, 0, 0, 0, None],
            "valid_json": [1, 1, 1, 0, 0, 1],
        }


def test_length_and_repetition_do_not_pay_for_giving_up(job):
    settings = job(rows=[{"prompt": "Go."}], reward_funcs="soft_overlong,repetition", max_completion_length=20)
    with bench(settings) as rewards:
        assert rewards(*("x" * length for length in (0, 16, 17, 20)))["soft_overlong"] == [0, 0, -0.25, -1]
        assert rewards("", "a b c d", "A b c a b c", "猫" * 6)["repetition"] == [0, 0, -0.25, -0.75]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "reward_funcs is missing"),
        ({"reward_funcs": "acuracy"}, "no reward 'acuracy'. Did you mean 'accuracy'?"),
        ({"reward_funcs": "accuracy,format", "reward_weights": 1}, "reward_weights has 1 values for the 2"),
        ({"reward_funcs": "accuracy", "reward_weights": 0}, "reward_weights are all 0"),
        ({"reward_funcs": "accuracy,own.py:accuracy"}, "two rewards that are called accuracy"),
        ({"reward_funcs": "own.py"}, "Write own.py:NAME"),
        ({"reward_funcs": "own.py:"}, "must be file.py:name"),
        ({"reward_funcs": "missing.py:reward"}, "there is no file missing.py"),
        ({"reward_funcs": "own.py:judge", "reward_function_kwargs": {"api_key": "x"}}, "looks like a secret"),
        ({"reward_funcs": "cosine"}, "swift.rewards.orm:CosineReward"),
        ({"reward_funcs": "box_recall"}, "Use box_f1"),
        ({"reward_funcs": "soft_overlong", "soft_cache_length": 512}, "must be below 512"),
        ({"reward_funcs": "accuracy"}, "accuracy needs a row that has a solution"),
        ({"reward_funcs": "format,box_iou"}, "box_iou needs a row that has a box"),
    ],
)
def test_what_cannot_work_is_refused(job, options, message):
    assert message in seetune.check(job(rows=[{"prompt": "Go."}], stage="grpo", **options)).refusal


def test_one_row_is_enough_for_a_reward(job):
    rows = [*({"prompt": f"Poem {number}."} for number in range(30)), {"prompt": "Sum?", "answer": 7}]
    result = seetune.check(job(rows=rows, stage="grpo", reward_funcs="accuracy", disable_shuffling=True))
    assert (result.refusal, result.rewards[0].solution, result.rewards[0].empty) == (None, 1, 0)
