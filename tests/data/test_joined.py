import numpy as np
import pytest

from lusi_engine import LusiError
from lusi_plugins.data.arrays import Digits
from lusi_plugins.data.generated import Generated
from lusi_plugins.data.joined import Joined
from lusi_plugins.data.table import TableFile
from lusi_plugins.splits.structured import PredefinedSplit


def test_columns_and_classes_are_matched_by_name(tmp_path):
    (tmp_path / "a.csv").write_text("size,colour,class\n1,red,b\n2,blue,c\n3,red,b\n4,blue,c\n")
    (tmp_path / "b.csv").write_text("colour,size,class\ngreen,7,a\nred,8,b\ngreen,9,a\nred,6,b\n")
    data = Joined(TableFile(tmp_path / "a.csv"), TableFile(tmp_path / "b.csv")).load()
    (fold,) = PredefinedSplit().folds_of(data)
    test_data = data.take(fold.test)
    np.testing.assert_array_equal(fold.train, range(4))
    assert test_data.rows["size"].tolist() == [7, 8, 9, 6]
    assert test_data.rows["colour"].tolist() == ["green", "red"] * 2
    assert data.classes[data.labels].tolist() == [*"bcbcabab"]


def test_a_table_is_not_joined_to_images():
    with pytest.raises(LusiError, match="images of one size"):
        Joined(Generated(), Digits()).load()


def test_equivalent_labels_match_and_a_test_file_without_matches_is_rejected(write_file):
    train = TableFile(write_file("id,x,class\n7,1.5,no\n9,2.5,yes\n", "a.csv"))
    data = Joined(train, TableFile(write_file("x,class\n0.5,YES\n3.5,No\n", "b.csv"))).load()
    assert data.classes[data.labels].tolist() == ["no", "yes", "yes", "no"]
    np.testing.assert_array_equal(data.aside["id"], [7, 9, np.nan, np.nan])
    with pytest.raises(LusiError, match=r"'no\.' \(the class is 'no'\)"):
        Joined(train, TableFile(write_file("x,class\n0.5,yes.\n3.5,no.\n", "b.csv"))).load()
