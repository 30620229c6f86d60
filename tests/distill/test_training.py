import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.distill.stored import read_answers
from tests.kernels.plain_recall import longest_matches
from tests.support.tiny_families import edit_config, edit_tensors
from twostroke.checkpoint.config import Checkpoint
from twostroke.cluster.errors import UserError
from twostroke.cluster.sampling import SamplingParams
from twostroke.cluster.settings import Settings
from twostroke.decode.engine import make_decode_engine
from twostroke.distill import pipeline, trainer
from twostroke.distill.batches import TargetAnswer, collate
from twostroke.distill.heads.recall import matches
from twostroke.distill.optimizer import orthogonalize
from twostroke.distill.options import Kind
from twostroke.distill.target import Target
from twostroke.engine.models.weights import fingerprint
from twostroke.engine.offline import generate


def engine_acceptance_length(model, head, answers, length):
    """Decode the answers again with the head as a draft; the text must not change."""
    settings = Settings(model=model, draft=str(head), draft_length=str(length), device="cpu", threads=1)
    engine = make_decode_engine(replace(settings, max_model_len=512, max_running=32))
    prompts = [answer.tokens[: answer.prompt_length].tolist() for answer in answers]
    params = [SamplingParams(max_tokens=answer.anchors + 1) for answer in answers]
    for index, output in generate(engine, prompts, params):
        assert prompts[index] + output == answers[index].tokens.tolist()
    return 1 + engine.counters.accepted_tokens / engine.counters.drafts


@pytest.mark.parametrize("kind", Kind)
def test_a_trained_head_is_accepted_in_the_engine_as_often_as_estimated(answered, tmp_path, monkeypatch, kind):
    """The trainer and the engine implement each head apart, so this also checks the layout that one writes."""
    monkeypatch.setattr(pipeline, "_HELD_OUT_SHARE", 0.25)
    pipeline.train(replace(answered, kind=kind, out=tmp_path, epochs=3))
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["target"] == {"name": "model", "fingerprint": fingerprint(Path(answered.model))}
    _, held_out = pipeline.hold_out([answer for answer in read_answers(answered) if answer.anchors])
    real = engine_acceptance_length(answered.model, tmp_path, held_out, 3)
    assert real > 1.6
    assert config["training"]["held_out_acceptance_length"]["3"] == pytest.approx(real, rel=0.04)


@pytest.mark.long
@pytest.mark.parametrize(
    "name", ["qwen3_5_text", "gpt_oss", "gemma3_text", "gemma4_text", "minimax_m2", "minimax_m3_vl_text"]
)
def test_a_head_for_a_newer_family(answered, family, tmp_path, monkeypatch, name):
    monkeypatch.setattr(pipeline, "_HELD_OUT_SHARE", 0.25)
    options = replace(answered, model=str(family(name)[0]), out=tmp_path / "head", work_dir=tmp_path / "work")
    pipeline.train(replace(options, num_prompts=64, max_tokens=16, epochs=2))
    estimated = json.loads((options.out / "config.json").read_text())["training"]["held_out_acceptance_length"]["3"]
    _, held_out = pipeline.hold_out([answer for answer in read_answers(options) if answer.anchors])
    assert engine_acceptance_length(options.model, options.out, held_out, 3) == pytest.approx(estimated, rel=0.06)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_interrupted_training_ends_with_the_same_weights(answered, tmp_path, monkeypatch, capsys, dtype):
    monkeypatch.setattr(trainer, "fast_dtype", lambda device: dtype)
    monkeypatch.setattr(trainer, "_SAVE_SECONDS", 0)
    whole, resumed = (
        replace(answered, out=tmp_path / name, work_dir=tmp_path / f"{name}-work", num_prompts=64, epochs=1)
        for name in ("whole", "resumed")
    )
    for options in (whole, resumed):
        shutil.copytree(answered.work_dir, options.work_dir, ignore=shutil.ignore_patterns("training-*"))
    pipeline.train(whole)

    step = trainer.Trainer._step

    def stop_at_the_fourth(self, number):
        if number == 3:
            raise KeyboardInterrupt
        return step(self, number)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer.Trainer, "_step", stop_at_the_fourth)
        pipeline.train(resumed)
    pipeline.train(resumed)
    assert "Training steps: 3/" in capsys.readouterr().out
    torch.testing.assert_close(*(load_file(o.out / "model.safetensors") for o in (whole, resumed)), atol=0, rtol=0)


