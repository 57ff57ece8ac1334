"""Patches of one result backend."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial, wraps
from typing import Any

import redis
from celery import states
from celery.app.task import Context
from kombu.utils.encoding import ensure_bytes

from .checking import relies_on

#: The last step of a store: on a database, on a key-value store, and on any other backend.
_WRITES = "_update_result", "_set_with_state", "_store_result"


@relies_on("celery.backends.base", "_call_task_errbacks")
def call_errbacks(
    backend: Any, request: Any, error: BaseException, traceback: str | None = None
) -> None:
    """Celery calls error callbacks only together with storing a failure."""
    backend._call_task_errbacks(request, error, traceback)


def around_errbacks(backend: Any, wrap: Callable[[Any], Any]) -> None:
    """They must inherit nothing, also when Celery calls them itself."""
    backend._call_task_errbacks = wrap(backend._call_task_errbacks)


@relies_on("celery.worker.request", "mark_as_failure", "mark_as_revoked")
@relies_on("celery.app.trace", "mark_as_done")
def around_marking(backend: Any, ending: str, around: Callable[..., Any]) -> None:
    """Celery has no signal for some endings of a plain task. `around` takes the call, the request,
    and the result or the error."""
    mark = getattr(backend, f"mark_as_{ending}")

    @wraps(mark)
    def marking(*args: Any, **kwargs: Any) -> Any:
        request = kwargs.get("request") or next((a for a in args if isinstance(a, Context)), None)
        if request is None:
            return mark(*args, **kwargs)
        result = args[1] if args[1:] else kwargs.get("exc")
        return around(partial(mark, *args, **kwargs), request, result)

    setattr(backend, f"mark_as_{ending}", marking)


@relies_on("celery.backends.base", "store_result")
def screen_stores(backend: Any, is_unwanted: Callable[[str, str], bool]) -> None:
    """Celery stores a state under an id whoever has that id now, as for the rest of a failed task's
    chain. `is_unwanted` takes the id and the state."""
    stock = backend.store_result

    @wraps(stock)
    def store_result(task_id: str, *args: Any, **kwargs: Any) -> Any:
        state = args[1] if args[1:] else kwargs.get("state", "")
        return None if is_unwanted(task_id, state) else stock(task_id, *args, **kwargs)

    backend.store_result = store_result


@relies_on("celery.backends.base", "_set_with_state", "task_keyprefix")
def store_on_condition(
    backend: Any, condition: Callable[[str, str], Callable[[], bool] | None]
) -> None:
    """Celery's Redis backend looks at the stored state and then writes, however long it stalls in
    between. `condition(id, state)` may give a test that must hold for the write to be made."""
    stock, prefix = backend._set_with_state, ensure_bytes(backend.task_keyprefix)

    def set_with_state(key: bytes, value: Any, state: str) -> Any:
        holds = condition(key.removeprefix(prefix).decode(), state)
        if holds is None:
            return stock(key, value, state)

        # From Celery 5.7 on, a failure may have an expiry of its own.
        own = getattr(backend, "failure_expires", None) if state == states.FAILURE else None
        expires = backend.expires if own is None else own

        def write(pipe: Any) -> None:  # It is called again if the key changes meanwhile.
            pipe.multi()
            if holds():
                pipe.set(key, value, ex=expires or None)
                pipe.publish(key, value)
            try:
                pipe.execute()
            except redis.WatchError as error:
                # redis-py calls a lost connection this too, and would try again without a pause.
                if isinstance(error.__context__, redis.ConnectionError | redis.TimeoutError):
                    raise error.__context__ from None
                raise

        return backend.ensure(backend.client.transaction, (write, key))

    backend._set_with_state = set_with_state


@relies_on("celery.backends.base", "_set_with_state", "_store_result")
def before_writes(backend: Any, call: Callable[[], None]) -> None:
    """Celery connects and reads before it writes a result. `call` comes as late as the backend
    allows, and may raise. On a database, that is inside the transaction."""
    name = next(filter(partial(hasattr, backend), _WRITES), None)
    if name is None:
        return
    stock = getattr(backend, name)

    def write(*args: Any, **kwargs: Any) -> Any:
        call()
        return stock(*args, **kwargs)

    setattr(backend, name, write)


@relies_on("celery.backends.base", "chord_error_from_stack")
def around_chord_errors(backend: Any, around: Callable[..., Any]) -> None:
    """Celery has no signal for a chord that fails, and leaves some of what follows it waiting."""
    backend.chord_error_from_stack = partial(around, backend.chord_error_from_stack)


@relies_on("celery.backends.base", "on_chord_part_return")
def around_chord_members(backend: Any, around: Callable[..., Any]) -> None:
    """If a pool process fails to count a chord's member, its worker does, and may send the body
    with no task running. `around` takes the call that counts, and the member's request."""
    stock = backend.on_chord_part_return

    @wraps(stock)
    def count(request: Any, *args: Any, **options: Any) -> Any:
        return around(partial(stock, request, *args, **options), request)

    backend.on_chord_part_return = count


@relies_on("celery.backends.base", "fallback_chord_unlock")
def around_unlocks(backend: Any, around: Callable[..., Any]) -> None:
    """Celery sends the task that polls a chord before it is known whether the members can be sent.
    `around` takes the call that sends it, and the chord's body."""
    stock = backend.fallback_chord_unlock

    def send(members: Any, body: Any, *args: Any, **options: Any) -> Any:
        return around(partial(stock, members, body, *args, **options), body)

    backend.fallback_chord_unlock = send


