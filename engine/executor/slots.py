"""The calls that only change a slot, as any rank makes them."""

from twostroke.engine.executor import messages as m
from twostroke.engine.runner.runner import Runner


def apply_to_slot(runner: Runner, call: m.SlotCall) -> None:
    match call:
        case m.OpenSlot(slot, tokens, sampling, length, write_from):
            runner.open(slot, tokens, sampling, length, write_from)
        case m.MapPages(slot, group, first, pages):
            runner.map_pages(slot, group, first, pages)
        case m.RestoreState(slot, group, page):
            runner.restore_state(slot, group, page)
        case m.WriteTokens(slot, position, tokens):
            runner.write_tokens(slot, position, tokens)
        case m.CatchUp(slot):
            runner.catch_up(slot)
