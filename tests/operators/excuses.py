"""The overloads that no row of the table can reach, by the reason, with where they are tested if they are."""

EXCUSES = {
    "Only TorchScript has them, and torch.export does not write them": """
        aten.numpy_T.a aten.matrix_H.a aten.mT.a aten.mH.a aten.index.Tensor_hacked_twin
        aten._unsafe_index.Tensor_hacked_twin aten.index_put.hacked_twin aten._unsafe_index_put.hacked_twin
        aten._index_put_impl.hacked_twin aten.size.int aten.numel.default aten.split.default""",
    "Today's torch.export fails on them, or replaces them as it traces": """
        aten.lift_fresh.default aten.equal.default aten.allclose.default aten.narrow.Tensor
        aten.is_nonzero.default aten._grid_sampler_2d_cpu_fallback.default aten.unique_dim_consecutive.default
        aten.random.from aten.randint_like.Tensor aten.randint_like.Tensor_generator aten.sym_constrain_range.default
        aten.sym_constrain_range_for_size.default prims.copy_strided.default python.xor.default
        python.sym_int.default python.sqrt.default python.not.default python.floor.default python.ceil.default
        python.round.default python.abs.default python.pos.default prims.device_put.default aten.baddbmm.dtype""",
    "torch.export fails on them; conformance/test_torchscript.py has them in traces": """
        aten.linalg_lstsq.default aten.cov.default aten.corrcoef.default""",
    "They stand for an in-place overload, whose name their functional form lacks": """
        aten.floor_divide.Tensor aten.pow.Tensor aten.float_power.Tensor""",
    "They need a package that the exporting environment lacks": """
        torchvision.nms.default torchvision.roi_align.default torchvision.deform_conv2d.default""",
    "Only a model from transformers has it": "transformers.grouped_mm_fallback.default",
    "Only ExecuTorch's runtime gives their answers; conformance/ compares them with it": """
        executorch_prim.et_copy_index.default executorch_prim.truncdiv.default
        executorch_prim.choose_qparams_per_token.default llama.custom_quantized_sdpa.default llama.fallback.default
        llama.fast_hadamard_transform.default quantized_decomposed.quantize_per_tensor.Tensor
        quantized_decomposed.dequantize_per_tensor.Tensor quantized_decomposed.choose_qparams.Tensor
        quantized_decomposed.add.default quantized_decomposed.mixed_mm.default
        quantized_decomposed.mixed_linear.default xnnpack.round_per_token.default xnnpack.linear_dynamic.default
        xnnpack.linear_4bit.default xnnpack.argmax_in_windows.default""",
    "Only the packed weights of a .ptl lead to them; tests/runtime/test_mobile.py has those": """
        qnnpack.round_bias.default qnnpack.linear_dynamic.default qnnpack.recurrent.default""",
}
