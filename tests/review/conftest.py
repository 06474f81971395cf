import http.client
import json
import subprocess
import sys
from contextlib import ExitStack, closing
from urllib.parse import urlencode, urlsplit

import pytest

from tests.labeling.records import products, two_tables

MATCHING = "left.parquet right.parquet --on title,brand,price --id id --relation 1:1 --audit 20 --answers answers.csv"
# A test run in the background inherits a Ctrl-C that is ignored.
LAUNCH = "import signal, simsearch.cli; signal.signal(signal.SIGINT, signal.default_int_handler); simsearch.cli.main()"


class Client:
    """Talks to a review as its page does."""

    def __init__(self, address, process=None):
        self.address, self.process, self.url = address, process, urlsplit(address)

    def send(self, method, path, headers=None):
        with closing(http.client.HTTPConnection(self.url.netloc, timeout=120)) as connection:
            connection.request(method, path if path.startswith("/") else self.url.path + path, headers=headers or {})
            response = connection.getresponse()
            return response.status, response.read()

    def ask(self, method, path, **parameters):
        status, content = self.send(method, f"{path}?{urlencode(parameters)}")
        assert status == 200, content
        return json.loads(content)

    def state(self):
        """Return the state once everything is learned."""
        while (state := self.ask("GET", "state"))["learning"]:
            pass
        return state

    def answer(self, pair, label):
        return self.ask("POST", "answer", key=pair["key"], label=label)


@pytest.fixture
def task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    task = two_tables(products, 150)
    task.left.write_parquet("left.parquet")
    task.right.write_parquet("right.parquet")
    return task


@pytest.fixture
def truth(task):
    pairs = set(task.gold.rows())
    return lambda ids: "yes" if tuple(map(int, ids)) in pairs else "no"


@pytest.fixture
def command(task):
    """Start `simsearch review` in a process of its own."""
    with ExitStack() as stack:

        def start(arguments=MATCHING):
            line = [sys.executable, "-c", LAUNCH, "review", *arguments.split()]
            process = stack.enter_context(subprocess.Popen(line, stdout=subprocess.PIPE, text=True))
            stack.callback(process.kill)
            return Client(process.stdout.readline().split()[1], process)

        yield start
