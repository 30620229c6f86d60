"""Downloads a model's files from the hub, and says how far it has got."""

import logging
import threading
import time
from collections.abc import Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.utils.tqdm import tqdm
from rich.filesize import decimal

from twostroke.cluster import status

log = logging.getLogger(__name__)

THREADS = 8
REPORT_SECONDS = 5.0


class _Abandoned(Exception):
    pass


class _File:
    def __init__(self, name: str, size: int | None, abandoned: threading.Event) -> None:
        self.name, self.size, self.done, self._abandoned = name, size or 0, 0, abandoned

    def fetch(self, repository: str, commit: str) -> None:
        file = self

        class Counter(tqdm):
            """Takes the place of a progress bar, which a log would not show. A file may have two."""

            def __init__(self, **options: Any) -> None:
                super().__init__(**options | {"disable": True})
                self._count = options.get("initial") or 0
                file.size = file.size or options.get("total") or 0

            def update(self, n: float | None = 1) -> None:
                if file._abandoned.is_set():
                    raise _Abandoned
                self._count += int(n or 0)
                file.done = max(file.done, min(self._count, file.size or self._count))

        hf_hub_download(repository, self.name, revision=commit, tqdm_class=Counter)
        self.done = self.size


def download(repository: str, commit: str, sizes: Mapping[str, int | None], *, announce: bool) -> None:
    """`sizes` has the files that the cache lacks, with their bytes where the hub tells them."""
    abandoned, began = threading.Event(), time.monotonic()
    files = [_File(name, size, abandoned) for name, size in sizes.items()]
    if announce and files:
        log.info("downloading %s: %s", repository, _total(files) or "its weights")
    with ThreadPoolExecutor(THREADS) as threads, status.phase(f"downloading {repository}"):
        calls = [threads.submit(file.fetch, repository, commit) for file in files]
        try:
            while True:
                ended, running = wait(calls, REPORT_SECONDS, FIRST_EXCEPTION)
                for call in ended:
                    call.result()
                if not running:
                    break
                progress = " of ".join(filter(None, (decimal(sum(file.done for file in files)), _total(files))))
                log.info("downloading %s: %s (%.0f s)", repository, progress, time.monotonic() - began)
                status.report("phase", phase=f"downloading {repository}: {progress}")
        except KeyboardInterrupt:
            from huggingface_hub.utils._xet import abort_xet_session

            abort_xet_session()  # the hub does this only for a download on the main thread
            raise
        finally:  # after a failure or Ctrl-C, the other files would still take minutes
            abandoned.set()
            threads.shutdown(cancel_futures=True)
    if announce and files:
        log.info("downloaded %s in %.0f s", _total(files) or repository, time.monotonic() - began)


def _total(files: list[_File]) -> str | None:
    return decimal(sum(file.size for file in files)) if all(file.size for file in files) else None
