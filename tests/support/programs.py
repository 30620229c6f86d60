"""Programs that some tests need, and that pip can't install."""

import os
import shutil

import pytest


def require(*names):
    """The path of the first that is installed. Without any, the test is skipped, or fails if CI is set."""
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {names[0]} on the PATH")
