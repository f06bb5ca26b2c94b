"""How many wrong labels `audit` finds: the demo's digits and recipe, with 5% of the training labels changed.

A second start in the same folder finds the trained model, and only audits it.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import yaml

import seetune
from seetune.commands import digits

CHANGED_SHARE = 0.05
SEED = 0


def change_labels(clean: Path, changed: Path) -> set[int]:
    """Copies the rows, and gives some of them another digit. Returns the numbers of those rows."""
    rows = [json.loads(line) for line in clean.read_text().splitlines()]
    random = np.random.default_rng(SEED)
    places = random.choice(len(rows), round(CHANGED_SHARE * len(rows)), replace=False).tolist()
    for place in places:
        answer = rows[place]["messages"][-1]
        answer["content"] = str((int(answer["content"]) + random.integers(1, 10)) % 10)
    changed.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {place + 1 for place in places}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("saves/wrong_labels"))
    folder = parser.parse_args().folder
    digits.write_digits(folder / "data")
    dataset, run = folder / "data/changed.jsonl", folder / "run"
    changed = change_labels(folder / "data/train.jsonl", dataset)
    recipe = yaml.safe_load(digits.CONFIG.format(dataset="", output_dir=""))
    if not (run / "adapter_model.safetensors").exists():
        seetune.train(recipe, dataset=dataset, output_dir=run)

    ranking = seetune.audit(run, max_new_tokens=4).suspects
    ranks = [rank for rank, suspect in enumerate(ranking, start=1) if suspect.row in changed]
    found = sum(rank <= len(ranking) // 10 for rank in ranks)
    print(
        f"{found} of {len(changed)} changed rows are in the first tenth of {len(ranking)} rows, at the ranks {ranks}."
    )


if __name__ == "__main__":
    main()
