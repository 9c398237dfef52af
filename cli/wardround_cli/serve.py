"""`wardround serve`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from wardround_server.state import DEFAULT_STATE, StateFolder


def serve(
    state: Annotated[
        Path | None,
        typer.Option(envvar="WARDROUND_STATE", show_default=DEFAULT_STATE, help="Its database, models and keys."),
    ] = None,
    public_url: Annotated[
        str | None,
        typer.Option(envvar="WARDROUND_PUBLIC_URL", help="The https://host:port that others use. It is remembered."),
    ] = None,
    host: Annotated[
        str | None, typer.Option(show_default="127.0.0.1, or all with a public URL", help="Where to listen.")
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, show_default="the public URL's, or 8443", help="0 takes a free one."),
    ] = None,
    model: Annotated[Path | None, typer.Option(help="Serve predictions only, from this downloaded version.")] = None,
) -> None:
    """Run the coordinator. Its first start makes the database, the certificates and an admin token."""
    from wardround_server.serving import run_service

    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("wardround_server").setLevel(logging.INFO)
    # The form parser's warnings quote bytes of the upload.
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
    run_service(StateFolder.find(state), host, port, public_url, model)
