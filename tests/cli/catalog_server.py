"""A STAC API, a token service and a file store on loopback."""

import http.server
import json
import re
import threading
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl, urlsplit


class CatalogServer(http.server.ThreadingHTTPServer):
    """Serves `items` one per page, and the files in `directory`. Those under /blob need the latest token."""

    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.directory, self.url = directory, f"http://127.0.0.1:{self.server_port}"
        self.items, self.search_bodies, self.error_statuses = [], [], []
        self.file_requests = []
        """The path, headers and response size of each request for a file."""
        self.token_count, self.token_lifetime, self.requests_per_token = 0, timedelta(hours=1), None
        self.remaining_requests = None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def send_body(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_json(self, document):
        self.send_body(200, json.dumps(document).encode())

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if server.error_statuses:
            return self.send_body(server.error_statuses.pop(0))
        server.search_bodies.append(body)
        start, end = map(datetime.fromisoformat, body["datetime"].split("/"))
        items = [
            i for i in server.items if start <= datetime.fromisoformat(i["properties"]["datetime"]) <= end
        ]
        page = body.get("page", 0)
        link = {
            "rel": "next",
            "method": "POST",
            "href": server.url + self.path,
            "body": body | {"page": page + 1},
        }
        self.send_json({"features": items[page : page + 1], "links": [link] * (page + 1 < len(items))})

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        if "/sas/v1/token/" in url.path:
            server.token_count += 1
            server.remaining_requests = server.requests_per_token
            expiry = (datetime.now(UTC) + server.token_lifetime).isoformat()
            return self.send_json({"token": f"sig=secret{server.token_count}", "msft:expiry": expiry})
        if item := next((i for i in server.items if url.path.endswith(f"/items/{i['id']}")), None):
            return self.send_json(item)
        if url.path.startswith("/blob/"):
            signature = dict(parse_qsl(url.query)).get("sig")
            if signature != f"secret{server.token_count}" or server.remaining_requests == 0:
                return self.send_body(403)
            if server.remaining_requests:
                server.remaining_requests -= 1
        path = server.directory / url.path.split("/", 2)[-1]
        if not path.is_file():
            return self.send_body(404)
        size, byte_range = (
            path.stat().st_size,
            re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")),
        )
        start, stop = (int(byte_range[1]), min(int(byte_range[2]) + 1, size)) if byte_range else (0, size)
        with path.open("rb") as file:
            file.seek(start)
            body = file.read(stop - start)
        server.file_requests.append((url.path, self.headers, len(body) * (self.command == "GET")))
        self.send_body(206 if byte_range else 200, body, Content_Range=f"bytes {start}-{stop - 1}/{size}")

    do_HEAD = do_GET
