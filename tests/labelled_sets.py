"""One set of boxes, written as each labelling tool writes it, and the rows that are read from such a set."""

import io
import json
import tarfile
from pathlib import Path

from PIL import Image

from seetune.config.dialects.llamafactory import resolve
from seetune.core.errors import BadRow
from seetune.data.labels.questions import with_classes
from seetune.data.labels.sets import open_labels
from seetune.data.media.finder import MediaFinder

WIDTH, HEIGHT = 130, 70
NAMES = ["unused", "dog", "cat", "big bird"]
BOXES = {
    "train": {
        "b": [("dog", 10, 20, 61, 47), ("cat", 0, 0, 130, 70), ("dog", 3, 1, 9, 8)],
        "a.v2": [("cat", 17, 5, 33, 69)],
        "c": [],
    },
    "val": {"d": [("dog", 1, 2, 30, 40)]},
    "test": {"e": [("big bird", 100, 11, 129, 23)]},
}


def put(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content if isinstance(content, str | bytes) else json.dumps(content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def picture_bytes(name="a", size=(WIDTH, HEIGHT), orientation=1):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    Image.new("RGB", size, (ord(name[0]) * 37 % 256, 90, 200)).save(file, "JPEG", exif=exif)
    return file.getvalue()


def picture(path, **options):
    return put(path, picture_bytes(Path(path).name, **options))


def voc_text(name, boxes, size=(WIDTH, HEIGHT), within=""):
    objects = "".join(
        f"<object><name>{label}</name>{within}<bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin><xmax>{x2}</xmax>"
        f"<ymax>{y2}</ymax></bndbox></object>\n"
        for label, x1, y1, x2, y2 in boxes
    )
    stated = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return (
        f"<annotation><filename>{name}.jpg</filename><path>C:\\old\\{name}.jpg</path>{stated}\n{objects}</annotation>"
    )


def write_voc(folder, splits=BOXES):
    for split, pictures in splits.items():
        put(folder / f"ImageSets/Main/{split}.txt", "".join(f"{name}\n" for name in pictures))
        put(folder / f"ImageSets/Main/dog_{split}.txt", "".join(f"{name} -1\n" for name in pictures))
        for name, boxes in pictures.items():
            picture(folder / f"JPEGImages/{name}.jpg")
            put(folder / f"Annotations/{name}.xml", voc_text(name, boxes))
    put(folder / "ImageSets/Main/trainval.txt", "\n".join([*splits["train"], *splits.get("val", ())]))


def coco_of(pictures):
    images = [
        {"id": 7 * n, "file_name": f"{name}.jpg", "width": WIDTH, "height": HEIGHT} for n, name in enumerate(pictures)
    ]
    annotations = [
        {"image_id": 7 * n, "category_id": 3 * NAMES.index(label), "bbox": [x1, y1, x2 - x1, y2 - y1], "iscrowd": 0}
        for n, boxes in enumerate(pictures.values())
        for label, x1, y1, x2, y2 in boxes
    ]
    categories = [{"id": 3 * n, "name": name} for n, name in enumerate(NAMES)]
    return {"info": {}, "annotations": annotations, "images": images, "categories": categories}


def write_coco(folder, splits=BOXES):
    for split, pictures in splits.items():
        put(folder / f"annotations/instances_{split}2017.json", coco_of(pictures))
        for name in pictures:
            picture(folder / f"{split}2017/{name}.jpg")


def yolo_text(boxes):
    return "".join(
        f"{NAMES.index(label)} {(x1 + x2) / 2 / WIDTH:.6f} {(y1 + y2) / 2 / HEIGHT:.6f} {(x2 - x1) / WIDTH:.6f} "
        f"{(y2 - y1) / HEIGHT:.6f}\n"
        for label, x1, y1, x2, y2 in boxes
    )


def write_yolo(folder, splits=BOXES):
    put(folder / "data.yaml", "".join(f"{split}: ../{split}/images\n" for split in splits) + f"names: {NAMES}\n")
    for split, pictures in splits.items():
        for name, boxes in pictures.items():
            picture(folder / f"{split}/images/{name}.jpg")
            if boxes:
                put(folder / f"{split}/labels/{name}.txt", yolo_text(boxes))


def labelme_of(name, shapes, **more):
    sizes = {"imageWidth": WIDTH, "imageHeight": HEIGHT}
    return (
        {"version": "5.4.1", "flags": {}, "shapes": shapes, "imagePath": f"{name}.jpg", "imageData": None}
        | sizes
        | more
    )


def write_labelme(folder, splits=BOXES):
    for split, pictures in splits.items():
        for name, boxes in pictures.items():
            picture(folder / f"{split}/{name}.jpg")
            shapes = [{"label": b[0], "points": [[b[3], b[2]], [b[1], b[4]]], "shape_type": "rectangle"} for b in boxes]
            put(folder / f"{split}/{name}.json", labelme_of(name, shapes))


def region(label, x1, y1, x2, y2, rotation=0):
    value = {"x": x1 / WIDTH * 100, "y": y1 / HEIGHT * 100, "width": (x2 - x1) / WIDTH * 100}
    value |= {"height": (y2 - y1) / HEIGHT * 100, "rotation": rotation, "rectanglelabels": [label]}
    return {"type": "rectanglelabels", "original_width": WIDTH, "original_height": HEIGHT, "value": value}


def task(name, *results, **more):
    annotations = [{"result": result, "was_cancelled": False} for result in results]
    return {"annotations": annotations, "data": {"image": f"/data/upload/3/0a1b2c3d-{name}.jpg"}} | more


def write_label_studio(folder, splits=BOXES):
    for split, pictures in splits.items():
        put(folder / f"{split}.json", [task(name, [region(*box) for box in boxes]) for name, boxes in pictures.items()])
        for name in pictures:
            picture(folder / f"images/{name}.jpg")


def write_imagefolder(folder, splits=BOXES):
    for split, pictures in splits.items():
        lines = []
        for name, boxes in sorted(pictures.items()):
            picture(folder / f"{split}/{name}.jpg")
            bbox = [[x1, y1, x2 - x1, y2 - y1] for _, x1, y1, x2, y2 in boxes]
            lines.append({"file_name": f"{name}.jpg", "objects": {"bbox": bbox, "category": [box[0] for box in boxes]}})
        put(folder / f"{split}/metadata.jsonl", "\n".join(map(json.dumps, lines)))


WRITERS = {
    "VOC": write_voc,
    "COCO": write_coco,
    "YOLO": write_yolo,
    "LabelMe": write_labelme,
    "Label Studio": write_label_studio,
    "imagefolder": write_imagefolder,
}


def shard(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def read(dataset, key="dataset", **settings):
    """Each row or `BadRow` of a set, with its label file and the kinds of its warnings. It imports no torch."""
    names = dataset if isinstance(dataset, list) else str(dataset)
    config = resolve({"model_name_or_path": "m", "dataset": names, key: names} | settings)[0]
    spec = with_classes(config, None, lambda _: None)[0 if key == "dataset" else -1]
    found = []
    for source in open_labels(spec, spec.labels, config.rows, lambda _: None):
        for record, _ in source.records():
            warnings = []
            finder = MediaFinder(source.media_roots, config.media, lambda kind, _, own=warnings: own.append(kind))
            try:
                row = record.as_row(finder) if hasattr(record, "as_row") else record
            except BadRow as bad:
                row = bad
            found.append((row, source.name, warnings))
    return found


def rows(dataset, key="dataset", **settings):
    """With only the names of their pictures."""
    found = [row for row, _, _ in read(dataset, key, **settings)]
    assert all(isinstance(row, dict) for row in found), found
    return [row | {"image": Path(row["image"]).name} if isinstance(row.get("image"), str) else row for row in found]
