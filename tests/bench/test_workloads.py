import json

import pytest

from twostroke.bench.load import workloads
from twostroke.bench.load.options import BenchOptions
from twostroke.cluster.errors import UserError
from twostroke.text.prompt_file import FilePrompt, read_prompts

QUESTIONS = ["Où est le café?", 'Say "hi", twice']


def texts(conversations):
    return ["\n".join(message["content"] for message in each.messages) for each in conversations]


def lines(records):
    return "\n\n".join(json.dumps(record, ensure_ascii=False) for record in records) + "\n"


def sharegpt(question):
    turns = [("gpt", "cut off"), ("human", question), ("gpt", "Yes."), ("human", "More?")]
    return {"id": "x", "conversations": [{"from": speaker, "value": text} for speaker, text in turns]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "\n\n".join(QUESTIONS)),
        ("p.jsonl", lines({"Prompt": each} for each in QUESTIONS)),
        ("p.txt", lines({"turns": [each, "And then?"]} for each in QUESTIONS)),
        ("p.jsonl", lines({"messages": [{"role": "User", "content": [{"text": each}]}]} for each in QUESTIONS)),
        ("p.json", json.dumps([*map(sharegpt, QUESTIONS), {"conversations": []}], indent=2)),
        ("p.json", json.dumps({"prompts": QUESTIONS})),
    ],
)
def test_every_format_gives_the_same_prompts(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_prompts(tmp_path / name) == [FilePrompt(({"role": "user", "content": each},)) for each in QUESTIONS]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "holds no prompts"),
        ('{"prompt": "a"}\n\n{"promt": "b"}', "line 3 has no prompt"),
        ('{"prompt": "a"}\n{"prompt": ', "line 2"),
        ('{"prompt": "a", "max_tokens": 0}', "max_tokens must be at least 1"),
        ('{"messages": [{"role": "cat", "content": "a"}]}', "unknown role 'cat'"),
        ("[" * 100_000, "nested too deep"),
    ],
    ids=range(6),
)
def test_a_bad_prompt_file_says_where(tmp_path, text, message):
    (tmp_path / "p.jsonl").write_text(text)
    with pytest.raises(UserError, match=message):
        read_prompts(tmp_path / "p.jsonl")


def test_a_files_history_and_length_are_kept(tmp_path):
    history = [{"role": role, "content": role} for role in ("system", "user", "assistant", "user", "assistant")]
    (tmp_path / "p.jsonl").write_text(lines([{"messages": history, "max_tokens": "9"}]))
    options = {"workload": str(tmp_path / "p.jsonl"), "num_prompts": 1}
    assert workloads.build(BenchOptions(**options)) == [workloads.Conversation(tuple(history[:4]), 9)]
    assert workloads.build(BenchOptions(**options, output_len=5))[0].max_tokens == 5


@pytest.mark.parametrize("workload", ["chat", "coding", "mixed", "long", "random"])
def test_no_prompt_repeats_and_skip_continues_the_sequence(workload):
    whole = texts(workloads.build(BenchOptions(workload, num_prompts=300)))
    assert len(set(whole)) == 300
    assert texts(workloads.build(BenchOptions(workload, num_prompts=100, skip=200))) == whole[200:]
    assert texts(workloads.build(BenchOptions(workload, num_prompts=300, seed=1))) != whole


@pytest.mark.parametrize("workload", ["chat", "long", "random", "agentic"])
def test_warm_up_shares_no_opening_with_a_measured_prompt(workload):
    options = BenchOptions(workload, num_prompts=100, prefix_len=100)
    measured = workloads.build(options)
    warm = texts(workloads.warm_ups(options, measured))
    assert len(warm) == 2
    assert not {text[:4] for text in warm} & {text[:4] for text in texts(measured)}


def test_random_lengths_vary_around_a_shared_prefix():
    options = BenchOptions("random", num_prompts=200, input_len=100, output_len=50, range_ratio=0.2, prefix_len=30)
    built = workloads.build(options)
    words = [text.split() for text in texts(built)]
    assert (min(map(len, words)), max(map(len, words))) == (110, 150)
    assert {each.max_tokens for each in built} == set(range(40, 61))
    assert len({tuple(each[:30]) for each in words}) == 1


@pytest.mark.real_model
@pytest.mark.parametrize("workload", ["long", "random"])
def test_prompts_have_about_the_tokens_asked_for(workload):
    from tokenizers import Tokenizer

    from twostroke.checkpoint.hub import resolve

    tokenizer = Tokenizer.from_file(str(resolve("HuggingFaceTB/SmolLM2-135M-Instruct") / "tokenizer.json"))
    lengths = [len(tokenizer.encode(text).ids) for text in texts(workloads.build(BenchOptions(workload)))]
    assert sum(lengths) / len(lengths) == pytest.approx(1000, rel=0.05)
    assert min(lengths) > 800 and max(lengths) < 1250
