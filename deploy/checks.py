"""What can be found wrong with a launch before any process starts or any weight loads."""

import contextlib
import errno
import socket
from dataclasses import replace

from twostroke.checkpoint.config import Checkpoint
from twostroke.cluster import addresses
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.deploy.fit import check_fit
from twostroke.deploy.gpus import usable_gpus
from twostroke.deploy.revisions import with_commits, with_folders
from twostroke.golden import lookup


def check_settings(settings: Settings) -> str:
    """Returns the label of the acceptance mode."""
    if not settings.model:
        raise UserError("no model: give MODEL, a Hugging Face name or a folder, or `model:` in the --config file")
    return lookup.resolve(settings).label


def check_port(host: str, port: int) -> None:
    try:
        family, _, _, _, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except (socket.gaierror, UnicodeError):
        raise UserError(f"--host {host} is not an address or a known host name") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"port {port} on {host} is already in use; choose another with --port") from None
        raise UserError(f"cannot listen on {host} port {port}: {str(error.strerror).partition(' (')[0]}") from None


def check_router_address(address: str) -> None:
    """A router that finds its address in use joins whatever is there, which would make two clusters one."""
    if address.startswith("ipc://"):
        with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
            probe.connect(address.removeprefix("ipc://"))
            raise UserError(f"cannot listen on {address}: Address already in use")
        return
    host, port = addresses.split_endpoint(address)
    try:
        family, _, _, _, own = socket.getaddrinfo(host.replace("*", "0.0.0.0"), port, type=socket.SOCK_STREAM)[0]
        socket.create_server(own, family=family).close()
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (")[0]
        raise UserError(f"cannot listen on {address}: {reason}") from None


def fetch_model(settings: Settings, *, weights: bool) -> Settings:
    """Download the model once, ahead of the roles, and only after its config has proved fit. Gives their settings."""
    settings = with_commits(settings)
    local = with_folders(settings, weights=False)
    text = Checkpoint.open(local.model, weights=False)
    if not weights:
        text.max_model_len(settings.max_model_len)
        return settings
    # It brings numpy, which `twostroke --help` can do without.
    from twostroke.engine.loader.model_config import read_architecture, read_model_config

    read_architecture(text)
    text.max_model_len(settings.max_model_len)
    check_fit(local, settings.prefill + settings.decode, len(usable_gpus(settings)))
    local = with_folders(settings, weights=True)
    checkpoint = Checkpoint.open(local.model, weights=settings.load_format != "dummy")
    if settings.prefill and settings.layout("prefill") != settings.layout("decode"):
        read_model_config(local.for_role("prefill"), checkpoint)
    config = read_model_config(local.for_role("decode"), checkpoint)
    if settings.draft == "auto" and config.draft is None and (sibling := lookup.sibling_of(settings)):
        # A replacement that could get the sibling after all would be refused beside workers without it.
        golden_draft = settings.golden_draft or (sibling if settings.synthetic else None)
        return replace(settings, draft="lookup", golden_draft=golden_draft)
    return settings
