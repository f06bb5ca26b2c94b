"""The traps of each format of labelled pictures."""

import base64
import json

import pytest
from labelled_sets import (
    NAMES,
    coco_of,
    labelme_of,
    picture,
    picture_bytes,
    put,
    read,
    region,
    rows,
    shard,
    task,
    voc_text,
    write_coco,
    write_voc,
    write_yolo,
)

import seetune
from seetune.core.errors import BadRow

DOG = ("dog", 10, 20, 60, 50)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture("set/a.jpg")


def outcomes(dataset="set", **settings):
    """For each row, the kind of its problem, or else its boxes or its answer followed by the kinds of its warnings."""
    return [
        row.kind if isinstance(row, BadRow) else [row["objects"]["bbox"] if "objects" in row else row["answer"], *kinds]
        for row, _, kinds in read(dataset, **settings)
    ]


class TestBoxes:
    @pytest.mark.parametrize(
        ("bbox", "outcome"),
        [
            ([-0.4, 0, 20.4, 70.3], [[[0, 0, 20, 70]]]),
            ([100, -3, 33, 20], [[[100, 0, 130, 17]], "clipped_box"]),
            ([5, 5, 0, 9], [[], "empty_box"]),
            ([130, 5, 2, 9], [[], "empty_box"]),
            ([100, 40, 125, 65], "invalid_box"),
            ([50, 40, -10, 5], "invalid_box"),
            ([0.1, 0.2, 0.3, 0.4], "invalid_box"),
            ([1, 2, float("nan"), 4], "invalid_label"),
        ],
    )
    def test_boxes_at_the_edge_of_sense(self, bbox, outcome):
        labels = coco_of({"a": [DOG], "b": [DOG]})
        labels["annotations"][0]["bbox"] = bbox
        put("set/labels.json", labels)
        assert outcomes() == [outcome, "missing_media"]

    @pytest.mark.parametrize(
        ("stated", "stored", "orientation", "outcome"),
        [
            ((130, 70), (260, 140), 1, [[[20, 40, 120, 100]], "resized_picture"]),
            ((130, 70), (65, 35), 1, [[[5, 10, 30, 25]], "resized_picture"]),
            ((130, 70), (130, 100), 1, "picture_size"),
            ((130, 70), (70, 130), 1, "picture_size"),
            ((130, 70), (70, 130), 6, [[[10, 20, 60, 50]]]),
            ((130, 70), (130, 70), 6, "picture_size"),
            ((130, 70), (130, 70), 3, [[[10, 20, 60, 50]], "turned_picture"]),
            ((90, 90), (90, 90), 8, [[[10, 20, 60, 50]], "turned_picture"]),
            ((0, 0), (130, 70), 1, [[[10, 20, 60, 50]]]),
            ((0, 0), (70, 130), 6, [[[10, 20, 60, 50]], "turned_picture"]),
        ],
    )
    def test_a_picture_of_another_size_than_its_labels_state(self, stated, stored, orientation, outcome):
        picture("set/a.jpg", size=stored, orientation=orientation)
        put("set/a.xml", voc_text("a", [DOG], stated))
        assert outcomes() == [outcome]


