"""`twostroke bench`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option


def bench(
    context: typer.Context,
    url: Annotated[str, typer.Argument(help="Any OpenAI-compatible server, such as http://127.0.0.1:8000.")],
    workload: Annotated[
        str, Option(help="chat, coding, mixed, long, random, agentic, a file of prompts, or a trace's file or folder.")
    ] = "chat",
    num_prompts: Annotated[int, Option(help="Requests to measure. Of a trace, conversations: all by default.")] = 64,
    max_concurrency: Annotated[int | None, Option(help="Most requests open at once. Default: all.")] = None,
    request_rate: Annotated[float | None, Option(help="Poisson arrivals a second. Default: all at once.")] = None,
    input_len: Annotated[int | None, Option(help="Tokens of a long or random prompt, or of an agentic turn.")] = None,
    output_len: Annotated[int | None, Option(help="Most tokens in an answer. Default: a file's own, or 128.")] = None,
    prefix_len: Annotated[int | None, Option(help="Tokens that all random or agentic prompts share.")] = None,
    range_ratio: Annotated[float, Option(help="Generated lengths vary by up to this share, either way.")] = 0.0,
    turns: Annotated[int, Option(help="Requests in an agentic conversation.")] = 4,
    skip: Annotated[int, Option(help="Start this far into the workload, past what an earlier run cached.")] = 0,
    seed: Annotated[int, Option(help="Fixes prompts, arrivals and sampling.")] = 0,
    warmup: Annotated[int, Option(help="Unmeasured requests to send first, with prompts of their own.")] = 2,
    chat: Annotated[bool, Option(help="Use the chat route and its template, not /v1/completions.")] = True,
    ignore_eos: Annotated[
        bool | None, Option("--ignore-eos/--no-ignore-eos", help="Default: only for random, agentic and traces.")
    ] = None,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    top_p: Annotated[float | None, Option(help="Default: the server's.")] = None,
    top_k: Annotated[int | None, Option(help="Default: the server's.")] = None,
    extra_body: Annotated[str | None, Option(help="More request fields, as a JSON object.")] = None,
    goodput: Annotated[list[str] | None, Option(help="Limits in ms, such as ttft:500,tpot:50,e2el:9000.")] = None,
    timeout: Annotated[float, Option(help="Seconds of silence after which a request has failed.")] = 600.0,
    scale: Annotated[str, Option(metavar="N", help="Multiplies a trace's lengths, such as 0.05 or 1/32.")] = "1",
    time_scale: Annotated[float, Option(help="Multiplies a trace's pauses; 0 leaves them out.")] = 1.0,
    duration: Annotated[float | None, Option(help="Seconds after which no more of a trace is sent.")] = None,
    model: Annotated[str | None, Option(help="Default: the first that the server lists.")] = None,
    api_key: Annotated[str | None, Option(envvar="TWOSTROKE_API_KEY", help="The server's key.")] = None,
    out: Annotated[Path | None, Option(help="Write the result to this JSON file.")] = None,
    save_detailed: Annotated[bool, Option("--save-detailed", help="Add each request's times and text.")] = False,
) -> None:
    """Measure a server's throughput and latency. Exits with 1 if any request failed."""
    flags = dict(locals())
    import dataclasses
    import json

    from twostroke.bench.load import report
    from twostroke.bench.load.measure import build_workload, count_requests, measure
    from twostroke.bench.load.options import BenchOptions, parse_options
    from twostroke.cluster import files
    from twostroke.cluster.errors import UserError

    options = parse_options({option.name: flags[option.name] for option in dataclasses.fields(BenchOptions)})
    if out and out.is_dir():
        raise UserError(f"--out {out} is a folder; name a file")
    source = context.get_parameter_source("num_prompts")
    built = build_workload(options, whole_trace=source is not None and source.name == "DEFAULT")
    with report.progress_bar(workload, count_requests(built)) as progress:
        result = measure(
            url, options, model=model, api_key=api_key, progress=progress, detailed=save_detailed, workload=built
        )
    report.print_result(result)
    if out:
        files.write_text(out, json.dumps(result, indent=1) + "\n")
    if result["failed"]:
        raise typer.Exit(1)
