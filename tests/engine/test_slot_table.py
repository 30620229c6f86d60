import pytest

from twostroke.engine.runner.batch import GATHERED, SlotTable
from twostroke.engine.runner.plan import Limits
from twostroke.kernels.reference import ReferenceKernels


@pytest.mark.parametrize("lengths", [(5, GATHERED + 9), (GATHERED + 9, 5)])
def test_the_later_write_wins_whether_it_is_gathered_or_copied_at_once(lengths):
    table, expected = SlotTable(ReferenceKernels(), Limits(2, 8, 1000, 0, 10), 1), [0] * 400
    for value, length in enumerate(lengths, 1):
        table.write_tokens(1, 3, [value] * length)
        expected[3 : 3 + length] = [value] * length
    table.flush()
    assert table.by_group[0].tokens[1, :400].tolist() == expected
