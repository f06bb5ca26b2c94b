"""Draws made-up receipts, with their shop, date and total as JSON: `python examples/receipts.py FOLDER`.

A receipt has several amounts, and writes its date in one of three ways. The label has the date as ISO 8601.
"""

import json
import random
import sys
from datetime import date, timedelta
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

SIDE, MARGIN, LINE = 384, 28, 36
PLACES = ("Corner", "Harbour", "Station", "Market", "Garden", "River", "Hilltop", "Old Town", "Bridge", "Park")
TRADES = ("Bakery", "Grocer", "Kiosk", "Cafe", "Deli", "Pantry")
GOODS = ("Tea", "Rice", "Bread", "Milk", "Apples", "Soap", "Cheese", "Juice", "Eggs", "Honey")
DATE_FORMATS = ("%d.%m.%Y", "%d %b %Y", "%Y/%m/%d")


def receipt(draws):
    """Returns the picture and its fields."""
    shop = f"{draws.choice(PLACES)} {draws.choice(TRADES)}"
    day = date(2021, 1, 1) + timedelta(draws.randrange(5 * 365))
    amounts = {name: draws.randint(50, 2500) for name in draws.sample(GOODS, draws.randint(1, 3))}
    total = sum(amounts.values())
    cash = (total // 1000 + 1) * 1000
    amounts |= {draws.choice(("TOTAL", "To pay", "Sum")): total, "Cash": cash, "Change": cash - total}

    picture = Image.new("L", (SIDE, SIDE), draws.randint(225, 255))
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(draws.randint(24, 28))
    top = draws.randint(15, 45)
    for number, text in enumerate((shop, day.strftime(draws.choice(DATE_FORMATS)))):
        pen.text((SIDE / 2, top + number * LINE), text, font=font, anchor="ma")
    for number, (name, cents) in enumerate(amounts.items(), start=3):
        pen.text((MARGIN, top + number * LINE), name, font=font)
        pen.text((SIDE - MARGIN, top + number * LINE), f"{cents / 100:.2f}", font=font, anchor="ra")
    askew = picture.rotate(draws.uniform(-2, 2), Image.Resampling.BICUBIC, fillcolor=255)
    return askew, {"shop": shop, "date": day.isoformat(), "total": f"{total / 100:.2f}"}


def main(folder):
    for split, count in (("train", 160), ("test", 50)):
        (folder / split).mkdir(parents=True, exist_ok=True)
        draws, lines = random.Random(split), []
        for number in range(count):
            picture, fields = receipt(draws)
            picture.save(folder / split / f"{number}.png")
            lines.append(json.dumps({"file_name": f"{number}.png", "answer": fields}) + "\n")
        (folder / split / "metadata.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
