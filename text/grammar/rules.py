"""Marks the schemas and the client's own rules within a Lark grammar, so that the compiler knows whose each is.

A marked rule is still plain Lark. The marks are tabs, which JSON and quoted text never hold bare.
"""

import json
import re
from typing import Any

# With free white space, a model can fill its whole answer with it.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
LINES_BEFORE = 2  # that `lark_rule` puts before the client's first
OWNER = "x-twostroke-owner"
MARKED = re.compile(r"%json\t(?P<schema>[^\t]*)\t|%lark \{\n#\t(?P<owner>[^\t]*)\t\n.*?\n#\t\n\}", re.DOTALL)


def json_rule(schema: dict[str, Any], *, strict: bool = True, where: str = "") -> str:
    """A keyword that can't be enforced is skipped, or if `strict` refused. A refusal starts with `where`."""
    marked = schema | {"x-guidance": _JSON_STYLE | {"lenient": not strict}, OWNER: where}
    return f"%json\t{json.dumps(marked)}\t"


def lark_rule(definition: str, *, where: str) -> str:
    """A whole grammar of the client's, with its own `start` and its own names."""
    return f"%lark {{\n#\t{json.dumps(where)}\t\n{definition}\n#\t\n}}"
