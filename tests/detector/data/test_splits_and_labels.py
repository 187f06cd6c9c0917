"""No split, image or label is lost, overwritten, or read as another format."""

import json
import shutil

import numpy as np
import pytest

from oeyolo.data import open_dataset
from tests.detector.simulated import save_image, write_text_file

BOX = [10, 20, 40, 26]
AXIS_ALIGNED = "<bndbox><xmin>10</xmin><ymin>20</ymin><xmax>40</xmax><ymax>26</ymax></bndbox>"
ROTATED = (
    "<rotated_bndbox><x1>10</x1><y1>21</y1><x2>39</x2><y2>20</y2>"
    "<x3>40</x3><y3>25</y3><x4>11</x4><y4>26</y4></rotated_bndbox>"
)
OUTLINE = "<segm><point>10,20</point><point>40,22</point><point>30,26</point></segm>"
YOLO = f"0 {25 / 64} {23 / 64} {30 / 64} {6 / 64}"
MEMBERS = {"train": range(6), "val": range(6, 9), "test": range(9, 12)}


def write_chip(path, seed):
    save_image(path, np.random.default_rng(seed).integers(1, 60, (64, 64), np.uint8))


def build_voc(shape=AXIS_ALIGNED):
    return f"<annotation><object><name>ship</name>{shape}</object></annotation>"


def build_coco(names, **fields):
    return json.dumps(
        {
            "images": [{"id": name, "file_name": name} for name in names],
            "categories": [{"id": 1, "name": "ship"}],
            "annotations": [
                {"image_id": x, "category_id": 1, "bbox": [10, 20, 30, 6]} | fields for x in names
            ],
        }
    )


def write_flat_set(root, layout):
    for k in range(12):
        write_chip(root / "images" / f"{k}.png", k)
        if layout != "coco":
            write_text_file(
                root / "labels" / f"{k}.{'xml' if layout == 'voc' else 'txt'}",
                build_voc() if layout == "voc" else YOLO,
            )
    if layout == "coco":
        write_text_file(root / "labels.json", build_coco([f"{k}.png" for k in range(12)]))
    return root


def get_numbers(samples):
    return sorted(int(sample.path.stem) for sample in samples)


def assert_members(dataset):
    assert {split: get_numbers(dataset.split(split)) for split in MEMBERS} == {
        k: list(v) for k, v in MEMBERS.items()
    }
    assert not dataset.drawn
    np.testing.assert_allclose([sample.boxes for sample in dataset.split("all")], [[BOX]] * 12, atol=1e-3)


def load_only_sample(root):
    (sample,) = open_dataset(root).split("all")
    return sample


@pytest.mark.parametrize("layout", ["voc", "coco", "yolo"])
@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("{}_list.txt", "images/{0}.png labels/{0}.xml"),
        ("splits/{}List.lst", "C:\\sets\\images\\{}.png"),
        ("ImageSets/Layout/{}.txt", "{}"),
        ("meta/sar_{}_part.csv", "{}.png,1"),
    ],
)
def test_split_lists_of_any_name_are_read(tmp_path, layout, name, line):
    write_flat_set(tmp_path, layout)
    write_text_file(tmp_path / "train_log.txt", "epoch one went well")
    for split, members in MEMBERS.items():
        write_text_file(tmp_path / name.format(split), "\n".join(map(line.format, members)))
    assert_members(open_dataset(tmp_path))


def test_one_csv_or_json_file_defines_all_splits(tmp_path):
    rows = [f"{k}.png;{split}" for split, members in MEMBERS.items() for k in members]
    write_text_file(write_flat_set(tmp_path / "a", "voc") / "split.csv", "\n".join(["file;set", *rows]))
    write_text_file(
        write_flat_set(tmp_path / "b", "yolo") / "splits.json",
        json.dumps({k: list(v) for k, v in MEMBERS.items()}),
    )
    assert_members(open_dataset(tmp_path / "a"))
    assert_members(open_dataset(tmp_path / "b"))


def test_folds_are_not_joined(tmp_path):
    write_flat_set(tmp_path, "voc")
    for fold in range(2):
        write_text_file(tmp_path / f"train_{fold}.txt", "\n".join(map(str, range(fold, 12, 2))))
        write_text_file(tmp_path / f"val_{fold}.txt", "\n".join(map(str, range(1 - fold, 12, 2))))
    with pytest.raises(ValueError, match="different folds"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("images/{}", "labels/{}"),
        ("{}Images", "{}Labels"),
        ("img_{}/a/b/c/d/e/f/g", "ann/{}"),
        ("{}_sea/pics", "{}_sea/boxes"),
        ("pictures", "gt/{}"),
    ],
)
@pytest.mark.parametrize(("suffix", "text"), [("xml", build_voc()), ("txt", YOLO)])
def test_split_directories_of_any_name_are_recognized(tmp_path, images, labels, suffix, text):
    for (split, members), other in zip(MEMBERS.items(), ["training", "valid", "Test"], strict=True):
        for k in members:
            write_chip(tmp_path / images.format(split) / f"{k}.png", k)
            write_text_file(tmp_path / labels.format(other) / f"{k}.{suffix}", text)
    assert_members(open_dataset(tmp_path))