class TestVoc:
    def test_parts_are_no_objects_and_difficult_ones_are_marked(self):
        part = "<part><name>paw</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></part>"
        put("set/a.xml", voc_text("renamed", [DOG], within=f"{part}<difficult>1</difficult>"))
        objects = {"ref": ["dog"], "bbox": [[10, 20, 60, 50]], "bbox_type": "real", "ignored": ["difficult"]}
        assert [(row["image"], row["objects"]) for row in rows("set")] == [("a.jpg", objects)]

    def test_a_zero_is_the_edge_and_a_click_is_no_box(self):
        put("set/a.xml", voc_text("a", [("dog", -1, -1, 9, 9), ("dog", 4, 4, 5, 5)]))
        picture("set/b.jpg")
        assert outcomes() == [[[[0, 0, 9, 9]], "empty_box"], "unlabelled"]

    @pytest.mark.parametrize("entity", ['"dog"', 'SYSTEM "name.txt"'])
    def test_entities_are_refused(self, entity):
        put("name.txt", "dog")
        put("set/a.xml", f"<!DOCTYPE annotation [<!ENTITY e {entity}>]>" + voc_text("a", [("&e;", 1, 1, 9, 9)]))
        assert "declares entities" in str(read("set")[0][0])

    @pytest.mark.parametrize(
        ("declared", "encoding", "settings"),
        [("GB2312", "gbk", {}), ("", "utf-16", {}), ("", "gbk", {"encoding": "gbk"})],
    )
    def test_encodings(self, declared, encoding, settings):
        declaration = f'<?xml version="1.0" encoding="{declared}"?>' if declared else ""
        put("set/a.xml", (declaration + voc_text("a", [("狗", 1, 1, 9, 9)])).encode(encoding))
        assert rows("set", **settings)[0]["objects"]["ref"] == ["狗"]

    @pytest.mark.parametrize(
        ("listing", "line"),
        [
            ("ImageSets/Main/train.txt", "b  1"),
            ("ImageSets/train.txt", "b.jpg"),
            ("train.txt", "JPEGImages/b.jpg Annotations/b.xml"),
            ("train.txt", "D:\\old\\JPEGImages\\b.jpg"),
        ],
    )
    def test_lists_of_a_split(self, listing, line):
        for name in "bc":
            picture(f"voc/JPEGImages/{name}.jpg")
            put(f"voc/Annotations/{name}.xml", voc_text(name, [DOG]))
        put(f"voc/{listing}", f"{line}\r\n\r\n")
        assert [row["image"] for row in rows("voc")] == ["b.jpg"]

    def test_a_copy_of_the_labels_is_not_read(self):
        picture("voc/JPEGImages/a.jpg")
        for folder in ("Annotations", "Annotations old"):
            put(f"voc/{folder}/a.xml", voc_text("a", [DOG]))
        assert [file for _, file, _ in read("voc")] == ["voc/Annotations/a.xml"]

    def test_a_listed_picture_without_labels_is_a_problem(self, tmp_path):
        write_voc(tmp_path / "voc")
        (tmp_path / "voc/Annotations/b.xml").unlink()
        bad, file, _ = read("voc")[1]
        assert (file, bad.kind) == ("voc/Annotations/b.xml", "invalid_label")


class TestCoco:
    def test_a_crowd_is_marked(self):
        labels = coco_of({"a": [DOG, DOG]})
        labels["annotations"][1] |= {"iscrowd": 1, "segmentation": {"counts": [1, 2], "size": [70, 130]}}
        put("set/labels.json", labels)
        assert rows("set")[0]["objects"]["ignored"] == [None, "crowd"]

    def test_ids_that_lead_nowhere(self):
        labels = coco_of({"a": [DOG, DOG]})
        labels["annotations"][0]["category_id"] = labels["annotations"][1]["image_id"] = 99
        put("set/labels.json", labels)
        assert [str(row).partition(",")[0] for row, _, _ in read("set")] == [
            "a box of a.jpg has the category_id 99",
            "annotations have the image_id 99",
        ]

    def test_equal_names_in_two_folders_are_not_taken_for_one_picture(self):
        put("set/labels.json", coco_of({"one/a": [DOG], "two/a": [DOG]}))
        assert outcomes() == ["missing_media"] * 2

    def test_boxes_win_over_captions_and_a_split_without_annotations_is_unlabelled(self, tmp_path):
        write_coco(tmp_path / "coco")
        captions = [{"image_id": 0, "caption": text} for text in ("A dog. ", "A pet.")]
        file = put("coco/annotations/captions_val2017.json", coco_of({"d": []}) | {"annotations": captions})
        put("coco/annotations/instances_test2017.json", coco_of({"e": []}))
        assert [outcomes(name) for name in ("coco@val", file, "coco@test")] == [
            [[[[1, 2, 30, 40]]]],
            [[["A dog.", "A pet."]]],
            ["unlabelled"],
        ]

    def test_a_file_beyond_the_limit_of_a_row_is_streamed(self):
        labels = coco_of({"a": [DOG] * 70})
        for annotation in labels["annotations"]:
            annotation["segmentation"] = {"counts": "x" * 2**20}
        put("set/labels.json", labels)
        assert len(rows("set")[0]["objects"]["bbox"]) == 70

    def test_an_empty_file_is_known_by_its_name(self):
        put("set/annotations/instances_train.json", "")
        assert outcomes() == ["unreadable_file"]

    def test_columns_are_for_the_runs_other_sets(self):
        put("set/labels.json", coco_of({"a": [DOG]}))
        assert outcomes(columns={"prompt": "q"}) == [[[[10, 20, 60, 50]]]]


