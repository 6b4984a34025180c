"""moto's S3 server on loopback, and an environment in which no other store can be reached."""

import io
import logging
import os
import random
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

HTTP_ERRORS = {
    "500 Internal Server Error": "InternalError",
    "503 Service Unavailable": "SlowDown",
    "409 Conflict": "ConditionalRequestConflict",
}
FAULTS = [*HTTP_ERRORS, "dropped request", "dropped response"]


def run_server(error_rate: float) -> None:
    """Print the port, and serve until standard input is closed. Then print the numbers of requests and faults."""
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    def handle_request(environ: dict[str, Any], start_response: Callable[..., Any]) -> Iterable[bytes]:
        length = int(environ.get("CONTENT_LENGTH") or 0)
        environ["wsgi.input"] = io.BytesIO(body := environ["wsgi.input"].read(length))
        with lock:  # moto's conditional write is not atomic
            fault = generator.choice(FAULTS) if faults and generator.random() < error_rate else None
            faults.append(fault)  # the first request creates the bucket, and never fails
            if fault in HTTP_ERRORS:
                start_response(fault, [("Content-Type", "application/xml")])
                return [f"<Error><Code>{HTTP_ERRORS[fault]}</Code><Message>Injected</Message></Error>".encode()]
            if fault != "dropped request" and len(body) == length:  # as S3 does, discard a truncated upload
                response = list(app(environ, start_response))
                if not fault:
                    return response
        with suppress(OSError):
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        raise ConnectionResetError

    logging.getLogger("werkzeug").disabled = True
    app, lock, generator = create_backend_app("s3"), threading.Lock(), random.Random(0)
    faults: list[str | None] = []
    server = make_server("127.0.0.1", 0, handle_request, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.port, flush=True)
    sys.stdin.read()
    print(len(faults), sum(map(bool, faults)))


@contextmanager
def serve_loopback_bucket(
    port: int | None = None, error_rate: float = 0.0, counts: dict[str, int] | None = None
) -> Iterator[str]:
    """Yield a bucket URL. If `port` is given, use the S3 server that listens on it instead of moto.

    moto fails the fraction `error_rate` of requests with one of FAULTS. Its totals are stored in `counts` on exit.
    """
    server = None
    if port is None:
        command = [sys.executable, __file__, str(error_rate)]
        server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        port = int(server.stdout.readline())
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="dummy-key",
        AWS_SECRET_ACCESS_KEY="dummy-secret",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        no_proxy="127.0.0.1",
    )
    try:
        import s3fs

        s3fs.S3FileSystem().mkdir(name := f"bucket-{time.time_ns()}")
        yield f"s3://{name}"
    finally:
        if server:
            totals = server.communicate()[0].split()
            if counts is not None:
                counts["requests"], counts["injected errors"] = map(int, totals)


if __name__ == "__main__":
    run_server(float(sys.argv[1]))
