"""`twostroke scale`."""

from typing import Annotated

import typer

from twostroke.deploy.config import settings_from_mapping
from twostroke.deploy.launch import require_ray


def scale(
    prefill: Annotated[int | None, typer.Option(help="The new number of prefill workers.")] = None,
    decode: Annotated[int | None, typer.Option(help="The new number of decode workers.")] = None,
    ray: Annotated[str, typer.Option(help="The Ray cluster's address.")] = "auto",
    url: Annotated[str | None, typer.Option(help="The deployment's URL, if that cluster runs several.")] = None,
) -> None:
    """Change the numbers of workers of a deployment on Ray while it serves, or show them."""
    changes = {role: count for role, count in (("prefill", prefill), ("decode", decode)) if count is not None}
    settings_from_mapping(changes)  # checks the range
    require_ray()
    from twostroke.deploy.ray.actors import change_scale

    found, counts = change_scale(ray, url, changes)
    print(f"{found}: {counts['prefill']} prefill and {counts['decode']} decode workers")