class TestYolo:
    @pytest.mark.parametrize(
        ("line", "outcome"),
        [
            ("1.0 0.5 0.5 0.2 0.2", [[[52, 28, 78, 42]]]),
            ("1 0.1 0.2 0.5 0.1 0.3 0.9", [[[13, 7, 65, 63]]]),
            ("1 0.5 0.5 0.2 0.2 0.45 0.5 2 0 0 0", [[[52, 28, 78, 42]]]),
            ("1 0.5 0.5 0.2 0.2 0.93", "invalid_label"),
            ("7 0.5 0.5 0.2 0.2", "invalid_label"),
            ("dog 0.5 0.5 0.2 0.2", "invalid_label"),
            ("1 0,5 0,5 0,2 0,2", "invalid_label"),
            ("1 65 35 20 20", "invalid_box"),
        ],
    )
    def test_lines(self, line, outcome):
        put("set/classes.txt", "\n".join(NAMES))
        put("set/a.txt", line)
        assert outcomes() == [outcome]

    def test_names_as_a_map_stay_text_and_a_stale_path_is_passed_over(self):
        put(
            "yolo/pets.yaml",
            "path: /content/pets\ntrain: [images/train]\nkpt_shape: [1, 2]\nnames:\n  0: no\n  4: 007\n",
        )
        picture("yolo/images/train/images/a.jpg")
        put("yolo/images/train/labels/a.txt", "0 0.5 0.5 0.2 0.2 0.5 0.5\n4 0.5 0.5 1 1 0 0")
        objects = rows("yolo")[0]["objects"]
        assert (objects["ref"], objects["bbox"]) == (["no", "007"], [[52, 28, 78, 42], [0, 0, 130, 70]])

    def test_darknets_lists(self):
        put("set/obj.names", "dog\n")
        for name, split in (("b", "train"), ("c", "valid")):
            picture(f"set/obj/{name}.jpg")
            put(f"set/obj/{name}.txt", "0 0.5 0.5 0.2 0.2")
            put(f"set/{split}.txt", f"data/obj/{name}.jpg\n")
        assert [[row["image"] for row in rows(name)] for name in ("set", "set@val")] == [["b.jpg"], ["c.jpg"]]

    def test_labels_without_a_picture_and_a_split_without_labels_are_counted(self, tmp_path):
        write_yolo(tmp_path / "yolo")
        (tmp_path / "yolo/train/images/b.jpg").unlink()
        (tmp_path / "yolo/test/labels").rename(tmp_path / "elsewhere")
        assert (outcomes("yolo")[1:], outcomes("yolo@test")) == ([[[]], "no_picture"], ["unlabelled"])

    def test_previews_are_no_pictures_without_objects(self):
        for name in ("images/a", "images/backgrounds/b", "previews/c"):
            picture(f"yolo/{name}.jpg")
        put("yolo/labels/a.txt", "0 0.5 0.5 0.2 0.2")
        assert outcomes("yolo") == [[[[52, 28, 78, 42]]], [[]], "unlabelled"]

    def test_a_missing_split_is_not_found_as_the_folder_of_all(self):
        put("yolo/data.yaml", "train: ../train/images\nnames: [dog]")
        picture("yolo/images/a.jpg")
        with pytest.raises(seetune.ConfigError, match="which does not exist"):
            read("yolo")

    def test_lists_of_names_that_disagree_are_refused(self):
        put("set/a.txt", "0 0.5 0.5 0.2 0.2")
        put("set/classes.txt", "cat\ndog")
        put("set/more/classes.txt", "dog\ncat")
        with pytest.raises(seetune.ConfigError, match="number the classes differently"):
            read("set")


