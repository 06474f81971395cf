"""Serves the page on this machine alone, until the person finishes or presses Ctrl-C."""

import secrets
import socket
import sys
import threading
from contextlib import ExitStack, suppress
from importlib.util import find_spec

import polars as pl

from simsearch import progress
from simsearch.errors import Option, OptionError, SimsearchError
from simsearch.options import whole_number
from simsearch.review.answer_file import open_answers
from simsearch.review.session import Questioner, Session
from simsearch.tables.store import PathLike


def require_server() -> None:
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise OptionError("the review page needs Starlette and Uvicorn; install simsearch[review]")


def _listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server(("127.0.0.1", whole_number("port", port, least=0)))
    except (OSError, OverflowError) as error:
        raise OptionError(
            f"cannot listen on port {port}, so choose another with ", Option("port="), f": {error}"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits 40 ms between head and body
    return listener


def serve(questioner: Questioner, answers: PathLike, port: int) -> pl.DataFrame:
    """Run a review to its end, and return the answers that the file then holds."""
    require_server()
    import uvicorn

    from simsearch.review.routes import make_app

    with ExitStack() as stack:
        listener = stack.enter_context(_listen(port))
        file = stack.enter_context(open_answers(answers, questioner.columns, questioner.identity))
        try:
            questioner.show(file.table(file.rows))  # with the unanswered rows, so that an error counts as the file does
        except SimsearchError as error:
            raise error.prefixed(f"{answers}: ") from None
        session, token, finished = Session(questioner, file), secrets.token_urlsafe(24), threading.Event()
        stack.callback(session.close)

        app = make_app(session, token, finished.set)
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_graceful_shutdown=5,
        )
        server = uvicorn.Server(config)
        # On a thread of its own it leaves the signals alone, and also the event loop of a notebook.
        thread = threading.Thread(target=server.run, args=([listener],), name="simsearch-review-server", daemon=True)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/{token}/"
        thread.start()
        try:
            with suppress(KeyboardInterrupt):
                progress.clear()
                print(f"Open {address}", flush=True)
                print(f"Answers are saved to {answers}. To stop, choose Finish or press Ctrl-C.", file=sys.stderr)
                while thread.is_alive() and not finished.wait(0.2):
                    pass
        finally:
            server.should_exit = True
            thread.join()
        return session.answers()
