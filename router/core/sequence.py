"""What the HTTP side asks of the cluster, and how that can fail."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from twostroke.cluster.messages import TextOptions
from twostroke.cluster.sampling import SamplingParams


@dataclass(frozen=True, slots=True)
class SequenceRequest:
    """One sequence to generate. An HTTP request with several prompts or choices makes several."""

    id: str
    prompt: list[int]
    params: SamplingParams
    options: TextOptions = field(default_factory=TextOptions)
    cache_salt: str = ""  # requests with different salts share no KV
    parent: str = ""  # the same for all choices of one prompt, which share its KV
    output: Sequence[int] = ()  # tokens that another router has already had of it; its `Output` starts behind them


class DispatchError(Exception):
    """A request was refused or given up. `status` is the HTTP status that says so."""

    def __init__(self, status: int, code: str, message: str, retry_after: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.retry_after = retry_after  # seconds
