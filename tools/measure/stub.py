"""A stock grpcio client whose messages come from the server's reflection, so it needs no protoc."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import grpc
from google.protobuf import descriptor_pool, empty_pb2, message_factory, unknown_fields

PATIENCE = 120  # seconds


def ids(tokens: list[int]) -> dict[str, Any]:
    """A Prompt message of these token ids."""
    return {"tokens": {"ids": tokens}}


def field(packed: bytes, number: int) -> bytes:
    fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(packed))
    return next(each.data for each in fields if each.field_number == number)


def bind(channel: grpc.Channel, path: str, method: Any) -> Callable[..., Any]:
    request = message_factory.GetMessageClass(method.input_type)
    reply = message_factory.GetMessageClass(method.output_type)
    kind = channel.unary_stream if method.server_streaming else channel.unary_unary
    call = kind(path, request.SerializeToString, reply.FromString)
    return lambda timeout=PATIENCE, metadata=None, **fields: call(
        request(**fields), timeout=timeout, metadata=metadata
    )


class Stub(SimpleNamespace):
    """A service's methods, which take a request's fields as keywords."""

    def __init__(self, channel: grpc.Channel, name: str) -> None:
        ask = channel.stream_stream("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo")
        file_containing_symbol = bytes([4 << 3 | 2, len(name)]) + name.encode()
        (reply,) = ask(iter([file_containing_symbol]), timeout=PATIENCE)
        pool = descriptor_pool.DescriptorPool()
        pool.AddSerializedFile(field(field(reply, 4), 1))
        for method in pool.FindServiceByName(name).methods:
            setattr(self, method.name, bind(channel, f"/{name}/{method.name}", method))
