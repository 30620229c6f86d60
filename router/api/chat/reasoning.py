"""How each family of models marks its reasoning. The names are those of vLLM's `--reasoning-parser`."""

from typing import NamedTuple

from twostroke.router.api.chat import harmony


class ReasoningTags(NamedTuple):
    opening: str
    closing: str
    closes_unopened: bool = False  # a reply without reasoning starts with the closing tag

    @property
    def marks(self) -> tuple[str, str]:
        return self.opening, self.closing


ANALYSIS = ReasoningTags(f"{harmony.CHANNEL}analysis{harmony.MESSAGE}", harmony.END)

_THINKERS = ("think", "deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "kimi_k2", "minimax_m2", "qwen3")
REASONING_FORMATS = {
    **dict.fromkeys(_THINKERS, ReasoningTags("<think>", "</think>")),
    "mistral": ReasoningTags("[THINK]", "[/THINK]"),
    "gemma4": ReasoningTags("<|channel>thought", "<channel|>"),
    "minimax_m3": ReasoningTags("<mm:think>", "</mm:think>", closes_unopened=True),
    "openai_gptoss": ANALYSIS,
}
