"""The requests that an engine knows, from their arrival until it forgets them, and the events not yet handed over."""

from collections.abc import Hashable
from concurrent.futures import Future

from twostroke.engine.events import Event, Failed, Output
from twostroke.engine.request import Request
from twostroke.engine.runner.runner import Runner
from twostroke.engine.sampling.grammar import Grammar, GrammarCompiler, GrammarError
from twostroke.engine.sampling.logits_processor import LogitsProcessor, needs_shaper
from twostroke.engine.scheduler import Scheduler


class Roster:
    def __init__(self, runner: Runner, scheduler: Scheduler, grammars: GrammarCompiler | None) -> None:
        self.requests: dict[Hashable, Request] = {}
        self.compiling: dict[Request, Future[Grammar]] = {}  # these join the scheduler's queue afterwards
        self.constrained = 0  # requests with a grammar
        self.events: list[Event] = []
        self.stuck = False  # the last step found nothing to run, and nothing has happened since
        self._runner = runner
        self._scheduler = scheduler
        self._grammars = grammars

    def enter(self, request: Request) -> None:
        self.cancel(request.key)
        params = request.params
        if reason := request.fault(self._runner.model.vocab_size, self._scheduler.max_length):
            self.events.append(Failed(request.key, reason))
            return
        if finish := request.finished_before():
            self.events.append(Output(request.key, request.output_length, [], finish))
            return
        self.requests[request.key] = request
        self.constrained += params.grammar is not None
        self.stuck = False
        if needs_shaper(params):
            request.shaper = LogitsProcessor(params, request.prompt_length, self._runner.kernels.device)
        if params.grammar is None:
            self._scheduler.enqueue(request)
        elif self._grammars:
            self.compiling[request] = self._grammars.compile(params.grammar, request.tokens[request.prompt_length :])
        else:
            self.fail(request, "this engine has no tokenizer, which a grammar needs")

    def collect_grammars(self) -> None:
        for request in [request for request, future in self.compiling.items() if future.done()]:
            assert request.shaper is not None
            try:
                request.shaper.grammar = self.compiling.pop(request).result()
            except GrammarError as error:
                self.fail(request, str(error))
            else:
                self._scheduler.enqueue(request)

    def advance_grammar(self, request: Request, tokens: list[int]) -> bool:
        """False if that failed the request."""
        if request.shaper and request.shaper.grammar:
            try:
                request.shaper.grammar.advance(tokens)
            except GrammarError as error:
                self.fail(request, str(error))
                return False
        return True

    def cancel(self, key: Hashable) -> None:
        if request := self.requests.get(key):
            self.forget(request)
        if self.events:
            self.events = [event for event in self.events if event.key != key]

    def fail(self, request: Request, reason: str) -> None:
        self.forget(request)
        self.events.append(Failed(request.key, reason))

    def forget(self, request: Request) -> None:
        del self.requests[request.key]
        self.constrained -= request.params.grammar is not None
        if future := self.compiling.pop(request, None):
            future.cancel()
        self._scheduler.remove(request)
        self.stuck = False

    def take_events(self) -> list[Event]:
        events, self.events = self.events, []
        return events
