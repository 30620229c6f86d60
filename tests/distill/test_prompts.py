import json
import re

import pytest

from twostroke.cluster.errors import UserError
from twostroke.distill.prompts import BuiltInPrompts, FilePrompts, whole_sentences


def test_built_in_prompts_are_filled_in_and_hardly_repeat():
    source = BuiltInPrompts(0)
    texts = [source.opening(index)[-1]["content"] for index in range(3000)]
    assert len(set(texts)) > 2990
    assert len({tuple(text.split()[:3]) for text in texts}) > 600
    assert not [text for text in texts if re.search(r"[$|]", text) or not text.strip()]
    assert 0.05 < sum("Python" in text or "```" in text for text in texts) / len(texts) < 0.3


def test_a_prompt_depends_on_its_number_and_the_seed_alone():
    in_order = BuiltInPrompts(0)
    expected = [in_order.opening(index) for index in range(200)]
    assert BuiltInPrompts(0).opening(199) == expected[199]
    assert BuiltInPrompts(1).opening(199) != expected[199]


def test_stems_come_at_the_share_asked_for_and_are_filled_in():
    source = BuiltInPrompts(0, invented=0.6)
    stems = [stem for index in range(2000) if (stem := source.stem(index))]
    assert len(stems) == pytest.approx(1200, rel=0.07) and len(set(stems)) > 150
    assert not [stem for stem in stems if "$" in stem]
    assert not any(map(BuiltInPrompts(0).stem, range(100)))


@pytest.mark.parametrize(
    ("written", "kept"),
    [("Why is it?", "Why is it?"), ("I use v1.2. It is", "I use v1.2."), ("List the steps\n", "List the steps")],
)
def test_a_sentence_that_was_cut_short_is_dropped(written, kept):
    assert whole_sentences(written) == kept


def test_follow_ups_quote_the_answer_unchanged():
    answer = r"costs $small {a|b} \1"
    source = BuiltInPrompts(0)
    follow_ups = [follow_up for index in range(400) if (follow_up := source.follow_up(index, answer))]
    assert all(any(answer in turn["content"] for turn in turns) for turns in follow_ups)
    assert all(turns[-1]["role"] == "user" for turns in follow_ups)
    assert {1, 3} <= {len(turns) for turns in follow_ups}  # passages, and second turns


def test_a_file_reads_the_same_however_it_was_saved(tmp_path):
    (tmp_path / "clean.txt").write_text("one\ntwo é\n", encoding="utf-8")
    (tmp_path / "windows.txt").write_bytes("\ufeffone\r\n\r\ntwo é\r\none\r\n".encode())
    (tmp_path / "lines.jsonl").write_text("\n".join(json.dumps({"prompt": text}) for text in ("one", "two é")))
    sources = [FilePrompts(path, 0) for path in tmp_path.iterdir()]
    assert len({source.name for source in sources}) == 1
    assert {sources[0].opening(index)[0]["content"] for index in range(2)} == {"one", "two é"}
    assert [sources[0].is_sampled(index) for index in range(3)] == [False, False, True]


def test_an_empty_file_is_refused(tmp_path):
    (tmp_path / "empty.txt").write_text("\n\n")
    with pytest.raises(UserError, match="no prompts"):
        FilePrompts(tmp_path / "empty.txt", 0)