def test_unlisted_images_are_in_all_and_not_in_train(tmp_path):
    write_text_file(write_flat_set(tmp_path, "voc") / "train.txt", "0\n1\n2\n9")
    write_text_file(tmp_path / "test.txt", "9")
    with pytest.warns(UserWarning, match="and 7 more: in none of the set's splits"):
        dataset = open_dataset(tmp_path)
    assert get_numbers(dataset.split("train") + dataset.split("val")) == [0, 1, 2]
    assert dataset.drawn == {"val"}
    assert get_numbers(dataset.split("all")) == list(range(12))


@pytest.mark.parametrize(("suffix", "text"), [("xml", build_voc()), ("txt", YOLO)])
def test_negatives_in_a_subdirectory_count_and_masks_do_not(tmp_path, suffix, text):
    for k, directory in enumerate(["train/ships", "val", "train/empty sea", "train/masks"]):
        write_chip(tmp_path / "images" / directory / f"{k}.png", k)
        if k < 2:
            write_text_file(tmp_path / "labels" / directory / f"{k}.{suffix}", text)
    (tmp_path / "images" / "train" / "loop").symlink_to(tmp_path)
    assert get_numbers(open_dataset(tmp_path).split("train")) == [0, 2]


def test_equal_names_in_two_sets_resolve_to_the_nearest_list(tmp_path):
    for year, test in ((2007, 0), (2012, 1)):
        for k in range(3):
            write_chip(tmp_path / f"VOC{year}" / "JPEGImages" / f"{k}.png", year + k)
            write_text_file(tmp_path / f"VOC{year}" / "Annotations" / f"{k}.xml", build_voc())
        write_text_file(tmp_path / f"VOC{year}" / "ImageSets" / "Main" / "test.txt", str(test))
    actual = [(x.path.parts[-3], x.path.stem) for x in open_dataset(tmp_path).split("test")]
    assert actual == [("VOC2007", "0"), ("VOC2012", "1")]


@pytest.mark.parametrize("has_equal_bytes", [False, True])
@pytest.mark.parametrize(
    ("images", "labels"), [("JPEGImages/{}", "Annotations/{}"), ("{}/JPEGImages", "{}/Annotations")]
)
@pytest.mark.parametrize("line", ["{scene}/{k}", "{images}/{k}.png {labels}/{k}.xml", "{labels}/{k}.xml"])
def test_equal_names_in_different_subdirectories_stay_separate(
    tmp_path, has_equal_bytes, images, labels, line
):
    for scene_index, split in enumerate(("train", "test")):
        scene = f"scene{scene_index}"
        paths = {"scene": scene, "images": images.format(scene), "labels": labels.format(scene)}
        for k in range(2):
            write_chip(tmp_path / paths["images"] / f"{k}.png", k if has_equal_bytes else 2 * scene_index + k)
            write_text_file(tmp_path / paths["labels"] / f"{k}.xml", build_voc())
        lines = [line.format(k=k, **paths) for k in range(2)]
        write_text_file(tmp_path / "ImageSets" / "Main" / f"{split}.txt", "\n".join(lines))
    splits = open_dataset(tmp_path).splits
    assert [x.path.parent for x in splits["train"] + splits["val"]] == [
        tmp_path / images.format("scene0")
    ] * 2
    assert [x.path.parent for x in splits["test"]] == [tmp_path / images.format("scene1")] * 2


def test_a_missing_test_image_does_not_resolve_to_the_training_image_of_its_name(tmp_path):
    write_chip(tmp_path / "JPEGImages" / "a" / "0.png", 0)
    write_text_file(tmp_path / "Annotations" / "a" / "0.xml", build_voc())
    write_text_file(tmp_path / "train.txt", "a/0")
    write_text_file(tmp_path / "test.txt", "b/0")
    with pytest.raises(ValueError, match="a/0 and b/0 in test both resolve to"):
        open_dataset(tmp_path)


def test_a_set_in_several_editions_is_read_once(tmp_path):
    for edition, shape in {"BBox": AXIS_ALIGNED, "RBox": ROTATED, "PSeg": OUTLINE}.items():
        base = tmp_path / f"{edition}_SSDD" / "voc_style"
        for split, members in MEMBERS.items():
            write_text_file(base / "ImageSets" / "Main" / f"{split}.txt", "\n".join(map(str, members)))
            for k in members:
                write_chip(base / f"JPEGImages_{edition}_GT" / f"{k}.png", 99)
                for ending in ("", f"_{split}"):
                    write_chip(base / f"JPEGImages{ending}" / f"{k}.png", k)
                    write_text_file(base / f"Annotations{ending}" / f"{k}.xml", build_voc(shape))
    dataset = open_dataset(tmp_path)
    assert_members(dataset)
    assert all(
        np.isfinite(x.corners).all() and x.path.parent.name == "JPEGImages" for x in dataset.split("all")
    )
    for edition in ("RBox", "PSeg"):
        assert_members(open_dataset(tmp_path / f"{edition}_SSDD"))


