"""ExecuTorch's operators for language models, which have eager kernels too. `test_llama.py` has them with state."""

import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401  (registers the operators and their kernels)
import torch

from conformance.case import Case, floats, uniform

llama = torch.ops.llama


def updated(rows, cache, indices):
    by_position = cache.clone()
    by_index = cache.clone()
    llama.update_cache(rows, by_position, 2)
    llama.update_cache_with_indices(rows, by_index, 0, indices)
    return by_position, by_index


def attended(query, keys, values):
    return llama.custom_sdpa(query, keys, values, 2, None, 0.0, True)


def delta_rule(query, key, value, decay, beta, state):
    return llama.channelwise_gated_delta_rule(query, key, value, decay, beta, state)


CASES = [
    Case("update_cache", updated, floats(2, 3, 2, 4), floats(2, 6, 2, 4), torch.tensor([[5, 0, 1], [2, 4, 3]])),
    Case("custom_sdpa", attended, floats(2, 3, 4, 8), floats(2, 6, 2, 8), floats(2, 6, 2, 8)),
    Case(
        "gated-delta-rule",
        delta_rule,
        *floats(3, 2, 2, 3, 4),
        uniform(2, 2, 3, 4),
        uniform(2, 2, 3),
        floats(2, 2, 4, 4),
    ),
]
