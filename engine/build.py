"""An engine from the settings. `decode/build.py` gives it drafts."""

from twostroke.checkpoint.config import Checkpoint
from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.cluster.settings import Settings
from twostroke.engine.drafts.policy import DraftPolicy
from twostroke.engine.engine import Engine
from twostroke.engine.loader.runner_loader import load_runner
from twostroke.engine.runner.runner import Runner
from twostroke.engine.runner.warmup import warm_up
from twostroke.engine.sampling.grammar import GrammarCompiler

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
