"""The ATen operators that reach our kernels through PyTorch's ONNX exporter."""

from __future__ import annotations

# Those whose kernels gain the most from tuning.
PRODUCTS = frozenset(
    """
    addmm baddbmm bmm convolution dot mm mv _native_multi_head_attention
    _transformer_encoder_layer_fwd
    _scaled_dot_product_cudnn_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
    """.split()  # noqa: SIM905
)
# An operator's in-place form is taken with it.
TAKEN = PRODUCTS | frozenset(
    """
    abs acos add addcdiv addcmul asin atan bitwise_and bitwise_not bitwise_or bitwise_xor ceil
    clamp clamp_max clamp_min cos cosh div elu eq erf exp floor floor_divide ge gelu glu gt
    hardsigmoid hardswish hardtanh isinf isnan le leaky_relu lerp log log1p log2 logical_and
    logical_not logical_or logical_xor lt masked_fill maximum minimum mish mul ne neg pow
    _prelu_kernel reciprocal relu round rsqrt rsub sigmoid sign silu sin sinh softplus sqrt sub tan
    tanh where

    all amax amin any argmax argmin cumsum linalg_vector_norm logsumexp max mean min std sum topk
    var var_mean _log_softmax _safe_softmax _softmax

    cudnn_batch_norm native_batch_norm _native_batch_norm_legit_no_training native_group_norm
    native_layer_norm _fused_rms_norm _weight_norm_interface

    _adaptive_avg_pool2d avg_pool2d avg_pool3d max_pool2d_with_indices max_pool3d_with_indices
    upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d

    alias cat clone constant_pad_nd copy detach embedding expand flip gather index index_select
    lift_fresh permute pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d repeat
    replication_pad2d roll select slice split split_with_sizes squeeze stack t transpose tril triu
    unbind unsqueeze view _reshape_alias _to_copy _unsafe_view

    arange empty empty_like eye fill full full_like new_empty new_full new_ones new_zeros ones
    ones_like scalar_tensor zero zeros zeros_like
    """.split()  # noqa: SIM905
)
