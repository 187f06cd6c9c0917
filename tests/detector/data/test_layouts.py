"""Reading data sets in their published layouts."""

import json
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import ExifTags, Image

import oeyolo
from oeyolo.data import open_dataset
from oeyolo.data.store import SampleStore
from tests.detector import simulated
from tests.detector.simulated import (
    save_image,
    simulate_images,
    write_coco,
    write_text_file,
    write_voc,
    write_yolo,
)

SPLITS = {
    "train": simulate_images(8, (48, 64), 1) + simulate_images(1, (48, 64), 0),
    "val": simulate_images(2, (64, 48), 2, 20),
    "test": simulate_images(3, (48, 64), 1, 30),
}
WRITERS = [write_voc, write_coco, write_yolo]


def get_stems(samples):
    return sorted(sample.path.stem for sample in samples)


def assert_equals_splits(dataset):
    assert dataset.names == ("ship",)
    assert dataset.splits.keys() == SPLITS.keys()
    for split, expected in SPLITS.items():
        for sample, sea in zip(dataset.split(split), expected, strict=True):
            assert sample.shape == sea.image.shape
            np.testing.assert_allclose(sample.boxes, sea.boxes, atol=1e-3)


@pytest.mark.parametrize(
    ("writer", "entry"),
    [
        (write_voc, ""),
        (write_voc, "Annotations"),
        (write_coco, ""),
        (write_coco, "annotations"),
        (write_coco, "annotations/instances_train2017.json"),
        (write_yolo, ""),
        (write_yolo, "data.yaml"),
    ],
)
def test_every_layout_gives_the_same_set(tmp_path, writer, entry):
    assert_equals_splits(open_dataset(writer(tmp_path, SPLITS) / entry))


@pytest.mark.parametrize("writer", WRITERS)
def test_wrapping_directory_and_unrelated_files_are_ignored(tmp_path, writer):
    root = writer(tmp_path / "set-v1.0", SPLITS)
    write_text_file(tmp_path / "__MACOSX" / "train0.xml", "\0")
    write_text_file(root / "._train0.json", "\0")
    write_text_file(root / "README.txt", "Ships.")
    write_text_file(root / "package.json", "{}")
    write_text_file(root / "scene.tif.aux.xml", "<PAMDataset/>")
    save_image(root / "previews" / "cover.png", SPLITS["val"][0].image)
    assert_equals_splits(open_dataset(tmp_path))


@pytest.mark.parametrize("writer", WRITERS)
def test_bom_crlf_backslashes_and_upper_case_suffixes_are_accepted(tmp_path, writer):
    for path in list(writer(tmp_path, SPLITS).rglob("*.*")):
        if path.suffix != ".png":
            text = path.read_text().replace("xmin", "XMin").replace("\n", " \r\n\r\n")
            write_text_file(path, "\ufeff" + text.replace("images/", "images\\"))
        path.rename(path.with_suffix(path.suffix.upper()))
    assert_equals_splits(open_dataset(tmp_path))


@pytest.mark.parametrize("writer", WRITERS)
def test_image_names_match_across_case_and_unicode_normalization(tmp_path, writer):
    for path in list(writer(tmp_path, SPLITS).rglob("*.*")):
        if path.suffix != ".png":
            write_text_file(path, path.read_text().replace("val0", "val0é"))
        stem = unicodedata.normalize("NFD", "VAL0É") if path.suffix == ".png" else "val0é"
        path.rename(path.with_name(path.name.replace("val0", stem)))
    assert_equals_splits(open_dataset(tmp_path))


@pytest.mark.parametrize("writer", WRITERS)
def test_one_bmp_among_other_formats_is_read_and_evaluated(tmp_path, writer):
    (path,) = writer(tmp_path / "set", SPLITS).rglob("val0.png")
    Image.fromarray(SPLITS["val"][0].image).convert("RGB").save(path.with_suffix(".bmp"))
    path.unlink()
    dataset = open_dataset(tmp_path / "set")
    assert_equals_splits(dataset)
    np.testing.assert_array_equal(SampleStore(dataset.split("val"), (), 0)[0], SPLITS["val"][0].image)
    report = oeyolo.evaluate("shipped", tmp_path / "set", conf=1, device="cpu", sheet=tmp_path / "errors.png")
    assert report["pictures"] == 2


def test_a_missing_split_directory_is_rejected(tmp_path):
    write_text_file(
        write_yolo(tmp_path, SPLITS) / "data.yaml", "train: ../train/images\nval: ../valid/images\n"
    )
    with pytest.raises(ValueError, match="train/images does not exist"):
        open_dataset(tmp_path)


