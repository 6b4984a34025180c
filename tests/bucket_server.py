"""moto's S3 server on loopback, with a log of requests and a way to make it fail."""

import io
import itertools
import logging
import os
import threading
from urllib.request import ProxyHandler, Request, build_opener

KEY, SECRET = "dummy-key-0123", "dummy-secret-4567"


def build_environment(port):
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1,localhost," + os.environ.get("no_proxy", ""),
    }


class Server:
    def __enter__(self):
        from moto.moto_server.werkzeug_app import create_backend_app
        from werkzeug.serving import WSGIRequestHandler, make_server

        class RequestHandler(WSGIRequestHandler):
            def handle_expect_100(self):
                return True  # werkzeug sends its own "100 Continue", and a second one can cancel aiohttp's read timeout

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._app, self._request_lock, self._bucket_indices = (
            create_backend_app("s3"),
            threading.Lock(),
            itertools.count(),
        )
        self._server = make_server("127.0.0.1", 0, self._handle_request, threaded=True, request_handler=RequestHandler)
        self.port = self._server.port
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()

    def create_new_bucket(self):
        self.requests = []
        self.before = lambda method, path, environ: None  # may return (status, code, message) to fail the request
        self.after = lambda method, path, environ: None  # the same, but the request has been applied
        self.bucket = f"bucket-{next(self._bucket_indices)}"
        self.address = f"s3://{self.bucket}/runs"
        build_opener(ProxyHandler({})).open(
            Request(f"http://127.0.0.1:{self.port}/{self.bucket}", method="PUT")
        ).close()

    def paths(self, method):
        return [path for request_method, path in self.requests if request_method == method]

    def _handle_request(self, environ, start_response):
        from werkzeug.test import run_wsgi_app

        method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"].removeprefix(f"/{self.bucket}/runs/")
        # As S3 does, reject a truncated upload.
        length = int(environ.get("CONTENT_LENGTH") or 0)
        body = environ["wsgi.input"].read(length)
        environ["wsgi.input"] = io.BytesIO(body)
        failure = (
            ("400 Bad Request", "IncompleteBody", "") if len(body) < length else self.before(method, path, environ)
        )
        if not failure:
            with self._request_lock:  # moto's conditional write is a test and then a write
                self.requests.append((method, path))
                response_body, status, headers = run_wsgi_app(self._app, environ, buffered=True)
            if not (failure := self.after(method, path, environ)):
                start_response(status, list(headers))
                return response_body
        start_response(failure[0], [("Content-Type", "application/xml")])
        return [f"<Error><Code>{failure[1]}</Code><Message>{failure[2]}</Message></Error>".encode()]
