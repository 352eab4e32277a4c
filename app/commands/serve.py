"""`microkiln serve`: the API in a thread, while the main thread supervises Redis and the workers."""

import os
import socket
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from threading import Thread

import uvicorn

from app.api.application import create_app
from app.commands.data_dir import add_workers, prepare_data_dir
from app.commands.inputs import whole_number
from app.terminal import say
from compiler.errors import InputError, MicrokilnError
from worker.jobs import open_jobs
from worker.logs import configure_logging
from worker.private_redis import private_redis
from worker.processes import Child, running_workers, stop_on_signals, supervise
from worker.settings import REDIS_URL, read_limits

_HOST = "127.0.0.1"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--port", type=whole_number(0, 65535), default=8000, help="0 picks a free one (default 8000)")
    add_workers(parser, least=0)


def run(options: Namespace) -> int:
    configure_logging()
    limits = read_limits()
    with ExitStack() as stack:  # stops things in the reverse of their order here
        listener = stack.enter_context(_listen(options.port))
        prepare_data_dir(options.data_dir)
        children: list[Child] = []
        if not (redis_url := os.environ.get(REDIS_URL)):
            redis = stack.enter_context(private_redis(options.data_dir))
            redis_url, children = redis.url, [redis.child]
        jobs = open_jobs(redis_url, options.data_dir)
        stopping = stop_on_signals()
        children += stack.enter_context(running_workers(options.workers, redis_url, options.data_dir))

        app = create_app(jobs, limits, stopping)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", timeout_graceful_shutdown=3))
        url = f"http://{_HOST}:{listener.getsockname()[1]}"
        api = Thread(target=server.run, args=([listener],), daemon=True)
        api.start()
        stack.callback(api.join)
        stack.callback(setattr, server, "should_exit", True)

        say(f"Serving on {url} (API docs at {url}/docs). Ctrl-C stops.")
        supervise(children, until=lambda: stopping.is_set() or not api.is_alive())
        if not stopping.is_set():
            raise MicrokilnError("The API stopped by itself. The log above says why.")
    return 0


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((_HOST, port))
    except OSError as error:
        cure = "Choose another with --port, or with PORT= for make."
        raise InputError(f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. {cure}") from error
