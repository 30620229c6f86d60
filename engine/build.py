"""An engine from the settings. `decode/build.py` gives it drafts."""

from twostroke.cluster.checkpoint import Checkpoint
from twostroke.cluster.settings import PAGE_TOKENS, Settings
from twostroke.engine.engine import Engine
from twostroke.engine.grammar import GrammarCompiler
from twostroke.engine.loading import load_runner
from twostroke.engine.policy import DraftPolicy
from twostroke.engine.rehearsal import warm_up
from twostroke.engine.runner import Runner

# A GPU's pool is paid for in advance. A CPU pays for each page as it is first used, so there the cache has a limit.
CPU_CACHE_BYTES = 256 * 2**20


def warm_runner(settings: Settings) -> Runner:
    runner = load_runner(settings)
    warm_up(runner)
    return runner


def build_engine(
    settings: Settings, runner: Runner | None = None, policy: DraftPolicy | None = None, *, overlap: bool = False
) -> Engine:
    """Without a policy it proposes no drafts, but still writes the draft's KV, as a prefill worker must."""
    runner = runner or warm_runner(settings)
    cache_pages = None
    if settings.prefix_cache_tokens is not None:
        cache_pages = -(-settings.prefix_cache_tokens // PAGE_TOKENS)
    elif runner.kernels.device.type == "cpu" and settings.kv_tokens is None:
        cache_pages = max(CPU_CACHE_BYTES // runner.page_bytes, runner.limits.tokens // PAGE_TOKENS)
    checkpoint = Checkpoint.open(settings.model, weights=False)
    grammars = GrammarCompiler(checkpoint.folder, runner.model.vocab_size, checkpoint.eos_token_ids)
    return Engine(runner, policy, overlap=overlap, cache_pages=cache_pages, grammars=grammars)