def test_two_label_files_for_one_image_must_agree(tmp_path):
    shutil.copytree(write_voc(tmp_path, SPLITS) / "Annotations", tmp_path / "backup")
    assert_equals_splits(open_dataset(tmp_path))
    write_text_file(tmp_path / "backup" / "val0.xml", "<annotation/>")
    with pytest.raises(ValueError, match=r"val0\.xml: another \.xml of this name"):
        open_dataset(tmp_path)


def test_a_jpeg_with_an_exif_rotation_is_refused_since_its_labels_are_ambiguous(tmp_path):
    path = write_yolo(tmp_path, SPLITS, suffix=".jpg") / "images" / "val" / "val0.jpg"
    image, exif = Image.fromarray(SPLITS["val"][0].image), Image.Exif()
    exif[ExifTags.Base.Orientation] = 1
    image.save(path, exif=exif)
    assert_equals_splits(open_dataset(tmp_path))
    exif[ExifTags.Base.Orientation] = 6
    image.save(path, exif=exif)
    with pytest.raises(ValueError, match=r"val0\.jpg: has an EXIF rotation"):
        open_dataset(tmp_path)


def test_yolo_polygons_missing_label_files_and_foreign_paths_are_accepted(tmp_path):
    for split, directory in (("train", "train"), ("val", "valid"), ("test", "test")):
        for number, sea in enumerate(SPLITS[split]):
            save_image(tmp_path / directory / "images" / f"{number}.v2.png", sea.image)
            fractions = sea.boxes / (sea.image.shape[::-1] * 2)
            lines = [f"0 {x0} {y0} {x1} {(y0 + y1) / 2} {(x0 + x1) / 2} {y1}" for x0, y0, x1, y1 in fractions]
            if lines:
                write_text_file(
                    tmp_path / directory / "labels" / f"{number}.v2.txt", "\n".join(lines + lines[:1])
                )
    write_text_file(tmp_path / "classes.txt", "ship\n")
    assert_equals_splits(open_dataset(tmp_path))
    write_text_file(
        tmp_path / "data.yaml",
        "path: /content/x\ntrain: ../train/images\nval: /home/x/valid/images\ntest: test/images",
    )
    assert_equals_splits(open_dataset(tmp_path))


def test_images_of_equal_name_go_to_their_directorys_split(tmp_path):
    for split, members in SPLITS.items():
        names = [f"{number}.png" for number in range(len(members))]
        for name, sea in zip(names, members, strict=True):
            for layout in ("coco", "voc"):
                save_image(tmp_path / layout / "images" / split / name, sea.image)
            write_text_file(
                (tmp_path / "voc" / "annotations" / split / name).with_suffix(".xml"),
                simulated.format_voc_labels(sea),
            )
        write_text_file(
            tmp_path / "coco" / f"{split}.json", json.dumps(simulated.build_coco_document(members, names))
        )
    for layout in ("coco", "voc"):
        dataset = open_dataset(tmp_path / layout)
        assert_equals_splits(dataset)
        assert all(
            sample.path.parent.name == split
            for split, members in dataset.splits.items()
            for sample in members
        )


@pytest.mark.parametrize("writer", WRITERS)
def test_a_missing_validation_split_comes_from_train(tmp_path, writer):
    dataset = open_dataset(writer(tmp_path, {split: SPLITS[split] for split in ("train", "test")}))
    assert get_stems(dataset.split("test")) == ["test0", "test1", "test2"]
    assert len(dataset.split("val")) == 1
    assert get_stems(dataset.split("train") + dataset.split("val")) == [f"train{n}" for n in range(9)]


def test_a_set_without_splits_is_cut_by_the_seed(tmp_path):
    write_voc(tmp_path / "a", {"chip": simulate_images(40, (32, 32), 0)})
    shutil.rmtree(tmp_path / "a" / "ImageSets")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    first, moved, reseeded = (
        {split: get_stems(members) for split, members in open_dataset(tmp_path / name, seed).splits.items()}
        for name, seed in (("a", 0), ("b", 0), ("a", 1))
    )
    assert {split: len(members) for split, members in first.items()} == {"train": 28, "val": 4, "test": 8}
    assert len({stem for members in first.values() for stem in members}) == 40
    assert first == moved != reseeded


