"""The first phase: the target answers the prompts, in our own engine."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import jinja2
import torch

from twostroke.checkpoint.config import Checkpoint
from twostroke.cluster.errors import UserError
from twostroke.cluster.messages import Dropped, Failed, Job, Output
from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.cluster.sampling import SamplingParams
from twostroke.cluster.settings import Settings
from twostroke.distill.batches import TargetAnswer
from twostroke.distill.options import TrainOptions
from twostroke.distill.progress import progress, say
from twostroke.distill.prompts import Conversation, PromptSource, message, whole_sentences
from twostroke.distill.recording import RecordingRunner
from twostroke.distill.storage import AnswerStore
from twostroke.engine.engine import Engine
from twostroke.engine.loader.runner_loader import load_runner
from twostroke.text.prompt_encoder import PromptEncoder
from twostroke.text.tokenizer import eos_token_ids

BLOCK_PROMPTS = 64
LONGEST_PROMPT = 2048
_CONCURRENCY = 64
_USUAL_PROMPT = 256
_TEMPERATURE = 0.8
_INVENTED_TOKENS, _INVENTED_MIN_P = 28, 0.01
_INVENTING_SEEDS = 1 << 31


@dataclass
class _Question:
    index: int
    prompt: list[int]
    params: SamplingParams
    asked: Conversation
    follows: bool = False  # it is the follow-up to prompt `index`
    stem: str | None = None  # it is the model finishing prompt `index`, which starts so
    output: list[int] = field(default_factory=list)


class Answerer:
    """Keeps the engine full across blocks, and stores each block once all its prompts are answered."""

    def __init__(self, options: TrainOptions, checkpoint: Checkpoint, source: PromptSource, store: AnswerStore) -> None:
        self._options, self._source, self._store = options, source, store
        self._encoder, self._stop_tokens = PromptEncoder(checkpoint), eos_token_ids(checkpoint)
        length = min(LONGEST_PROMPT + options.max_tokens, checkpoint.context_length)
        self._longest_prompt = min(LONGEST_PROMPT, length - 2)
        machine = {name: getattr(options, name) for name in ("device", "kernels", "threads", "quantize")}
        sizes = {"max_model_len": length, "max_running": _CONCURRENCY, "kv_tokens": PAGE_TOKENS}
        plain = load_runner(Settings(model=str(checkpoint.folder), draft="none", **machine, **sizes))  # type: ignore[arg-type]
        pool = length + _CONCURRENCY * min(_USUAL_PROMPT + options.max_tokens, length)
        self._runner = RecordingRunner(plain, pool // PAGE_TOKENS + 2, store.aux_layers)
        self._engine = Engine(self._runner, cache_pages=0)
        self._open: dict[int, _Question] = {}  # by seed
        self._answers: dict[int, dict[int, TargetAnswer]] = {}  # by block, then by seed
        self._skipped: list[str] = []

    def run(self, blocks: Sequence[int]) -> None:
        start, tokens = time.monotonic(), 0
        with progress("Answering prompts", 0, len(blocks) * BLOCK_PROMPTS) as report:
            for done, generated in enumerate(self._answer(blocks), start=1):
                tokens += generated
                report(done, f"{tokens / (time.monotonic() - start):,.0f} tokens/s")
        if self._skipped:
            say(f"Left out {len(self._skipped)} prompts; the first is {self._skipped[0]}")

    def _answer(self, blocks: Sequence[int]) -> Iterator[int]:
        """Yield, for each prompt that is dealt with, how many tokens were generated since the one before."""
        waiting = [block * BLOCK_PROMPTS + offset for block in blocks for offset in range(BLOCK_PROMPTS)][::-1]
        unfinished = dict.fromkeys(blocks, BLOCK_PROMPTS)
        counted = 0
        while waiting or self._open:
            if waiting and len(self._open) < _CONCURRENCY:
                index = waiting.pop()
                finished = [] if self._invent(index) or self._ask(index, self._source.opening(index)) else [index]
            else:
                finished = self._step()
            for index in finished:
                block = index // BLOCK_PROMPTS
                unfinished[block] -= 1
                if not unfinished[block]:
                    self._store.write(block, [answer for _, answer in sorted(self._answers.pop(block, {}).items())])
                yield self._engine.counters.generation_tokens - counted
                counted = self._engine.counters.generation_tokens

    def _invent(self, index: int) -> bool:
        """Have the model write the user's turn, if prompt `index` is one of those."""
        stem = self._source.stem(index)
        prompt = self._encoder.encode_unfinished(stem) if stem else None
        if not prompt or len(prompt) + _INVENTED_TOKENS > self._longest_prompt:
            return False
        seed, stops = (self._options.seed << 32) + _INVENTING_SEEDS + index, self._encoder.question_ends
        params = SamplingParams(
            _INVENTED_TOKENS, 1.0, min_p=_INVENTED_MIN_P, seed=seed, stop_token_ids=(*self._stop_tokens, *stops)
        )
        self._start(_Question(index, prompt, params, [], stem=stem))
        return True

    def _ask(self, index: int, conversation: Conversation, follows: bool = False) -> bool:
        """False if the prompt can't be used."""
        try:
            prompt = self._encoder.encode(conversation)
        except jinja2.TemplateError as error:
            self._skipped.append(f"number {index + 1}, which the chat template refuses: {error}")
            return False
        if not 0 < len(prompt) <= self._longest_prompt:
            self._skipped.append(f"number {index + 1}, with {len(prompt):,} tokens (limit {self._longest_prompt:,})")
            return False
        seed = (self._options.seed << 32) + 2 * index + follows
        temperature = _TEMPERATURE if self._source.is_sampled(index) else 0.0
        params = SamplingParams(self._options.max_tokens, temperature, seed=seed, stop_token_ids=self._stop_tokens)
        self._start(_Question(index, prompt, params, conversation, follows))
        return True

    def _start(self, question: _Question) -> None:
        self._open[question.params.seed] = question
        name, output = str(question.params.seed), list(question.output)
        self._engine.add(Job(name, question.prompt, question.params, output, arrival=question.index))

    def _step(self) -> list[int]:
        """Run the engine once. Gives the prompts that are now done, follow-up included."""
        finished = []
        for job, event in self._engine.step():
            question = self._open[job.params.seed]
            match event:
                case Output():
                    question.output += event.tokens
                    if event.finish and not self._go_on(self._open.pop(job.params.seed)):
                        finished.append(question.index)
                case Dropped():
                    self._start(question)
                case Failed():
                    raise UserError(f"prompt {question.index + 1} failed: {event.reason}")
        return finished

    def _go_on(self, question: _Question) -> bool:
        """Deal with a finished request. False if its prompt needs no further one."""
        index, states = question.index, self._runner.take(question.params.seed)
        if question.stem is not None:
            text = whole_sentences(question.stem + self._encoder.decode(question.output))
            return self._ask(index, [message("user", text)])
        self._keep(question, states)
        if question.follows:
            return False
        conversation = self._source.follow_up(index, self._encoder.decode(question.output), question.asked)
        return conversation is not None and self._ask(index, conversation, follows=True)

    def _keep(self, question: _Question, states: torch.Tensor) -> None:
        params, width = question.params, self._runner.model.hidden_size
        tokens = torch.tensor(question.prompt + question.output)
        answer = TargetAnswer(
            tokens, len(question.prompt), states[:, :width], states[:, width:], params.temperature == 0
        )
        self._answers.setdefault(question.index // BLOCK_PROMPTS, {})[params.seed] = answer
