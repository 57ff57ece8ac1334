"""What the kit puts in the place of the broker and of the ledger's Redis."""

from collections.abc import Callable
from typing import Any, ClassVar

import fakeredis
from kombu.transport import memory

from .._ledger.ledger import Kept, Ledger, Record
from .._ledger.presence import Presence
from ._clock import FakeClock

# fakeredis has no way to set its clock, so each script is handed the time among its arguments.
_FAKE_TIME = """
local real_call = redis.call
local redis = setmetatable({call = function(command, ...)
  if command == 'TIME' then return cjson.decode(ARGV[5]).fake_time end
  return real_call(command, ...)
end}, {__index = redis})
"""


class FakeLedger(Ledger):
    """The real scripts on fakeredis. `around` stands around each call: it takes the script's name,
    its arguments and the call itself."""

    def __init__(
        self,
        clock: FakeClock,
        around: Callable[[str, Record, Callable[[], Record]], Record],
        **settings: Any,
    ) -> None:
        super().__init__(fakeredis.FakeRedis(server=fakeredis.FakeServer()), **settings)
        self._clock, self._around = clock, around

    def _register(self, script: str) -> Any:
        self._scripts[script] = self.client.register_script(
            _FAKE_TIME + super()._register(script).script
        )
        return self._scripts[script]

    def run(self, script: str, kept: Kept | None = None, /, **args: Any) -> Record:
        # The ledger orders sends and cancels by their millisecond.
        if script in ("publish", "cancel"):
            self._clock.advance(0.001)
        real = super().run

        def call() -> Record:
            now = self._clock.now()
            time = [str(int(now.replace(microsecond=0).timestamp())), str(now.microsecond)]
            return real(script, kept, **args, fake_time=time)

        return self._around(script, args, call)


class StillPresence(Presence):
    """Sends no heartbeat and hears no push by itself, so that every run is the same."""

    def _listen(self) -> None:
        self.listening.set()

    def _pulse(self) -> None:
        pass


class _Channel(memory.Channel):
    def basic_publish(self, message: Any, exchange: str, routing_key: str, **_: Any) -> None:
        if "task" in message["headers"]:  # Not an event or a control command.
            message["properties"]["delivery_info"].update(
                exchange=exchange, routing_key=routing_key
            )
            Broker.deliver(message)


class Broker(memory.Transport):
    """Hands each task message to the kit, whatever its queue."""

    Channel = _Channel
    #: Set by the kit that is in use.
    deliver: ClassVar[Callable[[dict[str, Any]], object]]
