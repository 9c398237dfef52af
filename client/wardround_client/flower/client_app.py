"""The installed `ClientApp`. Whatever goes wrong, all that it sends is a typed answer that `release` let out."""

import logging
from collections.abc import Callable

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from wardround.errors import MismatchError
from wardround.protocol import exchange, wire
from wardround.protocol.exchange import Answer
from wardround.protocol.replies import Failure
from wardround.protocol.tasks import TASK, Task
from wardround_client.work.jobs import Jobs

Release = Callable[[Task | None, Answer], Answer]

log = logging.getLogger(__name__)


def client_app(jobs: Jobs, release: Release) -> ClientApp:
    app = ClientApp()

    def send(message: Message, task_id: bytes, task: Task | None, content: Answer) -> Message:
        released = release(task, content)
        if isinstance(released, Failure):
            jobs.forget(task_id)
        return _reply(message, released)

    @app.query("start")
    def start(message: Message, context: Context) -> Message:
        encoded = _content(message)
        task_id = exchange.task_id(encoded)
        task = wire.decode(encoded, TASK)
        return send(message, task_id, task, jobs.start(task_id, task))

    @app.query("poll")
    def poll(message: Message, context: Context) -> Message:
        task_id = _content(message)
        return send(message, task_id, jobs.task(task_id), jobs.poll(task_id))

    @app.query("cancel")
    def cancel(message: Message, context: Context) -> Message:
        study = _content(message).decode()
        return _reply(message, release(None, jobs.cancel(study)))

    return app


def answer(app: ClientApp, release: Release, message: Message, context: Context) -> Message:
    """Flower's own executor would send an exception's text, which can name a file or a patient."""
    try:
        return app(message, context)
    except MismatchError as error:
        log.warning("A message was refused. %s", error)
        return _reply(message, release(None, exchange.refusal(error)))
    except Exception:
        log.exception("A message was refused.")
        return _reply(message, release(None, Failure(code="message_invalid")))


def _content(message: Message) -> bytes:
    return exchange.join(message.content.config_records)


def _reply(message: Message, content: Answer) -> Message:
    parts = exchange.split(wire.encode(content))
    return Message(RecordDict({name: ConfigRecord(part) for name, part in parts.items()}), reply_to=message)
