"""The messages of `inference.proto`.

They have a pool of their own, since Triton's and KServe's clients put the same names in protobuf's default one.
"""

from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

POOL = descriptor_pool.DescriptorPool()
(_FILE,) = descriptor_pb2.FileDescriptorSet.FromString(Path(__file__).with_name("inference.binpb").read_bytes()).file
POOL.Add(_FILE)

SERVICE = POOL.FindServiceByName("inference.GRPCInferenceService")


def message_type(name: str) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"inference.{name}"))