@relies_on("celery.backends.base", "apply_chord")
def around_chords(backend: Any, around: Callable[..., Any]) -> None:
    """Celery begins a chord's count anew when it sends the same group again. `around` takes the
    call that begins it, and the group's id."""
    stock = backend.apply_chord

    @wraps(stock)
    def apply_chord(header: Any, *args: Any, **options: Any) -> Any:
        return around(partial(stock, header, *args, **options), header[0])

    backend.apply_chord = apply_chord


@relies_on("celery.backends.base", "_store_result", "_get_result_meta")
def offer_successes(backend: Any, wants: Callable[[Any], Any]) -> None:
    """Celery's Redis backend stores a result in two round trips, whatever has become of the task.
    `wants(request)` may give a function that takes the key and the value, and says whether it has
    stored them in Celery's place."""
    stock = backend._store_result

    def store(id: str, result: Any, state: str, traceback: Any = None, **more: Any) -> Any:
        request: Any = more.get("request")
        if state == states.SUCCESS and (instead := wants(request)) and id == request.id:
            meta = backend._get_result_meta(result, state, traceback, request)
            value = backend.encode({**meta, "task_id": id})
            if instead(backend.get_key_for_task(id).decode(), ensure_bytes(value)):
                return result
        return stock(id, result, state, traceback, **more)

    backend._store_result = store


class _Pipeline(redis.client.Pipeline):
    around: Callable[..., Any]

    def execute(self, raise_on_error: bool = True) -> Any:
        commands, execute = self.command_stack, super().execute

        def once() -> Any:
            self.command_stack = list(commands)  # A failure empties it.
            return execute(raise_on_error)

        return once() if self.watching else self.around(once)


def around_commands(backend: Any, around: Callable[..., Any]) -> None:
    """A command that fails must be repeated by itself: Celery makes a chord's error of any failure
    that it catches. `around` takes a call and its arguments."""
    client, make = backend.client, backend.client.pipeline

    def pipeline(*args: Any, **kwargs: Any) -> Any:
        made = make(*args, **kwargs)
        made.__class__, made.around = _Pipeline, around
        return made

    client.execute_command, client.pipeline = partial(around, client.execute_command), pipeline
    client.transaction = partial(around, client.transaction)


@relies_on("celery.result", "wait_for_pending", "iter_native")
def around_waits(backend: Any, around: Callable[..., Any]) -> None:
    """Celery subscribes and then reads the result, without waiting for the subscription to hold."""
    for name in ("wait_for_pending", "iter_native"):  # For one result, and for a group.
        setattr(backend, name, partial(around, getattr(backend, name)))


@relies_on("celery.backends.asynchronous", "_pending_messages", "on_state_change")
def screen_pushes(backend: Any, is_outdated: Callable[[Any], bool]) -> None:
    """Pass over outdated results, both as they are read and as they leave Celery's buffer."""
    consumer, buffer = backend.result_consumer, backend._pending_messages
    hear, take = consumer.on_state_change, buffer.take

    def on_state_change(meta: Any, push: Any) -> None:
        if push is None or not is_outdated(meta):
            hear(meta, push)

    def take_current(*args: Any) -> Any:
        while is_outdated(meta := take(*args)):  # It raises when there is none.
            pass
        return meta

    consumer.on_state_change, buffer.take = on_state_change, take_current


@relies_on("celery.backends.base", "_cache", "_forget")
def forget_all(backend: Any, ids: Sequence[str]) -> None:
    """Celery forgets one result at a time, on a database with a new connection for each."""
    kind = f"{type(backend).__module__}.{type(backend).__name__}" if len(ids) > 1 else ""
    if kind == "celery.backends.redis.RedisBackend":
        backend.client.delete(*map(backend.get_key_for_task, ids))
    elif kind == "celery.backends.database.DatabaseBackend":
        with closing(backend.ResultSession()) as session:
            session.query(backend.task_cls).filter(backend.task_cls.task_id.in_(ids)).delete()
            session.commit()
    else:
        for id in ids:
            backend.forget(id)
    for id in ids:
        backend._cache.pop(id, None)


@relies_on("celery.backends.redis", "_pubsub", "reconnect_on_error")
@relies_on("celery.backends.asynchronous", "_pending_results")
def drop_buffered(backend: Any, ids: Sequence[str]) -> None:
    """Drop the results that were pushed to this process earlier, which `forget` leaves."""
    consumer = getattr(backend, "result_consumer", None)
    if consumer and getattr(consumer, "_pubsub", None):
        # redis-py reads nothing more once it takes itself for unsubscribed from everything.
        consumer.consume_from(__name__)
        with consumer.reconnect_on_error():
            while consumer._pubsub.connection.can_read(0.01):
                consumer.drain_events(timeout=0.01)
        consumer.cancel_for(__name__)
    for id in ids:
        with suppress(KeyError):
            backend._pending_messages.total -= len(backend._pending_messages.pop(id))
        if consumer and any(id in waiting for waiting in backend._pending_results):
            consumer.consume_from(id)  # `forget` has unsubscribed a result that still waits.


def _no_subscription(task_id: str) -> None:
    pass


@relies_on("celery.backends.redis", "consume_from")
def stop_subscribing(backend: Any) -> None:
    """Celery subscribes to the result of every task that it sends, in case the thread will wait."""
    backend.result_consumer.consume_from = _no_subscription


def has_stopped_subscribing(backend: Any) -> bool:
    consumer = getattr(backend, "result_consumer", None)
    return getattr(consumer, "consume_from", None) is _no_subscription
