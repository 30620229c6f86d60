"""Every setting of a deployment. The command line and the config file are both derived from this one class."""

import contextlib
import dataclasses
import math
import os
import re
from dataclasses import dataclass, field
from typing import Any, Literal, get_args, get_origin
from urllib.parse import urlsplit

from twostroke.cluster import values
from twostroke.cluster.draft_schedule import DraftSchedule, parse_draft_length
from twostroke.cluster.errors import UserError
from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.cluster.parallel import MOST_RANKS, ParallelLayout
from twostroke.cluster.values import flag_name

MODEL, HTTP, WORKERS, ENGINE, TIERS, DRAFTS, NETWORK, OPERATION = (
    "Model", "HTTP API", "Workers", "Engine", "KV tiers", "Drafts", "Cluster network", "Operation",
)  # fmt: skip
MOST_BYTES = 2**60

_KEYWORDS = {
    "draft": ("auto", "none", "lookup", "mtp"),
    "draft_length": ("auto",),
    "acceptance": ("real", "golden"),
    "ray": ("auto",),
}
_SWITCH_WORDS = {"true": "on", "yes": "on", "1": "on", "false": "off", "no": "off", "0": "off"}
_PATHS = (
    "model", "draft", "chat_template", "golden_table", "secret_file", "address_file", "log_dir", "ssl_certfile",
    "ssl_keyfile",
)  # fmt: skip
_LAYOUT = tuple(each.name for each in dataclasses.fields(ParallelLayout))
_STORE_SCHEMES = ("redis", "rediss")
_THOUSANDS = re.compile(r"[-+]?[0-9]{1,3}(?:[, _][0-9]{3})+(?:\.0)?")
_UNLIKE_A_PATH = re.compile(r"(?i)none|null|off|on|false|true|no|yes|[^/]*:[0-9]+(/[0-9]+)?")
_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def flag(default: Any, group: str, text: str, *, low: float = 0, high: float = 2**31 - 1, secret: bool = False) -> Any:
    """A setting with its help text. `low` and `high` bound a number; a secret stays out of repr()."""
    return field(default=default, repr=not secret, metadata={"group": group, "help": text, "low": low, "high": high})


