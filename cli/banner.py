"""What `twostroke serve` prints once it serves."""

import contextlib
import json
import os
import shlex
from typing import Any
from urllib.parse import urlsplit

import psutil
from rich.filesize import decimal

from twostroke.cluster.memory import host_memory
from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.cluster.settings import Settings
from twostroke.deploy.advertise import is_loopback
from twostroke.deploy.cluster import Cluster, ask
from twostroke.deploy.config import ENVIRONMENT

Json = dict[str, Any]


def banner(cluster: Cluster) -> str:
    settings = cluster.settings
    join = f"--router {shlex.quote(str(settings.router))}"
    if settings.secret_file:
        join += f" --secret-file {shlex.quote(settings.secret_file)}"
    for flag, commit in (("--revision", settings.revision), ("--draft-revision", settings.draft_revision)):
        join += f" {flag} {commit}" if commit else ""
    lines = ["", f"Launcher pid {os.getpid()}. More workers join with {join}"]
    if settings.synthetic:
        lines.append(f"SYNTHETIC ACCEPTANCE: {cluster.acceptance}. For benchmarks only: the text is not the model's.")
    if settings.load_format == "dummy":
        lines.append("RANDOM WEIGHTS (--load-format dummy). For benchmarks only: the text means nothing.")
    if not settings.api_key and not is_loopback(settings.host):
        lines.append(f"Anyone who reaches this host can use the API. Set {ENVIRONMENT['api_key']} to require a key.")
    lines.append(f"Serving {', '.join(settings.model_names)} at {cluster.url}")
    facts = describe(settings, json.loads(ask(f"{cluster.url}/cluster", settings.api_key) or "{}"))
    facts["Memory"] = _memory(cluster)
    lines += [f"  {name:<11}{fact}" for name, fact in facts.items()]
    return "\n".join([*lines, "", curl_line(settings, cluster.url), ""])


def describe(settings: Settings, overview: Json) -> dict[str, str]:
    """From the body of /cluster, since only the workers know what `auto` came to."""
    decoders = [worker for worker in overview.get("workers", ()) if worker["role"] == "decode"]
    if not decoders:  # the last one has died just now
        return {}
    facts = {"Revision": overview["revision"]} if overview["revision"] else {}
    if len(routers := overview.get("routers", ())) > 1:
        facts["Routers"] = f"{len(routers)}, at {', '.join(dict.fromkeys(router['url'] for router in routers))}"
    facts["Precision"] = f"{overview['precision']} weights" + f", {settings.kv_dtype} KV" * (
        settings.kv_dtype != "auto"
    )
    facts["Draft"] = _draft(settings, overview["draft"])
    facts["Context"] = f"{max(worker['max_length'] for worker in decoders):,} tokens"
    smallest = min(decoders, key=lambda worker: worker["kv_pages_total"])
    each = "the decode worker" if len(decoders) == 1 else f"each of {len(decoders)} decode workers"
    pool = decimal(smallest["kv_pool_bytes"] * settings.layout("decode").tp)
    facts["KV cache"] = f"{smallest['kv_pages_total'] * PAGE_TOKENS:,} tokens in {each}, which take {pool} when full"
    return facts


def _draft(settings: Settings, draft: Json | None) -> str:
    if draft is None:
        return "none"
    length = f"length {settings.draft_length}" if settings.draft_schedule else "lengths by the planner"
    if not draft["checkpoint"]:
        return f"{draft['kind']}, {length}"
    return f"{draft['kind']} in {draft['running_precision']}, {length}, from {draft['checkpoint']}"


def _memory(cluster: Cluster) -> str:
    """Pages that several processes map, as the weights are, count once."""
    launcher, used = psutil.Process(), 0
    for process in (launcher, *launcher.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            info = process.memory_full_info()
            used += getattr(info, "pss", info.uss)
    scope = "" if cluster.workers_are_local else ", without the workers"
    return f"{decimal(used)} of this host's {decimal(host_memory(swap=False))}{scope}"


def curl_line(settings: Settings, url: str) -> str:
    body = {"model": settings.model_name, "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}
    words = ["curl", f"{url}/v1/chat/completions", "-H", "Content-Type: application/json", "-d", json.dumps(body)]
    if settings.ssl_certfile and is_loopback(urlsplit(url).hostname or ""):
        words.append("--insecure")  # a certificate seldom names loopback
    key = f' -H "Authorization: Bearer ${ENVIRONMENT["api_key"]}"' if settings.api_key else ""
    return shlex.join(words) + key
