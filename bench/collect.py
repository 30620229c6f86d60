"""Measures a golden curve: real acceptance, chat templates, and the same prompts at every draft length."""

import dataclasses
from pathlib import Path

from twostroke.bench.harness import temporary_cluster
from twostroke.bench.load import report, workloads
from twostroke.bench.load.measure import Result, measure
from twostroke.bench.load.options import BenchOptions
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.golden import lookup
from twostroke.golden.table import Row, model_key


def measure_row(settings: Settings, options: BenchOptions, max_length: int) -> Row:
    """One cluster serves the whole curve, since a request can name its own draft length."""
    if settings.draft == "none":
        raise UserError("golden collect needs a draft, but --draft is none")
    workloads.build(options)  # a bad prompt file should fail before the weights load
    thinking = settings.thinking == "on"
    real = dataclasses.replace(
        settings, acceptance="real", draft_length=str(max_length), golden_table=None, golden_model=None
    )
    curve, kind = {}, None
    with temporary_cluster(real) as url:
        for length in range(1, max_length + 1):
            # Templates disagree on the switch's name.
            template = {"enable_thinking": thinking, "thinking": thinking}
            body = {"chat_template_kwargs": template, **options.extra_body, "draft_length": length}
            run = dataclasses.replace(options, extra_body=body, warmup=0, chat=True)
            with report.progress_bar(f"K = {length}", run.num_prompts) as progress:
                result = measure(url, run, api_key=settings.api_key, progress=progress)
            curve[length] = _acceptance_length(result, length)
            kind = (result["draft"] or {}).get("kind")
            print(f"K = {length}: AL {curve[length]:.2f} over {result['spec_decode_num_drafts']:,} verifications")
    draft = kind if settings.draft == "auto" and kind else lookup.draft_names(settings.draft)[0]
    if kind == "model":  # by its whole name, with which `--draft auto` then finds it
        named = lookup.sibling_of(real) if settings.draft == "auto" else None
        draft = named or (draft if Path(settings.draft).expanduser().is_dir() else settings.draft)
    return Row(
        model=settings.golden_model or model_key(settings.model),
        draft=settings.golden_draft or draft,
        thinking=thinking,
        lengths=curve,
        temperature=options.temperature,
        top_p=options.top_p,
        top_k=options.top_k,
        workload=f"{Path(options.workload).name}, {options.num_prompts} prompts",
        output_len=options.output_len,
        source="twostroke golden collect",
    )


def _acceptance_length(result: Result, length: int) -> float:
    if result["failed"]:
        raise UserError(f"{result['failed']} requests failed at K = {length}: {next(iter(result['failures']))}")
    if result["spec_decode_acceptance_length"] is None:
        raise UserError(f"no draft was verified at K = {length}: does this model have one? See --draft")
    return round(float(result["spec_decode_acceptance_length"]), 2)