@dataclass(frozen=True)
class Settings:
    """Takes each value as a flag or a file may spell it, with None for the default, and holds it typed."""

    model: str = flag("", MODEL, "A Hugging Face name or a folder.")
    load_format: Literal["auto", "dummy"] = flag("auto", MODEL, "dummy fills the weights at random, for benchmarks.")
    quantize: Literal["int8", "int4", "fp8"] | None = flag(None, MODEL, "Quantize the model's weights as they load.")
    max_model_len: int | None = flag(
        None, MODEL, "Most tokens in a prompt plus its answer. Default: the model's.", low=2
    )

    host: str = flag("127.0.0.1", HTTP, "Address that the HTTP API listens on.")
    port: int = flag(8000, HTTP, "Its port; 0 takes a free one.", high=65535)
    api_key: str | None = flag(None, HTTP, "Key that clients must send. Prefer $TWOSTROKE_API_KEY.", secret=True)
    served_model_name: str | tuple[str, ...] | None = flag(
        None, HTTP, "The model's name in the API, or several, of which answers have the first. Default: MODEL."
    )
    chat_template: str | None = flag(None, HTTP, "A Jinja file to use in place of the model's chat template.")
    tool_call_parser: str = flag("auto", HTTP, "Format of the model's tool calls; auto reads it off the template.")
    reasoning_parser: str = flag("auto", HTTP, "Format of the model's reasoning; auto reads it off the template.")
    stream_interval: int = flag(1, HTTP, "Fewest tokens in a streamed event.", low=1)
    cors_origins: tuple[str, ...] = flag((), HTTP, "Origins whose pages may call the API, separated by commas, or *.")
    max_body_bytes: int = flag(16 * 2**20, HTTP, "Largest request body.", low=1024)
    max_queue: int = flag(1024, HTTP, "Most requests that wait for a worker; further ones get 429.")

    prefill: int = flag(1, WORKERS, "Prefill workers; with 0, decode workers compute prompts.", high=4096)
    decode: int = flag(1, WORKERS, "Decode workers.", low=1, high=4096)
    tp: int = flag(1, WORKERS, "Tensor-parallel ranks in each worker.", low=1, high=MOST_RANKS)
    device: Literal["auto", "cpu", "cuda"] = flag("auto", WORKERS, "auto takes GPUs where there are any.")
    threads: int | None = flag(None, WORKERS, "CPU threads of a worker. Default: all it may use.", low=1, high=4096)
    local_prefill_tokens: int = flag(
        512, WORKERS, "A decode worker that holds a prompt's history computes a rest up to this long itself."
    )

    kernels: Literal["auto", "reference", "cpu", "gpu"] = flag("auto", ENGINE, "auto takes the device's tuned set.")
    reproducible: bool = flag(False, ENGINE, "On a GPU, make the text independent of the batch, as it is on a CPU.")
    activations: Literal["auto", "float32", "bfloat16"] = flag(
        "auto", ENGINE, "Input precision of GEMMs; on a GPU, of weights and KV too."
    )
    kv_dtype: Literal["auto", "float32", "bfloat16", "float16", "int8", "fp8"] = flag(
        "auto", ENGINE, "KV cache precision."
    )
    kv_tokens: int | None = flag(None, ENGINE, "Tokens in a worker's KV pool. Default: by memory.", low=PAGE_TOKENS)
    prefix_cache_tokens: int | None = flag(None, ENGINE, "Most tokens kept only for reuse; 0 turns the cache off.")
    gpu_memory_fraction: float = flag(0.9, ENGINE, "Share of a GPU's memory that a worker may fill.", low=0.01, high=1)
    max_running: int = flag(256, ENGINE, "Most requests that one worker runs at once.", low=1)
    step_tokens: int | None = flag(None, ENGINE, "Most token rows in one step. Default: by device.", low=1)
    overlap: Literal["auto", "on", "off"] = flag("auto", ENGINE, "Plan the next step while the current one runs.")

    draft: str = flag("auto", DRAFTS, "auto, none, lookup, mtp, dspark, or a draft's folder or Hugging Face name.")
    draft_length: str = flag("auto", DRAFTS, "auto, a length, or lengths by concurrency such as 1-16:6,17-:3.")
    draft_quantize: Literal["int8", "int4", "fp8"] | None = flag(
        None, DRAFTS, "Quantize the draft. Default: as stored; a smaller model is int8 beside --quantize."
    )
    acceptance: str = flag("real", DRAFTS, "real; or, for benchmarks only, golden or an acceptance length to imitate.")
    golden_table: str | None = flag(None, DRAFTS, "A golden table to use in place of the shipped one.")
    golden_model: str | None = flag(None, DRAFTS, "Borrow this model's row of the golden table.")
    golden_draft: str | None = flag(None, DRAFTS, "Which draft's row, where the table has several for the model.")
    thinking: Literal["on", "off"] | None = flag(None, DRAFTS, "Thinking mode of the golden row.")

    router: str | None = flag(
        None, NETWORK, "Where to join: tcp://HOST:PORT or ipc://PATH, or several with commas. Port 0 binds a free one."
    )
    advertise: str | None = flag(None, NETWORK, "This host's address, interface or subnet, as other hosts reach it.")
    port_range: str | None = flag(None, NETWORK, "Ports that the roles' ZMQ sockets may bind, such as 29000-29099.")
    secret_file: str | None = flag(None, NETWORK, "A file with the cluster secret. Or set $TWOSTROKE_SECRET.")
    secret: str | None = flag(None, NETWORK, "The cluster secret itself, which is never a flag.", secret=True)
    address_file: str | None = flag(None, NETWORK, "A file where the router writes the addresses it has bound.")
    worker_id: str | None = flag(None, NETWORK, "This worker's name in logs and /cluster.")
    ray: str | None = flag(None, NETWORK, "Place the workers on the Ray cluster at this address, or auto.")
    slurm: bool = flag(False, NETWORK, "Spread over the current Slurm job; --prefill and --decode then count nodes.")

    heartbeat_timeout: float = flag(5.0, OPERATION, "Seconds of silence after which a worker counts as dead.", low=0.1)
    transfer_timeout: float = flag(30.0, OPERATION, "Seconds that one KV transfer may take.", low=0.1)
    worker_wait: float = flag(60.0, OPERATION, "Seconds that a request waits for a missing role before a 503.")
    drain_timeout: float = flag(30.0, OPERATION, "Seconds that open requests get to finish after SIGTERM.")
    start_timeout: float = flag(1800.0, OPERATION, "Seconds that a worker gets to load and join.", low=1)
    placement_timeout: float = flag(60.0, OPERATION, "Seconds that Ray gets to find room for the workers.")
    log_level: Literal["debug", "info", "warning", "error"] = flag("info", OPERATION, "Least severe level logged.")
    log_dir: str | None = flag(None, OPERATION, "A folder for one log file per process. Default: standard error.")
    log_text: bool = flag(False, OPERATION, "Log the text of requests too.")

    # Callers may give fields by position, so new ones come last.
    weight_cache_gb: float = flag(64, MODEL, "Disk for packed weights, which CPU workers share; 0 keeps none.")
    kv_host_bytes: int = flag(0, TIERS, "Host memory in which a GPU worker keeps KV for reuse.", high=MOST_BYTES)
    kv_store: str | None = flag(None, TIERS, "A folder, or redis://HOST:PORT, that keeps KV for reuse.", secret=True)
    kv_store_bytes: int = flag(32 * 2**30, TIERS, "Most that the store's folder holds.", low=2**16, high=MOST_BYTES)
    revision: str | None = flag(None, MODEL, "The model's branch, tag or commit on the Hugging Face hub.")
    draft_revision: str | None = flag(None, DRAFTS, "The draft's branch, tag or commit on the Hugging Face hub.")
    ssl_certfile: str | None = flag(None, HTTP, "A PEM certificate chain, to serve HTTPS.")
    ssl_keyfile: str | None = flag(None, HTTP, "Its private key, unless the same file has it.")
    response_store_bytes: int = flag(2**28, HTTP, "Room for stored responses; 0 stores none.", high=MOST_BYTES)
    response_store_seconds: float = flag(86400.0, HTTP, "How long a stored response is kept.", low=1)
    prefill_tp: int | None = flag(None, WORKERS, "Ranks in each prefill worker. Default: --tp.", low=1, high=MOST_RANKS)
    decode_tp: int | None = flag(None, WORKERS, "Ranks in each decode worker. Default: --tp.", low=1, high=MOST_RANKS)
    dp_attention: bool = flag(False, WORKERS, "Each rank attends for its own requests, and holds only their KV.")
    prefill_dp_attention: bool | None = flag(None, WORKERS, "--dp-attention for prefill workers alone.")
    decode_dp_attention: bool | None = flag(None, WORKERS, "--dp-attention for decode workers alone.")
    expert_parallel: bool = flag(False, WORKERS, "Each rank holds whole experts, and not a slice of each.")
    prefill_expert_parallel: bool | None = flag(None, WORKERS, "--expert-parallel for prefill workers alone.")
    decode_expert_parallel: bool | None = flag(None, WORKERS, "--expert-parallel for decode workers alone.")
    routers: int = flag(1, WORKERS, "Routers. Those of one host share its --port.", low=1, high=128)
    detokenizers: int | None = flag(None, WORKERS, "Detokenizers. Default: one for each router.", low=1, high=4096)
    response_store: str | None = flag(
        None,
        HTTP,
        "A SQLite file or redis://HOST:PORT for stored responses. Default: a Redis --kv-store, or else a file.",
        secret=True,
    )
    ranks_per_host: int | None = flag(
        None, WORKERS, "Under Ray or Slurm, a worker with more ranks spans hosts. Default: a host's GPUs.", low=1
    )
    workers_per_node: int | None = flag(None, WORKERS, "Under Slurm, most workers on a node. Default: by GPUs.", low=1)
    rank_hosts: tuple[str, ...] = flag((), NETWORK, "HOST:PORT of `twostroke ranks` on each other host of this worker.")

    def __post_init__(self) -> None:
        for setting in dataclasses.fields(self):
            if (value := getattr(self, setting.name)) is not setting.default:
                object.__setattr__(self, setting.name, parse_setting(setting, value, flag_name(setting.name)))
        self._check_drafts()
        _ = self.ports
        if self.ray and self.slurm:
            raise UserError("--ray and --slurm exclude each other")
        if self.prefix_cache_tokens == 0 and (self.kv_store or self.kv_host_bytes):
            raise UserError("--prefix-cache-tokens 0 turns the cache off, so it takes no --kv-store or --kv-host-bytes")
        if 0 < self.kv_host_bytes < 2**16:
            raise UserError("--kv-host-bytes is too small to hold a page; give it a unit, as in 64GiB")
        if self.kv_store and "://" in self.kv_store and self.kv_store_bytes != Settings.kv_store_bytes:
            raise UserError("--kv-store-bytes bounds a folder; bound a Redis server with its own maxmemory")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise UserError("--ssl-keyfile needs --ssl-certfile")
        if self.kernels == "reference" and not {self.activations, self.kv_dtype} <= {"auto", "float32", "fp8"}:
            raise UserError("--kernels reference runs in float32, so it takes no other --activations or --kv-dtype")
        if self.device == "cuda" and self.kernels == "cpu":
            raise UserError("--kernels cpu cannot run on --device cuda")

    def _check_drafts(self) -> None:
        if self.draft_revision and self.draft in (*_KEYWORDS["draft"], "dspark"):
            raise UserError(f"--draft-revision needs a Hugging Face name as --draft, which is {self.draft}")
        if self.draft_schedule is None and self.synthetic:
            raise UserError(f"--acceptance {self.acceptance} needs a fixed --draft-length, such as 3 or 1-16:6,17-:3")
        if not self.synthetic:
            return
        if self.draft == "none":
            raise UserError(f"--acceptance {self.acceptance} needs a draft, but --draft is none")
        if self.acceptance != "golden":
            try:
                finite = math.isfinite(float(self.acceptance))
            except ValueError:
                finite = False
            if not finite:
                raise UserError(f"--acceptance must be real, golden or a number, not {self.acceptance[:80]!r}")

    def layout(self, role: str | None = None) -> ParallelLayout:
        """That of a prefill or decode worker. Without a role, that of the flags which both share."""
        own: dict[str, Any] = {name: getattr(self, f"{role}_{name}", None) for name in _LAYOUT}
        tp, by_request, by_expert = (getattr(self, name) if own[name] is None else own[name] for name in _LAYOUT)
        return ParallelLayout(tp, by_request and tp > 1, by_expert and tp > 1)

    def for_role(self, role: str) -> "Settings":
        """As one worker reads them: its role's layout is in the shared flags, and no role has flags of its own."""
        cleared: dict[str, Any] = {f"{each}_{name}": None for each in ("prefill", "decode") for name in _LAYOUT}
        return dataclasses.replace(self, **cleared | dataclasses.asdict(self.layout(role)))

    @property
    def local_ranks(self) -> int:
        """How many of a worker's ranks each of its hosts has."""
        return self.tp // (1 + len(self.rank_hosts))

    @property
    def draft_schedule(self) -> DraftSchedule | None:
        """None when the planner picks the lengths."""
        return parse_draft_length(self.draft_length)

    @property
    def synthetic(self) -> bool:
        return self.acceptance != "real"

    @property
    def model_name(self) -> str:
        return self.model_names[0]

    @property
    def model_names(self) -> tuple[str, ...]:
        """Every name that the API accepts. It answers with the first."""
        names = self.served_model_name or self.model
        return (names,) if isinstance(names, str) else names

    @property
    def detokenizer_count(self) -> int:
        return self.detokenizers or self.routers

    @property
    def router_addresses(self) -> tuple[str, ...]:
        """Those of --router. A comma in a socket's path is part of it, unless an address with a scheme follows."""
        text = self.router or ""
        parts = re.split(r",\s*(?=\w+://)", text) if "ipc://" in text else text.replace(",", " ").split()
        return tuple(dict.fromkeys(part.strip() for part in parts))

    @property
    def response_server(self) -> str | None:
        """The URL of the Redis server that keeps stored responses; None if a file does."""
        place = self.response_store or self.kv_store or ""
        return place if "://" in place else None

    @property
    def ports(self) -> range | None:
        """The ports of --port-range; None when any will do."""
        if self.port_range is None:
            return None
        first, _, last = (part.strip() for part in self.port_range.partition("-"))
        numeric = all(part.isdecimal() and len(part) <= 5 for part in (first, last))
        if not numeric or not 1 <= int(first) <= int(last) <= 65535:
            raise UserError(f"--port-range must look like 29000-29099, not {self.port_range[:80]!r}")
        return range(int(first), int(last) + 1)


