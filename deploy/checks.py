"""What can be found wrong with a launch before any process starts or any weight loads."""

import errno
import socket

from twostroke.checkpoint.config import Checkpoint
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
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


def fetch_model(settings: Settings, *, weights: bool) -> None:
    """Download the model once, ahead of the roles, and only after its config has proved fit."""
    Checkpoint.open(settings.model, weights=False).max_model_len(settings.max_model_len)
    if weights:
        # It brings numpy, which `twostroke --help` can do without.
        from twostroke.engine.loader.model_config import read_architecture, read_model_config

        read_architecture(Checkpoint.open(settings.model, weights=False))
        read_model_config(settings, Checkpoint.open(settings.model, weights=settings.load_format != "dummy"))
