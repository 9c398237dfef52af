"""`oidc-provider-mock` as a process on loopback, with what a hospital's provider has and it lacks.

It checks PKCE, signs access tokens, changes its key, and on request spoils its next answer.
"""

import base64
import hashlib
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import httpx


@contextmanager
def started():
    """A client of the provider. As `localhost` it is, to a browser, another site than 127.0.0.1."""
    command = [sys.executable, "-P", "-W", "ignore", Path(__file__)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            with httpx.Client(base_url=f"http://localhost:{int(process.stdout.readline())}", trust_env=False) as client:
                yield client
        finally:
            process.terminate()


def _serve():
    import flask
    import oidc_provider_mock
    from authlib import jose
    from oidc_provider_mock._storage import storage
    from werkzeug.serving import make_server

    app = oidc_provider_mock.app(require_client_registration=True, require_nonce=True)
    challenges, spoilt = {}, {}

    @app.post("/test/sign")
    def sign(claims=None):
        header = {"alg": "RS256", "kid": storage.jwk.as_dict()["kid"]}
        return jose.jwt.encode(header, claims or flask.request.json, storage.jwk).decode()

    @app.post("/test/rotate")
    def rotate():
        storage.jwk = jose.RSAKey.generate_key(is_private=True)
        return ""

    @app.post("/test/spoil")
    def spoil():
        spoilt.update(flask.request.json)
        return ""

    @app.before_request
    def check_pkce():
        form = flask.request.form
        if flask.request.path != "/oauth2/token":
            return None
        digest = hashlib.sha256(form.get("code_verifier", "").encode()).digest()
        proof = "S256", base64.urlsafe_b64encode(digest).decode().rstrip("=")
        return None if challenges.get(form["code"]) == proof else ({"error": "invalid_grant"}, 400)

    @app.after_request
    def amend(response):
        query = flask.request.args
        for code in parse_qs(urlsplit(response.location or "").query).get("code", []):
            challenges[code] = query.get("code_challenge_method"), query.get("code_challenge")
        changes = spoilt.pop(flask.request.path, None)
        if changes and "id_token" in response.json:
            claims = dict(jose.jwt.decode(response.json["id_token"], storage.jwk)) | changes
            changes = {"id_token": sign({name: value for name, value in claims.items() if value is not None})}
        return flask.jsonify(response.json | changes) if changes else response

    server = make_server("127.0.0.1", 0, app, threaded=True)
    print(server.port, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    import os

    os.environ["AUTHLIB_INSECURE_TRANSPORT"] = "1"
    _serve()
