"""The client of a Redis or Valkey server, for the KV tier and the response store."""

from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

TIMEOUT_SECONDS = 2.0


def redis_client(url: str) -> Any:
    """Connects only when it is used. Raises ValueError or TypeError, whose text may quote the URL."""
    client: Any = redis.Redis.from_url(
        url, socket_timeout=TIMEOUT_SECONDS, socket_connect_timeout=TIMEOUT_SECONDS, retry=Retry(NoBackoff(), 0)
    )
    pool = client.connection_pool
    pool.connection_class(**pool.connection_kwargs)  # refuses an option that it doesn't know
    return client
