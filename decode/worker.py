"""The decode worker: it reserves pages, receives a prefill worker's KV or computes the prompt itself, and decodes."""

from torch import Tensor

from twostroke.cluster import messages as m
from twostroke.cluster.kv_transfer.connector import Broken, Received, TransferEvent
from twostroke.cluster.settings import Settings
from twostroke.decode.engine import make_decode_engine
from twostroke.engine.request import Phase, Request
from twostroke.engine.worker import Worker, run_worker


class DecodeWorker(Worker):
    def handle(self, message: m.Message) -> None:
        match message:
            case m.Admit(job, local):
                self.add(job, remote=not local)
            case m.PrefillHere():
                if request := self._reservation((message.request, message.attempt)):
                    self.engine.prefill_here(request)
            case _:
                super().handle(message)

    def on_transfer(self, event: TransferEvent) -> None:
        match event:
            case Received(chunk, payload) if request := self._reservation((chunk.request, chunk.attempt)):
                if not self._receive(request, chunk, payload):
                    self.drop(request)
                elif chunk.first_token is not None:
                    self.engine.start_decode(request, chunk.first_token)
                    self.outbox.to_router(m.Decoding(*request.key))
            case Broken(key) if request := self._reservation(key):
                self.drop(request)

    def _reservation(self, key: m.Key) -> Request | None:
        request = self.find(key)
        return request if request is not None and request.phase is Phase.RESERVED else None

    def _receive(self, request: Request, chunk: m.KVChunk, payload: Tensor) -> bool:
        """False, with nothing written, unless this is the chunk that the reservation expects next."""
        cache, executor, kv = self.engine.cache, self.engine.executor, request.kv
        if chunk.first_token is None:
            ends_well = chunk.start < chunk.end <= kv.length and chunk.end % cache.layout.alignment == 0
        else:
            ends_well = chunk.end == kv.length and 0 <= chunk.first_token < executor.vocab_size
        if chunk.start != kv.computed or not ends_well or not cache.receive(kv, chunk.start, chunk.end, chunk.segments):
            return False
        slot = None if chunk.first_token is None else request.slot
        executor.unpack(list(cache.pages_of(kv, chunk.segments)), slot, payload)
        cache.publish(kv, request.tokens, chunk.end)
        return True


def run(settings: Settings) -> None:
    run_worker(settings, "decode", make_decode_engine, DecodeWorker)
