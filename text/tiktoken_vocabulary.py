"""Kimi's kind of tokenizer: a tiktoken vocabulary, whose pattern for splitting text is only in the model's Python code.

transformers either runs that code or splits by GPT-4's pattern, which gives other tokens. Here the pattern is read
from the code's syntax tree, and nothing is run.
"""

import ast
import os
from pathlib import Path
from typing import Any

from tokenizers import Regex, pre_tokenizers

from twostroke.cluster.errors import UserError


def load_tiktoken(folder: Path) -> Any:
    """transformers' tokenizer, or None if the folder has another kind."""
    if (folder / "tokenizer.json").is_file() or not (folder / "tiktoken.model").is_file():
        return None
    from transformers import PreTrainedTokenizerFast

    patterns = (_pattern(node) for path in folder.glob("tokenization_*.py") for node in ast.walk(_parsed(path)))
    pattern = next(filter(None, patterns), None)
    if pattern is None:
        raise UserError("no tokenization_*.py has the `pat_str` that tiktoken.model needs; add a tokenizer.json")
    os.environ["TIKTOKEN_CACHE_DIR"] = ""  # it would keep a copy by path, which outlives a change of the file
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


def _parsed(path: Path) -> ast.AST:
    return ast.parse(path.read_bytes(), path.name)


def _pattern(node: ast.AST) -> str | None:
    match node:
        case ast.Assign([ast.Name("pat_str" | "PAT_STR")], ast.Constant(str(pattern))):
            return pattern
        case ast.Assign([ast.Name("pat_str" | "PAT_STR")], ast.Call(ast.Attribute(ast.Constant("|"), "join"), [parts])):
            return "|".join(ast.literal_eval(parts))
    return None