class TestLabelMe:
    def test_shapes(self):
        shapes = [
            {"label": "ball", "shape_type": "circle", "points": [[20, 20], [23, 24]]},
            {"label": "nose", "shape_type": "point", "points": [[5, 5]]},
            {"label": "dog", "shape_type": "polygon", "group_id": 1, "points": [[1, 9], [9, 2], [5, 30]]},
            {"label": "dog", "shape_type": "polygon", "group_id": 1, "points": [[40, 9], [50, 9], [45, 20]]},
            {"label": "__ignore__", "points": [[1, 1], [9, 9], [1, 9]]},
        ]
        put("set/a.json", labelme_of("a", shapes))
        put("set/b.json", labelme_of("b", shapes[1:2]))
        assert outcomes() == [[[[15, 15, 25, 25], [1, 2, 50, 30]], "unused_label"], "unlabelled"]

    def test_flags_are_classes_and_the_picture_may_be_elsewhere_or_within(self):
        picture("photos/b.jpg")
        put("set/a.json", labelme_of("a", [], flags={"cat": False, "dog": False}))
        put("set/b.json", labelme_of("..\\photos\\b", [], flags={"cat": True, "dog": False}))
        put(
            "set/c.json", labelme_of("c", [], flags={"dog": True}, imageData=base64.b64encode(picture_bytes()).decode())
        )
        assert outcomes() == ["unlabelled", ["cat"], ["dog"]]


def control(name, **value):
    return {"from_name": name, "type": "choices" if "choices" in value else "textarea", "value": value}


class TestLabelStudio:
    def test_a_box_turns_about_its_top_left_corner(self):
        put("set/export.json", [task("a", [region("dog", 50, 10, 90, 30, rotation=90)])])
        assert outcomes() == [[[[30, 10, 50, 50]]]]

    def test_a_picture_with_only_a_mask_is_not_empty(self):
        mask = {"type": "brushlabels", "value": {"rle": [1, 2], "brushlabels": ["dog"]}}
        put("set/export.json", [task("a", [region(*DOG), mask]), task("a", [mask])])
        assert outcomes() == [[[[10, 20, 60, 50]], "unused_label"], "unlabelled"]

    def test_which_annotation_counts(self):
        first, second = [region(*DOG)], [region("dog", 1, 1, 9, 9)]
        tasks = [task("a", first, second) for _ in range(4)] + [
            task("a", predictions=[{"result": first}]),
            task("a", []),
        ]
        tasks[1]["annotations"][1]["was_cancelled"] = tasks[2]["annotations"][0]["ground_truth"] = True
        tasks[3]["annotations"][0]["updated_at"] = "2024-02-01T00:00:00Z"
        put("set/export.json", tasks)
        kept, several = [[10, 20, 60, 50]], "several_annotations"
        assert outcomes() == [[[[1, 1, 9, 9]], several], [kept], [kept], [kept, several], "unlabelled", [[]]]

    @pytest.mark.parametrize(
        ("results", "answer", "question"),
        [
            ([control("pet", choices=["dog"])], "dog", "Which class is this? Answer with one of: dog."),
            ([control("words", text=["A dog.", "It sits."])], "A dog.\nIt sits.", "Describe this picture."),
            (
                [control("pet", choices=["dog"]), control("name", text=["Rex"])],
                {"pet": "dog", "name": "Rex"},
                "Give this picture's fields as JSON.",
            ),
        ],
    )
    def test_choices_and_text_areas(self, results, answer, question):
        put("set/export.json", [task("a", results)])
        assert rows("set") == [{"image": "a.jpg", "answer": answer, "question": f"<image>{question}"}]

    def test_a_tasks_data_may_ask_but_does_not_answer(self):
        data = {"image": "/data/local-files/?d=photos/my%20b.jpg", "question": "Who?", "output": "A guess."}
        picture("set/photos/my b.jpg")
        put("set/export.json", [task("a", [control("words", text=["Rex"])], data=data)])
        assert rows("set") == [
            {"image": "my b.jpg", "question": "<image>Who?", "answer": "Rex", "own_output": "A guess."}
        ]

    def test_two_uploads_of_one_name_are_not_taken_for_one_picture(self):
        tasks = [task("a", [region(*DOG)], data={"image": f"/data/upload/3/{n * 8}-a.jpg"}) for n in "12"]
        picture("set/22222222-a.jpg")
        put("set/export.json", tasks)
        assert outcomes() == ["missing_media", [[[10, 20, 60, 50]]]]

    def test_the_short_export(self):
        box = region(*DOG)["value"] | {"original_width": 130, "original_height": 70}
        put("set/export.json", [{"image": "/data/upload/3/0a1b2c3d-a.jpg", "label": [box], "annotation_id": 4}])
        assert outcomes() == [[[[10, 20, 60, 50]]]]