def test_several_sets_join_by_class_name(tmp_path):
    first = write_yolo(tmp_path / "a", SPLITS, names=("rig", "Ship"))
    dataset = open_dataset([first, write_voc(tmp_path / "b", SPLITS)])
    assert dataset.names == ("rig", "Ship")
    assert [sample.labels.tolist() for sample in dataset.split("test")] == [[0]] * 3 + [[1]] * 3


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0 0.5 0.5 0.1", "a class and x, y"),
        ("0 0.5 0.5 0,1 0,1", "'0,1' is not a number"),
        ("0 30 30 10 10", "from 0 to 1"),
        ("0 0.5 0.5 nan 0.1", "from 0 to 1"),
        ("0 0.5 0.5 -0.01 0.1", "top left"),
        ("1 0.5 0.5 0.1 0.1", "1 is not a class number up to 0"),
    ],
)
def test_a_bad_yolo_line_is_named(tmp_path, line, cause):
    write_text_file(
        write_yolo(tmp_path, SPLITS) / "labels" / "val" / "val1.txt", f"0 0.5 0.5 0.1 0.1\n\n{line}\n"
    )
    with pytest.raises(ValueError, match=rf"val1\.txt:3: .*{cause}"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("writer", "file", "old", "new", "message"),
    [
        (
            write_voc,
            "Annotations/val1.xml",
            "<xmin>",
            "<xmin>x",
            r"val1\.xml:3: 'x.*not a number; .*val1\.xml:7",
        ),
        (write_voc, "Annotations/val1.xml", "<xmin>", "<xmin>9", r"val1\.xml:3: the box .* top left"),
        (write_voc, "Annotations/val1.xml", "bndbox", "box", r"val1\.xml:3: <object> has no <bndbox>"),
        (write_voc, "Annotations/val1.xml", "</name>", "", r"val1\.xml:6: bad XML"),
        (
            write_voc,
            "Annotations/val1.xml",
            "</filename>",
            "</filename><size><width>96</width><height>128</height></size>",
            r"val1\.xml:2: is for an image of 96 x 128",
        ),
        (write_voc, "ImageSets/Main/val.txt", "val1", "val7", r"val\.txt:2: no image is called val7"),
        (write_coco, "annotations/instances_val2017.json", "val1.png", "x.png", r"images\[1\]: no .* x\.png"),
        (
            write_coco,
            "annotations/instances_val2017.json",
            "bbox",
            "box",
            r"annotations\[0\]: .*'bbox' is missing",
        ),
        (
            write_coco,
            "annotations/instances_val2017.json",
            '"id": 7',
            '"id": 8',
            r"category 7 is not declared",
        ),
        (write_coco, "annotations/instances_val2017.json", "]}]}", "", r"val2017\.json:1: bad JSON"),
        (
            write_yolo,
            "data.yaml",
            "images/val",
            "images/absent",
            r"data\.yaml: val: images/absent does not exist",
        ),
        (write_yolo, "data.yaml", "]", "", r"data\.yaml:\d: bad YAML"),
    ],
)
def test_a_bad_file_is_named(tmp_path, writer, file, old, new, message):
    path = writer(tmp_path, SPLITS) / file
    write_text_file(path, path.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        open_dataset(tmp_path)


def test_a_label_file_without_an_image_warns(tmp_path):
    write_text_file(write_yolo(tmp_path, SPLITS) / "labels" / "val" / "lost.txt", "0 0.5 0.5 0.1 0.1")
    with pytest.warns(UserWarning, match=r"lost\.txt: has no PNG"):
        assert_equals_splits(open_dataset(tmp_path))


@pytest.mark.parametrize("names", ["{0: }", "[null]", "[' ']"])
def test_an_empty_class_name_is_rejected(tmp_path, names):
    save_image(tmp_path / "images" / "a.png", SPLITS["val"][0].image)
    write_text_file(tmp_path / "labels" / "a.txt", "0 0.5 0.5 0.1 0.2")
    write_text_file(tmp_path / "data.yaml", f"train: images\nnames: {names}")
    with pytest.raises(ValueError, match="class 0 has an empty name"):
        open_dataset(tmp_path / "data.yaml")


def test_a_path_that_is_no_data_set_is_rejected(tmp_path):
    save_image(tmp_path / "set" / "a.png", SPLITS["val"][0].image)
    for name, message in [
        ("absent", "no such data set"),
        ("set", "contains no images with"),
        ("set/a.png", "must be a directory"),
    ]:
        with pytest.raises((ValueError, OSError), match=message):
            open_dataset(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "split", "image_count", "ships"),
    [
        ("hrsid", "train", 337, 1286),
        ("hrsid", "val", 72, 190),
        ("sar_ship_dataset", "all", 12, 68),
        ("ls_ssdd", "all", 13, 2),
    ],
)
def test_real_sets_have_the_expected_counts(real_data, name, split, image_count, ships):
    samples = open_dataset(real_data / name).split(split)
    assert (len(samples), sum(len(sample.boxes) for sample in samples)) == (image_count, ships)


