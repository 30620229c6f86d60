"""Runs a prefill or decode worker: it loads an engine, opens its links, and joins the cluster."""

import dataclasses
import logging
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from twostroke.checkpoint.config import Checkpoint
from twostroke.checkpoint.fingerprint import text_fingerprint
from twostroke.cluster.kv_transfer.connector import Links
from twostroke.cluster.kv_transfer.process_group import confine_nccl
from twostroke.cluster.messages import Fingerprint, Role
from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.cluster.settings import Settings
from twostroke.cluster.work import Outbox, Work
from twostroke.engine.engine import Engine
from twostroke.engine.runner.plan import Identity

if TYPE_CHECKING:
    from twostroke.cluster.member import MemberLoop
    from twostroke.engine.executor.executor import Leader


def run_worker(
    settings: Settings,
    role: Role,
    build_engine: Callable[[Settings], Engine],
    build_work: Callable[[Engine, Links, Outbox], Work],
) -> None:
    # Imported here, so that the rest of engine/ imports without pyzmq and pydantic.
    from twostroke.cluster.member import MemberLoop

    loop = MemberLoop(settings, role)
    confine_nccl(loop.network.host)
    engine = build_engine(settings)
    try:
        links = _open_links(settings, engine, loop)
        identity, pages = engine.runner.identity, engine.gauges().pages_total
        if settings.prefix_cache_tokens is not None:
            pages = min(pages, settings.prefix_cache_tokens // PAGE_TOKENS)
        join = dataclasses.replace(
            loop.introduction(_fingerprint(settings, role, identity), links.addresses),
            max_length=engine.max_length,
            cache_pages=pages,
            details=_details(identity),
        )
        loop.run(build_work(engine, links, loop), join)
    finally:
        engine.close()
    # Nothing wakes a link's thread that waits inside Gloo, and one that returns while Python shuts down aborts it.
    logging.shutdown()
    sys.stderr.flush()
    os._exit(0)


def _open_links(settings: Settings, engine: Engine, loop: "MemberLoop") -> Links:
    from twostroke.cluster.kv_transfer.link import LinkEnd

    if settings.tp > 1:
        return cast("Leader", engine.runner).open_links(settings, loop.network, loop.wake)
    return LinkEnd(settings, loop.network, engine.device, engine.payload_bytes, loop.wake)


def _fingerprint(settings: Settings, role: Role, identity: Identity) -> Fingerprint:
    required = text_fingerprint(Checkpoint.open(settings.model, weights=False)).required | {
        "weights": identity.model,
        # Only a draft with weights has KV and a hidden state to hand over.
        "draft": f"{identity.draft_kind} {identity.draft}" if identity.draft else "none or lookup",
        "precision": identity.precision,
        "page size": str(PAGE_TOKENS),
        "KV layout": identity.kv_layout,
    }
    if role == "decode":
        required["acceptance"] = settings.acceptance
    return Fingerprint(required, {"arithmetic": identity.arithmetic})


def _details(identity: Identity) -> dict[str, str]:
    details = {"precision": identity.precision}
    if identity.draft_kind != "none":
        details |= {
            "draft_kind": identity.draft_kind,
            "draft_checkpoint": identity.draft_source,
            "draft_stored_precision": identity.draft_stored_precision,
            "draft_running_precision": identity.draft_precision,
        }
    return {name: value for name, value in details.items() if value}
