"""Which of onnxruntime's graph optimisers a session runs.

onnxruntime takes only a list of those to leave out, so both kinds are named here, and a test fails on any that is
in neither list. An optimiser in use can still be turned off for one graph: because the graph has a pattern that it
is known to get wrong (`_compiler/repairs`), or because the load's check saw it change an answer (`_compiler/checking`).
"""

from collections.abc import Collection, Sequence
from typing import Any

import onnxruntime

from torchless._core.machine import CPU

ALL_OPTIMIZERS = "all optimisers"
PREPACKING = "weight prepacking"

NEVER_USED = (
    "DivMulFusion",  # 1.32 turns `1 / a * b` into `b / a` for integers too
    "DoubleQDQPairsRemover",  # it merges two roundings into one, which loses the coarser
    "FuseReluClip",  # 1.32 fails the load when the bounds are float64 or int32
    "GatherToSliceFusion",  # 1.32 takes a range that descends, or starts below zero, for a slice's bounds
    "LayerNormFusionL1",  # 1.32 takes any power for the square
    "LayerNormFusionL2",
    "MatmulTransposeFusion",  # 1.32 drops the transpose beside a vector, and crashes on one before a Cast
    "NoopElimination",  # 1.32 reads constants as float32, so it drops a float64 `x + 1e-60` or `x * (1 + 1e-9)`
    "SimplifiedLayerNormFusion",  # 1.32 ignores `keepdims`, and leaves an invalid graph for a vector
    "WeightBiasQuantization",  # it quantises float weights unasked, and lets a large bias overflow int32
)
_SLOW_ON_CPU = ("SkipLayerNormFusion",)  # its kernel is slower than the Add and the norm that it replaces

FOLDING = ("ConstantFolding", "ConstantSharing", "CommonSubexpressionElimination")
"""These match no pattern. They run the graph's own kernels, only sooner or less often."""
REWRITING = (
    # Removing nodes that do nothing
    *"""EliminateIdentity EliminateSlice UnsqueezeElimination EliminateDropout ExpandElimination CastElimination
    PreShapeNodeElimination""".split(),
    # Shapes and layouts
    *"""ReshapeFusion SliceConcatToSpaceToDepthFusion GatherSliceToSplitFusion TransposeOptimizer
    TransposeOptimizer_CPUExecutionProvider NchwcTransformer NhwcTransformer""".split(),
    # Convolutions
    *"ConvAddFusion ConvMulFusion ConvBNFusion Pad_Fusion ConvActivationFusion ConvAddActivationFusion".split(),
    # Matrix products
    *"""GemmSumFusion GemmTransposeFusion MatMul_BatchNormalization_Fusion MatMulAddFusion GemmActivationFusion
    MatMulScaleFusion MatMulActivationFusion""".split(),
    # Transformers' layers
    *"""GeluFusionL1 GeluFusionL2 FastGeluFusion QuickGeluFusion BiasGeluFusion SwiGluFusion AttentionFusion
    EmbedLayerNormFusion SkipLayerNormFusion BiasSkipLayerNormFusion BiasSoftmaxFusion BiasDropoutFusion
    GroupQueryAttentionFusion GroupQueryAttentionPreNormFusion""".split(),
    # Quantised graphs
    *"""ClipQuantRewrite ReluQuantRewrite QDQPropagationTransformer WhereDummyDq QDQS8ToU8Transformer
    QDQSelectorActionTransformer QDQFinalCleanupTransformer MatMulIntegerToFloatFusion DynamicQuantizeMatMulFusion
    MatMulNBitsFusion""".split(),
    # Others
    *"NotWhereFusion LabelEncoderFusion FuseFp16InitializerToFp32NodeTransformer".split(),
)

_FLOAT32_ACCURACY = "1"


def configure(options: Any, providers: Sequence[str], turned_off: Collection[str]) -> list[str]:
    """Sets the session options that concern optimisers. Returns the names for `disabled_optimizers`."""
    if ALL_OPTIMIZERS in turned_off:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if PREPACKING in turned_off:
        options.add_session_config_entry("session.disable_prepacking", "1")
    # By default, a product with quantised weights has its float activations rounded to 8 bits as well.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", _FLOAT32_ACCURACY)
    slow = _SLOW_ON_CPU if list(providers) == [CPU] else ()
    return [*NEVER_USED, *slow, *turned_off]