def choices_of(annotation: Any) -> tuple[str, ...]:
    """The words that a `Literal` setting allows; empty for any other."""
    for option in (annotation, *get_args(annotation)):
        if get_origin(option) is Literal:
            return get_args(option)
    return ()


def parse_setting(setting: dataclasses.Field[Any], value: Any, what: str) -> Any:
    """The typed value of one setting. `what` names it in an error."""
    if value is None or value == setting.default == "":
        return setting.default
    if get_origin(setting.type) is tuple:
        lines = (_line(item, what) for item in (value if isinstance(value, list | tuple) else [value]))
        return tuple(word for line in lines for word in line.replace(",", " ").split())
    if setting.name == "served_model_name" and isinstance(value, list | tuple):
        names = tuple(dict.fromkeys(values.parse(str, _line(item, what), what) for item in value))
        return names if len(names) > 1 else next(iter(names), None)
    if setting.name == "router" and isinstance(value, list | tuple):
        value = ",".join(_line(item, what) for item in value)
    if not setting.repr and not isinstance(value, str):
        raise UserError(f"{what} must be a single value in quotes")  # as a number, 007 would become 7
    if setting.name == "secret":  # as read from a file, it may have several lines
        return values.parse(str, value, what)

    text, kinds, choices = _line(value, what, setting.repr), get_args(setting.type), choices_of(setting.type)
    word = text.lower()
    if type(None) in kinds and word == ("none" if choices else "auto" if int in kinds else None):
        return None
    if choices or word in _KEYWORDS.get(setting.name, ()):
        text = _SWITCH_WORDS.get(word, word) if "on" in choices else word
    elif setting.type in (int, int | None) and _THOUSANDS.fullmatch(text):
        text = re.sub("[, _]", "", text)
    elif setting.name.endswith(("_bytes", "_tokens", "_len")):
        text = values.without_unit(text, what, of_bytes=setting.name.endswith("_bytes"))
    elif setting.name == "kv_store" and text:
        text = _store(text, what, "folder")
    elif setting.name == "response_store" and text:
        text = _store(text, what, "file")
    elif setting.name == "draft_length":
        text = text.removesuffix(".0")
    elif setting.name in _PATHS:
        text = os.path.expanduser(text)
    return values.parse(setting.type, text, what, setting.metadata["low"], setting.metadata["high"])


def _store(text: str, what: str, kind: str) -> str:
    """A path becomes absolute, since roles start in other folders. An error never shows a URL, for its password."""
    if "://" not in text and not text.lower().startswith("redis:"):
        if _UNLIKE_A_PATH.fullmatch(text):
            cures = "leave it out for none, or write redis://HOST:PORT for a server, or ./NAME for a path"
            raise UserError(f"{what} looks like a switch or an address: {cures}")
        return os.path.abspath(os.path.expanduser(text))
    with contextlib.suppress(ValueError):
        url = urlsplit(text)
        if url.scheme in _STORE_SCHEMES and url.hostname and url.port != 0:
            return url.scheme + text[len(url.scheme) :]
    raise UserError(f"{what} must be a {kind} or redis://[:PASSWORD@]HOST[:PORT], with any / ? # percent-encoded")


def _line(value: Any, what: str, shown: bool = True) -> str:
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    single = isinstance(value, str | int | float | os.PathLike)
    if not single or _CONTROL_CHARACTER.search(text):
        found = f", not {values.shown(value)}" if shown else ""
        raise UserError(f"{what} must be {'one line of text' if single else 'a single value'}{found}")
    return text
