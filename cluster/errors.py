"""The error that users are meant to read."""

USER_ERROR_STATUS = 2
"""The exit status after a `UserError`."""


class UserError(Exception):
    """Something the user can put right. It is shown as one line, without a traceback."""
