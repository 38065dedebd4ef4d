"""Follows a page of the manual, as its reader would."""

import io
import os
import re
import shlex
import subprocess
from contextlib import ExitStack, chdir, redirect_stdout
from unittest.mock import patch

from tests.programs import ROOT
from tests.service.process import BIN, free_port, ready

SET_UP = ("python3 -m venv", "pip install", "make ")
"""The environment of the tests has been made already."""


class Reader:
    """Runs each `sh` and `python` block in the folder. A `py` block is only saved, if the text before it says so.

    `export` is called with the arguments of each `torchless export`.
    """

    def __init__(self, folder, export):
        self.folder = folder
        self.export = export
        self.names = {}
        self.printed = []
        """For each `text` block, what it shows and what the block before it printed."""
        self._ports = {"8000": None, "8001": free_port()}
        self._server = ExitStack()

    def follow(self, page, num_blocks=None):
        text = (ROOT / page).read_text()
        blocks = re.findall(r"(?:Save this as\s`(\S+)`:\n\n)?^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
        environment = {"PATH": f"{BIN}:{os.environ['PATH']}", "no_proxy": "*", "NO_PROXY": "*"}
        output = None
        with self._server, chdir(self.folder), patch.dict(os.environ, environment):
            for file, language, code in blocks[:num_blocks]:
                if file:
                    (self.folder / file).write_text(code)
                elif language == "sh":
                    output = self._shell(code)
                elif language == "python":
                    output = self._python(code)
                elif language == "text":
                    self.printed.append((code.strip(), output.strip()))
        return output

    def _shell(self, code):
        output = ""
        for part in re.split(r"(?m)^(torchless (?:export|serve)\b.*)$", code):
            if part.startswith("torchless export"):
                self.export(*shlex.split(part, comments=True)[2:])
            elif part.startswith("torchless serve"):
                self._serve(shlex.split(self._with_ports(part), comments=True)[2:])
            else:
                lines = [line for line in part.splitlines() if not line.startswith(SET_UP)]
                script = "\n".join(['curl() { command curl --silent --fail-with-body "$@"; echo; }', *lines])
                result = subprocess.run(["bash", "-ec", self._with_ports(script)], capture_output=True, text=True)
                assert result.returncode == 0, result.stdout + result.stderr
                output += result.stdout
        return output

    def _python(self, code):
        with redirect_stdout(io.StringIO()) as output:
            exec(self._with_ports(code), self.names)
        return output.getvalue()

    def _serve(self, arguments):
        self._server.close()
        _, client = self._server.enter_context(ready(*arguments))
        self._ports["8000"] = client.base_url.port

    def _with_ports(self, code):
        return re.sub(r"\b800[01]\b", lambda found: str(self._ports[found[0]]), code)

    def close(self):
        for value in self.names.values():
            if hasattr(value, "close") and not isinstance(value, type):
                value.close()
