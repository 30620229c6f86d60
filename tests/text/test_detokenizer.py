"""The oracle is the tokenizer's own `decode` of the whole text."""

import random
import sys

import pytest

from twostroke.text.detokenizer import Detokenizer, StopMatcher, TokenBytes
from twostroke.text.tokenizer import load_tokenizer

EOS = 2


class ToyTokenizer:
    def __init__(self, folder):
        self.tokenizer = load_tokenizer(folder)
        self.vocabulary = TokenBytes(self.tokenizer)
        self.by_bytes = {self.vocabulary[token]: token for token in range(self.tokenizer.get_vocab_size())}

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def spelled(self, text):
        """One token for each byte."""
        return [self.by_bytes[bytes([byte])] for byte in text.encode()]

    def deltas(self, runs, prompt="x", **options):
        """The text of each run, how many tokens counted, and the stop."""
        detokenizer, deltas, count = Detokenizer(self.vocabulary, self.ids(prompt), **options), [], 0
        for index, run in enumerate(runs):
            text, used, stop = detokenizer.feed(run, last=index == len(runs) - 1)
            deltas.append(text)
            count += used
            if stop is not None:
                break
        return deltas, count, stop


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece"])
def toy(request):
    return ToyTokenizer(request.getfixturevalue(request.param))


def random_runs(tokens, rng):
    cuts = sorted(rng.sample(range(1, len(tokens)), rng.randrange(len(tokens)))) if len(tokens) > 1 else []
    return [tokens[start:end] for start, end in zip([0, *cuts], [*cuts, len(tokens)])]


def test_split_characters(toy):
    tokens = toy.ids("天気🦜")
    deltas, _, _ = toy.deltas([[token] for token in tokens], prompt="")
    assert "".join(deltas) == toy.tokenizer.decode(tokens) == "天気🦜"
    assert "" in deltas and not any("\ufffd" in delta for delta in deltas)


def test_leading_space(sentencepiece):
    toy = ToyTokenizer(sentencepiece)
    we = toy.tokenizer.token_to_id("▁We")
    assert toy.deltas([[we]], prompt="It rains.")[0] == [" We"]
    assert toy.deltas([[we], [we]], prompt="")[0] == ["We", " We"]
    assert toy.deltas([[we]], prompt="<s>")[0] == ["We"]


def test_the_text_is_what_decode_adds_to_the_prompt(toy):
    rng = random.Random(0)
    words = [
        "We",
        " We",
        "  ",
        "\n",
        "天気",
        "🦜",
        "é",
        " rains.",
        "ß",
        "</s>",
        "<|im_start|>",
        "<think>",
        "👩‍👩‍👧",
        "\0",
    ]
    for _ in range(300):
        prompt = "".join(rng.choices(words, k=rng.randrange(3)))
        tokens = toy.ids("".join(rng.choices(words, k=rng.randrange(1, 12))))
        whole = toy.tokenizer.decode(toy.ids(prompt) + tokens)
        expected = whole.removeprefix(toy.tokenizer.decode(toy.ids(prompt)))
        assert "".join(toy.deltas(random_runs(tokens, rng), prompt)[0]) == expected


def test_any_byte_level_tokens_decode_as_the_tokenizer_decodes_them(byte_level):
    toy, rng = ToyTokenizer(byte_level), random.Random(1)
    for skip in (True, False) * 150:
        tokens = rng.choices(range(toy.tokenizer.get_vocab_size() + 3), k=30)
        deltas, _, _ = toy.deltas(random_runs(tokens, rng), skip_special=skip)
        assert "".join(deltas) == toy.tokenizer.decode(tokens, skip_special_tokens=skip)


def test_a_prompt_may_end_inside_a_character(toy):
    *start, end = toy.spelled("a天")
    assert Detokenizer(toy.vocabulary, start).feed([end]).text == "天"


def test_stop_string_across_chunks(toy):
    runs = [toy.spelled(piece) for piece in ("ok ", "EN", "D N", "OW!")]
    assert toy.deltas(runs, stop=["END NOW"]) == (["ok ", "", "", ""], 10, "END NOW")
    assert "".join(toy.deltas(runs, stop=["END NOW"], include_stop=True)[0]) == "ok END NOW"


def test_a_stop_string_may_end_inside_a_token(byte_level):
    toy = ToyTokenizer(byte_level)
    tokens = toy.ids("ok END NOW! more")
    assert toy.deltas([tokens], stop=["END NOW"]) == (["ok "], tokens.index(toy.by_bytes[b"OW!"]) + 1, "END NOW")


