"""`seetune demo`: a first run on a real model, made of the public functions."""

import json
import os
from dataclasses import asdict
from pathlib import Path

from seetune.commands import api
from seetune.core.errors import system_failures_explained
from seetune.core.files import check_writable, write_json
from seetune.core.results import DemoResult

LONGEST_ANSWER = 12


@system_failures_explained()
def demo(output_dir: str | os.PathLike[str] = "saves/demo") -> DemoResult:
    """Teaches SmolVLM-256M-Instruct handwritten digits, and scores its answers on held-out ones before and after.

    The folder gets an ordinary data set, the YAML file that trained on it, the adapter and demo_results.json.
    """
    from seetune.commands import digits  # only here, since scikit-learn takes a while to import

    output = Path(output_dir)
    check_writable(output)
    data, config_file = output / "data", output / "digits.yaml"
    digits.write_digits(data)
    paths = {"dataset": [str(data / "train.jsonl")], "output_dir": str(output)}
    text = digits.CONFIG.format(**{key: json.dumps(value, ensure_ascii=False) for key, value in paths.items()})
    digits.write_new(config_file, text)

    api.train(config_file)

    evaluated = api.eval(
        output,
        eval_dataset=[str(data / "test.jsonl")],
        loss=False,
        max_new_tokens=LONGEST_ANSWER,
        per_device_eval_batch_size=20,
    )
    before, after = (
        sum(digits.digit_in(answer.predict) == int(answer.label) for answer in answers) / len(answers)
        for answers in (evaluated.base_answers, evaluated.answers)
    )
    result = DemoResult(before, after, len(evaluated.answers))
    write_json(output / "demo_results.json", asdict(result))
    return result
