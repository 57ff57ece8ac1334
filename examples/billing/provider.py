"""A payment provider at its worst, on a local port.

It charges whenever it is asked, even twice for one idempotency key. For every 3rd customer it
charges and then drops the reply. For every 10th it cannot say whether it has charged. Every 17th
is declined.
"""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


class Provider(HTTPServer):
    """Serves one request at a time, so a lookup never overtakes the charge that it asks about."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.charges = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def handle(self):
        with contextlib.suppress(ConnectionError, json.JSONDecodeError):  # The caller was killed.
            super().handle()

    def do_POST(self):
        customer = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)))["customer"]
        if customer % 17 == 0:
            return self.reply(402)
        charges, token = self.server.charges, self.headers["Idempotency-Key"]
        charges.append({"id": f"ch_{len(charges)}", "customer": customer, "token": token})
        if customer % 3:
            self.reply(201, charges[-1])

    def do_GET(self):
        token = self.path.removeprefix("/charges/")
        found = next((charge for charge in self.server.charges if charge["token"] == token), None)
        self.reply(404 if found is None else 200 if found["customer"] % 10 else 503, found)

    def reply(self, status, charge=None):
        body = json.dumps(charge if status < 300 else {}).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *details):
        pass
