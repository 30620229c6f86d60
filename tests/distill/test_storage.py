import pytest

from twostroke.distill.storage import AnswerStore


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-3], lambda data: data[::-1]])
def test_a_damaged_block_counts_as_unanswered(tmp_path, damage):
    store = AnswerStore(tmp_path, {}, ())
    store.write(0, [])
    assert 0 in store and 1 not in store
    [path] = tmp_path.glob("answers-*")
    path.write_bytes(damage(path.read_bytes()))
    assert 0 not in store
