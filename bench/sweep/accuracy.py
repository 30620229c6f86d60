"""A sweep's accuracy check: greedy answers to questions whose answers are known."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import uvloop

from twostroke.bench.load.client import connect
from twostroke.bench.load.measure import Result, provenance, send_all
from twostroke.bench.load.options import BenchOptions
from twostroke.bench.load.stream import Outcome
from twostroke.bench.load.summary import summarize
from twostroke.bench.load.workloads import Conversation
from twostroke.cluster.errors import UserError
from twostroke.text.prompt_file import FilePrompt, read_prompts

DEFAULT_MAX_TOKENS = 256
CONCURRENCY = 16

_NUMBER = re.compile(r"(?:(?<!\w)-)?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?")


def read_questions(path: Path) -> list[FilePrompt]:
    questions = read_prompts(path)
    for number, question in enumerate(questions, start=1):
        if not _expected(question.answer or ""):
            raise UserError(f"{path}: question {number} has no `answer`")
    return questions


def check(url: str, path: Path, api_key: str | None = None, max_tokens: int | None = None) -> dict[str, Any]:
    """`max_tokens` is for the questions that have none of their own."""
    questions = read_questions(path)
    outcomes, origin = uvloop.run(_ask(url, questions, api_key, max_tokens or DEFAULT_MAX_TOKENS))
    if any(outcome.synthetic for outcome in outcomes):
        raise UserError("an accuracy check needs real acceptance, but this server's is synthetic")
    correct = sum(
        not outcome.error and is_correct(outcome.text, question.answer or "")
        for question, outcome in zip(questions, outcomes, strict=True)
    )
    figures = summarize(outcomes, {})
    kept = {key: figures[key] for key in ("completed", "failed", "failures", "text_sha256")}
    return {**origin, "acceptance": "real", "accuracy": correct / len(questions), "correct": correct, **kept}


def is_correct(text: str, answer: str) -> bool:
    """A number must be the text's last number. Any other answer must appear as whole words, in any case."""
    expected = _expected(answer)
    if _NUMBER.fullmatch(expected):
        numbers = _NUMBER.findall(text)
        return bool(numbers) and float(numbers[-1].replace(",", "")) == float(expected.replace(",", ""))
    return re.search(rf"(?<!\w){re.escape(expected)}(?!\w)", " ".join(text.split()), re.IGNORECASE) is not None


def _expected(answer: str) -> str:
    return " ".join(answer.rpartition("####")[2].split())  # GSM8K puts its result after ####


async def _ask(
    url: str, questions: Sequence[FilePrompt], api_key: str | None, max_tokens: int
) -> tuple[list[Outcome], Result]:
    conversations = [Conversation(each.messages, each.max_tokens or max_tokens) for each in questions]
    async with connect(url, api_key=api_key) as client:
        return await send_all(client, conversations, BenchOptions(max_concurrency=CONCURRENCY)), await provenance(
            client
        )
