import json
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.distill.stored import read_answers
from twostroke.cluster.errors import UserError
from twostroke.distill import answering
from twostroke.distill.options import Kind
from twostroke.distill.pipeline import train
from twostroke.distill.prompts import BuiltInPrompts


def assert_states_match_transformers(model_folder, answers):
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    assert any(answer.greedy for answer in answers)
    for answer in answers:
        with torch.no_grad():
            expected = model(answer.tokens[None, :-1].long(), output_hidden_states=True)
        states = [state[0] for state in expected.hidden_states]
        torch.testing.assert_close(answer.hidden.float(), states[-1], atol=0.01, rtol=0.01)
        torch.testing.assert_close(answer.aux_states.float(), torch.cat(states[1:4], dim=1), atol=0.01, rtol=0.01)
        if answer.greedy:
            logits = expected.logits[0, answer.prompt_length - 1 :]
            chosen = logits.gather(1, answer.tokens[answer.prompt_length :, None].long())[:, 0]
            assert (logits.max(-1).values - chosen).max() < 1e-3


def test_stored_states_are_the_models(answered):
    answers = read_answers(answered)
    assert len(answers) > 128  # the follow-ups
    assert 0.05 < sum(not answer.greedy for answer in answers) / len(answers) < 0.25
    assert_states_match_transformers(answered.model, answers)


def test_states_survive_preemption_and_shared_prefixes(answered, tmp_path, monkeypatch):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("".join(f"These prompts share their first pages, up to number {n}\n" for n in range(40)))
    monkeypatch.setattr(answering, "_USUAL_PROMPT", -50)  # too few pages for all of them
    options = replace(answered, kind=Kind.EAGLE3, prompts=prompts, num_prompts=None, max_tokens=50, part=(1, 1))
    options = replace(options, work_dir=tmp_path / "work")
    engines, make_engine = [], answering.Engine
    monkeypatch.setattr(
        answering, "Engine", lambda *given, **named: engines.append(make_engine(*given, **named)) or engines[0]
    )
    train(options)
    assert engines[0].counters.preemptions
    assert_states_match_transformers(answered.model, read_answers(options))


def test_answers_do_not_depend_on_how_the_work_was_split(answered, tmp_path, capsys):
    options = replace(answered, kind=Kind.EAGLE3, work_dir=tmp_path)
    train(replace(options, part=(2, 2)))
    train(replace(options, part=(1, 1)))
    assert "64 prompts are answered already" in capsys.readouterr().out
    split, whole = (
        [path.read_bytes() for path in sorted(work.glob("answers-*"))] for work in (tmp_path, answered.work_dir)
    )
    assert split == whole and len(whole) == 2


def test_the_model_finishes_each_stem_into_a_prompt(answered, tmp_path):
    options = replace(answered, work_dir=tmp_path, num_prompts=64, max_tokens=2, invented=1, part=(1, 1))
    train(options)
    tokenizer, source = AutoTokenizer.from_pretrained(answered.model), BuiltInPrompts(0, invented=1)
    prompts = [tokenizer.decode(answer.tokens[: answer.prompt_length]) for answer in read_answers(options)]
    mark = tokenizer.apply_chat_template([{"role": "user", "content": "|||"}], tokenize=False)
    opening = mark.partition("|||")[0]
    assert all(any(prompt.startswith(opening + source.stem(n)) for prompt in prompts) for n in range(64))
    assert len(set(prompts)) > len({source.stem(n) for n in range(64)})


def test_a_folder_of_answers_to_templates_alone_goes_on_as_it_began(answered, tmp_path, capsys):
    options = replace(answered, work_dir=tmp_path, num_prompts=64, max_tokens=2, part=(1, 1))
    train(replace(options, invented=0))
    assert json.loads((tmp_path / "answers.json").read_text())["prompts"] == "built-in bab0493bf735"  # as released
    train(options)
    assert "64 prompts are answered already" in capsys.readouterr().out
    with pytest.raises(UserError, match="invented from"):
        train(replace(options, invented=0.5))


def test_an_overlong_prompt_is_left_out_and_reported(answered, tmp_path, capsys):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("short\n" + "long " * 500)
    options = replace(answered, prompts=prompts, num_prompts=None, max_tokens=4, work_dir=None, out=tmp_path / "head")
    train(options)
    assert "Left out 32 prompts" in capsys.readouterr().out
    assert {path.name for path in options.out.iterdir()} == {"config.json", "model.safetensors"}

    prompts.write_text("long " * 500)
    with pytest.raises(UserError, match="nothing to train on"):
        train(options)


@pytest.mark.parametrize(("change", "cause"), [({"seed": 1}, "seed 0, not 1"), ({"max_tokens": 8}, "max_tokens 32")])
def test_answers_of_another_run_are_not_mixed_in(answered, change, cause):
    with pytest.raises(UserError, match=cause):
        train(replace(answered, **change))
