import json

import pytest

from twostroke.bench.load import workloads
from twostroke.bench.load.options import BenchOptions


def texts(conversations):
    return ["\n".join(message["content"] for message in each.messages) for each in conversations]


def test_a_files_history_and_length_are_kept(tmp_path):
    history = [{"role": role, "content": role} for role in ("system", "user", "assistant", "user", "assistant")]
    (tmp_path / "p.jsonl").write_text(json.dumps({"messages": history, "max_tokens": "9"}))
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
