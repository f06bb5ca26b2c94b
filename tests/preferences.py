"""Preference pairs for the toys, and their loss by the reference trainer."""

import reference

NAMES = {
    "pref_loss": "kind",
    "pref_beta": "beta",
    "pref_ftx": "ftx",
    "simpo_gamma": "gamma",
    "dpo_label_smoothing": "smoothing",
}


def said(text, role="assistant"):
    return {"role": role, "content": text}


def with_two_answers(mixed_rows):
    """Some have earlier turns, some only text, and some two answers that begin alike."""
    rows = []
    for number, row in enumerate(mixed_rows[:3] + mixed_rows[6:]):
        *before, answer = row["messages"]
        short = answer["content"].strip()[:4] + "x"
        rows.append(row | {"messages": before, "chosen": said(short), "rejected": said(short[: number % 3] + "no!")})
    return rows


def textbook(settings, frozen=None):
    frozen = frozen or reference.load(settings["model_name_or_path"])
    options = {NAMES[key]: value for key, value in settings.items() if key in NAMES}
    return lambda model, processor, rows: reference.pair_loss(model, frozen, processor, rows, **options)
