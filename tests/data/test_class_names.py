"""Tag lists are never parsed as numbers silently, and a class is matched across its spellings."""

import numpy as np
import polars as pl
import pytest

from hierloss.data.class_names import MAX_CLASSES, merge_class_names, split_tags
from hierloss.data.table.columns import Table
from hierloss.data.table.delimited import Format
from hierloss.errors import InputError
from tests.data.helpers import build_hourly_table, load_table, write_table

TABLE = build_hourly_table(20)


def replace_target(cells):
    return TABLE.with_columns(count=pl.Series([cells[row % len(cells)] for row in range(len(TABLE))]))


@pytest.mark.parametrize("separator", [",", "\t", ";"])
@pytest.mark.parametrize(
    "cells",
    [["1", "1,2", "2,3", "3"], ["1,0", "0", "1,10", "1"], ["3,17", "5,42"], ["1", "2", "1,2,3", "2|3"]],
)
def test_class_id_lists_require_an_explicit_task(tmp_path, cells, separator):
    content = replace_target(cells).write_csv(separator=separator)
    with pytest.raises(InputError, match=r"row \d: .* list of class IDs .*data.task=multilabel"):
        load_table(tmp_path, content)
    label = load_table(tmp_path, content, task="multilabel").labels["frame"]
    actual = [{label.columns[index] for index in np.flatnonzero(row)} for row in label.values[: len(cells)]]
    assert actual == [set(cell.replace("|", ",").split(",")) for cell in cells]


@pytest.mark.parametrize("options", [{"task": "regression"}, {"decimal": "comma"}])
def test_options_select_decimal_commas(tmp_path, options):
    content = replace_target(["1", "1,2", "2,3", "3"]).drop("temp").write_csv(separator="\t")
    assert load_table(tmp_path, content, **options).labels["frame"].values[:4, 0].tolist() == [1, 1.2, 2.3, 3]


@pytest.mark.parametrize("cells", [["1,2", "2,2"], ["1,05", "5"], ["-1,2", "2"], ["0,25", "0,5", "1"]])
def test_decimal_commas_that_cannot_be_id_lists_need_no_option(tmp_path, cells):
    values = (
        load_table(tmp_path, replace_target(cells).drop("temp").write_csv(separator=";"))
        .labels["frame"]
        .values
    )
    assert values[: len(cells), 0].tolist() == [float(cell.replace(",", ".")) for cell in cells]


@pytest.mark.parametrize(
    ("frame_names", "clip_names"), [("Cat Dog Owl", "cat dog owl"), ("1 b c", "1.000 B C.")]
)
def test_levels_share_classes_across_spellings(tmp_path, frame_names, clip_names):
    clip_labels = pl.Series(np.repeat(np.resize(clip_names.split(), 20), 6))
    table = replace_target(frame_names.split()).with_columns(main=clip_labels)
    data = load_table(tmp_path, table, coarse={"clip": {"column": "main"}})
    assert data.classes == frame_names.split()
    assert data.labels["clip"].values[:4, 0].tolist() == [0, 1, 2, 0]


def test_two_spellings_in_one_column_require_the_class_list(tmp_path):
    table = replace_target(["cat", "dog", "Dog", "owl"])
    with pytest.raises(InputError, match=r"'Dog' and 'dog'.*data.classes"):
        load_table(tmp_path, table)
    for classes, expected in [("cat dog owl", [0, 1, 1, 2]), ("cat dog Dog owl", [0, 1, 2, 3])]:
        assert (
            load_table(tmp_path, table, classes=classes.split()).labels["frame"].values[:4, 0].tolist()
            == expected
        )


def test_class_limit_applies_to_the_union_of_tables():
    with pytest.raises(InputError, match="1,001 different values"):
        merge_class_names([map(str, range(MAX_CLASSES)), ["other"]])


def test_known_names_are_not_split_at_commas():
    name = "Child speech, kid speaking"
    assert split_tags("Dog,child speech,kid speaking;Cat", [name, "Dog"]) == ["Dog", name, "Cat"]


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("complete_row", [0, 1, 3])
def test_rows_with_only_a_key_are_data_at_any_position(tmp_path, header, complete_row):
    keys = ["a.wav", "b.wav", "c.wav", "d.wav"]
    lines = [key + ("\t0.5\tdog" if row == complete_row else "") for row, key in enumerate(keys)]
    lines = ["Annotations", *(["file\tonset\tlabel"] if header else []), *lines, "Source: survey"]
    table = Table(
        write_table(tmp_path, "\n".join(lines)),
        Format(header=header),
        expected=["label"],
        is_key=keys.__contains__,
    )
    assert table.frame.rows() == [
        (key, 0.5, "dog") if row == complete_row else (key, None, None) for row, key in enumerate(keys)
    ]
