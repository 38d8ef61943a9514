"""The namespaces and prefixes, of kernels or ranges, that give a framework away. Matched as they are written."""

FRAMEWORK_NAMES = {
    "PyTorch": r"\bat::|\bc10::|^triton_(poi|red|per|tem)_|^aten::",
    "TensorFlow": r"tensorflow::|Eigen::GpuDevice",
    "JAX": r"^Xla[A-Z]|^(loop|input|wrapped|gemm)_\w*fusion|^fusion(_\d+)?$",
}
