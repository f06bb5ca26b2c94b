"""The one final answer of a text, against solutions as data sets write them."""

import random

import pytest

from seetune.metrics.final_answer import final_answers, is_right, only

ANIMALS = ("cat", "dog", "hot dog")


def counts(text, solution, classes=ANIMALS):
    return is_right(only(final_answers(text)) or "", final_answers(solution)[-1], classes)


RIGHT = {
    "7": [
        *("7", "7.", "The digit is 7.", "seven", "Seven.", "7.0", "**7**", "$7$", "x = 7", "7 apples", "14/2"),
        *("<answer> 7 </answer>", r"So 3 + 4 gives \boxed{7}.", r"<answer>It is \boxed{\text{7}}</answer>"),
        *("3 and 4, so the answer is 7.", "Answer: 7\nThere are 3 and 4.", "**Answer:** 7", "3 + 4\n#### 7"),
        *("The answer is 7 because 3 + 4", "The answer is 7. There are 3 red ones.", "答案是7。", "<answer>7"),
        *("<answer>7</answer><answer>7.</answer>", r"I put it in \boxed{}: \boxed{7}", "The final answer is:\n7"),
        *("3 + 4 = <|begin_of_box|>7<|end_of_box|>", r"\boxed{7 \text{ cm}^2}"),
        *("Final Answer: The final answer is $7$. I hope it is correct.", "Answer: 7\nSo the answer is 7 apples."),
    ],
    "42": ["forty-two"],
    "1,2": ["1, 2"],
    r"\frac { 1 }{ 2 }": [r"\boxed{\frac{1}{2}}", "0.5"],
    r"5 \sqrt 3": [r"\boxed{5\sqrt{3}}"],
    "C": ["C. No", "(C) Not enough information", "C. Vitamin D", "C) Both A and B", "Answer: The correct answer is C."],
    "golden_retriever": ["Golden retriever."],
    "<answer> 7 </answer>": ["7", "<answer>7</answer>"],
    "She has 3 + 4 = <<3+4=7>>7 eggs.\n#### 7": ["7", r"\boxed{7}"],
    r"First \boxed{3}, and at last \boxed{7}": ["7"],
    "1,234": ["1234", "It costs $1,234.00.", "1{,}234"],
    "-3": ["-3", "\u22123", "It is -3 degrees"],
    r"\frac{1}{2}": ["0.5", "1/2", r"\boxed{\dfrac{1}{2}}", ".5"],
    "50%": ["50", r"50\%"],
    "90": [r"90^\circ", "90°"],
    "2.5": ["2.5cm", "2.50 m"],
    r"\sqrt{2} + x": [r"\boxed{\sqrt{2}+x}"],
    "B": [
        "B",
        "b",
        "(B)",
        "B.",
        "B. A red car",
        "I choose B",
        "The answer is (B).",
        "The answer is B. Its tail is red.",
    ],
    "A": ["A", "A. cat", "Option A is right"],
    "C. Paris": ["C", "Paris", "(C) Paris"],
    "cat": ["Cat.", "a cat", "This is a cat.", "<answer>The cat</answer>"],
    "hot dog": ["It is a hot dog."],
    "yes": ["Yes.", "Yes, it is.", "Yes, there is no fracture."],
    "No": ["No, it is not red."],
    "St. Louis": ["The answer is St. Louis."],
    "café": ["Cafe\u0301"],
    '{"a": 1, "b": [2]}': ['{"b":[2],"a":1}'],
}
WRONG = {
    "7": [
        *("", "8", "17", "7.5", "-7", "77", "7 or 8", "1 2 3 4 5 6 7 8 9", "7, 3", "seven, three", "not 7", "6-7"),
        *("<answer>3</answer><answer>7</answer>", "<answer>7</answer><answer>3", r"\boxed{3} \boxed{7}", "7/0"),
        *(r"\boxed{7, 3}", "The answer is 3. No, the answer is 7.", "The answer is 7. Or 3.", "7 is wrong. Answer: 3"),
        *(r"\sqrt{7}", "7^x", "7x", "7 million", "at least 7", "minus 7", "<answer></answer> 7", "#### 3\n#### 7"),
        "9" * 5000,
    ],
    "B": ["A", "A or B", "A, B, C, D", "ABCD", "A. B.", "not B", "Because", "(A) (B)", "B and C", "B. cat C. dog"],
    "A": ["A cat", "A and B", "A B"],
    "cat": ["dog", "cat or dog", "cat, dog", "not a cat", "It isn't a cat", "cats and more", "cat or lion"],
    "dog": ["hot dog"],
    "yes": ["no", "yes no", "Yes or no"],
    "left": ["The answer is not left", "left right"],
    "(1,2)": ["[1,2]"],
    "x-y": ["x y"],
    "x_1": ["x 1"],
    "2": ["forty-two", "thirty two", "two thirds"],
    r"2\frac{1}{2}": ["10.5"],
    "S. aureus": ["S. pneumoniae", "S"],
    "C. difficile": ["C. tetani"],
    "?": ["!"],
    '{"a": 1}': ['{"a": 2}', "a 1"],
}


def test_right_answers_count():
    assert [(text, own) for own, texts in RIGHT.items() for text in texts if not counts(text, own)] == []


def test_wrong_hedged_and_several_answers_do_not():
    assert [(text[:60], own) for own, texts in WRONG.items() for text in texts if counts(text, own)] == []


def test_letters_that_are_classes_keep_their_case():
    assert [counts(text, "B", ("B", "b")) for text in "Bb"] == [True, False]
    assert [counts(text, "b", ("B", "b")) for text in "Bb"] == [False, True]


@pytest.mark.parametrize("solutions", [("3", "7", "37"), ("A", "B", "I"), ANIMALS, ("yes", "no")])
def test_no_answer_is_right_for_two_solutions(solutions):
    draw = random.Random(0)
    pieces = [
        *solutions * 3,
        " ",
        " ",
        ", ",
        ". ",
        "\n",
        "<answer>",
        "</answer>",
        r"\boxed{",
        "}",
        "answer is ",
        "#### ",
    ]
    texts = ["".join(draw.choices(pieces, k=draw.randint(1, 7))) for _ in range(1500)]
    assert max(sum(counts(text, one) for one in solutions) for text in texts) == 1
