"""Tests of listing datasets: directories, classes files, CSV files and arrays."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from dualvnn.errors import InputError
from dualvnn.files import numpy_files
from dualvnn.frontend.datasets.collection import list_images

NCHW = np.random.default_rng(0).integers(0, 256, (5, 3, 6, 9), np.uint8)
NHWC = NCHW.transpose(0, 2, 3, 1)
LABELS = np.array([2, 0, 1, 1, 2])


def list_entries(path, *, classes_path=None, shape=(3, 6, 9), layout="chw", class_count=3, is_input_tensor=False):
    return list_images(
        path,
        classes_path=classes_path,
        shape=shape,
        layout=layout,
        class_count=class_count,
        is_input_tensor=is_input_tensor,
    )


def list_names_and_labels(path, **options):
    return [(entry.name, entry.label) for entry in list_entries(path, **options)]


def load_pixels(path, **options):
    return np.array([entry.load_image().pixels for entry in list_entries(path, **options)])


def write_images(directory, *names):
    for name, image in zip(names, NHWC, strict=False):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / name)
    return directory


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def save_arrays(directory, array=None, **arrays):
    if arrays:
        np.savez_compressed(directory / "a.npz", **arrays)
        return directory / "a.npz"
    np.save(directory / "a.npy", array)
    return directory / "a.npy"


# Directories


def test_directory_is_listed_in_natural_order_without_non_image_files(tmp_path):
    write_images(tmp_path, "img2.PNG", "Img10.bmp", "img10.v2.png", "z.bmp", "z.png")
    for non_image_name in (
        ".DS_Store",
        "._z.png",
        "Thumbs.db",
        "notes.txt",
        "__MACOSX/z.png",
        ".ipynb_checkpoints/z.png",
    ):
        write_file(tmp_path / non_image_name, "stray")
    assert list_names_and_labels(tmp_path) == [(name, None) for name in ("img2", "Img10", "img10.v2", "z.bmp", "z.png")]
    np.testing.assert_array_equal(load_pixels(tmp_path), NCHW / 255)
    assert list_names_and_labels(tmp_path / "img2.PNG") == [("img2", None)]


def test_numeric_subdirectory_names_are_class_indexes(tmp_path):
    write_images(tmp_path, "10/a.png", "02/more/b.png")
    assert list_names_and_labels(tmp_path, class_count=11) == [("02/more/b", 2), ("10/a", 10)]
    with pytest.raises(InputError, match=r"label 10 .* out of range"):
        list_entries(tmp_path, class_count=10)


def test_named_subdirectories_use_torchvision_order_only_if_all_classes_exist(tmp_path):
    write_images(tmp_path, "ant/a.png", "Zebra/z.png")
    with pytest.raises(InputError, match="--classes"):
        list_entries(tmp_path)
    (tmp_path / "aardvark").mkdir()
    assert list_names_and_labels(tmp_path) == [("ant/a", 2), ("Zebra/z", 0)]


@pytest.mark.parametrize(
    ("names", "expected_message"),
    [
        ((), "contains no images"),
        (("a.png", "b.gif"), r"b\.gif is in a format"),
        (("0/a.png", "b.png"), r"top level, such as b\.png"),
        (("train/a.png", "test/b.png", "val/c.png"), "splits, not classes"),
    ],
)
def test_invalid_directory_structure_is_rejected(tmp_path, names, expected_message):
    with pytest.raises(InputError, match=expected_message):
        list_entries(write_images(tmp_path, *names))


def test_symlinks_are_followed_without_cycles(tmp_path):
    write_images(tmp_path, "set/0/a.png", "elsewhere/b.png")
    for link, target in ("1", "../elsewhere"), ("0/up", ".."), ("0/top", "../.."), ("0/self", "self"):
        (tmp_path / "set" / link).symlink_to(target)
    assert list_names_and_labels(tmp_path / "set") == [("0/a", 0), ("1/b", 1)]


def test_entries_are_lazy_and_picklable(tmp_path):
    write_file(write_images(tmp_path, "a.png") / "b.png", "not an image")
    valid_entry, corrupt_entry = pickle.loads(pickle.dumps(list_entries(tmp_path)))
    np.testing.assert_array_equal(valid_entry.load_image().pixels, NCHW[0] / 255)
    with pytest.raises(InputError, match=r"b\.png"):
        corrupt_entry.load_image()


def test_raw_mode_rejects_image_files(tmp_path):
    with pytest.raises(InputError, match="--normalise"):
        list_entries(write_images(tmp_path, "a.png"), is_input_tensor=True)


# Classes files


@pytest.mark.parametrize(
    "text",
    [
        "sea lion\nowl\nant\n",
        "\ufeffclass\r\nSea Lion \r\nowl\r\nant\r\n\r\n",
        "sea_lion,owl,ant",
        "n02077923 sea lion, otary\nn01622779 owl\nn02219486 ant, emmet\n",
        "ant,2\nsea lion,0\n",
        "Our classes\nindex;name\n2;ant\n0;sea lion\n",
        "name,count,index\nant,1,2\nsea lion,1,0\n",
        "2: ant\n0: sea lion\n1: owl\n",
        '["sea lion", "owl", "ant"]',
        '{"ant": 2.0, "sea lion": 0}',
        '{"2": ["n02219486", "ant"], "0": ["n02077923", "sea_lion"]}',
        '{"depth": 2, "id2label": {"2": "ant", "0": "sea lion"}}',
    ],
)
def test_classes_file_formats_map_names_to_indexes(tmp_path, text):
    write_images(tmp_path, "ant/a.png", "sea_lion/s.png")
    assert list_names_and_labels(tmp_path, classes_path=write_file(tmp_path / "c", text)) == [
        ("ant/a", 2),
        ("sea_lion/s", 0),
    ]


@pytest.mark.parametrize("text", ['{"2": 0, "7": 1}', "2\n7\n1\n", "name,index\n7,1\n2,0\n"])
def test_numeric_names_in_classes_file_are_not_indexes(tmp_path, text):
    classes_path = write_file(write_images(tmp_path, "2/a.png") / "c", text)
    assert list_names_and_labels(tmp_path, classes_path=classes_path) == [("2/a", 0)]
    with pytest.raises(InputError, match=r"'0' .* is not in"):
        list_entries(write_images(tmp_path, "0/a.png"), classes_path=classes_path)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "empty"),
        ("owl\nant\n", "lists 2 names"),
        ("name\nowl\nant\n", "lists 2 names"),
        ("owl\nants\ncat\n", "Did you mean 'ants'"),
        ("ant\nowl\nant\n", r"classes \[0, 2\]"),
        ("ant,1\nowl,3\n", "the index 3"),
        ("ant,1\nowl,x\n", "line 2"),
        ("5,1\n6,0\n", "several columns"),
        ('["ant", "owl"', "not valid JSON"),
        ("[" * 10**5, "not valid JSON"),
        ('{"ant": true}', "entry 'ant'"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_classes_file_is_rejected(tmp_path, text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        list_entries(write_images(tmp_path, "ant/a.png"), classes_path=write_file(tmp_path / "c", text))


def test_class_name_with_numeric_suffix_maps_to_its_row_index(tmp_path):
    classes_path = write_file(write_images(tmp_path, "class 2/a.png") / "c", "class 2\nclass 0\nclass 1\n")
    assert list_names_and_labels(tmp_path, classes_path=classes_path) == [("class 2/a", 0)]


# Image CSV files


@pytest.mark.parametrize(
    "text",
    [
        "p/b.png,2\na.png,0\n",
        "2,./p/b.png\n0,a.png\n2,p/b.png\n",
        "\ufeffLabel;File\r\n2,0;p\\b.png\r\n;\r\n0,0;a.png\r\n",
        "Our images\n\n,path,width,label\n0,p/b.png,1,2.0\n# checked\n1,a.png,1,0.0\n",
        "file,class\np/b.png,ant\na.png,owl\n",
    ],
)
def test_image_csv_formats_yield_paths_and_labels(tmp_path, text):
    csv_path = write_file(write_images(tmp_path, "p/b.png", "a.png") / "list.csv", text)
    assert list_names_and_labels(csv_path, classes_path=write_file(tmp_path / "c", "owl\ncat\nant")) == [
        ("p/b", 2),
        ("a", 0),
    ]
    np.testing.assert_array_equal(load_pixels(csv_path, classes_path=tmp_path / "c"), NCHW[:2] / 255)


@pytest.mark.parametrize("text", ["../a.png\n", "id,path\n1,../a.png\n", "path,label\n../a.png,NA\n"])
def test_image_csv_labels_are_optional_and_names_omit_parent_components(tmp_path, text):
    assert list_names_and_labels(write_file(write_images(tmp_path, "a.png") / "lists/list.csv", text)) == [("a", None)]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("path,label\n", "lists no images"),
        ("a.png,1\nb.png,1\n", r"no file .*b\.png \(line 2"),
        ("a.png,1\nb.pn", "line 2"),
        ("a.png,-1\n", "out of range"),
        ("a.png,owl\n", "--classes"),
        ("a.png,1\na.png,2\n", "Keep one"),
        ("a.png,1,2\n", "which column"),
        ("path,width\na.png,1\n", "which column"),
        ("path,label\na.png,1,2\n", "line 2"),
        ("x" * 5000 + ".png,1\n", "no file"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_image_csv_is_rejected(tmp_path, text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        list_entries(write_file(write_images(tmp_path, "a.png") / "list.csv", text))


def test_non_integer_label_among_integer_labels_is_rejected(tmp_path):
    csv_path = write_file(
        write_images(tmp_path, "a.png", "b.png", "c.png") / "list.csv", "a.png,0\nb.png,#REF!\nc.png,2\n"
    )
    with pytest.raises(InputError, match=r"'#REF!' \(line 2"):
        list_entries(csv_path)


# Arrays


@pytest.mark.parametrize(
    ("array", "layout", "image_count"),
    [
        (NCHW, "hwc", 5),
        (NHWC, "chw", 5),
        (NCHW[:, None], "chw", 5),
        (NCHW[0], "chw", 1),
        (NHWC[0], "chw", 1),
        (NCHW[0].ravel(), "chw", 1),
        (NCHW.reshape(5, -1), "chw", 5),
        (NHWC.reshape(5, -1), "hwc", 5),
        (NCHW.swapaxes(2, 3).reshape(5, -1, 1), "cwh", 5),
        (NHWC.swapaxes(1, 2).reshape(5, -1), "whc", 5),
        (np.asfortranarray(NCHW, ">i8"), "chw", 5),
        (NCHW.astype(np.float32), "chw", 5),
        (NCHW / np.float32(255), "chw", 5),
        (NCHW * np.uint16(257), "chw", 5),
    ],
)
def test_array_axis_orders_and_dtypes_yield_same_pixels(tmp_path, array, layout, image_count):
    np.testing.assert_array_equal(load_pixels(save_arrays(tmp_path, array), layout=layout), NCHW[:image_count] / 255)


def test_greyscale_arrays_load_with_or_without_channel_axis(tmp_path):
    for array in NCHW[0, 0], NCHW[:1, 0], NCHW[:3, 0], NCHW[:, 0], NHWC[..., :1]:
        expected = NCHW[: array.size // 54, :1] / 255
        np.testing.assert_array_equal(load_pixels(save_arrays(tmp_path, array), shape=(1, 6, 9)), expected)


def test_array_is_resized_like_image_file(tmp_path):
    expected = load_pixels(write_images(tmp_path, "a.png"), shape=(1, 5, 5))
    np.testing.assert_array_equal(load_pixels(save_arrays(tmp_path, NCHW[:1]), shape=(1, 5, 5)), expected)


def test_pixel_range_is_inferred_from_entire_array(tmp_path):
    array = NCHW.astype(float)
    array[0] %= 2
    np.testing.assert_array_equal(load_pixels(save_arrays(tmp_path, array)), array / 255)
    continuous_values = np.random.default_rng(1).random(NCHW.shape)
    np.testing.assert_array_equal(load_pixels(save_arrays(tmp_path, continuous_values)), continuous_values)


def test_raw_mode_returns_input_tensor_unscaled(tmp_path):
    tensor = (NCHW - 99.5) / 7
    np.testing.assert_array_equal(load_pixels(save_arrays(tmp_path, tensor), is_input_tensor=True), tensor)
    transposed = save_arrays(tmp_path, tensor.swapaxes(2, 3))
    np.testing.assert_array_equal(load_pixels(transposed, is_input_tensor=True, layout="cwh"), tensor)
    with pytest.raises(InputError, match="neither scales"):
        list_entries(transposed, is_input_tensor=True)
    np.testing.assert_array_equal(
        load_pixels(save_arrays(tmp_path, tensor.swapaxes(1, 3)), is_input_tensor=True, layout="whc"), tensor
    )


@pytest.mark.parametrize(
    ("array", "shape", "expected_message"),
    [
        ((NCHW - 99.5) / 7, (3, 6, 9), "--raw"),
        (NCHW / 7, (3, 6, 9), "not pixel values"),
        (NCHW * np.int32(3), (3, 6, 9), "not pixel values"),
        (NCHW % 2, (3, 6, 9), "only the integers 0 and 1"),
        (NCHW * np.nan, (3, 6, 9), "NaN"),
        (NCHW * 1j, (3, 6, 9), "complex"),
        (NCHW.astype(object), (3, 6, 9), "pickled"),
        (NCHW[:0], (3, 6, 9), "no values"),
        (np.float32(1), (3, 6, 9), "cannot determine the axes"),
        (np.zeros((2, 3, 3, 3)), (3, 3, 3), "NHWC or NCHW"),
        (np.zeros((4, 28, 28)), (3, 6, 9), "CHW or NHW"),
        (np.zeros((28, 28, 50)), (1, 28, 28), "cannot determine the axes"),
        (np.zeros((300, 784), bool), (3, 32, 32), "cannot determine the axes"),
        (np.zeros((300, 785), bool), (1, 28, 28), "cannot determine the axes"),
    ],
)
def test_invalid_array_is_rejected(tmp_path, array, shape, expected_message):
    with pytest.raises(InputError, match=expected_message):
        list_entries(save_arrays(tmp_path, array), shape=shape)


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": NCHW, "labels": LABELS, "image_ids": LABELS[::-1]},
        {"X": NHWC, "y": LABELS[:, None].astype(float)},
        {"arr_0": NCHW, "arr_1": np.eye(3)[LABELS]},
        {"data": NCHW, "targets": np.array([b"ant", b"cat", b"owl"])[LABELS]},
        {"x_train": NCHW[:2], "y_train": LABELS[:2], "x_test": NCHW, "y_test": LABELS},
    ],
)
def test_npz_key_conventions_yield_images_and_labels(tmp_path, arrays):
    path = save_arrays(tmp_path, **arrays)
    assert list_names_and_labels(path) == [("a-0", 2), ("a-1", 0), ("a-2", 1), ("a-3", 1), ("a-4", 2)]
    np.testing.assert_array_equal(load_pixels(path), NCHW / 255)


@pytest.mark.parametrize(
    ("arrays", "expected_message"),
    [
        ({"first": NCHW, "second": LABELS}, "'first', 'second'"),
        ({"x": NCHW, "y": LABELS[:4]}, "for 5 images"),
        ({"x": NCHW, "y": LABELS + 1}, "out of range"),
        ({"x": NCHW, "y": LABELS / 2}, "one integer"),
        ({"x": NCHW, "y": np.ones((5, 3))}, "one-hot"),
        ({"x": NCHW, "y": LABELS.astype(object)}, "pickled"),
    ],
)
def test_invalid_npz_is_rejected(tmp_path, arrays, expected_message):
    with pytest.raises(InputError, match=expected_message):
        list_entries(save_arrays(tmp_path, **arrays))


def test_corrupt_missing_and_unsupported_files_are_rejected(tmp_path):
    for path in save_arrays(tmp_path, NCHW), save_arrays(tmp_path, x=NCHW):
        complete_content = path.read_bytes()
        for content in b"", b"some text", complete_content[:9], complete_content[:60], complete_content[:-30]:
            path.write_bytes(content)
            with pytest.raises(InputError, match="Get a complete copy"):
                list_entries(path)
    with pytest.raises(InputError, match="no file or directory"):
        list_entries(tmp_path / "missing.npy")
    with pytest.raises(InputError, match="Check the path"):
        numpy_files.load_array(tmp_path / "missing.npy", "kernel")
    with pytest.raises(InputError, match="Give an image"):
        list_entries(write_file(tmp_path / "a.zip", "PK"))


def test_array_size_limit_applies_to_uncompressed_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(numpy_files, "MAX_ARRAY_BYTES", 10_000)
    zeros = np.zeros((100, 3, 6, 9), np.uint8)
    for path in save_arrays(tmp_path, zeros), save_arrays(tmp_path, x=zeros):
        with pytest.raises(InputError, match="more than the limit"):
            list_entries(path)


def test_array_with_matching_shape_does_not_import_pillow(tmp_path):
    script = """
import sys, pathlib
from dualvnn.frontend.datasets.collection import list_images
list_images(pathlib.Path(sys.argv[1]), classes_path=None, shape=(3, 6, 9), layout="chw", class_count=3)[0].load_image()
assert "PIL" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, save_arrays(tmp_path, NCHW)], check=True)
