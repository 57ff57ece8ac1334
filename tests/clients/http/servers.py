"""Local servers that stall in each phase of a request."""

import contextlib
import select
import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qsl, urlsplit

PHASES = ["dns", "connect", "tls", "first_byte", "headers", "body"]


class Handler(BaseHTTPRequestHandler):
    """The path picks the behaviour. It is also a proxy, for hosts on this machine."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def log_message(self, *args):
        pass

    def answer(self):
        url = urlsplit(self.path)
        name = url.path.split("/")[1].partition(";")[0]
        self.server.seen.append(self.headers)
        if name != "deaf":
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.arrived.set()
        getattr(self, name)(**dict(parse_qsl(url.query)))

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    def reply(self, status=200, body=b"ok", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def ok(self, after=0, **_):
        self.server.closing.wait(float(after))
        self.reply()

    def status(self, code, retry_after=0):
        self.reply(int(code), b"the reason", Retry_After=retry_after)

    def redirect(self, to, code=302):
        self.reply(int(code), Location=to)

    def hops(self, left, each=0.04):
        self.server.closing.wait(float(each))
        again = f"/hops?left={int(left) - 1}&each={each}"
        self.reply(302, Location=again if int(left) else "/ok")

    def gated(self):
        self.server.gate.wait(60)
        self.reply()

    def first_byte(self, **_):
        self.server.closing.wait(self.server.patience)
        self.close_connection = True

    deaf = first_byte

    def hang_up(self):
        self.close_connection = True

    def drip(self, start, drop, end=b""):
        self.wfile.write(b"HTTP/1.1 200 OK\r\n" + start)
        for _ in range(int(self.server.patience / 0.02)):
            if self.server.closing.wait(0.02):
                break
            self.wfile.write(drop)
        self.wfile.write(end)
        self.close_connection = True

    def headers_(self):
        self.drip(b"X-Slow: ", b"x", b"\r\n\r\n")

    def body(self):
        """Has no length, so that a cut looks like its end."""
        self.drip(b"Connection: close\r\n\r\n", b"x")

    def chunks(self):
        self.drip(b"Transfer-Encoding: chunked\r\n\r\n", b"1\r\nx\r\n", b"0\r\n\r\n")

    def sized(self):
        self.drip(b"Content-Length: 999999\r\n\r\n", b"x")

    def silent_body(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nx")
        self.first_byte()

    def do_CONNECT(self):
        self.server.seen.append(self.headers)
        self.close_connection = True
        host, port = self.path.split(":")
        if host != "127.0.0.1":
            return self.first_byte()
        with socket.create_connection((host, int(port))) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: self.connection, self.connection: far}
            while data := (near := select.select(list(other), [], [])[0][0]).recv(65536):
                other[near].sendall(data)


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, certificate=None, patience=60):
        super().__init__(("127.0.0.1", 0), Handler)
        self.patience = patience
        self.seen = []
        self.arrived, self.gate, self.closing = (threading.Event() for _ in range(3))
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"{'https' if certificate else 'http'}://{self.host}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def server_bind(self):
        self.socket.bind(self.server_address)  # The base class would look its own name up.
        self.server_port = self.socket.getsockname()[1]

    def __exit__(self, *args):
        self.closing.set()
        self.gate.set()
        self.shutdown()
        self.server_close()


def make_certificate(folder):
    path = str(folder / "localhost.pem")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    names = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1"]
    files = ["-keyout", path, "-out", path]
    subprocess.run([*command.split(), *names, *files], check=True, capture_output=True)
    return path


@contextlib.contextmanager
def refusing():
    """The URL of a port that is ours and does not listen."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{sock.getsockname()[1]}/"


@contextlib.contextmanager
def stalling(phase, server):
    """A URL whose request stalls in that phase."""
    if phase == "dns":
        over, real = threading.Event(), socket.getaddrinfo

        def slow(host, *args, **kwargs):
            if host != "slow.test":
                return real(host, *args, **kwargs)
            over.wait(server.patience)
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")

        try:
            with mock.patch("socket.getaddrinfo", slow):
                yield "http://slow.test/"
        finally:
            over.set()
    elif phase in ("connect", "tls"):
        with socket.create_server(("127.0.0.1", 0), backlog=0) as sock, socket.socket() as filler:
            if phase == "connect":  # With its backlog full, Linux ignores the next caller.
                filler.connect(sock.getsockname())
            yield f"https://127.0.0.1:{sock.getsockname()[1]}/"
    else:
        yield f"{server.url}/{'headers_' if phase == 'headers' else phase}"
