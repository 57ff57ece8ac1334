"""A broker that accepts no message."""

import contextlib

import pytest
from kombu.exceptions import OperationalError
from kombu.transport import memory


class Refusing(memory.Transport):
    class Channel(memory.Channel):
        def basic_publish(self, *args, **kwargs):
            raise OperationalError("refused")


@contextlib.contextmanager
def refused(stack):
    """The send that is made inside must fail."""
    broker = stack.config["broker_url"]
    stack.connect(broker_url="memory://", broker_transport=f"{__name__}:Refusing")
    with pytest.raises(OperationalError):
        yield
    stack.connect(broker_url=broker, broker_transport=None)
