"""The folders of loads in progress, and how those that a crash left are told from those in use.

A draft's process locks a file in it, since NFS shares no lock on a directory between its clients.
"""

import fcntl
import os
import secrets
import shutil
import time
from contextlib import ExitStack, suppress
from pathlib import Path

_LOCK = "lock"
_LEGACY_LIFETIME_S = 24 * 3600


def new_draft(parent: Path, stack: ExitStack) -> Path:
    """Makes a folder that is locked until `stack` is closed, and then removed unless it has been renamed."""
    folder = parent / secrets.token_hex(16)
    folder.mkdir()
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    fcntl.flock(stack.enter_context((folder / _LOCK).open("a")), fcntl.LOCK_EX)
    return folder


def remove_abandoned(parent: Path) -> None:
    """The caller holds the state directory's lock, under which drafts are also made."""
    for folder in parent.iterdir():
        with suppress(OSError):
            with (folder / _LOCK).open("a") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)  # NFS cannot remove a folder while a file in it is open


def remove_abandoned_legacy(parent: Path) -> None:
    """The first release locks the folder itself. That lock may be on another machine, so a draft must also be old."""
    for folder in parent.iterdir():
        with suppress(OSError), ExitStack() as stack:
            if time.time() - folder.stat().st_mtime > _LEGACY_LIFETIME_S:
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