class TestImageFolders:
    @pytest.mark.parametrize(
        ("fields", "settings", "answer"),
        [
            ({"text": "A dog."}, {}, "A dog."),
            ({"label": 3, "text": "A dog."}, {}, "3"),
            ({"label": 3, "text": "A dog."}, {"ignore_columns": "label"}, "A dog."),
            ({"labels": ["pet", "dog"]}, {}, "dog, pet"),
            ({"ground_truth": json.dumps({"gt_parse": {"total": "9.10"}, "meta": {}})}, {}, {"total": "9.10"}),
            ({"objects": {"bbox": [[10, 20, 50, 30]], "categories": [0]}}, {}, [[10, 20, 60, 50]]),
            ({"objects": [{"bbox": [10, 20, 50, 30], "category": "dog"}]}, {}, [[10, 20, 60, 50]]),
        ],
    )
    def test_labels(self, fields, settings, answer):
        put("set/metadata.jsonl", {"file_name": "a.jpg"} | fields)
        assert outcomes(**settings) == [[answer]]

    def test_a_table_with_a_blank_label(self):
        put("set/metadata.csv", "File Name,LABEL,patient\na.jpg,dog,7\na.jpg,,8\n")
        assert (outcomes(), read("set")[0][0]["patient"]) == ([["dog"], "unlabelled"], "7")

    @pytest.mark.parametrize(
        ("fields", "media"),
        [
            ({"file_name": "a.jpg"}, {"file_name": "a.jpg"}),
            ({"file_names": ["a.jpg", "b.jpg"]}, {"images": ["a.jpg", "b.jpg"]}),
            ({"front_file_name": "a.jpg", "back_file_name": "b.jpg"}, {"images": ["a.jpg", "b.jpg"]}),
        ],
    )
    def test_rows_that_ask_stay_as_they_are(self, fields, media):
        put("set/metadata.jsonl", fields | {"question": "Q", "label": "A"})
        assert rows("set") == [media | {"question": "Q", "label": "A"}]


class TestCaptions:
    def test_pairs(self):
        put("set/a.txt", "\ufeff2 dogs, 1 cat.\r\n")
        picture("set/b.jpg")
        assert outcomes() == [["2 dogs, 1 cat."], "unlabelled"]

    def test_a_stray_text_makes_no_captions_of_class_folders(self):
        for name in ("cat/a", "cat/b", "dog/c"):
            picture(f"pets/{name}.jpg")
        put("pets/cat/a.txt", "Blurred.")
        assert outcomes("pets") == [["cat"], ["dog"], ["cat"]]


class TestWebDataset:
    def test_classes_keys_and_splits(self, tmp_path):
        members = {"../up/1.front.jpg": picture_bytes(), "../up/1.cls": b"1", "2.jpg": picture_bytes(), "2.cls": b"-1"}
        for name in ("train-08", "train-09", "train-10"):
            shard(tmp_path / f"shards/{name}.tar", members)
        shard(tmp_path / "shards/val-0.tar", {"3.cls": b"0\n", "3.png": picture_bytes()})
        put("shards/classnames.txt", "cat\ndog\n")
        before = sorted(tmp_path.rglob("*"))
        assert outcomes("shards") == outcomes("shards/train-*.tar") == [["dog"], "unlabelled"] * 3
        assert len(outcomes("shards/train-{09..10}.tar")) == 4
        assert read("shards/train-08.tar")[0][0]["question"].endswith("one of: cat, dog.")
        assert sorted(tmp_path.rglob("*")) == before
        with pytest.raises(seetune.ConfigError, match=r"train-11\.tar, which does not exist"):
            read("shards/train-{09..11}.tar")

    def test_captions_as_img2dataset_writes_them(self, tmp_path):
        about = json.dumps({"url": "old/0.jpg", "caption": "A dog."}).encode()
        shard(
            tmp_path / "shards/0.tar", {"0.jpg": picture_bytes(), "0.json": about, "0.txt": b"A dog.", "1.txt": b"A."}
        )
        put("shards/0.parquet", "")
        put("shards/0_stats.json", {"count": 2})
        assert outcomes("shards") == [["A dog."], "invalid_label"]

    def test_a_shard_that_is_cut_between_two_members_is_not_taken_as_whole(self, tmp_path):
        file = shard(tmp_path / "a.tar", {"0.cls": b"0", "0.jpg": b"x", "1.cls": b"0", "1.jpg": b"x"})
        file.write_bytes(file.read_bytes()[:2048])
        assert outcomes(file)[-1] == "unreadable_file"
