import bz2
import gzip
import io
import json
import lzma
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from lusi_engine import LusiError, limits
from lusi_plugins.data.formats.detection import open_source
from lusi_plugins.data.formats.source import OpenRequest
from lusi_plugins.data.table import TableFile


def compress_zip(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("table.csv", content)
    return buffer.getvalue()


def to_csv(frame, **options):
    return frame.to_csv(**{"index": False, "lineterminator": "\n"} | options)


def format_dates(frame, date_format):
    return to_csv(frame.assign(visit=pd.to_datetime(frame.visit).dt.strftime(date_format)))


def format_thousands(frame, separators):
    table = str.maketrans(",.", separators)
    texts = {
        name: [f"{value:,}".translate(table) for value in frame[name]] for name in ("glucose", "balance")
    }
    return to_csv(frame.assign(**texts), sep=";")


def format_with_padding(frame):
    return "\n".join(
        " , ".join(f'"{c}"' if "," in str(c) else str(c) for c in row).replace('" ,', '",')
        for row in [frame.columns, *frame.values]
    )


CSV_VARIANTS = {
    "plain": to_csv,
    "tabs": lambda frame: to_csv(frame, sep="\t"),
    "bars": lambda frame: to_csv(frame, sep="|"),
    "spaces": lambda frame: to_csv(frame, sep=" "),
    "decimal commas": lambda frame: to_csv(frame, sep=";", decimal=","),
    "quoted decimal commas": lambda frame: to_csv(frame, decimal=","),
    "thousands commas": lambda frame: format_thousands(frame, ",."),
    "thousands points": lambda frame: format_thousands(frame, ".,"),
    "thousands spaces": lambda frame: format_thousands(frame, "\xa0,"),
    "money": lambda frame: to_csv(
        frame.assign(balance=[f"${v:,}" if v > 0 else f"(${-v:,})" for v in frame.balance])
    ),
    "byte-order mark": lambda frame: "\ufeff" + to_csv(frame),
    "windows": lambda frame: to_csv(frame, lineterminator="\r\n"),
    "old mac": lambda frame: to_csv(frame, lineterminator="\r"),
    "all quoted": lambda frame: to_csv(frame, quoting=1),
    "titles": lambda frame: "Clinic report\nExported,2024-05-01\n\n" + to_csv(frame),
    "padded titles": lambda frame: "Clinic report,,,,,\n,,,,,\n" + to_csv(frame),
    "group names": lambda frame: "person,person,money,place,time,time\n" + to_csv(frame),
    "separator line": lambda frame: "sep=;\n" + to_csv(frame, sep=";"),
    "empty rows": lambda frame: to_csv(frame).replace("\n", "\n\n  \n,,,,,\n", 3) + ",,,,,\n\n",
    "trailing separator": lambda frame: to_csv(frame).replace("\n", ",\n"),
    "stray spaces": format_with_padding,
    "combining accents": lambda frame: to_csv(frame).replace("ã", "a\u0303", 3),
    "data frame index": lambda frame: to_csv(frame, index=True),
    "r row names": lambda frame: to_csv(frame, index=True, index_label=False),
    **{
        form: lambda frame, form=form: format_dates(frame, form)
        for form in (
            "%d/%m/%Y",
            "%m/%d/%y",
            "%d.%m.%Y",
            "%Y/%m/%d",
            "%d %b %Y",
            "%B %d, %Y",
            "%d-%b-%y %H:%M",
        )
    },
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
@pytest.mark.parametrize("block_rows", [7, 1000])
def test_a_table_is_the_same_however_it_was_saved(
    variant, block_rows, patients, write_file, assert_matches_frame
):
    assert_matches_frame(
        TableFile(write_file(CSV_VARIANTS[variant](patients)), block_rows=block_rows).load(), patients
    )


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zip": compress_zip,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files_are_read_within_the_limit(
    suffix, patients, write_file, assert_matches_frame, monkeypatch
):
    compressed = COMPRESSORS[suffix](to_csv(patients).encode())
    assert_matches_frame(TableFile(write_file(compressed, f"table.csv.{suffix}")).load(), patients)
    with pytest.raises(LusiError, match="Cannot read"):
        TableFile(write_file(compressed[:-40], f"cut.csv.{suffix}")).load()
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 1000)
    with pytest.raises(LusiError, match="unpacks to more than the limit"):
        TableFile(write_file(compressed, f"table.csv.{suffix}")).load()


