"""The real HTTP side on a real socket, with a script in place of the workers: no small model says what a test needs."""

import asyncio
import contextlib
import socket
import tempfile
import threading
from collections import Counter

import anthropic
import openai
import uvicorn

from tests.support.clusters import wait_for
from twostroke.cluster.messages import Fingerprint, Output
from twostroke.cluster.sampling import TokenLogprobs
from twostroke.cluster.settings import Settings
from twostroke.router.api.connection import HttpConnection
from twostroke.router.api.openai.responses.stored import StoredResponses
from twostroke.router.api.served_model import ServedModel
from twostroke.router.app import create_app
from twostroke.router.core.dispatcher import Stream
from twostroke.router.core.sequence import DispatchError
from twostroke.text.detokenizer import Detokenizer

KEEP_ALIVE = object()


class ScriptedCluster:
    """Answers every request with `script`: each item is one step's text, a keep-alive, an error, or a
    `threading.Event` to wait for. EOS follows. While `turns` has scripts, each request takes the first of those.
    """

    healthy = True
    max_length = None
    fingerprint = Fingerprint({"weights": "scripted"})

    def __init__(self, model):
        self.model = model
        self.script = ["Hello"]
        self.turns = []
        self.history = []  # the first sequence of every request so far
        self.requests = []
        self.overview = {}
        self.counts = Counter()
        self.url = None
        self._tasks = set()

    def count(self, counter):
        self.counts[counter] += 1

    async def survey(self):
        pass

    def cluster(self):
        return self.overview

    def submit(self, requests):
        self.requests = list(requests)
        self.history.append(requests[0])
        script = self.turns.pop(0) if self.turns else self.script
        self.stream = stream = Stream(
            [request.id for request in requests], lambda own: own.unfinished.clear(), lambda _: None
        )
        for request in requests:
            self._tasks.add(asyncio.create_task(self._play(request, stream, list(script))))
        return stream

    async def _play(self, request, stream, script):
        options, params = request.options, request.params
        prompt = request.prompt if options.continues_prompt else ()
        detokenizer = Detokenizer(
            self.model.vocabulary, prompt, options.stop, params.stop_token_ids, skip_special=options.skip_special_tokens
        )
        position = len(request.output)  # of a response that is taken over, the script has the rest
        detokenizer.feed(request.output)
        for step in [*script, [self.model.eos_token_ids[0]]]:
            await asyncio.sleep(0.001)
            if isinstance(step, threading.Event):
                await asyncio.to_thread(step.wait, 120)
                continue
            if step is KEEP_ALIVE:
                while stream.unfinished and stream._waiter is None:
                    await asyncio.sleep(0.001)
                stream.wake()
                continue
            if isinstance(step, DispatchError):
                stream.fail(step)
                return
            tokens = step if isinstance(step, list) else self.model.encode(step, "script", False)
            tokens = tokens[: params.max_tokens - position]
            full = position + len(tokens) == params.max_tokens
            text, used, stop = detokenizer.feed(tokens, last=full)
            finish = "stop" if stop is not None else "length" if full else None
            string = stop if isinstance(stop, str) else None
            drafts = max(used - 1, 0)
            output = Output(request.id, 0, position, tokens[:used], finish, drafts, drafts, text=text, stop=string)
            output.logprobs = None if params.logprobs is None else [TokenLogprobs(0.0)] * used
            stream.put(output)
            position += used
            if finish:
                return

    @property
    def prompt(self):
        """The text of the last request's prompt."""
        return self.model.decode(self.requests[0].prompt)

    def chat(self, messages=({"role": "user", "content": "Hi"},), **fields):
        return self.openai.chat.completions.create(model="scripted", messages=list(messages), **fields)


@contextlib.contextmanager
def scripted_router(folder, **settings):
    """It has a response store of its own, unless the settings name one."""
    scratch = tempfile.TemporaryDirectory()
    usual = {"served_model_name": "scripted", "response_store": f"{scratch.name}/responses.sqlite"}
    model = ServedModel(Settings(model=str(folder), **usual | settings))
    cluster = ScriptedCluster(model)
    cluster.stored = stored = StoredResponses(model, cluster)
    app = create_app(model, cluster, stored)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", http=HttpConnection, ws="none"))

    async def serve(listener):
        cluster.loop = asyncio.get_running_loop()
        stored.start()
        await server.serve([listener])
        await stored.stop()

    with scratch, socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each body waits 40 ms behind its headers
        cluster.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=asyncio.run, args=(serve(listener),))
        thread.start()
        # Strict validation makes each client check every response against its own types.
        options = {"api_key": settings.get("api_key", "none"), "max_retries": 0, "_strict_response_validation": True}
        cluster.openai = openai.OpenAI(base_url=f"{cluster.url}/v1", **options)
        cluster.anthropic = anthropic.Anthropic(base_url=cluster.url, **options)
        try:
            wait_for(lambda: server.started)
            yield cluster
        finally:
            server.should_exit = True
            thread.join()
