"""Two rewards for the demo's digits. `python examples/digit_rewards.py saves/demo/data` writes those digits."""

import re
import sys
from pathlib import Path

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def named_digit(answer):
    """An answer that names several digits names none, or listing all ten would pay."""
    words = re.findall(r"\d+|[a-z]+", answer.lower())
    named = {str(WORDS.index(word)) if word in WORDS else word for word in words if word in WORDS or word.isdigit()}
    return named.pop() if len(named) == 1 and len(min(named)) == 1 else None


def right_digit(answer, label):
    return float(named_digit(answer) == label)


def any_digit(answer, label):
    """The control. It rewards the form of an answer, and says nothing of the picture."""
    return float(named_digit(answer) is not None)


if __name__ == "__main__":
    from seetune.commands.digits import write_digits

    write_digits(Path(sys.argv[1]))
