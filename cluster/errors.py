"""The error that users are meant to read."""

USER_ERROR_STATUS = 2
"""A process that ends with this status would fail the same way again, so no launcher restarts it."""


class UserError(Exception):
    """Something the user can put right. It is shown as one line, without a traceback."""
