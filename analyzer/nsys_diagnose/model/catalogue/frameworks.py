"""The namespaces and prefixes, of kernels or ranges, that give a framework away. Matched as they are written."""

FRAMEWORK_NAMES = {
    "PyTorch": r"\bat::|\bc10::|^triton_(poi|red|per|tem)_|^aten::",
    "TensorFlow": r"tensorflow::|Eigen::GpuDevice",
    "JAX": r"^Xla[A-Z]|^(loop|input|wrapped|gemm)_\w*fusion|^fusion(_\d+)?$",
    "OpenMP": r"^__omp_offloading_|^nvkernel_\w+_F\d+L\d+",
    "OpenACC": r"^\w+_\d+_gpu(__red)?(\(|$)",
}
VLLM_NAME = r"\bvllm::"
ADAM_NAME = r"Adam"
DDP_RANGE = r"^DistributedDataParallel\b|\breducer::"
GRADIENT_HOOK_RANGE = r"\bAccumulateGrad\b"  # where DistributedDataParallel reduces a bucket that has become ready
TENSOR_PARALLEL_RANGE = r"(Row|Column|Vocab)Parallel|(Model|Sequence)ParallelRegion|^vllm::all_(reduce|gather)"
