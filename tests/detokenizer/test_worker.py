from types import SimpleNamespace

from twostroke.cluster.messages import Cancel, Open, Output, Ping, TextOptions
from twostroke.cluster.sampling import SamplingParams
from twostroke.detokenizer.worker import WORK_A_STEP, DetokenizerWorker
from twostroke.text.detokenizer import TokenBytes
from twostroke.text.tokenizer import load_tokenizer


def test_state_lifetime(byte_level):
    vocabulary, pieces = TokenBytes.load(byte_level), []

    class Outbox:
        def to_router(self, message):
            if message.request == "long":
                pieces.append(message.text)

    work, options, params = DetokenizerWorker(vocabulary, Outbox()), TextOptions(), SamplingParams()
    by_bytes = {vocabulary[token]: token for token in range(load_tokenizer(byte_level).get_vocab_size())}
    long = [by_bytes[bytes([byte])] for byte in ("天気🦜" * 100).encode()]
    work.handle(Open("long", 0, [], [], 0, options, params))
    for index in range(100_000):
        name = str(index)
        work.handle(Open(name, 0, [], [], 0, TextOptions(stop=("never",)) if index % 2 else options, params))
        work.handle(Output(name, 0, 0, long[:1], "length" if index % 3 else None))
        if index % 3 == 0:
            work.handle(Cancel(name, 0))
            work.handle(Output(name, 0, 1, long[:1]))  # it was on its way
            assert work.timeout() is None
        work.step()
        if index % 100 == 0:
            position = index // 100
            work.handle(Output("long", 0, position, [long[position]], "length" if position == 999 else None))
    assert "".join(pieces) == "天気🦜" * 100
    assert work.held() == []
    for serial in range(2):
        work.handle(Ping(serial))
    assert not any(value for value in vars(work).values() if isinstance(value, dict) and value is not vocabulary)


def test_a_long_replay_holds_up_no_other_sequence(byte_level):
    vocabulary, sent = TokenBytes.load(byte_level), []
    outbox = SimpleNamespace(to_router=lambda output: sent.append((output.request, output.text)))
    work, options, params = DetokenizerWorker(vocabulary, outbox), TextOptions(stop=("never",)), SamplingParams()
    text = "天気🦜 rains" * 2000
    *earlier, last = load_tokenizer(byte_level).encode(text).ids
    for name in ("long", "cancelled"):
        work.handle(Open(name, 1, [], earlier, 5000, options, params))
        work.handle(Output(name, 1, len(earlier), [last], "length"))
    work.handle(Open("short", 1, [], [last], 0, options, params))
    work.handle(Output("short", 1, 1, [last], "length"))
    for _ in range(3):
        work.step()
    assert [name for name, _ in sent] == ["short"] and len(earlier) > 3 * WORK_A_STEP
    work.handle(Cancel("cancelled", 1))
    while work.timeout() == 0:
        work.step()
    assert sent[1:] == [("long", text[5000:])] and work.held() == []


def test_a_backlog_of_stop_searches_holds_up_no_other_sequence(byte_level):
    sent = []
    work = DetokenizerWorker(TokenBytes.load(byte_level), SimpleNamespace(to_router=sent.append))
    [token] = load_tokenizer(byte_level).encode("a").ids
    for name, count in (("heavy", 10_000), ("light", 1)):
        work.handle(Open(name, 0, [], [], 0, TextOptions(stop=("aab",)), SamplingParams()))
        for position in range(count):
            work.handle(Output(name, 0, position, [token], "length" if position == count - 1 else None))
    work.step()
    assert [output.request for output in sent[:3]] == ["heavy", "light", "heavy"] and len(sent) < WORK_A_STEP
    while work.timeout() == 0:
        work.step()
    assert "".join(output.text for output in sent) == "a" * 10_001 and work.held() == []
