"""The namespaces and prefixes, of kernels or ranges, that give a framework away. Matched as they are written."""

FRAMEWORK_NAMES = {
    "PyTorch": r"\bat::|\bc10::|^triton_(poi|red|per|tem)_|^aten::",
    "TensorFlow": r"tensorflow::|Eigen::GpuDevice",
    "JAX": r"^Xla[A-Z]|^(loop|input|wrapped|gemm)_\w*fusion|^fusion(_\d+)?$",
    "OpenMP": r"^__omp_offloading_|^nvkernel_\w+_F\d+L\d+",
    "OpenACC": r"^\w+_\d+_gpu(__red)?(\(|$)",
}
