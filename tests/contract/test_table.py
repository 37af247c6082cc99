from pathlib import Path

import pytest

from tests.contract.pairs import DOCUMENTED

SOURCE = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))


@pytest.mark.parametrize("row", DOCUMENTED)
def test_each_documented_row_has_a_test(row):
    assert f'row("{row}")' in SOURCE