def test_an_overlong_line_is_rejected(write_file, monkeypatch):
    monkeypatch.setattr(limits, "LINE_BYTES", 100_000)
    with pytest.raises(LusiError, match="line longer than the limit"):
        TableFile(write_file(gzip.compress(b"1" * 10**6), "table.csv.gz")).load()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_a_setting(encoding, patients, write_file, assert_matches_frame):
    path = write_file(to_csv(patients).encode(encoding))
    with pytest.raises(LusiError, match=r"not UTF-8 text. Set `encoding`"):
        TableFile(path).load()
    assert_matches_frame(TableFile(path, encoding=encoding, block_rows=9).load(), patients)


WRITERS = {
    "table.parquet": lambda frame, path: frame.assign(visit=pd.to_datetime(frame.visit)).to_parquet(path),
    "coded.parquet": lambda frame, path: frame.astype({"city": "category"}).to_parquet(
        path, row_group_size=7
    ),
    "table.xlsx": lambda frame, path: frame.assign(visit=pd.to_datetime(frame.visit)).to_excel(
        path, index=False, startrow=2, startcol=1
    ),
    "table.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "table.json": lambda frame, path: frame.to_json(path, orient="records", indent=2),
}


@pytest.mark.parametrize("name", WRITERS)
def test_other_formats(name, patients, tmp_path, assert_matches_frame):
    WRITERS[name](patients, tmp_path / name)
    assert_matches_frame(TableFile(tmp_path / name, block_rows=20).load(), patients)


@pytest.mark.parametrize("name", [*WRITERS, "table.csv", "table.arff", "table.xls"])
def test_a_damaged_file_gets_a_message(name, write_file):
    with pytest.raises(LusiError, match=name):
        TableFile(write_file(np.random.default_rng(0).bytes(3000), name)).load()


def test_json_lines_may_nest_change_type_and_lack_keys(write_file):
    rows = [{"a": {"b": 7 * i % 5}, "tags": [i], "label": "007" if i % 2 else "7"} for i in range(30)]
    rows[20]["a"]["b"], rows[25]["a"] = "2.5", {}
    data = TableFile(
        write_file("\n".join(map(json.dumps, rows)), "rows.jsonl"), block_rows=8, aside=("tags",)
    ).load()
    np.testing.assert_array_equal(data.rows["a.b"][[1, 20, 25]], [2, 2.5, np.nan])
    assert data.classes.tolist() == ["007", "7"]
    with pytest.raises(LusiError, match="line 3: not a JSON object"):
        TableFile(write_file('{"a": 1}\n\n{"a": \n', "cut.jsonl")).load()


def test_libsvm_equals_scikit_learn_and_keeps_its_labels(write_file):
    from sklearn.datasets import load_svmlight_file

    text = "+1 1:0.5 3:-2 \n-1 2:1e-3 # note\n+1\n" * 5 + "-1 1:1 6:7\n"
    data = TableFile(path := write_file(text, "sparse"), block_rows=3).load()
    np.testing.assert_array_equal(data.rows.values, load_svmlight_file(path)[0].toarray())
    assert data.classes.tolist() == ["+1", "-1"]
    for line, message in (
        ("1 2:x", "line 17: '2:x'"),
        ("1 junk", "line 17"),
        ("1 999999999:1", "Too many columns"),
    ):
        with pytest.raises(LusiError, match=message):
            TableFile(write_file(text + line, "sparse")).load()


def test_parquet_columns_of_every_type(tmp_path):
    count = np.arange(30) * 7 % 11
    columns = {
        "small": pa.array(count, pa.int8()),
        "exact": pa.array(count, pa.int8()).cast(pa.decimal128(9, 2)),
        "flag": count > 5,
        "day": pa.array(count, pa.int32()).cast(pa.date32()),
        "wait": pa.array(count * 1000, pa.duration("ms")),
        "list": [[1]] * 30,
        "none": pa.nulls(30),
        "label": count % 2,
    }
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "types.parquet")
    data = TableFile(tmp_path / "types.parquet").load()
    expected = np.column_stack([count, count, count > 5, count * 86_400, count])
    np.testing.assert_array_equal(data.rows.values, expected)
    assert "Excluded: list (not single values), none (empty)." in data.notes


