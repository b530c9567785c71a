"""Tests of reading kernels from .csv and .npy files."""

import io

import numpy as np
import pytest

from dualvnn import InputError
from dualvnn.perturbations.kernel_files import read_kernel, split_kernels
from dualvnn.perturbations.kernels import parse_kernels

KERNEL = [[0, 0.25, 0], [0.5, 0.125, 0], [0, 0, -0.75]]
KERNEL_CSV = "0,0.25,0\n0.5,0.125,0\n0,0,-0.75\n"


def encode_npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def write_and_read_kernel(directory, name, content):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_kernel(directory / name).tolist()


@pytest.mark.parametrize(
    "text",
    [
        KERNEL_CSV,
        "\ufeff" + KERNEL_CSV.replace("\n", "\r\n"),
        KERNEL_CSV.replace(",", "\t"),
        KERNEL_CSV.replace(",", ";").replace(".", ","),
        KERNEL_CSV.replace(",", "  "),
        KERNEL_CSV.replace("\n", ",\n\n"),
        KERNEL_CSV.replace("-", "\u2212"),
        "# a shake\n0, 1/4, 0\n1/2, 1.25e-1, 0\n0, 0, -3/4",
        '0,"0,25",0\n"0,5","0,125",0\n0,0,"-0,75"\n',
    ],
)
def test_read_kernel_accepts_common_csv_dialects(tmp_path, text):
    assert write_and_read_kernel(tmp_path, "k.CSV", text) == KERNEL


def test_first_row_0_1_2_is_data_when_row_count_is_odd(tmp_path):
    assert write_and_read_kernel(tmp_path, "sobel.csv", "0,1,2\n-1,0,1\n-2,-1,0\n") == [
        [0, 1, 2],
        [-1, 0, 1],
        [-2, -1, 0],
    ]


@pytest.mark.parametrize("array", [np.float16(KERNEL), np.asfortranarray(KERNEL), np.array(KERNEL, ">f8")])
def test_read_kernel_accepts_any_npy_dtype_and_memory_order(tmp_path, array):
    assert write_and_read_kernel(tmp_path, "k.npy", encode_npy(array)) == KERNEL


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("k.csv", "", "is empty"),
        ("k.csv", "\n\n", "shape"),
        ("k.csv", KERNEL_CSV[:-7], "line 3 .* has 2 entries"),
        ("k.csv", "a,b,c\n" + KERNEL_CSV, "line 1 .* not a row of numbers"),
        ("k.csv", "0,1,2\n" + KERNEL_CSV, "like a header"),
        ("k.csv", KERNEL_CSV.replace("0.125", ""), "line 2 .* not a row of numbers"),
        ("k.csv", KERNEL_CSV.replace("0.125", "1/0"), "line 2 .* not a row of numbers"),
        ("k.csv", KERNEL_CSV.replace("0.125", "nan"), "finite"),
        ("k.csv", "#DIV/0!,0,0\n#N/A,0,0\n1,0,0\n", "line 1 .* not a row of numbers"),
        ("k.csv", "1,2\n3,4\n", "odd"),
        ("k.csv", encode_npy(KERNEL), "not UTF-8"),
        ("k.npy", b"", "is empty"),
        ("k.npy", KERNEL_CSV, "not an .npy file"),
        ("k.npy", encode_npy(KERNEL)[:-9], "truncated"),
        ("k.npy", encode_npy(np.ones((3, 3, 3))), "shape"),
        ("k.npy", encode_npy(np.ones((65, 1))), "at most 63"),
        ("k.npy", encode_npy(np.ones((3, 3), complex)), "complex"),
        ("k.npy", encode_npy(np.full((3, 3), np.inf)), "finite"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_read_kernel_rejects_invalid_file(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        write_and_read_kernel(tmp_path, name, content)


@pytest.mark.parametrize(
    "parts",
    [
        ["motion:0-45", "box", "a.csv", "b.npy"],
        ["c++/shake.npy"],
        ["Gaussian:1", "blur+shake.csv", "sharpen"],
        ["/data/box+motion/k.npy", "defocus"],
        ["boxx", "motion:0"],
    ],
)
def test_split_kernels_preserves_plus_in_paths(parts):
    assert split_kernels("+".join(parts)) == parts


@pytest.mark.parametrize("name", ["motion:0", "box", "defocus", "gaussian", "sharpen", "random:1", "identity"])
def test_parse_kernels_combines_builtin_kernel_with_file(tmp_path, name):
    write_and_read_kernel(tmp_path, "k.csv", KERNEL_CSV)
    assert list(map(str, parse_kernels(f"{name} + {tmp_path}/k.csv"))) == [name, "k.csv"]
