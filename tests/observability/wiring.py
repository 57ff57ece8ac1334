"""Imported by workers alone: every integration at once, each writing to a local file."""

import json
import logging
import os
from pathlib import Path

import sentry_sdk
from celery import current_app
from opentelemetry import trace
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.transport import Transport

from budgeted_tasks import opentelemetry, prometheus
from tests.harness.app import app


def write(kind, entry):
    with (Path(current_app.conf.test_folder) / f"{kind}.jsonl").open("a") as file:
        file.write(json.dumps(entry, default=str) + "\n")


class Records(logging.Handler):
    def emit(self, record):
        if hasattr(record, "budget"):
            fields = json.loads(json.dumps(record.budget))  # A JSON formatter needs no help.
            write("logs", {**fields, "level": record.levelname, "line": self.format(record)})


class Events(Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            write("sentry", event)


class Spans(SpanExporter):
    def export(self, spans):
        for span in spans:
            write("spans", json.loads(span.to_json()))


logging.getLogger("budgeted_tasks").addHandler(Records())

# Before version 3, Sentry made an event of each error in the log unless told not to.
as_before = [LoggingIntegration(level=None, event_level=logging.ERROR)]
sentry_sdk.init(
    transport=Events(),
    traces_sample_rate=1.0,
    integrations=as_before if os.environ.get("TEST_SENTRY_READS_LOGS") else [],
)

provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(Spans()))
trace.set_tracer_provider(provider)
CeleryInstrumentor().instrument()  # First, which is the harder order.
for _ in range(2):
    opentelemetry.instrument()
    prometheus.instrument(app, port=os.environ["TEST_METRICS_PORT"])