@pytest.mark.parametrize("kind", [Kind.MTP, Kind.EAGLE3])
def test_training_starts_from_the_weights_of_an_earlier_head(answered, tiny_model, tmp_path, kind):
    first = replace(answered, kind=kind, out=tmp_path / "first", epochs=1, intermediate_size=48)
    pipeline.train(first)
    further = replace(first, out=tmp_path / "further", start_from=first.out, intermediate_size=None)
    pipeline.train(replace(further, learning_rate=1e-12))
    torch.testing.assert_close(*(load_file(o.out / "model.safetensors") for o in (first, further)), atol=1e-9, rtol=0)
    record = json.loads((further.out / "config.json").read_text())["training"]["start_from"]
    assert (record["fingerprint"], record["epochs"]) == (fingerprint(first.out), 1)

    other_kind = Kind.MTP if kind == Kind.EAGLE3 else Kind.EAGLE3
    for change, cause in (
        ({"kind": other_kind}, f"is of kind {kind}"),
        ({"intermediate_size": 64}, "--intermediate-size of 48"),
        ({"model": str(tiny_model)}, "which has other weights"),
    ):
        with pytest.raises(UserError, match=cause):
            pipeline.train(replace(further, **change))


def test_training_starts_from_a_head_of_format_version_1(answered, tmp_path):
    first = replace(answered, out=tmp_path / "first", epochs=1, intermediate_size=48)
    pipeline.train(first)
    edit_tensors(first.out, lambda tensors: [tensors.pop(f"recall.{name}") for name in ("gate.weight", "bias")])
    edit_config(first.out, version=1, recall=None)
    pipeline.train(replace(first, out=tmp_path / "further", start_from=first.out, learning_rate=1e-12))
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("first", "further"))
    assert after.pop("recall.bias").min() > 0 and after.pop("recall.gate.weight").abs().max() < 1e-6
    torch.testing.assert_close(before, after, atol=1e-9, rtol=0)


def test_training_finds_each_tokens_longest_match_in_its_own_context():
    torch.manual_seed(0)
    texts = [torch.randint(spread, (length,)) for spread, length in ((1, 14), (2, 60), (9, 2), (9, 5), (9, 80))]
    batch = collate([TargetAnswer(text, 1, torch.zeros(len(text) - 1, 4), None) for text in texts], torch.device("cpu"))
    ids = [7, 0, 1, 4]
    plain = [longest_matches(text[:end].tolist()) for text in texts for end in range(1, len(text))]
    assert matches(batch, torch.tensor(ids), 9).tolist() == [[row.get(i, -1) + 1 for i in ids] for row in plain]


def test_no_held_out_prompt_is_trained_on(answered):
    answers = read_answers(answered)
    training, held_out = pipeline.hold_out(answers + [replace(answer, greedy=False) for answer in answers])
    prompts = [{tuple(a.tokens[: a.prompt_length].tolist()) for a in part} for part in (training, held_out)]
    assert held_out
    assert not prompts[0] & prompts[1]


def test_orthogonalize_evens_out_singular_values():
    torch.manual_seed(0)
    for shape in ((48, 16), (16, 48)):
        values = torch.linalg.svdvals(orthogonalize(torch.randn(shape) * torch.logspace(0, 1, shape[1])))
        assert 0.6 < values.min() <= values.max() < 1.3


def test_the_auxiliary_layers_are_distinct_at_every_depth(answered):
    target = Target.load(Checkpoint.open(answered.model), torch.device("cpu"))
    assert replace(target, layers=30).aux_layers == (2, 15, 27)
    for layers in range(4, 40):
        low, middle, high = replace(target, layers=layers).aux_layers
        assert 0 < low < middle < high < layers
