"""An S3 server on the loopback that logs its requests and fails those that a test chooses."""

import logging
import os
import threading
from typing import NamedTuple
from unittest import mock

import fsspec.config

from dsbackend.checkpoint.format import retries

KEY, SECRET = "dummy-access-key", "dummy-secret-key"


class Request(NamedTuple):
    method: str
    path: str
    query: str
    range: str | None


class S3Server:
    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.requests = []
        self.fails = lambda request: False
        self.code = "InternalError"
        self._app = create_backend_app("s3")
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def _serve(self, environ, respond):
        request = Request(*map(environ.get, ("REQUEST_METHOD", "PATH_INFO", "QUERY_STRING", "HTTP_RANGE")))
        self.requests.append(request)
        if not self.fails(request):
            return self._app(environ, respond)
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        respond(
            "500 Internal Server Error" if self.code == "InternalError" else "400 Bad Request",
            [("Content-Type", "application/xml")],
        )
        return [f"<Error><Code>{self.code}</Code><Message>Try again, {KEY}</Message></Error>".encode()]

    def close(self):
        self._server.shutdown()
        self._server.server_close()


def use(endpoint):
    """Make this process's S3 clients reach that server and nothing else. Returns the patches, started."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",  # The retries under test are ours.
        "no_proxy": "127.0.0.1",
        **dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"], os.devnull),
    }
    patches = [
        mock.patch.dict(os.environ, environment, clear=True),
        mock.patch.dict(fsspec.config.conf, {"s3": {"endpoint_url": endpoint}}),
        mock.patch.object(retries, "DELAYS", [0]),
    ]
    for patch in patches:
        patch.start()
    return patches
