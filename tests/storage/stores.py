"""A web server on this machine's own address, and stand-ins for the drivers of other stores.

Each stand-in does what the source of its driver says, as of gcsfs 2026.12, adlfs 2026.8 and
huggingface_hub 2.9. None of them opens a socket.
"""

import errno
import http.server
import itertools
import re
import threading
from pathlib import Path
from urllib.parse import urlsplit

from fsspec.spec import AbstractBufferedFile, AbstractFileSystem


class Bucket(AbstractFileSystem):
    """One bucket of whole objects, by full name. Like fsspec's own `mv`, the base class globs."""

    cachable = False
    root, stamp = "bucket", "ETag"
    objects: dict
    generations = itertools.count(1)

    @classmethod
    def store(cls, path, data):
        cls.objects[path] = data, next(cls.generations)

    def row(self, path):
        data, generation = self.objects[path]
        return {"name": path, "type": "file", "size": len(data), self.stamp: str(generation)}

    def check(self, path):
        """Raise as the driver does where the bucket is missing."""
        if not f"{path}/".startswith(f"{self.root}/"):
            raise FileNotFoundError(errno.ENOENT, "No such container", path.partition("/")[0])

    def ls(self, path, detail=True, **_):
        self.check(path)
        below = [
            name[len(path) + 1 :] for name in list(self.objects) if name.startswith(f"{path}/")
        ]
        if not below and path != self.root:
            raise FileNotFoundError(path)
        folders = {name.partition("/")[0] for name in below if "/" in name}
        rows = [{"name": f"{path}/{name}", "type": "directory", "size": 0} for name in folders]
        return rows + [self.row(f"{path}/{name}") for name in below if "/" not in name]

    def info(self, path, **_):
        self.check(path)
        if path in self.objects:
            return self.row(path)
        self.ls(path)
        return {"name": path, "type": "directory", "size": 0}

    def cat_file(self, path, start=None, end=None):
        self.info(path)
        return self.objects[path][0][start:end]

    def put_file(self, lpath, rpath, **_):
        self.check(rpath)
        self.store(rpath, Path(lpath).read_bytes())

    def rm_file(self, path):
        self.info(path)
        del self.objects[path]


class Gcs(Bucket):
    """A zonal bucket, for a user with the rights to its objects alone."""

    stamp, breaks = "generation", None

    def check(self, path):
        if not f"{path}/".startswith(f"{self.root}/"):
            raise FileNotFoundError(f"b/{path.partition('/')[0]}/o")

    def info(self, path, **_):
        if path == self.root and not self.objects:
            raise FileNotFoundError(path)
        return super().info(path)

    def put_file(self, lpath, rpath, **_):
        if self.breaks:
            self.store(rpath, Path(lpath).read_bytes()[:9])
            raise self.breaks
        super().put_file(lpath, rpath)

    def mv(self, old, new, **_):
        (old,) = self.expand_path(old)
        self.mv_file(old, new)

    def mv_file(self, old, new):
        self.objects[new] = self.objects.pop(old)


class Azure(Bucket):
    stamp = "etag"

    @classmethod
    def _strip_protocol(cls, path):
        parts = urlsplit(path)
        return parts.netloc + parts.path

    def info(self, path, **_):
        row = super().info(path)
        return row | {"etag": f'"{row["etag"]}"'} if "etag" in row else row

    def cp_file(self, old, new, **_):
        self.store(new, b"")  # It starts a copy, and does not wait for the end.


class Hub(Bucket):
    root, stamp = "org/model", "blob_id"
    api_calls = fetched = 0
    remembered = None

    def invalidate_cache(self, path=None):
        self.remembered = None

    def check(self, path):
        if "/" not in path:
            raise ValueError("Repository id must be 'namespace/name'")
        if self.remembered is None:
            type(self).api_calls += 2
            self.remembered = {name: Bucket.row(self, name) for name in list(self.objects)}
        if not f"{path}/".startswith(f"{self.root}/"):
            raise FileNotFoundError(f"{path} (repository not found)")

    def row(self, path):
        return self.remembered[path]

    def put_file(self, lpath, rpath, **_):
        super().put_file(lpath, rpath)
        self.invalidate_cache()

    cat_file = AbstractFileSystem.cat_file

    def _open(self, path, mode="rb", block_size=None, **kw):
        return _HubFile(self, path, mode, **kw)


class _HubFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        data = self.fs.objects[self.path][0][start:end]
        type(self.fs).fetched += len(data)
        return data


class Web:
    """It serves `files`, by path. `before(method, path, start)` may give an error's status."""

    def __init__(self):
        self.files, self.log, self.without = {}, [], set()
        self.before, self._versions = lambda *_: None, itertools.count()
        web = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def log_message(self, *_):
                pass

            def do_GET(self):
                web._answer(self)

            do_HEAD = do_POST = do_GET

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def put(self, path, data):
        self.files[path] = data, f"version {next(self._versions)}"

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, request):
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))
        span = None if "Range" in self.without else span
        status = self.before(request.command, request.path, int(span[1]) if span else None)
        if status or request.path not in self.files:
            self.log.append((request.command, 0))
            request.send_error(status or 404)
            return
        data, stamp = self.files[request.path]
        data = data[int(span[1]) : int(span[2]) + 1] if span else data
        self.log.append((request.command, len(data) * (request.command == "GET")))
        request.send_response(206 if span else 200)
        for name, value in {"Last-Modified": stamp, "Content-Length": len(data)}.items():
            if name not in self.without:
                request.send_header(name, value)
        request.end_headers()
        if request.command == "GET":
            request.wfile.write(data)
