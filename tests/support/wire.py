"""Bytes in and out of a codec, with no server between."""

import json

from treadle.core._exchange import Declaration, Request
from treadle.models._model import Model

ADD = Declaration("add", "Add two numbers.", {"type": "object", "properties": {"a": {"type": "integer"}}})


def model_for(vendor, name="test", **options):
    return Model(f"{vendor}:{name}", base_url="http://127.0.0.1:9", **options)


def read(model, *chunks, tools=(ADD,)):
    """The reply in a response's chunks, and the deltas on the way."""
    reader = model._codec.reader(Request((), tools=tools))
    deltas = [delta for chunk in chunks for delta in reader.feed(chunk)]
    return reader.finish(), deltas


def decode(vendor, *chunks, **options):
    return read(model_for(vendor), *chunks, **options)[0]


def encoded(model, request, *, stream=False, cap=None):
    return model._codec.body(model.prepare(request), stream=stream, cap=cap)


def body_of(model, *messages, stream=False, cap=None, **request):
    return json.loads(encoded(model, Request(messages, **request), stream=stream, cap=cap))


def sse(*events):
    return "".join(f"data: {e if isinstance(e, str) else json.dumps(e)}\n\n" for e in events).encode()
