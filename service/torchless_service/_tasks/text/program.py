"""Calls a text model's program with rows of tokens, padded to sizes that it accepts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import torchless
from torchless_service._host.assets import AssetError
from torchless_service._models.loaded import LoadedModule
from torchless_service._tasks.signature import Input, Signature, is_float
from torchless_service._tasks.text.tokens import Tokens

IDS = "input_ids"
MASK = "attention_mask"
TYPES = "token_type_ids"
_POSITIONS = "position_ids"
_ROLES = {IDS: IDS, MASK: MASK, TYPES: TYPES, _POSITIONS: _POSITIONS, "input_mask": MASK, "segment_ids": TYPES}


@dataclass(frozen=True)
class TextProgram:
    signature: Signature
    inputs: Mapping[str, Input]
    """By the name that transformers has for each."""
    pad_id: int
    min_rows: int = 1
    min_length: int = 1

    def run(self, loaded: LoadedModule, rows: Sequence[Tokens], stop: torchless.Stop | None = None) -> list[Any]:
        """Padding goes after the text, where it moves no token's position. Rows that must be filled repeat the last."""
        rows = [*rows, *[rows[-1]] * (self.min_rows - len(rows))]
        lengths = np.array([len(row.ids) for row in rows])
        positions = np.arange(max(lengths.max(), self.min_length))
        mask = positions < lengths[:, None]
        tensors = {}
        for role, spec in self.inputs.items():
            tensor = np.full(mask.shape, self.pad_id if role == IDS else 0, spec.dtype or np.int64)
            if role == IDS:
                tensor[mask] = [token for row in rows for token in row.ids]
            elif role == TYPES:
                tensor[mask] = [type_id for row in rows for type_id in row.type_ids]
            else:
                tensor[:] = mask if role == MASK else positions * mask
            tensors[spec.index] = tensor
        return self.signature.run(loaded, tensors, stop)


def input_matchings(signature: Signature) -> list[dict[str, Input]]:
    """The ways to read the inputs, likeliest first: by name, and else by order and dtype. Raises AssetError.

    Without names there may be two, since a model takes the mask before the types and a tokenizer gives it after them.
    """
    named = {_ROLES[spec.name]: spec for spec in signature.tensors if spec.name in _ROLES}
    rest = [spec for spec in signature.tensors if spec.name not in _ROLES and not (spec.is_optional and IDS in named)]
    open_roles = [role for role in (IDS, MASK, TYPES) if role not in named]
    orders = [open_roles]
    if MASK in open_roles and TYPES in open_roles and len(rest) == len(open_roles):
        orders.append([*open_roles[:-2], TYPES, MASK])
    matchings = [named | dict(zip(order, rest, strict=False)) for order in orders]
    fitting = [matching for matching in matchings if IDS in matching and all(map(_fits, matching.items()))]
    if len(rest) > len(open_roles) or (IDS in named and MASK in named and rest) or not fitting:
        found = ", ".join(f"{spec.name} ({spec.dtype}{spec.shape})" for spec in signature.tensors[:6])
        wanted = f"{IDS}, and perhaps {MASK} and {TYPES}, each [batch, length]"
        raise AssetError(f"the program takes {found or 'no tensor'}, where a text model takes {wanted}")
    return fitting


def _fits(item: tuple[str, Input]) -> bool:
    role, spec = item
    if spec.shape is not None and len(spec.shape) != 2:
        return False
    if spec.dtype is None or spec.dtype in (np.int32, np.int64):
        return True
    return role != IDS and (spec.dtype.kind in "iu" or (role == MASK and (spec.dtype == bool or is_float(spec.dtype))))
