"""Logs each function of a checkout that is called. Python imports this at start, from PYTHONPATH."""

import os
import sys
import threading

ROOT = os.environ["TRACED_CHECKOUT"] + os.sep
LEFT_OUT = (ROOT + ".venv" + os.sep, ROOT + "kernels" + os.sep)
LOG = os.open(os.environ["TRACED_CALLS"], os.O_WRONLY | os.O_APPEND)


def log_call(frame, event, argument):
    path = frame.f_code.co_filename
    if path.startswith(ROOT) and not path.startswith(LEFT_OUT):
        os.write(LOG, f"{os.getpid()} {path.removeprefix(ROOT)} {frame.f_code.co_qualname}\n".encode())


sys.settrace(log_call)
threading.settrace(log_call)