def test_an_unsupported_format_gets_a_specific_hint(patients, write_file):
    for content, name, hint in [
        (b"ORC\0\0\xff\xff", "table.orc", "CSV or Parquet"),
        ("[nodes.data]\n", "study.toml", "--pipeline study.toml"),
        (patients.to_json(), "table.json", 'orient="records"'),
    ]:
        with pytest.raises(LusiError, match=hint):
            TableFile(write_file(content, name)).load()


def test_a_json_key_may_first_appear_late(write_file):
    rows = [
        {"x": 7 * i % 11, "class": "ab"[i % 2]} | ({"late": i % 3} if i > 3000 else {}) for i in range(3030)
    ]
    path = write_file("".join(json.dumps(row) + "\n" for row in rows), "rows.jsonl")
    source = open_source(OpenRequest(path, block_rows=1000))
    assert (
        "late" not in source.names and source.can_omit_column("late") and not source.can_omit_column("never")
    )
    np.testing.assert_array_equal(
        TableFile(path, block_rows=1000).load().rows["late"][2999:3003], [np.nan, np.nan, 1, 2]
    )


@pytest.mark.parametrize("first", [2**63, 2**64, 10**30])
def test_long_json_integers_stay_distinct(first, write_file):
    rows = [{"shop": first + i % 3, "class": "ab"[i % 2]} for i in range(30)]
    data = TableFile(write_file("\n".join(map(json.dumps, rows)), "rows.jsonl")).load()
    assert data.rows["shop"].tolist() == [str(row["shop"]) for row in rows]


@pytest.mark.parametrize(
    "start", ["# made by me, today\n", "+1 1:0.5 # first, of all\n", "\ufeff+1 # a, b\n"]
)
def test_a_comma_in_a_comment_of_libsvm(start, write_file):
    data = TableFile(write_file(start + "-1 1:2 2:3\n+1 2:1\n", "sparse")).load()
    assert data.rows.values[-2:].tolist() == [[2, 3], [0, 1]]


def write_parquet(table, path, **options):
    pyarrow.parquet.write_table(pa.table(table), path, **options)
    return path


@pytest.mark.parametrize("index", ["__null_dask_index__", "customer", None])
@pytest.mark.parametrize("parts", [False, True])
def test_the_index_of_parquet_is_neither_a_feature_nor_the_target(
    index, parts, patients, tmp_path, assert_matches_frame
):
    frame = patients.rename(columns={"outcome": "result"})
    frame.set_axis(pd.Index(np.arange(60) % 7, name=index)).to_parquet(path := tmp_path / "table.parquet")
    assert_matches_frame(TableFile(tmp_path if parts else path).load(), frame)


def test_parquet_keeps_late_timestamps_and_coded_numbers(tmp_path):
    days = np.array(["9999-12-31", "1500-01-01", "2024-01-01"] * 4, "datetime64[s]")
    table = {"until": days, "ward": pa.array([3, 1, 2] * 4).dictionary_encode(), "class": ["a", "b"] * 6}
    rows = (
        TableFile(write_parquet(table, tmp_path / "t.parquet", use_deprecated_int96_timestamps=True))
        .load()
        .rows
    )
    np.testing.assert_array_equal(rows["until"], days.astype(float))
    assert rows.columns[1].levels == ("1", "2", "3")


def test_string_views_can_be_streamed(patients, tmp_path):
    table = {name: pa.array(patients[name].tolist(), pa.string_view()) for name in ("city", "outcome")}
    data = TableFile(
        write_parquet(table, tmp_path / "t.parquet"), stream=True, sample_rows=20, block_rows=16
    ).load()
    cities = [data.rows["city"], *(shard.read().rows["city"] for shard in data.shards)]
    assert sorted(np.concatenate(cities)) == sorted(patients.city)
