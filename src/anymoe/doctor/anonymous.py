"""Takes out of a message what would tell whose machine it is from."""

import contextlib
import getpass
import os
import re
import socket
import sys
import tempfile

_PATH = re.compile(r"""'[^'\n]*/[^'\n]*'|"[^"\n]*/[^"\n]*"|\S*/\S*""")
_MOST = 300  # characters from each end: a compiler gives the cause last


def anonymous(message: str) -> str:
    """In one line, without paths, the user's name or the host's."""
    folders = os.path.expanduser("~"), os.getcwd(), sys.prefix, tempfile.gettempdir()
    for folder in sorted(folders, key=len, reverse=True):  # by name, as they may hold spaces
        message = message.replace(folder, "/")
    message = _PATH.sub("<path>", message)
    names = {socket.gethostname(): "<host>", socket.gethostname().partition(".")[0]: "<host>"}
    with contextlib.suppress(KeyError, OSError):  # a container's user may have none
        names[getpass.getuser()] = "<user>"
    for name in sorted(filter(None, names), key=len, reverse=True):
        message = re.sub(rf"(?<![a-z<]){re.escape(name)}(?![a-z])", names[name], message, flags=re.IGNORECASE)
    message = " ".join(message.split())
    return message if len(message) <= 2 * _MOST else f"{message[:_MOST]} ... {message[-_MOST:]}"
