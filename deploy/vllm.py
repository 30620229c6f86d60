"""Reads vLLM's flags as our settings. docs/from-vllm.md is this table for people.

A flag becomes a setting, or is taken with a note because ignoring it is harmless, or is refused with the reason.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from twostroke.cluster import files, values
from twostroke.cluster.errors import UserError


@dataclass(frozen=True)
class Refusal:
    reason: str


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Becomes:
    setting: str
    value: Any
    note: str = ""


Meaning = Becomes | Note | Refusal | None
Rule = Callable[[Any, str], Meaning]  # of a value, and the flag's name for an error

KEY_VARIABLE = "VLLM_API_KEY"
SPECULATIVE = "speculative_config"
SHORT = {
    "-tp": "tensor_parallel_size", "-pp": "pipeline_parallel_size", "-dp": "data_parallel_size",
    "-dcp": "decode_context_parallel_size", "-pcp": "prefill_context_parallel_size", "-ep": "enable_expert_parallel",
    "-q": "quantization", "-n": "nnodes", "-asc": "api_server_count", "-sc": SPECULATIVE, "-cc": "compilation_config",
    "-ac": "attention_config", "-O": "optimization_level",
}  # fmt: skip
LISTS = ("served_model_name", "api_key", "cudagraph_capture_sizes")  # these take several words
_SHORTHANDS = {
    "spec_method": f"{SPECULATIVE}.method",
    "spec_model": f"{SPECULATIVE}.model",
    "spec_tokens": f"{SPECULATIVE}.num_speculative_tokens",
}
_OBJECTS = (SPECULATIVE, "structured_outputs_config", "limit_mm_per_prompt")  # whose keys have a rule each

_TUNING = Note("vLLM's kernels and caches are not used, so there is nothing to tune")
_TEXT_ONLY = Note("only a checkpoint's language model is served")
_NO_MEDIA = Refusal("prompts are text only")
_LOGGING = Note("logs are set by --log-level, --log-dir and --log-text")
_STORED = Note("a checkpoint runs in the precision that its config declares")
_ANYWAY = Note("that is what happens anyway")
_ONE_DRAFTER = Note("a draft runs as the model does, and never changes the text")


def _same(setting: str) -> Rule:
    return lambda value, _: Becomes(setting, value)


def _always(meaning: Meaning) -> Rule:
    return lambda *_: meaning


def _by_word(meanings: Mapping[str, Meaning], otherwise: str | None) -> Rule:
    """`meanings` may give several words in one key. With None for `otherwise`, other words are left as they are."""
    by_word = {word: meaning for words, meaning in meanings.items() for word in words.split()}
    return lambda value, _: by_word.get(str(value).strip().lower(), Refusal(otherwise) if otherwise else None)


def _each(names: str, rule: Any) -> dict[str, Any]:
    return dict.fromkeys(names.split(), rule)


def _ranks(value: Any, what: str) -> Meaning:
    several = values.parse(int, value, what, 1) > 1
    note = "a prefill and a decode worker each take that many ranks; --prefill 0 runs one worker, as vLLM does"
    return Becomes("tp", value, note if several else "")


def _offloaded(value: Any, what: str) -> Meaning:
    return Becomes("kv_host_bytes", int(values.parse(float, value, what) * 2**30))


def _origins(value: Any, what: str) -> Meaning:
    is_json = isinstance(value, str) and value.lstrip().startswith("[")
    return Becomes("cors_origins", files.parse_json(value, what) if is_json else value)


def _logprobs(value: Any, what: str) -> Meaning:
    within = 0 <= values.parse(int, value, what, -1) <= 20
    return Note("a request may ask for up to 20") if within else Refusal("a request may ask for at most 20")


def _lengths(value: Any, what: str) -> Meaning:
    """vLLM goes on with the last range's length beyond its end."""
    ranges = files.parse_json(value, what) if isinstance(value, str) else value
    if not (ranges and isinstance(ranges, list) and all(isinstance(each, list) and len(each) == 3 for each in ranges)):
        raise UserError(f"{what} must be a list of [first, last, tokens], not {values.shown(value)}")
    *closed, (first, _, length) = sorted([values.parse(int, number, what) for number in each] for each in ranges)
    return Becomes("draft_length", "".join("{}-{}:{},".format(*each) for each in closed) + f"{first}-:{length}")


def _method(value: Any, what: str) -> Meaning:
    """Where the draft is a model of its own, its config tells the kind."""
    method = str(value).strip().lower()
    if method in ("ngram", "ngram_gpu", "suffix"):
        return Becomes("draft", "lookup")
    if method in ("mtp", "dspark") or method.endswith("_mtp"):
        return Becomes("draft", method.rpartition("_")[2])
    if method in ("eagle3", "draft_model"):
        return Refusal("it needs the draft's name or folder, as `model`")
    return Refusal("the methods are mtp, eagle3, dspark, draft_model and ngram")