def test_held_text_is_released_when_it_is_no_stop_string(toy):
    runs = [toy.spelled(piece) for piece in ("EN", "D X", "EN")]
    assert toy.deltas(runs, stop=["END NOW"])[0] == ["", "END X", "EN"]
    assert toy.deltas([runs[0], [EOS]], stop=["END NOW"], stop_token_ids=[EOS]) == (["", "EN"], 3, EOS)


def test_special_token_as_stop_string(toy):
    special = toy.tokenizer.id_to_token(1)
    run = [*toy.spelled("a"), 1, *toy.spelled("b")]
    assert toy.deltas([run])[0] == ["ab"]
    assert toy.deltas([run], stop=[special]) == (["a"], 2, special)
    assert toy.deltas([run], stop=[special + "c"]) == (["ab"], 3, None)
    assert toy.deltas([run], stop=["ab"]) == ([""], 3, "ab")


def test_eos_inside_a_run(toy):
    x, y, z = toy.spelled("xyz")
    assert toy.deltas([[x, EOS, y, z]], stop_token_ids=[EOS]) == (["x"], 2, EOS)


def test_no_stop_before_min_tokens(toy):
    assert toy.deltas([toy.spelled("a.b.c.")], stop=["."], min_tokens=2) == (["a.b"], 4, ".")


def test_stops_match_a_plain_search_however_the_tokens_are_grouped(toy):
    rng = random.Random(2)
    for _ in range(500):
        output = "".join(rng.choices("ab天", k=rng.randrange(1, 25)))
        stops = ["".join(rng.choices("ab天", k=rng.randrange(2, 7))) for _ in range(3)]
        ends = [end for end in range(len(output) + 1) if output[:end].endswith(tuple(stops))]
        expected = output
        if ends:
            expected = min((output[: ends[0]].removesuffix(stop) for stop in stops), key=len)
        deltas, _, stop = toy.deltas(random_runs(toy.spelled(output), rng), stop=stops)
        assert ("".join(deltas), stop is not None) == (expected, bool(ends))


def test_replaying_the_output_rebuilds_the_state(toy):
    tokens = toy.spelled("ok 天気 END END NOW")
    for cut in range(len(tokens)):
        first, second = (Detokenizer(toy.vocabulary, tokens[:1], stop=["END NOW"]) for _ in range(2))
        sent = "".join(first.feed([token]).text for token in tokens[:cut])
        assert second.feed(tokens[:cut]).text == sent
        assert second.feed(tokens[cut:]) == first.feed(tokens[cut:])


def test_matcher_follows_overlaps():
    matcher = StopMatcher(["abab"])
    assert [matcher.feed(piece) for piece in ("aba", "bab", "a", "b")] == [None, (1, "abab"), None, (1, "abab")]


def work_by_thousand(detokenizer, tokens):
    """Lines run, plus the characters and bytes that they had in hand, for each thousand tokens; and the text."""
    work, deltas = [], []

    def trace(frame, event, argument):
        work[-1] += 1 + sum(len(value) for value in frame.f_locals.values() if isinstance(value, str | bytes))
        return trace

    previous = sys.gettrace()
    for start in range(0, len(tokens), 1000):
        work.append(0)
        sys.settrace(trace)
        try:
            deltas += [detokenizer.feed((token,)).text for token in tokens[start : start + 1000]]
        finally:
            sys.settrace(previous)
    return work, deltas


def test_invalid_bytes_keep_flowing_at_linear_cost(toy):
    work, deltas = work_by_thousand(Detokenizer(toy.vocabulary), [toy.by_bytes[b"\x80"]] * 20_000)
    assert deltas == ["\ufffd"] * 20_000
    assert work[-1] <= work[0]


def test_ten_times_the_tokens_cost_ten_times_the_work(byte_level):
    toy = ToyTokenizer(byte_level)
    tokens = (toy.ids("We END 天気🦜 rains.\n") * 2000)[:20_000]
    work, _ = work_by_thousand(Detokenizer(toy.vocabulary, stop=["END NOW"]), tokens)
    assert sum(work) / sum(work[:2]) == pytest.approx(10, rel=0.01)


def test_many_stop_strings_that_are_all_about_to_match_cost_no_more_than_one(byte_level):
    toy = ToyTokenizer(byte_level)
    stops = [f"{'a' * 1000}{index:02}" for index in range(64)]
    one, many = (
        work_by_thousand(Detokenizer(toy.vocabulary, stop=stops[:count]), toy.spelled("a" * 2000)) for count in (1, 64)
    )
    assert one == many and "".join(many[1]) == "a" * 1000
