"""One conversation in every layout and file type that people bring."""

import base64
import csv
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from toys import chat

Q1, A1, Q2, A2 = "What is 这?", "Noise.", "Sure?", 'Yes, "sure";\nquite.'
PLAIN = chat(f"<image>{Q1}", A1, Q2, A2, images=["a.png"])
TEXT_ONLY = chat("Hi", "Hello")


def sharegpt(first, user="human", assistant="gpt"):
    return [{"from": (user, assistant)[n % 2], "value": text} for n, text in enumerate((first, A1, Q2, A2))]


def with_parts(image_part, text_key="text"):
    def text(words):
        return {"type": "text", text_key: words}

    return chat([image_part, text(Q1)], [text(A1)], [text(Q2)], [text(A2)])["messages"]


def layouts(png):
    data_uri = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    history = [[f"<image>{Q1}", A1]]
    return {
        "alpaca": {"instruction": Q2, "input": "", "output": A2, "history": history, "images": ["a.png"]},
        "ShareGPT": {"conversations": sharegpt(f"<image>{Q1}"), "images": ["a.png"], "videos": None},
        "LLaVA and Qwen2.5": {"id": 7, "image": "a.png", "conversations": sharegpt(f"<image>{Q1}"), "model": ""},
        "Qwen pre-packed": [{"image": ["a.png"], "conversations": sharegpt(f"<image>{Q1}")}],
        "Qwen-VL": {"id": "x", "conversations": sharegpt(f"<img>a.png</img>{Q1}", "user", "assistant")},
        "OpenAI": {"messages": with_parts({"type": "image_url", "image_url": {"url": data_uri, "detail": "high"}})},
        "OpenAI, bare URL": {"messages": with_parts({"type": "image_url", "image_url": "a.png"})},
        "TRL": {"messages": with_parts({"type": "image", "text": None}), "images": ["a.png"]},
        "TRL cookbook": {"messages": with_parts({"type": "image", "image": "a.png"}), "images": ["a.png"]},
        "TRL completion": {
            "prompt": (turns := with_parts({"type": "image"}))[:3],
            "completion": turns[3:],
            "image": "a.png",
        },
        "LLaMA-Factory v1": {"messages": with_parts({"type": "image_url", "value": "a.png"}, "value")},
        "ms-swift, old": {"query": Q2, "response": A2, "history": [[Q1, A1]], "images": ["a.png"]},
        "ms-swift, old and inline": {"query": Q2, "response": A2, "history": [[f"<img>a.png</img>{Q1}", A1]]},
        "Cauldron": {
            "texts": [{"user": Q1, "assistant": A1}, {"user": Q2, "assistant": A2}],
            "images": [{"path": "a.png"}],
        },
        "other case": {
            "Messages": [{"Role": m["role"].title(), "Content": m["content"]} for m in PLAIN["messages"]],
            "Images": "a.png",
        },
    }


def write_csv(path, rows, delimiter=",", above=""):
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        file.write(above)
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerows([["Messages", "images"], []])
        writer.writerows([json.dumps(row["messages"], ensure_ascii=False), *row.get("images", [""])] for row in rows)
        writer.writerow(["", ""])


def embedded(path):
    image = {"bytes": path.with_name("a.png").read_bytes(), "path": "elsewhere.png"}
    return [TEXT_ONLY | {"images": []}, PLAIN | {"images": [image]}]


def write_arrow(path, writer):
    table = pa.Table.from_pylist(embedded(path))
    with writer(path, table.schema) as file:
        file.write_table(table)


def write_mixed_types(path):
    """`datasets` stores content that is text in one turn and a list in another as JSON."""
    parts = {"messages": with_parts({"type": "image", "image": "a.png"})}
    features = datasets.Features({"messages": [{"role": datasets.Value("string"), "content": datasets.Json()}]})
    datasets.Dataset.from_list([TEXT_ONLY, parts], features).to_parquet(path)


def as_json(text):
    return lambda path: path.write_bytes(text.encode())


ROWS = [TEXT_ONLY, PLAIN]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
FILES = {
    "array.json": as_json(json.dumps(ROWS)),
    "windows.JSON": as_json("\ufeff" + json.dumps(ROWS, indent=2, ensure_ascii=False).replace("\n", "\r\n")),
    "lines.json": as_json("\n".join(LINES)),
    "数据 集.jsonl": as_json("\ufeff\r\n" + "\r\n  \r\n".join(LINES) + "\r\n\r\n"),
    "array.jsonl": as_json(json.dumps(ROWS, indent=2)),
    "wide.json": lambda path: path.write_text(json.dumps(ROWS, ensure_ascii=False), "utf-16"),
    "comma.csv": lambda path: write_csv(path, ROWS),
    "excel.csv": lambda path: write_csv(path, ROWS, ";", above="Export of May;\r\n\r\n"),
    "tabs.tsv": lambda path: write_csv(path, ROWS, "\t"),
    "images.parquet": lambda path: pq.write_table(pa.Table.from_pylist(embedded(path)), path),
    "mixed.parquet": write_mixed_types,
    "file.arrow": lambda path: write_arrow(path, pa.ipc.new_file),
    "stream.arrow": lambda path: write_arrow(path, pa.ipc.new_stream),
    "saved_to_disk": lambda path: datasets.Dataset.from_list(embedded(path)).save_to_disk(path),
}
