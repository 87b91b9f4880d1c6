"""The source `fuseline`: the names by which a plugin refers to parts of the compiler."""

_HOME = "fuseline.plugins.built_in"
_KERNELS = "Matmul", "Conv", "Attention"
_STEPS = (  # in the order that they run
    "merge_common_subexpressions",
    "fold_affine_into_weights",
    "merge_sibling_projections",
    "fuse_written_attention",
    "fold_scales_into_attention",
    "split_long_reductions",
    "quantize_weights",
)

COMPONENTS = {
    "kernels": dict.fromkeys(_KERNELS, _HOME),
    "backends": {f"{x}{name}": _HOME for x in ("Cpu", "Cuda", "Metal") for name in _KERNELS},
    "steps": dict.fromkeys(_STEPS, _HOME),
}
