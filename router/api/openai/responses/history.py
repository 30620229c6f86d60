"""A request's whole conversation, from its own items and stored ones; and the form in which items are stored."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

from twostroke.router.api import limits
from twostroke.router.api.body import RequestBody, parse_body
from twostroke.router.api.chat.protocol import UNREAD_FILE, UNSEEN_IMAGE
from twostroke.router.api.errors import ApiError, invalid
from twostroke.router.api.openai.responses.protocol import (
    InputItems,
    InputText,
    InputTokensRequest,
    Item,
    ItemReference,
    Media,
    MessageItem,
    OfferedTool,
    ReasoningItem,
    ReasoningText,
    Refusal,
    ResultItem,
    SkippedTool,
    ToolsItem,
    response_id_of,
)
from twostroke.router.api.protocol import JsonObject

NOT_STORED = "it has not ended or was never stored, or has been deleted, has expired or has made room for others"


class _StoredItems(RequestBody):
    input: InputItems


def not_found(id: str) -> ApiError:
    message = f"the response {id[:200]!r} is not found: {NOT_STORED}"
    return ApiError(message, "response_id", status=404, code="response_not_found")


def conversation(body: InputTokensRequest, most_bytes: int) -> list[Item]:
    """What comes from the store is bounded as a body is, since a small request can name much of it."""
    items: list[Item] = []
    if sum(len(each.input) + len(each.output) for each in body.stored.values()) > most_bytes:
        raise invalid("input", f"the stored items that it names are larger than the limit of {most_bytes:,} bytes")
    ended = {id: each for id, each in body.stored.items() if not each.is_open}

    def load(data: bytes) -> list[Item]:
        return cast(list[Item], parse_body(_StoredItems, b'{"input":%s}' % data)[0].input)

    if previous_id := body.previous_response_id:
        if (previous := ended.get(previous_id)) is None:
            message = f"previous_response_id: {previous_id!r} is not found: {NOT_STORED}"
            raise ApiError(message, "previous_response_id", code="previous_response_not_found")
        items += load(previous.input) + load(previous.output)
    elif body.input is None:
        raise invalid("input", "Field required", "missing_parameter")

    outputs: dict[str, dict[str | None, Item]] = {}
    for index, item in enumerate(body.input_items):
        if not isinstance(item, ItemReference):
            items.append(item)
            continue
        if (owner := response_id_of(item.id)) not in outputs and owner in ended:
            outputs[owner] = {each.id: each for each in load(ended[owner].output)}
        if item.id not in outputs.get(owner, ()):
            problem = f"no stored response has the output item {item.id!r}, or it is named twice"
            raise invalid(f"input[{index}].id", problem, "item_not_found")
        items.append(outputs[owner].pop(item.id))
    if len(items) > limits.ITEMS:
        raise invalid("input", f"with the stored ones, it has more than {limits.ITEMS:,} items")
    return items


def texts(content: str | Sequence[InputText | Refusal | ReasoningText | Media] | None) -> Iterator[str]:
    if isinstance(content, str):
        yield content
        return
    for part in content or ():
        if isinstance(part, Media):
            yield UNSEEN_IMAGE if part.type == "input_image" else UNREAD_FILE
        else:
            yield part.refusal if isinstance(part, Refusal) else part.text


def listed_items(items: Sequence[Item], response_id: str) -> Iterator[JsonObject]:
    """As `input_items` shows them. Its pages go by ids, so each gets one of its own."""
    taken = {None, ""}
    for index, item in enumerate(items):
        id = f"item_{response_id.removeprefix('resp_')}_in{index}" if item.id in taken else item.id
        taken.add(id)
        yield {"id": id, "status": item.status or "completed"} | _fields(item)


def listed_tools(tools: Sequence[OfferedTool]) -> list[JsonObject]:
    return [tool.model_dump(exclude_none=True) for tool in tools if not isinstance(tool, SkippedTool)]


def _fields(item: Item) -> JsonObject:
    fields = item.model_dump(exclude={"id", "status", "content", "output", "tools"}, exclude_none=True)
    match item:
        case MessageItem(role="assistant"):
            fields["content"] = _parts("output_text", item.content, annotations=[])
        case MessageItem():
            fields["content"] = _parts("input_text", item.content)
        case ReasoningItem():
            fields |= {"summary": [], "content": _parts("reasoning_text", item.content)}
        case ResultItem():
            fields["output"] = item.output if isinstance(item.output, str) else _parts("input_text", item.output)
        case ToolsItem():
            fields["tools"] = listed_tools(item.tools)
    return fields


def _parts(kind: str, content: Any, **more: object) -> list[JsonObject]:
    return [{"type": kind, "text": text, **more} for text in texts(content)]