def _parser(setting: str, renamed: Mapping[str, str]) -> Rule:
    def read(value: Any, _: str) -> Meaning:
        from twostroke.router.api.chat.reasoning import REASONING_FORMATS
        from twostroke.router.api.chat.tool_formats import TOOL_FORMATS

        known = REASONING_FORMATS if setting == "reasoning_parser" else [each.name for each in TOOL_FORMATS]
        names, word = ["auto", "none", *sorted(known)], str(value).strip().lower()
        if renamed.get(word, word) not in names:
            return Refusal(f"it must be one of {', '.join(names)}")
        return Becomes(setting, renamed.get(word, value))

    return read


def _keys(value: Any, _: str) -> Meaning:
    if not (value and isinstance(value, list)):
        return None
    return Refusal("there is one key, not several") if len(value) > 1 else Becomes("api_key", value[0] or "")


_REASONING = _parser("reasoning_parser", {"glm47": "glm45"})

# Flags of ours that take more values in vLLM. None leaves a value as it is.
_SHARED: dict[str, Rule] = {
    "api_key": _keys,
    "max_model_len": _by_word({"-1": Becomes("max_model_len", "auto")}, None),
    "tool_call_parser": _parser(
        "tool_call_parser", {"glm47": "glm45", "qwen3_xml": "qwen3_coder", "llama4_json": "llama3_json"}
    ),
    "reasoning_parser": _REASONING,
    "load_format": _by_word(
        {
            "auto dummy": None,
            "safetensors fastsafetensors runai_streamer instanttensor": Becomes("load_format", "auto"),
        },
        "it must be one of auto, dummy; weights are read from safetensors in the layout of transformers",
    ),
}

# Each has what it means when it is on, and when it is off, which --no-NAME says.
SWITCHES: dict[str, tuple[Meaning, Meaning]] = {
    "async_scheduling": (Becomes("overlap", "on"), Becomes("overlap", "off")),
    "enable_prefix_caching": (_ANYWAY, Becomes("prefix_cache_tokens", 0)),
    "enable_chunked_prefill": (_ANYWAY, Note("prompts are always computed in chunks, of at most --step-tokens")),
    **_each("enable_auto_tool_choice enable_prompt_tokens_details enable_request_id_headers", (_ANYWAY, None)),
    "trust_remote_code": (Note("a model's own code is never needed, and never run"), None),
    "language_model_only": (_TEXT_ONLY, _NO_MEDIA),
    **_each("skip_mm_profiling disable_chunked_mm_input", (_TEXT_ONLY, None)),
    **_each(
        "enforce_eager enable_flashinfer_autotune disable_custom_all_reduce disable_cascade_attn "
        "disable_hybrid_kv_cache_manager",
        (_TUNING, _TUNING),
    ),
    **_each(
        "enable_log_requests disable_log_requests disable_log_stats disable_uvicorn_access_log use_tqdm_on_load",
        (_LOGGING, _LOGGING),
    ),
    "enable_expert_parallel": (Becomes("expert_parallel", True), Becomes("expert_parallel", False)),
    "enable_eplb": (Refusal("each rank keeps the experts that it loaded"), None),
    "enable_lora": (Refusal("merge the adapter into the model"), None),
    "enable_sleep_mode": (Refusal("a worker keeps its memory until it ends"), None),
    "headless": (
        Refusal("another host runs `twostroke decode`, or for some of a worker's ranks `twostroke ranks`"),
        None,
    ),
}

