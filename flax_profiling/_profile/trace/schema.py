"""The parts of XLA's XSpace and HloProto messages that a summary reads.

The classes live in a private descriptor pool, so they cannot clash with TensorFlow's or xprof's.
Fields left out here are skipped by the parser. Text is declared as bytes, because one name that is
not UTF-8 would otherwise fail the whole file.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Message -> (field, number, type). "*" marks a repeated field, "?" a member of the message's oneof.
_MESSAGES = {
    "XSpace": [("planes", 1, "*XPlane"), ("errors", 2, "*bytes"), ("warnings", 3, "*bytes")],
    "XPlane": [
        ("name", 2, "bytes"),
        ("lines", 3, "*XLine"),
        ("event_metadata", 4, "*EventMetadataEntry"),
        ("stat_metadata", 5, "*StatMetadataEntry"),
    ],
    "EventMetadataEntry": [("key", 1, "int64"), ("value", 2, "XEventMetadata")],
    "StatMetadataEntry": [("key", 1, "int64"), ("value", 2, "XStatMetadata")],
    "XLine": [
        ("id", 1, "int64"),
        ("name", 2, "bytes"),
        ("timestamp_ns", 3, "int64"),
        ("events", 4, "*bytes"),  # Parsed one at a time: all at once takes much more memory.
    ],
    "XEvent": [
        ("metadata_id", 1, "int64"),
        ("offset_ps", 2, "int64"),
        ("duration_ps", 3, "int64"),
        ("stats", 4, "*XStat"),
    ],
    "XStat": [
        ("metadata_id", 1, "int64"),
        ("uint64_value", 3, "?uint64"),
        ("int64_value", 4, "?int64"),
        ("str_value", 5, "?bytes"),
        ("bytes_value", 6, "?bytes"),
        ("ref_value", 7, "?uint64"),
    ],
    "XEventMetadata": [("name", 2, "bytes"), ("display_name", 4, "bytes"), ("stats", 5, "*XStat")],
    "XStatMetadata": [("name", 2, "bytes")],
    "HloProto": [("hlo_module", 1, "HloModule")],
    "HloModule": [("computations", 3, "*HloComputation"), ("stack_frame_index", 17, "FrameIndex")],
    "HloComputation": [("instructions", 2, "*HloInstruction"), ("id", 5, "int64")],
    "HloInstruction": [
        ("name", 1, "bytes"),
        ("opcode", 2, "bytes"),
        ("metadata", 7, "OpMetadata"),
        ("id", 35, "int64"),
        ("operand_ids", 36, "*int64"),
        ("called_computation_ids", 38, "*int64"),
    ],
    "OpMetadata": [("op_name", 2, "bytes"), ("stack_frame_id", 15, "int32")],
    # Ids in the frame index count from 1.
    "FrameIndex": [
        ("file_names", 1, "*bytes"),
        ("function_names", 2, "*bytes"),
        ("file_locations", 3, "*FileLocation"),
        ("stack_frames", 4, "*StackFrame"),
    ],
    "FileLocation": [
        ("file_name_id", 1, "int32"),
        ("function_name_id", 2, "int32"),
        ("line", 3, "int32"),
        ("column", 4, "int32"),
    ],
    "StackFrame": [("file_location_id", 1, "int32"), ("parent_frame_id", 2, "int32")],
}


def _build_pool() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="trace.proto", package="trace", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, number, spec in fields:
            field = message.field.add(name=name, number=number)
            field.label = field.LABEL_REPEATED if spec[0] == "*" else field.LABEL_OPTIONAL
            kind = spec.lstrip("*?")
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".trace.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            if spec[0] == "?":
                if not message.oneof_decl:
                    message.oneof_decl.add(name="value")
                field.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return pool


_POOL = _build_pool()


def _message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"trace.{name}"))


XSpace = _message_class("XSpace")
XEvent = _message_class("XEvent")
HloProto = _message_class("HloProto")


def text(value: bytes) -> str:
    """Decodes a text field."""
    return value.decode(errors="replace")
