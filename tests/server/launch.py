"""A `lorafit server` on loopback, which is the only server that the SDK in this process is ever pointed at."""

import os
import re
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import httpx

from tests.commands import Launched


class Server(Launched):
    def __init__(self, model, output, *words, **options):
        super().__init__("server", model, *words, "--port=0", f"--output={output}", **options)
        self.model, self.store = str(model), Path(output)

    def __enter__(self):
        try:
            self.wait_until(lambda: "export TINKER_API_KEY" in self.output)
        except BaseException:
            self.__exit__()
            raise
        self.variables = dict(re.findall(r"(?m)^export (\w+)=(\S+)$", self.output))
        self.url, self.key = self.variables["TINKER_BASE_URL"], self.variables["TINKER_API_KEY"]
        assert self.url.startswith("http://127.0.0.1:")
        return self

    @contextmanager
    def as_default(self):
        """As after pasting the two lines that it prints. Without them the SDK would call the hosted service."""
        with patch.dict(os.environ, self.variables | {"TINKER_TELEMETRY": "0"}):
            yield self

    def http(self):
        return httpx.Client(base_url=f"{self.url}/api/v1", headers={"X-API-Key": self.key}, timeout=120)

    def folder(self, tinker_path):
        return self.store / tinker_path.removeprefix("tinker://")
