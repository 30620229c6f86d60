"""Grammars that are hard on llguidance, and the processes that this one's launchers have forked."""

import psutil

LAUNCHER = "twostroke.text.grammar.process"


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def multiples(count, first=86400):
    """Each takes about a second to compile."""
    return record(**{f"f{index}": {"type": "integer", "multipleOf": first + index} for index in range(count)})


def grammar_processes():
    launchers = [child for child in psutil.Process().children() if child.is_running() and LAUNCHER in child.cmdline()]
    return {process for launcher in launchers for process in launcher.children()}
