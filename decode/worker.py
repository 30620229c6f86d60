"""The decode worker: it reserves pages, takes a prefill worker's KV or computes the prompt itself, and decodes."""

from twostroke.cluster import messages as m
from twostroke.cluster.kv_transfer.connector import Arrived, Broken, LinkEvent, Parcel
from twostroke.cluster.settings import Settings
from twostroke.decode.build import build_decode_engine
from twostroke.engine import events
from twostroke.engine.serving import Attempt, EngineWork
from twostroke.engine.worker_main import run_worker


class DecodeWork(EngineWork):
    def handle(self, message: m.Message) -> None:
        match message:
            case m.Admit(job, local):
                if attempt := self.begin(job):
                    queue = self.engine.add if local else self.engine.reserve
                    queue(attempt.key, job.prompt, job.params, job.output, arrival=job.arrival)
                    self.take(self.engine.admit())  # so that `Reserved` leaves before the next step
            case m.PrefillHere():
                if (attempt := self.find((message.request, message.attempt))) and attempt.reserved:
                    attempt.reserved = False
                    self.engine.prefill_here(attempt.key)
            case _:
                super().handle(message)

    def on_event(self, attempt: Attempt, event: events.Event) -> None:
        if isinstance(event, events.Reserved):
            attempt.reserved = True
            self.outbox.to_router(m.Reserved(*attempt.key, event.held_tokens))
        else:
            super().on_event(attempt, event)

    def on_link_event(self, event: LinkEvent) -> None:
        match event:
            case Arrived(parcel) if (attempt := self.find(parcel.key)) and attempt.reserved:
                self._take_parcel(attempt, parcel)
            case Broken(key) if (attempt := self.find(key)) and attempt.reserved:
                self.give_up(attempt, m.Dropped(*key, "link"))

    def _take_parcel(self, attempt: Attempt, parcel: Parcel) -> None:
        key = attempt.key
        if not self.engine.receive(key, parcel.first_page, parcel.page_count, parcel.payload, parcel.first_token):
            self.give_up(attempt, m.Dropped(*key, "link"))
        elif parcel.first_token is not None:
            attempt.reserved = False
            attempt.position += 1
            self.outbox.to_router(m.Decoding(*key))


def run(settings: Settings) -> None:
    run_worker(settings, "decode", build_decode_engine, DecodeWork)
