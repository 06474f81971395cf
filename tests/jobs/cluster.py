"""A Dask scheduler and its workers as real processes, listening on 127.0.0.1 only."""

import subprocess
import sys
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@contextmanager
def running(*arguments, **options):
    """Run Python with these arguments until the block ends."""
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stderr=subprocess.DEVNULL, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


class Cluster(ExitStack):
    """Has `client`, `workers` (the processes, one thread each) and `file`, which tells where the scheduler is."""

    def __init__(self, folder, workers, env=None):
        super().__init__()
        self.folder, self.file, self.env = folder, folder / "scheduler.json", env
        self.workers, self._wanted = [], workers

    def _start(self, *arguments):
        command = ["-m", "dask", *arguments, *LOOPBACK, "--scheduler-file", self.file]
        return self.enter_context(running(*command, cwd=self.folder, env=self.env))

    def add_worker(self):
        self.workers.append(self._start("worker", "--nthreads", 1, "--no-nanny", "--local-directory", self.folder))

    def __enter__(self):
        from distributed import Client

        try:
            self._start("scheduler", "--port", 0)
            for _ in range(self._wanted):
                self.add_worker()
            self.client = self.enter_context(Client(scheduler_file=str(self.file), timeout=120, set_as_default=False))
            self.client.wait_for_workers(self._wanted, timeout=120)
        except BaseException:
            self.close()
            raise
        return self


class Watching(Executor):
    """Counts tasks on their way to another executor, and calls `action` just before the one numbered `at`."""

    def __init__(self, executor, at=None, action=None):
        self.executor, self.at, self.action, self.tasks = executor, at, action, []

    def submit(self, task):
        if len(self.tasks) == self.at:
            self.action()
        self.tasks.append(task)
        return self.executor.submit(task)
