"""moto's S3 server on this machine's own address, with a log and a hook for faults."""

import logging
import os
import threading
from typing import NamedTuple


class Request(NamedTuple):
    method: str
    path: str
    sent: int  # The bytes of the answer.


class Server:
    """`before(environ)` sees each request first. It may give an error's status and code."""

    def __init__(self):
        from moto.server import create_backend_app

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto = create_backend_app("s3")
        # moto's store is not written for several threads, and S3 shows an object whole.
        self._lock = threading.Lock()
        self.log, self.before, self.port = [], lambda environ: None, 0
        self.start()

    def start(self):
        from werkzeug.serving import make_server

        self._server = make_server("127.0.0.1", self.port, self._answer, threaded=True)
        self.port = self._server.port
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def environment(self):
        """It keeps a client from looking anywhere else for a server or for keys."""
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "made-up-key",
            "AWS_SECRET_ACCESS_KEY": "made-up-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
            "NO_PROXY": "127.0.0.1",
        }

    def _answer(self, environ, start_response):
        if refusal := self.before(environ):
            status, code = refusal
            body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            start_response(f"{status} Refused", [("Content-Length", str(len(body)))])
            return [] if environ["REQUEST_METHOD"] == "HEAD" else [body]
        with self._lock:
            body = b"".join(self._moto(environ, start_response))
        self.log.append(Request(environ["REQUEST_METHOD"], environ["PATH_INFO"], len(body)))
        return [body]


def files():
    """The server's objects, seen without paramtree."""
    import s3fs

    return s3fs.S3FileSystem(use_listings_cache=False)
