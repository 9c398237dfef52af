"""`wardround serve`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wardround.errors import InputError
from wardround.rest.access import DEFAULT_STATE
from wardround_server.state import DEFAULT_RATE_PER_S, DEFAULT_SITE_TIMEOUT_S, StateFolder

if TYPE_CHECKING:
    from wardround_server.push.settings import PushSettings
    from wardround_server.sign_on.provider import Provider

State = Annotated[
    Path | None,
    typer.Option(envvar="WARDROUND_STATE", show_default=DEFAULT_STATE, help="The coordinator's folder."),
]


def _tls_option(name: str, meaning: str) -> Any:
    return typer.Option(envvar=f"WARDROUND_TLS_{name}", help=meaning, rich_help_panel="Your own certificate (PEM)")


def serve(
    state: State = None,
    public_url: Annotated[
        str | None,
        typer.Option(envvar="WARDROUND_PUBLIC_URL", help="The https://host:port that others use. It is remembered."),
    ] = None,
    host: Annotated[
        str | None,
        typer.Option(envvar="WARDROUND_HOST", show_default="127.0.0.1, or all with a public URL", help="Listen here."),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(
            envvar="WARDROUND_PORT",
            min=0,
            max=65535,
            show_default="the public URL's, or 8443",
            help="0 takes a free one.",
        ),
    ] = None,
    model: Annotated[Path | None, typer.Option(help="Serve predictions only, from this downloaded version.")] = None,
    rate_limit: Annotated[
        int, typer.Option(envvar="WARDROUND_RATE_LIMIT", min=1, help="Requests a second for each token.")
    ] = DEFAULT_RATE_PER_S,
    site_timeout: Annotated[
        int,
        typer.Option(
            envvar="WARDROUND_SITE_TIMEOUT",
            min=60,
            max=7 * 24 * 3600,
            metavar="SECONDS",
            help="How long a round waits for a connected site that shows no progress.",
        ),
    ] = DEFAULT_SITE_TIMEOUT_S,
    sign_on: Annotated[
        Path | None,
        typer.Option(
            envvar="WARDROUND_SIGN_ON",
            metavar="FILE",
            help="Settings for single sign-on. The client secret goes in WARDROUND_SIGN_ON_SECRET.",
        ),
    ] = None,
    dicom: Annotated[
        Path | None,
        typer.Option(envvar="WARDROUND_DICOM", metavar="FILE", help="Settings for taking scans by DICOM push."),
    ] = None,
    tls_cert: Annotated[
        Path | None, _tls_option("CERT", "The certificate, then its intermediates. Read again when it changes.")
    ] = None,
    tls_key: Annotated[Path | None, _tls_option("KEY", "Its key, unless that is in the same file.")] = None,
    tls_ca: Annotated[Path | None, _tls_option("CA", "The root certificate, if its authority is private.")] = None,
) -> None:
    """Run the coordinator. Its first start makes the database, the certificates and an admin token."""
    from wardround_server.logs import start_logging
    from wardround_server.serving import Options, run_service
    from wardround_server.tls.own_certificate import OwnCertificate

    if (tls_key or tls_ca) and not tls_cert:
        raise InputError("certificate_unusable", "--tls-key and --tls-ca go with --tls-cert.", "Give that too.")
    own = OwnCertificate.given(tls_cert, tls_key, tls_ca) if tls_cert else None
    provider = _provider(sign_on) if sign_on else None
    push = _push_settings(dicom, model) if dicom else None
    start_logging()
    options = Options(host, port, public_url, own, rate_limit, model, site_timeout, provider, push)
    run_service(StateFolder.find(state), options)


def _push_settings(settings_file: Path, model: Path | None) -> "PushSettings":
    from wardround_server.push.settings import read_push_settings

    if not model:
        cause = "--dicom goes with --model, so that scans stay in the hospital that made them."
        raise InputError("settings_invalid", cause, "Give a version that `wardround model download` has saved.")
    return read_push_settings(settings_file)


def _provider(settings_file: Path) -> "Provider":
    from wardround_server.sign_on.provider import Provider
    from wardround_server.sign_on.settings import client_secret, read_sign_on

    return Provider(read_sign_on(settings_file), client_secret())
