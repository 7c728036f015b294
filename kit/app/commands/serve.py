"""`python -m kit serve TASK`."""

import argparse
import socket

from kit.app.commands import AddCommand, Result, add_task, task_of
from kit.core.errors import KitError, say
from kit.envs.remote.address import is_loopback

# A session costs a thread and a file descriptor. This many hold a whole batch.
CAPACITY = 200


def add_commands(command: AddCommand) -> None:
    serve = command(_serve, "Offer a task as an OpenEnv server, until interrupted.")
    add_task(serve, remote=False)
    serve.add_argument("--port", type=int, default=8000, help="0 takes a free one; by default 8000")
    serve.add_argument("--host", default="127.0.0.1", help="by default, only this machine can connect")
    serve.add_argument("--capacity", type=int, help=f"episodes at once; by default the task's own limit, or {CAPACITY}")


def _serve(args: argparse.Namespace) -> Result:
    if args.capacity is not None and args.capacity < 1:
        raise KitError(f"--capacity must be 1 or more, not {args.capacity}.")
    task = task_of(args)
    with listen(args.host, args.port) as listener:
        try:
            import uvicorn

            from kit.envs.remote.app import build_app
        except ImportError as error:
            raise KitError(f'Serving needs the openenv package ({error}). Run: pip install "openenv>=0.10"') from None
        limits = [limit for limit in (args.capacity, task.open_at_once()) if limit]
        app = build_app(task, min(limits, default=CAPACITY))
        if not is_loopback(args.host):
            say("Warning: the server asks for no password. Whoever can reach it can play the task, and ask its expert.")
        host = f"[{args.host}]" if ":" in args.host else args.host
        print(f"Serving {task.name} at http://{host}:{listener.getsockname()[1]}", file=args.stdout, flush=True)
        # A trainer that is deep in an update may be slow to answer a ping.
        config = uvicorn.Config(app, log_level="warning", ws_ping_timeout=None, timeout_graceful_shutdown=5)
        uvicorn.Server(config).run([listener])
    return Result(None, "")


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise KitError(f"Cannot listen on {host}, port {port} ({error}). Choose another --port or --host.") from None
    # Connections inherit this. Without it, each small answer waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
