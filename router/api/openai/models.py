"""GET /v1/models."""

from typing import Literal

from typing_extensions import TypedDict

from twostroke.router.api.served_model import ServedModel


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


def model_card(model: ServedModel, name: str) -> ModelCard:
    return {
        "id": name,
        "object": "model",
        "created": model.created,
        "owned_by": "twostroke",
        "max_model_len": model.max_model_len,
    }
