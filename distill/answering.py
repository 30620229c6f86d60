"""The first phase: the target answers the prompts, in our own engine."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import jinja2
import torch

from twostroke.cluster.checkpoint import Checkpoint
from twostroke.cluster.errors import UserError
from twostroke.cluster.sampling import SamplingParams
from twostroke.cluster.settings import PAGE_TOKENS, Settings
from twostroke.cluster.tokenizer import load_spec
from twostroke.distill.batches import Answer
from twostroke.distill.options import Options
from twostroke.distill.progress import progress, say
from twostroke.distill.prompts import Conversation, PromptSource
from twostroke.distill.recording import RecordingRunner
from twostroke.distill.storage import AnswerStore
from twostroke.engine.engine import Engine
from twostroke.engine.events import Failed, Output, Preempted
from twostroke.engine.loading import load_runner
from twostroke.router.chat.template import ChatTemplate

BLOCK_PROMPTS = 64
LONGEST_PROMPT = 2048
_CONCURRENCY = 64
_USUAL_PROMPT = 256
_TEMPERATURE = 0.8


class PromptEncoder:
    def __init__(self, checkpoint: Checkpoint) -> None:
        spec = load_spec(checkpoint.folder)
        self._tokenizer = spec.build()
        source = spec.chat_templates.get("default")
        self._template = ChatTemplate(source, spec.special_tokens, str(checkpoint.folder)) if source else None

    def encode(self, conversation: Conversation) -> list[int]:
        """A model with no chat template continues the bare text."""
        if self._template is None:
            return list(self._tokenizer.encode("\n\n".join(turn["content"] for turn in conversation)).ids)
        text = self._template.render({"messages": conversation, "add_generation_prompt": True})
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))


@dataclass
class _Question:
    index: int
    follows: bool  # it is the follow-up to prompt `index`
    prompt: list[int]
    params: SamplingParams
    output: list[int] = field(default_factory=list)


class Answerer:
    """Keeps the engine full across blocks, and stores each block once all its prompts are answered."""

    def __init__(self, options: Options, checkpoint: Checkpoint, source: PromptSource, store: AnswerStore) -> None:
        self._options, self._source, self._store = options, source, store
        self._encoder, self._stop_tokens = PromptEncoder(checkpoint), checkpoint.eos_token_ids
        length = min(LONGEST_PROMPT + options.max_tokens, checkpoint.context_length)
        self._longest_prompt = min(LONGEST_PROMPT, length - 2)
        machine = {"device": options.device, "kernels": options.kernels, "threads": options.threads}
        sizes = {"max_model_len": length, "max_running": _CONCURRENCY, "kv_tokens": PAGE_TOKENS}
        plain = load_runner(Settings(model=str(checkpoint.folder), draft="none", **machine, **sizes))  # type: ignore[arg-type]
        pool = length + _CONCURRENCY * min(_USUAL_PROMPT + options.max_tokens, length)
        self._runner = RecordingRunner(plain, pool // PAGE_TOKENS + 2, store.taps)
        self._engine = Engine(self._runner, cache_pages=0)
        self._open: dict[int, _Question] = {}  # by seed
        self._answers: dict[int, dict[int, Answer]] = {}  # by block, then by seed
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
                finished = [] if self._ask(index, self._source.opening(index), follows=False) else [index]
            else:
                finished = self._step()
            for index in finished:
                block = index // BLOCK_PROMPTS
                unfinished[block] -= 1
                if not unfinished[block]:
                    self._store.write(block, [answer for _, answer in sorted(self._answers.pop(block, {}).items())])
                yield self._engine.counters.generation_tokens - counted
                counted = self._engine.counters.generation_tokens

    def _ask(self, index: int, conversation: Conversation, follows: bool) -> bool:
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
        self._open[seed] = _Question(index, follows, prompt, params)
        self._engine.add(seed, prompt, params, arrival=index)
        return True

    def _step(self) -> list[int]:
        """Run the engine once. Gives the prompts that are now done, follow-up included."""
        finished = []
        for event in self._engine.step():
            assert isinstance(event.key, int)
            question = self._open[event.key]
            match event:
                case Output():
                    question.output += event.tokens
                    if event.finish:
                        self._keep(self._open.pop(event.key))
                        if not self._follow(question):
                            finished.append(question.index)
                case Preempted():
                    self._engine.add(
                        event.key, question.prompt, question.params, question.output, arrival=question.index
                    )
                case Failed():
                    raise UserError(f"prompt {question.index + 1} failed: {event.reason}")
        return finished

    def _keep(self, question: _Question) -> None:
        params, width = question.params, self._runner.model.hidden_size
        states = self._runner.take(params.seed)
        tokens = torch.tensor(question.prompt + question.output)
        answer = Answer(tokens, len(question.prompt), states[:, :width], states[:, width:], params.temperature == 0)
        self._answers.setdefault(question.index // BLOCK_PROMPTS, {})[params.seed] = answer

    def _follow(self, question: _Question) -> bool:
        if question.follows:
            return False
        conversation = self._source.follow_up(question.index, self._encoder.decode(question.output))
        return conversation is not None and self._ask(question.index, conversation, follows=True)
