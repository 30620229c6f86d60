"""Chat templates for the models that have none. DeepSeek-V3.2 and V4 come with Python code, which is never run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

_FILES = {"deepseek_v32": ("deepseek", "deepseek_v32"), "deepseek_v4": ("deepseek", "deepseek_v4")}


def shipped_templates(config: Mapping[str, Any]) -> dict[str, str]:
    """In the form of `TokenizerSpec.chat_templates`, and empty for any other model."""
    names = _FILES.get(str(config.get("model_type")))
    if names is None:
        return {}
    # The V4 releases that brought DSpark also know a second text for reasoning effort. No key of the config says so.
    start = f"{{% set effort_steps = {2 if config.get('dspark_block_size') else 1} %}}"
    start += f"{{% set thinks_unasked = {'deepseek_v4' in names} %}}"
    sources = (Path(__file__).with_name(f"{name}.jinja").read_text(encoding="utf-8") for name in names)
    return {"default": start + "".join(sources)}