def test_copies_of_the_test_images_are_not_trained_on(tmp_path):
    write_flat_set(tmp_path, "voc")
    for k in MEMBERS["test"]:
        write_chip(tmp_path / "images_test" / f"{k}.png", k)
        write_text_file(tmp_path / "labels_test" / f"{k}.xml", build_voc())
    dataset = open_dataset(tmp_path)
    assert get_numbers(dataset.split("train") + dataset.split("val")) == list(range(9))


def test_a_second_coco_file_overwrites_nothing(tmp_path):
    write_flat_set(tmp_path, "coco").joinpath("labels.json").unlink()
    for split, members in MEMBERS.items():
        names = [f"{k}.png" for k in members]
        write_text_file(tmp_path / f"instances_{split}.json", build_coco(names))
        write_text_file(tmp_path / f"person_keypoints_{split}.json", build_coco(names, bbox=[1, 1, 5, 5]))
    assert_members(open_dataset(tmp_path))
    write_text_file(tmp_path / "old_train.json", build_coco(["0.png"], bbox=[1, 1, 5, 5]))
    dataset = open_dataset(tmp_path / "instances_val.json")
    assert_members(dataset)
    assert (dataset.category_ids, dataset.split("val")[0].image_id) == ({"ship": 1}, "6.png")
    with pytest.raises(ValueError, match=r"old_train\.json: gives 0\.png other objects"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("images/0.txt", "0 0.5 0.5 0.2 0.2", "other objects"),
        ("images/1.xml", build_voc(), "another layout"),
        ("images/0.webp", "", "format is not read"),
    ],
)
def test_labels_that_would_be_lost_are_refused(tmp_path, name, text, cause):
    write_text_file(write_flat_set(tmp_path, "yolo") / name, text)
    if name.endswith("webp"):
        (tmp_path / "images" / "0.png").unlink()
    with pytest.warns() if name.endswith("webp") else np.errstate(), pytest.raises(ValueError, match=cause):
        open_dataset(tmp_path)


CVAT = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
POINTS = "".join(f"<point>{x}, {y}</point>" for x, y in [(10, 20), (10, 26), (40, 26), (40, 20)])
LABEL_FORMATS = {
    "CVAT's COCO": ("a.json", build_coco(["0.png"], attributes={"rotation": 90.0}), [22, 8, 28, 38]),
    "CVAT's VOC": ("0.xml", build_voc(AXIS_ALIGNED + CVAT), [22, 8, 28, 38]),
    "an angle and corners": (
        "a.json",
        build_coco(["0.png"], bbox=[25, 23, 6, 30, 1.57], segmentation=[[10, 20, 40, 20, 40, 26, 10, 26]]),
        BOX,
    ),
    "AIR-SARShip": (
        "0.xml",
        "<annotation><objects><object><possibleresult><name>ship</name></possibleresult>"
        f"<points>{POINTS}</points></object></objects></annotation>",
        BOX,
    ),
    "key points": ("0.txt", f"{YOLO} 0.2 0.35 0.6 0.37", BOX),
    "key points with visibility": ("0.txt", f"{YOLO} 0.2 0.35 2 0 0 0", BOX),
    "an outline": ("0.txt", "0 " + " ".join(str(x / 64) for x in (10, 20, 40, 22, 30, 26)), BOX),
}


@pytest.mark.parametrize("label_format", LABEL_FORMATS)
def test_each_label_format_gives_the_expected_box(tmp_path, label_format):
    name, text, box = LABEL_FORMATS[label_format]
    write_chip(tmp_path / "0.png", 0)
    write_text_file(tmp_path / name, text)
    np.testing.assert_allclose(load_only_sample(tmp_path).boxes, [box], atol=1e-3)


def test_random_outlines_are_never_taken_for_key_points(tmp_path):
    random = np.random.default_rng(0)
    for _ in range(40):
        shutil.rmtree(tmp_path / "set", ignore_errors=True)
        write_chip(tmp_path / "set" / "0.png", 0)
        bearings = np.sort(random.uniform(0, 2 * np.pi, (3, random.integers(3, 9))))
        points = np.stack([np.cos(bearings), np.sin(bearings)], 2) * random.uniform(0.03, 0.2, (3, 1, 2))
        points += random.uniform(0.2, 0.8, (3, 1, 2))
        write_text_file(
            tmp_path / "set" / "0.txt", "\n".join("0 " + " ".join(map(str, x.ravel())) for x in points)
        )
        expected = 64 * np.hstack([points.min(1), points.max(1)])
        np.testing.assert_allclose(load_only_sample(tmp_path / "set").boxes, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", build_coco(["0.png"], bbox=[25, 23, 30, 6, 0.5])),
        ("a.json", build_coco(["0.png"], angle=30)),
        ("0.xml", build_voc(AXIS_ALIGNED + "<angle>0.5</angle>")),
    ],
)
def test_an_angle_of_unknown_meaning_is_refused(tmp_path, name, text):
    write_chip(tmp_path / "0.png", 0)
    write_text_file(tmp_path / name, text)
    with pytest.raises(ValueError, match=r"unit and direction .* are unknown"):
        open_dataset(tmp_path)