RULES: dict[str, Rule] = {
    **_each("tensor_parallel_size tensor_parallel", _ranks),
    "max_num_seqs": _same("max_running"),
    "max_num_batched_tokens": _same("step_tokens"),
    **_each("gpu_memory_utilization device_memory_utilization", _same("gpu_memory_fraction")),
    "shutdown_timeout": _same("drain_timeout"),
    "allowed_origins": _origins,
    "kv_offloading_size": _offloaded,
    "kv_offloading_backend": _by_word({"native": _ANYWAY}, "--kv-store names a folder or a Redis server"),
    "kv_cache_dtype": _by_word(
        {word: Becomes("kv_dtype", word) for word in ("auto", "float32", "bfloat16", "float16", "int8", "fp8")}
        | {"fp8_e4m3": Becomes("kv_dtype", "fp8")},
        "it must be auto, bfloat16, float16, fp8 or fp8_e4m3",
    ),
    "dtype": _by_word(
        {
            "auto": Becomes("activations", "auto"),
            "float32 float": Becomes("activations", "float32"),
            # As --activations bfloat16, it would be refused by most processors.
            "bfloat16": Note("a GPU runs in bfloat16 unless the checkpoint is float16, and a CPU picks its fastest"),
            "float16 half": Note("float16 is used where the checkpoint has it; see --activations"),
        },
        "it must be auto, bfloat16, float16, half, float32 or float",
    ),
    "quantization": _by_word(
        {
            "fp8": Becomes("quantize", "fp8"),
            "none awq awq_marlin gptq gptq_marlin moe_wna16 compressed-tensors fbgemm_fp8 mxfp4 modelopt modelopt_fp4 "
            "modelopt_mxfp8 modelopt_mixed": _STORED,
        },
        "--quantize has int8, int4 and fp8",
    ),
    "distributed_executor_backend": _by_word(
        {"mp uni": _ANYWAY, "ray": Becomes("ray", "auto")}, "workers are placed by --ray or --slurm"
    ),
    f"{SPECULATIVE}.method": _method,
    f"{SPECULATIVE}.model": _same("draft"),
    f"{SPECULATIVE}.revision": _same("draft_revision"),
    f"{SPECULATIVE}.num_speculative_tokens": _same("draft_length"),
    f"{SPECULATIVE}.num_speculative_tokens_per_batch_size": _lengths,
    f"{SPECULATIVE}.synthetic_acceptance_length": _same("acceptance"),
    **{
        f"{SPECULATIVE}.{key}": _always(_ONE_DRAFTER)
        for key in (
            "draft_tensor_parallel_size", "draft_sample_method", "rejection_sample_method", "attention_backend",
            "moe_backend", "enforce_eager", "max_model_len", "disable_padded_drafter_batch", "prompt_lookup_max",
            "prompt_lookup_min",
        )
    },
    "structured_outputs_config.reasoning_parser": _REASONING,
    **_each(
        "structured_outputs_config.backend guided_decoding_backend", _always(Note("llguidance runs every grammar"))
    ),
    **{
        f"limit_mm_per_prompt.{kind}": _by_word({"0": _TEXT_ONLY}, _NO_MEDIA.reason)
        for kind in ("image", "video", "audio")
    },
    **_each(
        "compilation_config attention_config kernel_config attention_backend moe_backend linear_backend mamba_backend "
        "gdn_prefill_backend optimization_level performance_mode cudagraph_capture_sizes max_cudagraph_capture_size "
        "block_size mamba_cache_mode prefix_caching_hash_algo safetensors_load_strategy swap_space",
        _always(_TUNING),
    ),
    **_each(
        "mm_encoder_tp_mode mm_encoder_attn_backend mm_processor_cache_gb mm_processor_cache_type", _always(_TEXT_ONLY)
    ),
    **_each("uvicorn_log_level max_log_len", _always(_LOGGING)),
    "seed": _always(Note("a request's own `seed` fixes its text, and one without gets a random seed")),
    "max_logprobs": _logprobs,
    "api_server_count": _same("routers"),
    "scheduling_policy": _by_word(
        {"fcfs priority": Note("requests rank by priority, then by arrival")}, "it must be fcfs or priority"
    ),
    "logprobs_mode": _by_word({"raw_logprobs": _ANYWAY}, "logprobs are the model's own, before any processing"),
    "generation_config": _by_word({"auto": _ANYWAY}, "sampling defaults are those of generation_config.json"),
    "config_format": _by_word({"auto hf": _ANYWAY}, "the model needs the config.json of transformers"),
    "tokenizer_mode": _by_word(
        {"auto hf slow deepseek_v32 deepseek_v4": Note("the tokenizer and the chat template follow from the model")},
        "the tokenizer is the one that transformers builds",
    ),
    "chat_template_content_format": _by_word(
        {"auto string openai": Note("the form of a message's content follows from the template")},
        "it must be auto, string or openai",
    ),
    **_each("runner task", _by_word({"auto generate": _ANYWAY}, "models only generate")),
    **_each(
        "pipeline_parallel_size decode_context_parallel_size prefill_context_parallel_size",
        _by_word({"1": None}, "a model is split only by --tp"),
    ),
    "data_parallel_size": _by_word({"1": None}, "use --tp N --dp-attention, or --decode N for whole copies"),
    "nnodes": _by_word({"1": None}, "a worker spans hosts with --ray, --slurm or --rank-hosts"),
    "cpu_offload_gb": _by_word({"0 0.0": None}, "a GPU holds all its weights; see --quantize and --tp"),
    **_each("kv_cache_memory_bytes num_gpu_blocks_override", _always(Refusal("--kv-tokens sizes the KV pool"))),
    "max_num_queued_reqs": _always(Refusal("--max-queue limits the requests that wait, without those that run")),
    "kv_transfer_config": _always(Refusal("--prefill and --decode split the work, and --kv-store shares KV")),
    **_each("hf_overrides rope_scaling", _always(Refusal("edit config.json in a copy of the model's folder"))),
    "override_generation_config": _always(Refusal("edit generation_config.json in a copy of the model's folder")),
    **_each("tokenizer tokenizer_revision", _always(Refusal("the tokenizer is the one in the model's folder"))),
    "default_chat_template_kwargs": _always(Refusal("send chat_template_kwargs, or set them in a --chat-template")),
    "hf_token": _always(Refusal("set $HF_TOKEN")),
    "download_dir": _always(Refusal("set $HF_HUB_CACHE")),
    **_each("mm_processor_kwargs media_io_kwargs allowed_local_media_path", _always(_NO_MEDIA)),
}  # fmt: skip
KNOWN = (*RULES, *SWITCHES, *_OBJECTS, *_SHORTHANDS)


