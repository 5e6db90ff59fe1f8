import pytest

from models.errors import DataError
from models.tables import TableOptions, load_dataset
from tools.federation.fixed_split import split_with_test_mask


def load_ordered_table(write_table_file, values):
    lines = [f"{value},{3 * index},{('normal', 'dos')[index % 2]}\n" for index, value in enumerate(values)]
    return load_dataset([write_table_file("order,size,label\n" + "".join(lines))], TableOptions(split_by="Order"))


@pytest.mark.parametrize("template", ["{}", "2021-03-{:02} 10:00"])
def test_last_rows_are_the_test_split(write_table_file, template):
    dataset = load_ordered_table(write_table_file, [template.format(day) for day in (20, 19, 19, *range(1, 18))])
    split = split_with_test_mask(dataset.rows.y, dataset.test_mask, seed=0)
    assert dataset.rows.schema.feature_names == ("size",)
    assert sorted(split.test) == [0, 1, 2]
    assert sorted([*split.train, *split.validation]) == list(range(3, 20))


@pytest.mark.parametrize("value", ["02/03/2021", ""])
def test_ambiguous_or_blank_sort_key_is_rejected(write_table_file, value):
    with pytest.raises(DataError, match="ISO 8601"):
        load_ordered_table(write_table_file, [value, "1"])


def test_constant_sort_key_is_rejected(write_table_file):
    dataset = load_ordered_table(write_table_file, [1] * 10)
    with pytest.raises(DataError, match="0 training classes"):
        split_with_test_mask(dataset.rows.y, dataset.test_mask, seed=0)
