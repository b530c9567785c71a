"""Tests of finding and parsing instances.csv."""

import gzip
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dualvnn.errors import InputError
from dualvnn.files import reading
from dualvnn.files.reading import read_csv_rows, resolve_gz_path
from dualvnn.frontend.instances_csv import InstancesCsvRow, find_instances_csv, read_instances_csv

VALID_CSV = "onnx/a.onnx,vnnlib/p 1.vnnlib,30\nonnx/b.onnx,vnnlib/p2.vnnlib,30\n"


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


@pytest.mark.parametrize(
    ("text", "expected_line_numbers"),
    [
        (VALID_CSV, (1, 2)),
        (VALID_CSV.replace("\n", "\r\n"), (1, 2)),
        (VALID_CSV.replace("\n", "\r"), (1, 2)),
        ("\ufeff" + VALID_CSV.strip(), (1, 2)),
        (VALID_CSV.replace("onnx/", "./onnx/").replace("30", "300.0"), (1, 2)),
        (VALID_CSV.replace("onnx/", ".\\onnx\\").replace("vnnlib/", "vnnlib\\"), (1, 2)),
        (VALID_CSV.replace(",", " ,  "), (1, 2)),
        (VALID_CSV.replace("vnnlib/", ' "vnnlib/').replace(".vnnlib", '.vnnlib"'), (1, 2)),
        (VALID_CSV.replace(",", ";").replace("30", "30,5"), (1, 2)),
        (VALID_CSV.replace(",", "\t"), (1, 2)),
        (VALID_CSV.replace(",", ",\t"), (1, 2)),
        (VALID_CSV.replace("onnx/a.onnx", "\"[('N', 'onnx/a.onnx')]\""), (1, 2)),
        (VALID_CSV.replace(",30", ""), (1, 2)),
        (VALID_CSV.replace("\n", ",,\n,,\n\n"), (1, 4)),
        ("sep=;\n" + VALID_CSV.replace(",", ";"), (2, 3)),
        ("My benchmark\nonnx,vnnlib,timeout\n" + VALID_CSV, (3, 4)),
        (",network,spec,timeout\n" + VALID_CSV.replace("onnx/", "0,onnx/"), (2, 3)),
    ],
)
def test_read_instances_csv_accepts_dialect_variants(tmp_path, text, expected_line_numbers):
    assert read_instances_csv(write_file(tmp_path / "instances.csv", text)) == [
        InstancesCsvRow(tmp_path / "onnx/a.onnx", tmp_path / "vnnlib/p 1.vnnlib", expected_line_numbers[0]),
        InstancesCsvRow(tmp_path / "onnx/b.onnx", tmp_path / "vnnlib/p2.vnnlib", expected_line_numbers[1]),
    ]


def test_read_instances_csv_skips_comment_rows(tmp_path):
    assert [
        row.line_number for row in read_instances_csv(write_file(tmp_path / "instances.csv", "# " + VALID_CSV))
    ] == [2]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "is empty"),
        ("network,spec,timeout\n", "lists no instances"),
        ("\0\1\2", "lists no instances"),
        (VALID_CSV + "onnx/c.onnx,vnnl", "line 3 .*'onnx/c.onnx,vnnl'"),
        (VALID_CSV + "onnx/c.o", "line 3"),
        ("onnx/c.onnx,,30\n" + VALID_CSV, "line 1"),
        ("\"[('f', 'a.onnx'), ('g', 'b.onnx')]\",p.vnnlib,30", "line 1 .* one .onnx file"),
        ("x" * 200_000, "line 1"),
    ],
    ids=range(8),
)
def test_read_instances_csv_rejects_malformed_file(tmp_path, text, expected_message):
    with pytest.raises(InputError, match=expected_message) as exception_info:
        read_instances_csv(write_file(tmp_path / "instances.csv", text))
    assert "instances.csv" in str(exception_info.value)


@pytest.mark.parametrize(
    "names",
    [
        ["instances.csv", "results.csv"],
        ["instances.csv", "instances.csv.gz", "old_instances.csv"],
        ["instances.csv.gz"],
        ["oval21_instances.csv", "._oval21_instances.csv"],
        ["1.0/instances.csv"],
        ["2.0/instances.csv", "README.md"],
    ],
)
def test_find_instances_csv_locates_file_in_directory(tmp_path, names):
    paths = [write_file(tmp_path / name, VALID_CSV) for name in names]
    assert find_instances_csv(tmp_path) == find_instances_csv(paths[0]) == paths[0]
    assert len(read_instances_csv(paths[0])) == 2


@pytest.mark.parametrize(
    ("names", "expected_message"),
    [
        (["results.csv"], "has no instances.csv"),
        (["a_instances.csv", "b_instances.csv"], "several .*a_instances.csv.*b_instances.csv"),
        (["1.0/instances.csv", "2.0/instances.csv"], r"several .*1\.0.*2\.0"),
        ([], "cannot read"),
    ],
)
def test_find_instances_csv_rejects_zero_or_multiple_files(tmp_path, names, expected_message):
    for name in names:
        write_file(tmp_path / "benchmark" / name, VALID_CSV)
    with pytest.raises(InputError, match=expected_message):
        find_instances_csv(tmp_path / "benchmark")


def test_find_instances_csv_accepts_working_directory(tmp_path, monkeypatch):
    write_file(tmp_path / "instances.csv", VALID_CSV)
    monkeypatch.chdir(tmp_path)
    assert find_instances_csv(Path()) == Path("instances.csv")


def test_read_csv_rows_preserves_inner_empty_cells_and_quoted_delimiters(tmp_path):
    path = write_file(tmp_path / "t.csv", '"a;b", ,c,,\n\n"d;,e",f\n')
    assert read_csv_rows(path, "table") == [(1, ["a;b", "", "c"]), (3, ["d;,e", "f"])]


def test_read_csv_rows_enforces_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_CSV_BYTES", 10)
    with pytest.raises(InputError, match="more than the limit"):
        read_csv_rows(write_file(tmp_path / "t.csv", VALID_CSV), "table")


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, len(VALID_CSV)), st.integers(0, 5), st.text('",;\t\r\n\0\\#/.x', max_size=4))
def test_mutated_instances_csv_parses_or_raises_input_error(tmp_path_factory, start, length, patch):
    path = write_file(
        tmp_path_factory.getbasetemp() / "damaged.csv", VALID_CSV[:start] + patch + VALID_CSV[start + length :]
    )
    try:
        rows = read_instances_csv(path)
    except InputError as error:
        assert "damaged.csv" in str(error)
    else:
        assert rows
        assert all(row.network.name.endswith(".onnx") and row.spec.name.endswith(".vnnlib") for row in rows)


def test_corpus_instances_csv_files_reference_existing_specs(data_directory):
    directories = [*data_directory.glob("corpus/*/"), *data_directory.glob("paper/*/")]
    assert directories
    for directory in directories:
        assert resolve_gz_path(read_instances_csv(find_instances_csv(directory))[0].spec).is_file(), directory
