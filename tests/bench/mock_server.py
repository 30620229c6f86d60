"""An OpenAI-shaped server whose answers follow a script, on loopback."""

import asyncio
import contextlib
import json
import threading

from aiohttp import web

DONE = b"data: [DONE]\n\n"


def event(payload):
    return f"data: {json.dumps(payload, ensure_ascii=False)}\n\n".encode()


def chunk(finish=None, **delta):
    return event({"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})


def ending(tokens, reason="length"):
    usage = {"prompt_tokens": 7, "completion_tokens": tokens}
    return chunk(reason) + event({"choices": [], "usage": usage}) + DONE


class MockServer:
    """`script(server, body, send)` writes each answer. `send(None)` cuts the connection."""

    def __init__(self, script, headers):
        self.script, self.headers = script, headers
        self.url = None
        self.bodies, self.paths = [], []
        self.open = self.most_open = 0
        self.metrics = ""

    async def answer(self, request):
        body = await request.json()
        self.bodies.append(body)
        self.paths.append(request.path)
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", **self.headers})

        async def send(data):
            if not response.prepared:
                await response.prepare(request)
            if data is None:
                request.transport.abort()
            else:
                await response.write(data)

        try:
            await self.script(self, body, send)
        finally:
            self.open -= 1
        return response

    async def models(self, _):
        return web.json_response({"data": [{"id": "mock"}]})

    async def show_metrics(self, _):
        return web.Response(text=self.metrics)


@contextlib.contextmanager
def mock_server(script, headers=None, routes=()):
    server = MockServer(script, headers or {})
    app = web.Application()
    app.add_routes([web.post(path, server.answer) for path in ("/v1/chat/completions", "/v1/completions")])
    app.add_routes([web.get("/v1/models", server.models), web.get("/metrics", server.show_metrics), *routes])
    runner = web.AppRunner(app, shutdown_timeout=0.1, handler_cancellation=True)
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        asyncio.run_coroutine_threadsafe(runner.setup(), loop).result()
        asyncio.run_coroutine_threadsafe(web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start(), loop).result()
        server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        yield server
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
