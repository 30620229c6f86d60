"""A GPU worker's precision, and how it divides its memory. `sweep --check` uses it too, so it needs no Triton."""

from bisect import bisect_right
from collections.abc import Callable

from twostroke.cluster.errors import UserError
from twostroke.cluster.pages import pages_for
from twostroke.cluster.parallel import ParallelLayout
from twostroke.cluster.settings import Settings
from twostroke.engine.loader.model_config import asked_pages, asked_slots
from twostroke.engine.loader.model_loader import LoadedModel
from twostroke.engine.models.spec import Architecture, AttentionSpec, MoESpec
from twostroke.engine.runner.batch import slot_width
from twostroke.engine.runner.plan import SCORED_ROWS, Limits
from twostroke.kernels.interface import Kernels

GIB = 2**30
CONTEXT_BYTES = 3 * GIB // 4  # the driver's and the libraries' own, which torch does not count
SPARE_BYTES = GIB  # for later graphs, the link's buffers and logprobs
MOST_PAGES = 2**20  # a tiny model would otherwise get more than the host can keep track of
LEAST_TOKENS = 1024
GRAPH_BYTES = 64 * 2**10  # allowed for each layer in each graph that is captured at start-up
# A row's activations and scratch, in hidden states: fitted to launches of Llama, and of Qwen3.5 and DeepSeek-V4.
PLAIN_ROW_WIDTHS, ROW_WIDTHS = 35, 85
STATE_SHARE = 1 / 3  # of the memory that the weights leave, for the recurrent states of running requests


def gpu_precision(settings: Settings, stored: str, *, interpreted: bool = False) -> str:
    """Of the activations, and unless they are quantized, of weights and KV."""
    if interpreted and settings.activations == "bfloat16":
        raise UserError("--activations bfloat16 is not supported by Triton's interpreter")
    precision = "float32" if interpreted else "float16" if stored == "float16" else "bfloat16"
    precision = precision if settings.activations == "auto" else settings.activations
    if settings.kv_dtype not in ("auto", "fp8", precision):
        raise UserError(f"--kv-dtype {settings.kv_dtype} is not supported by the gpu kernels, which run in {precision}")
    return precision


def share_bytes(settings: Settings, total: int) -> int:
    """What a worker's tensors may take of a GPU that has `total`."""
    return int(settings.gpu_memory_fraction * total) - CONTEXT_BYTES


def affordable_slots(settings: Settings, room: int, slot_bytes: int) -> int:
    """Unlike a CPU, a GPU pays for the state of every slot, used or not. `room` is what the weights leave."""
    return min(max(int(STATE_SHARE * room) // slot_bytes, 1), asked_slots(settings))


def least_tokens(settings: Settings, context: int) -> int:
    """That a launch insists on in its pool."""
    return settings.kv_tokens or (context if settings.max_model_len else min(context, LEAST_TOKENS))


def least_pages(settings: Settings, context: int) -> int:
    return asked_pages(settings) if settings.kv_tokens else pages_for(least_tokens(settings, context)) + 1


def affordable_pages(room: int, pool_bytes: Callable[[int], int]) -> int:
    return bisect_right(range(1, MOST_PAGES + 1), room, key=pool_bytes)


def exchange_bytes(kernels: Kernels, loaded: LoadedModel, limits: Limits, replicas: int) -> int:
    """For what passes between processes, which no trial step allocates. `replicas` have requests of their own."""
    link = 4 * loaded.slot_bytes(kernels, 0)  # a last chunk has a snapshot and a live state, and is joined from copies
    if replicas == 1:
        return link
    # For hooks, the first rank has every slot's tokens, and copies of the logits.
    logits = 3 * (limits.slots * (limits.drafts + 1) + SCORED_ROWS) * loaded.model.vocab_size
    return link + 4 * replicas * (limits.slots * slot_width(limits) + logits)


def estimate_working_bytes(model: Architecture, loaded: LoadedModel, limits: Limits, layout: ParallelLayout) -> int:
    """What a launch measures with its trial steps, for a host that can't run them."""
    copies = 2 if loaded.draft and loaded.draft.kind == "dspark" else 1
    plain = all(isinstance(layer.attention, AttentionSpec) for layer in model.layers)
    logits, widths = 4 * copies * limits.rows * model.vocab, PLAIN_ROW_WIDTHS if plain else ROW_WIDTHS
    picks = max((layer.mlp.picked for layer in model.layers if isinstance(layer.mlp, MoESpec)), default=0)
    if picks and layout.dp_attention:  # the experts take the rows of all ranks
        widths += layout.replicas * (2 * picks + 6 if layout.expert_parallel else picks + 5)
    steps = 16 + int(2 * limits.slots**0.5 * (limits.drafts + 1))  # a little more than there are `common_steps`
    return logits + 2 * limits.rows * widths * model.hidden + GRAPH_BYTES * steps * len(loaded.model.cached_layers)
