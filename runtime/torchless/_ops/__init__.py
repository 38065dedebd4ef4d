"""One lowering for each operator, by family. Importing this package registers them all."""

import importlib
import pkgutil

from torchless._ops.support.registry import LOWERINGS, Lowering, lowering_of

for _family in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_family.name)

__all__ = ["LOWERINGS", "Lowering", "lowering_of"]
