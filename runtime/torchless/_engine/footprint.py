"""Estimates the memory of a session from its graph's file, without parsing that."""

import re
from pathlib import Path

# The `length` entry of a tensor's external data, in protobuf's encoding. Every large weight is external.
_WEIGHT_LENGTH = re.compile(rb"\n\x06length\x12[\x01-\x14](\d{1,20})")
_EMPTY_SESSION_BYTES = 2**17
_BYTES_PER_GRAPH_BYTE = 16  # nodes, kernels and plans take this much more room than their encoding


def session_bytes(model: Path, with_weights: bool) -> int:
    """Each weight is either mapped or repacked, and so counts once."""
    graph = model.read_bytes()
    weights = sum(map(int, _WEIGHT_LENGTH.findall(graph))) if with_weights else 0
    return weights + _EMPTY_SESSION_BYTES + _BYTES_PER_GRAPH_BYTE * len(graph)