def test_ssdd_has_equal_boxes_as_voc_and_as_coco(real_data):
    voc, coco = open_dataset(real_data / "ssdd"), open_dataset(real_data / "ssdd" / "coco")
    sizes = {"train": 798, "val": 116, "trainval": 928, "test": 232, "test_inshore": 46, "test_offshore": 186}
    assert {split: len(members) for split, members in voc.splits.items()} == sizes
    assert get_stems(coco.split("test")) == get_stems(voc.split("test"))
    expected = {sample.path: sample.boxes for sample in voc.split("all")}
    assert sum(map(len, expected.values())) == 2587
    for sample in coco.split("all"):
        distances = abs(sample.boxes[:, None] - expected.pop(sample.path)).max(2)
        assert distances.shape[0] == distances.shape[1]
        assert distances.min(1).max() <= 1.001
    assert not expected


TILTED = np.array([[20, 10], [44, 28], [38, 36], [14, 18]])  # 30 by 10, at atan(3 / 4) clockwise
ROTATED_XML = "<annotation><object><name>ship</name>{}</object></annotation>"
ROTATED_LABELS = {
    "YOLO-OBB": ("labels/0.txt", "0 " + " ".join(map(str, (TILTED / [64, 48]).ravel()))),
    "DOTA": ("labelTxt/0.txt", "imagesource:GF3\r\ngsd:null\r\n20 10 44 28 38 36 14 18 ship 0\r\n"),
    "DOTA, row by row": ("labelTxt/0.txt", "20.0, 10, 14, 18, 44, 28, 38, 36, ship"),
    "SSDD": (
        "Annotations/0.xml",
        ROTATED_XML.format(
            "<rotated_bndbox><x1>20</x1><y1>10</y1><x2>44</x2><y2>28</y2>"
            "<x3>38</x3><y3>36</y3><x4>14</x4><y4>18</y4></rotated_bndbox>"
        ),
    ),
    "RSDD-SAR": (
        "Annotations/0.xml",
        ROTATED_XML.replace(
            "<object>", "<folder>RSDD-SAR</folder><polarization>HH</polarization><object>"
        ).format("<robndbox><cx>29</cx><cy>23</cy><h>30</h><w>10</w><angle>0.6435</angle></robndbox>"),
    ),
    "roLabelImg in a directory named RSDD-SAR": (
        "Annotations/0.xml",
        ROTATED_XML.replace("<object>", "<folder>RSDD-SAR</folder><object>").format(
            "<robndbox><cx>29</cx><cy>23</cy><w>30</w><h>10</h><angle>0.6435</angle></robndbox>"
        ),
    ),
    "roLabelImg": (
        "Annotations/0.xml",
        ROTATED_XML.format(
            "<robndbox><cx>29</cx><cy>23</cy><w>30</w><h>10</h><angle>0.6435</angle></robndbox>"
        ),
    ),
}


def assert_equals_tilted_box(corners):
    start = np.linalg.norm(corners - TILTED[0], axis=1).argmin()
    np.testing.assert_allclose(np.roll(corners, -start, 0), TILTED, atol=1e-3)


@pytest.mark.parametrize("label_format", ROTATED_LABELS)
def test_rotated_labels_give_corners_and_their_bounding_box(tmp_path, label_format):
    name, text = ROTATED_LABELS[label_format]
    save_image(tmp_path / "images" / "0.png", np.zeros((48, 64), np.uint8))
    write_text_file(tmp_path / name, text)
    (sample,) = open_dataset(tmp_path).split("all")
    assert_equals_tilted_box(sample.corners[0])
    np.testing.assert_allclose(sample.boxes, [[14, 10, 44, 36]], atol=1e-3)


@pytest.mark.parametrize("label_format", ROTATED_LABELS)
def test_a_directory_of_rotated_labels_joins_the_preceding_set(tmp_path, label_format):
    name, text = ROTATED_LABELS[label_format]
    save_image(tmp_path / "set" / "0.png", np.zeros((48, 64), np.uint8))
    write_text_file(tmp_path / "set" / "0.txt", "0 0.9 0.9 0.125 0.125\n0 0.45 0.5 0.375 0.5\n")
    write_text_file(tmp_path / "rotated" / name, text)
    (axis_aligned,) = open_dataset(tmp_path / "set").split("all")
    (sample,) = open_dataset([tmp_path / "set", tmp_path / "rotated"]).split("all")
    np.testing.assert_array_equal(sample.boxes, axis_aligned.boxes)
    assert np.isnan(sample.corners[0]).all()
    assert_equals_tilted_box(sample.corners[1])
