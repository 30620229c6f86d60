"""The prefill worker: it computes prompts, emits each one's first token, and hands its pages to a decode worker."""

from twostroke.cluster import messages as m
from twostroke.cluster.kv_transfer.connector import Broken, Delivered, LinkEvent, Parcel
from twostroke.cluster.settings import Settings
from twostroke.engine import events
from twostroke.engine.build import build_engine
from twostroke.engine.serving import Attempt, EngineWork
from twostroke.engine.worker_main import run_worker


class PrefillWork(EngineWork):
    """An attempt stays here until its last parcel is delivered, though the engine has forgotten it by then."""

    def handle(self, message: m.Message) -> None:
        if not isinstance(message, m.Prefill):
            super().handle(message)
        elif attempt := self.begin(job := message.job):
            attempt.peer = message.decode
            held = message.held_tokens
            self.engine.add(attempt.key, job.prompt, job.params, job.output, arrival=job.arrival, handoff_from=held)

    def on_event(self, attempt: Attempt, event: events.Event) -> None:
        if isinstance(event, events.Handoff):
            parcel = Parcel(attempt.key, event.first_page, event.page_count, event.payload, event.first_token)
            self.links.send(attempt.peer, parcel)
        else:
            super().on_event(attempt, event)

    def on_link_event(self, event: LinkEvent) -> None:
        match event:
            case Delivered():
                self.link_counters["kv_transfer_bytes"] += event.size
                self.link_counters["kv_transfers"] += event.last
                if event.last and self.find(event.key):
                    self.forget(event.key[0])
            case Broken() if attempt := self.find(event.key):
                self.give_up(attempt, m.Dropped(*attempt.key, "link"))


def run(settings: Settings) -> None:
    run_worker(settings, "prefill", build_engine, PrefillWork)
