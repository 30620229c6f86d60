"""Takes a command line as vLLM's parser does: with _ for -, several words after a list, and flags that aren't ours.

Those are set aside for `load_settings`, which reads vLLM's, and names all the rest in one message.
"""

import os
import re
from typing import Any

from typer.core import TyperCommand

from twostroke.cluster.errors import UserError
from twostroke.cluster.files import normal_key
from twostroke.cluster.values import flag_name
from twostroke.deploy import vllm
from twostroke.deploy.config import FIELDS

OTHER_FLAGS = "twostroke.other_flags"  # its key in a context's `meta`

_FLAG = re.compile(r"--?[A-Za-z]")


class SettingsCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [each for each in self.get_params(ctx) if each.param_type_name == "option"]
        takes_value = {name: not getattr(each, "is_flag", False) for each in options for name in each.opts}
        places = sum(each.param_type_name == "argument" for each in self.params)
        own, ctx.meta[OTHER_FLAGS] = _split(args, takes_value, places, str(self.name))
        return super().parse_args(ctx, own)


def _split(
    args: list[str], takes_value: dict[str, bool], places: int, command: str
) -> tuple[list[str], dict[str, Any]]:
    """The words for our own parser, and the other flags by key. `places` counts the arguments that aren't flags."""
    own: list[str] = []
    models: list[str] = []
    positional: list[str] = []
    other: dict[str, Any] = {}
    waiting, last_list, last_key = list(args), list[str](), ""
    while waiting:
        word = waiting.pop(0)
        if word == "--":
            positional += waiting
            break
        if not _FLAG.match(word):
            positional.append(word)
            continue
        typed, key, attached = _parts(word)
        flag = typed if typed in takes_value else flag_name(key)
        if key in FIELDS and key != "model" and flag_name(key) not in takes_value:
            raise UserError(f"`twostroke {command}` has no flag {flag_name(key)}")
        if flag in takes_value and not takes_value[flag]:
            own.append(flag + "".join(f"={value}" for value in attached))
        elif vllm.is_switch(key):
            other.pop(key.removeprefix("no_") if key.startswith("no_") else f"no_{key}", None)
            other[key] = attached[0] if attached else True
        elif flag in takes_value or key == "model" or key.partition(".")[0] in vllm.KNOWN:
            # Our own flags take any next word, as they always have.
            if not attached and (not waiting or (flag not in takes_value and waiting[0].startswith("--"))):
                raise UserError(f"{typed} needs a value")
            value = attached[0] if attached else waiting.pop(0)
            if key in vllm.LISTS:
                last_list = [] if attached else _words(waiting)
                earlier = other.get(key, []) if key == "served_model_name" else []
                other[key], last_key = [*earlier, value, *last_list], key
            elif key == "model":
                models = [value]
            elif flag in takes_value:
                own += [flag, value]
            else:
                other[key] = value
        else:
            other[key] = attached or _words(waiting) or True

    # In `--served-model-name NAME MODEL` the last word is no name.
    if lacking := min(max(places - len(models) - len(positional), 0), len(last_list)):
        positional += last_list[-lacking:]
        del other[last_key][-lacking:]
    if models and len(positional) >= places:
        raise UserError("the model is given twice, as MODEL and with --model")
    if not models and 0 < len(positional) < places and _is_file(positional[0]):
        models = [""]  # a model is never a file: it is left out, or in the config
    other |= {key: other[key][0] for key in vllm.LISTS if len(other.get(key, ())) == 1}
    return [*own, "--", *models, *positional], other


def _parts(word: str) -> tuple[str, str, list[str]]:
    """A flag as it was typed, its key, and the value that is joined to it, if any."""
    if re.fullmatch(r"-O[0-9]", word):
        word = f"-O={word[2]}"
    typed, equals, value = word.partition("=")
    name, dot, inner = typed.partition(".")
    return typed, vllm.SHORT.get(name, normal_key(name)) + dot + inner, [value] * len(equals)


def _is_file(word: str) -> bool:
    return os.path.exists(word) and not os.path.isdir(word)  # it may be a pipe


def _words(waiting: list[str]) -> list[str]:
    """Takes those up to the next flag."""
    words = []
    while waiting and waiting[0] != "--" and not _FLAG.match(waiting[0]):
        words.append(waiting.pop(0))
    return words
