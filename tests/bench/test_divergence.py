import pytest
import torch
from scipy.stats import entropy

from tests.support.runners import open_runner, oracle_logits, some_tokens
from tests.support.tiny_families import load_oracle
from twostroke.bench import divergence


def test_divergence_is_scipys():
    reference, logits = torch.randn(2, 5, 300, generator=torch.Generator().manual_seed(0))
    logits[0] = reference[0] + 7
    nats, agree = divergence.divergence(reference, logits)
    assert nats.tolist() == pytest.approx(entropy(reference.softmax(-1), logits.softmax(-1), axis=1), abs=1e-5)
    assert agree.tolist() == [True, False, False, False, False]


def test_the_scored_rows_are_those_that_predict_the_answer(tiny_model):
    text = divergence.AnsweredPrompt(some_tokens(40), prompt_length=25)
    expected = oracle_logits(load_oracle(tiny_model), text.tokens)[24:-1]
    torch.testing.assert_close(divergence.answer_logits(open_runner(tiny_model), text), expected, atol=1e-3, rtol=0)


def test_the_command_tells_int8_from_the_default(tiny_model, tmp_path, capsys):
    divergence.main(str(tiny_model), num_prompts=3, output_len=16, llama_env=None, work_dir=tmp_path)
    lines = [line.rsplit(maxsplit=4) for line in capsys.readouterr().out.splitlines() if "%" in line]
    means = {name.strip(): float(mean) for name, mean, _, _, _ in lines}
    assert means["twostroke"] == 0 < means["twostroke --quantize int8"] < 0.1
    assert means["twostroke --quantize int8"] < means["twostroke --quantize int4"]
