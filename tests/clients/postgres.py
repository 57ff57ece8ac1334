"""A schema of one test's own on the real PostgreSQL, and a relay in front of that server."""

import socket
import threading
import uuid
from contextlib import suppress

import psycopg
from psycopg.conninfo import make_conninfo

SLEEP = "SELECT pg_sleep(60)"


class Database:
    """Has the table `items`. Committing a negative item takes a minute."""

    def __init__(self, url):
        self.name = f"budget_{uuid.uuid4().hex}"
        self.url = make_conninfo(
            url, application_name=self.name, options=f"-csearch_path={self.name}"
        )
        self.admin = psycopg.connect(self.url, autocommit=True, application_name="admin")
        self.admin.execute(f"""
            CREATE SCHEMA {self.name};
            CREATE UNLOGGED TABLE items (n int UNIQUE DEFERRABLE INITIALLY DEFERRED);
            CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql
                AS 'BEGIN PERFORM pg_sleep(60); RETURN NULL; END';
            CREATE CONSTRAINT TRIGGER stall AFTER INSERT ON items INITIALLY DEFERRED
                FOR EACH ROW WHEN (NEW.n < 0) EXECUTE FUNCTION stall()
        """)
        self._opened = []

    def connect(self, url=None, **options):
        self._opened.append(psycopg.connect(url or self.url, **options))
        return self._opened[-1]

    def waiting(self):
        """How many of this test's queries sleep or wait for a lock on the server."""
        return self.admin.execute(
            "SELECT count(*) FROM pg_stat_activity"
            " WHERE application_name = %s AND wait_event_type IN ('Timeout', 'Lock')",
            [self.name],
        ).fetchone()[0]

    def items(self):
        return [n for (n,) in self.admin.execute("SELECT n FROM items ORDER BY n")]

    def drop(self):
        for connection in self._opened:
            connection.close()
        self.admin.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = %s",
            [self.name],
        )
        self.admin.execute(f"DROP SCHEMA {self.name} CASCADE")
        self.admin.close()


class Relay:
    """Passes bytes to the server and back, until it is frozen."""

    def __init__(self, database):
        self._server = (database.admin.info.host, database.admin.info.port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.port = self._listener.getsockname()[1]
        self.url = make_conninfo(
            database.url, host="127.0.0.1", port=self.port, sslmode="disable", gssencmode="disable"
        )
        self.frozen = False
        #: Freeze on seeing these bytes, after passing them on.
        self.freeze_after = None
        #: Tell clients a made-up process id, as a pooler does.
        self.pooler = False
        self.cancels_to_lose = 0
        self.sent = bytearray()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(self._server)
                self._sockets += [client, server]
                for ends in ((client, server, self._request), (server, client, self._reply)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass, args=ends, daemon=True).start()

    def _pass(self, source, sink, edit):
        with suppress(OSError):
            while data := source.recv(65536):
                if not self.frozen:
                    sink.sendall(edit(bytearray(data)))
            if not self.frozen:
                sink.shutdown(socket.SHUT_WR)

    def _request(self, data):
        self.sent += data
        if self.freeze_after and self.freeze_after in data:
            self.frozen = True
        if data[4:8] == (80877102).to_bytes(4):  # A cancel request, with a process id and a key.
            data[8] ^= 0x40 * self.pooler
            if self.cancels_to_lose:
                self.cancels_to_lose -= 1
                data[12] ^= 1
        return data

    def _reply(self, data):
        if self.pooler and (key := data.find(b"K\0\0\0\x0c")) >= 0:
            data[key + 5] ^= 0x40
        return data

    def close(self):
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
