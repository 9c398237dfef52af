"""The installed `ClientApp`. Whatever goes wrong, all that it sends is a typed answer."""

import logging
from collections.abc import Callable

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from wardround.errors import MismatchError
from wardround.protocol import exchange, wire
from wardround.protocol.exchange import Answer
from wardround.protocol.replies import Failure
from wardround.protocol.tasks import TASK
from wardround_client.jobs import Jobs

log = logging.getLogger(__name__)


def client_app(jobs: Jobs) -> ClientApp:
    app = ClientApp()

    @app.query("start")
    def start(message: Message, context: Context) -> Message:
        return _obey(message, lambda task: jobs.start(exchange.task_id(task), wire.decode(task, TASK)))

    @app.query("poll")
    def poll(message: Message, context: Context) -> Message:
        return _obey(message, jobs.poll)

    @app.query("cancel")
    def cancel(message: Message, context: Context) -> Message:
        return _obey(message, jobs.cancel)

    return app


def answer(app: ClientApp, message: Message, context: Context) -> Message:
    """Flower's own executor would send an exception's text, which can name a file or a patient."""
    try:
        return app(message, context)
    except MismatchError as error:
        log.warning("A message was refused. %s", error)
        return _reply(message, exchange.refusal(error))
    except Exception:
        log.exception("A message was refused.")
        return _reply(message, Failure(code="message_invalid"))


def _obey(message: Message, order: Callable[[bytes], Answer]) -> Message:
    return _reply(message, order(exchange.join(message.content.config_records)))


def _reply(message: Message, content: Answer) -> Message:
    parts = exchange.split(wire.encode(content))
    return Message(RecordDict({name: ConfigRecord(part) for name, part in parts.items()}), reply_to=message)
