"""`python -m kit serve-desktop`."""

import argparse

from kit.app.commands import AddCommand, Result
from kit.core.errors import KitError


def add_commands(command: AddCommand) -> None:
    parser = command(_serve_desktop, "Serve the embedded desktop over Windows Agent Arena's routes.")
    parser.add_argument("--host", default="127.0.0.1", help="by default, this machine alone can connect")
    parser.add_argument("--port", type=int, default=0, help="by default, a free one")


def _serve_desktop(args: argparse.Namespace) -> Result:
    from kit.tasks.screen.server import DesktopServer

    try:
        server = DesktopServer(args.host, args.port)
    except (OSError, OverflowError) as error:
        raise KitError(f"Cannot listen on {args.host}:{args.port} ({error}). Choose another --port.") from None
    with server:
        print(server.url, file=args.stdout, flush=True)
        server.serve_forever()
    return Result(None, "")
