from pathlib import Path
from typing import Annotated

import typer

from seetune.commands.demo import demo
from seetune.core.terminal import say


def command(
    output_dir: Annotated[Path, typer.Option(help="Where the data, config and adapter go.")] = Path("saves/demo"),
) -> None:
    """Teach a real model handwritten digits, on whatever device there is."""
    result = demo(output_dir)
    say(
        f"Accuracy on {result.test_rows} held-out digits: {result.accuracy_before:.0%} before, "
        f"{result.accuracy_after:.0%} after.\n"
        "The digits are E. Alpaydin's and C. Kaynak's (UCI Machine Learning Repository, CC BY 4.0).\n"
        f"The answers, beside their pictures, are in {output_dir / 'report.html'}.\n"
        f"To train on your own data, copy {output_dir / 'digits.yaml'} and {output_dir / 'data/train.jsonl'}."
    )