@dataclass
class Reading:
    """What the flags of one source come to. A key that is neither vLLM's nor changed by it stays in `rest`."""

    rest: dict[str, Any] = field(default_factory=dict)
    settings: list[tuple[str, Becomes]] = field(default_factory=list)  # each with the key that it came from
    notes: dict[str, str] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)


def is_switch(key: str) -> bool:
    return key.removeprefix("no_") in SWITCHES


def read(entries: Mapping[str, Any], name_of: Callable[[str], str], model: object) -> Reading:
    """`entries` have normal keys, and `name_of` gives a key's name in an error."""
    reading, flat = Reading(), _flattened(entries, name_of)
    _settle_draft(flat, name_of, model)
    for key, value in flat.items():
        match meaning := _meaning(key, value, name_of(key)):
            case Becomes():
                reading.settings.append((key, meaning))
                reading.notes |= {key: meaning.note} if meaning.note else {}
            case Note():
                reading.notes[key] = meaning.text
            case Refusal():
                reading.refusals[key] = meaning.reason
            case None if key not in RULES and not is_switch(key):
                reading.rest[key] = value
    return reading


def _meaning(key: str, value: Any, what: str) -> Meaning:
    if is_switch(key):
        when_on, when_off = SWITCHES[key.removeprefix("no_")]
        return when_on if values.parse(bool, value, what) != key.startswith("no_") else when_off
    if key.startswith(tuple(f"{name}." for name in _OBJECTS)) and key not in RULES:
        return Refusal("it has no counterpart")
    rule = RULES.get(key) or _SHARED.get(key)
    return rule(value, what) if rule else None


def _flattened(entries: Mapping[str, Any], name_of: Callable[[str], str]) -> dict[str, Any]:
    """A JSON object, a nested mapping and dotted keys all become dotted keys. vLLM's empty ones are dropped."""
    flat: dict[str, Any] = {}
    for key, value in entries.items():
        head, members = key.partition(".")[0], {_SHORTHANDS.get(key, key): value}
        if value in (None, "") and key != "api_key" and (key in KNOWN or key in _SHARED or is_switch(key)):
            continue
        if key in _OBJECTS:
            found = files.parse_json(value, name_of(key)) if isinstance(value, str) else value
            inner = files.normal_mapping({} if found is None else found, name_of(key))
            members = {f"{key}.{name}": item for name, item in inner.items() if item is not None}
        elif head in RULES and head != key:  # the whole object has one meaning
            members = {head: {key: value}}
        for name, item in members.items():
            if flat.setdefault(name, item) != item and name != head:
                raise UserError(f"{name_of(name)} is given twice")
    return flat


def _settle_draft(flat: dict[str, Any], name_of: Callable[[str], str], model: object) -> None:
    """The keys of a speculative config that depend on each other."""
    method, named, synthetic = (f"{SPECULATIVE}.{key}" for key in ("method", "model", "synthetic_acceptance_length"))
    if flat.get(named) in ("ngram", "[ngram]"):
        flat[method] = "ngram"
        del flat[named]
    if named in flat and method in flat:
        meaning = _method(flat[method], method)
        if meaning == Becomes("draft", "lookup") or (isinstance(meaning, Becomes) and flat[named] == model):
            del flat[named]  # some lines name the model itself as the home of its MTP layer
        elif isinstance(meaning, Becomes) or str(flat[method]).strip().lower() in ("eagle3", "draft_model"):
            del flat[method]
    if f"{SPECULATIVE}.num_speculative_tokens_per_batch_size" in flat:
        flat.pop(f"{SPECULATIVE}.num_speculative_tokens", None)
    if flat.get(f"{SPECULATIVE}.rejection_sample_method") == "synthetic":
        del flat[f"{SPECULATIVE}.rejection_sample_method"]
    elif synthetic in flat:  # it must never falsify the text by accident
        raise UserError(f"{name_of(synthetic)} needs a rejection_sample_method of synthetic")
