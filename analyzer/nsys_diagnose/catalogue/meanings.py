"""The meanings of calls, frameworks, ranges and kernels, by name, and the tests that need more than a pattern."""

import re

from nsys_diagnose.catalogue.kernel_names import qualified_name
from nsys_diagnose.catalogue.matching import NamePattern, matches_user_pattern
from nsys_diagnose.catalogue.table import load
from nsys_diagnose.model.breakdown import Pass

_CALLS = load("calls")
MPI_COLLECTIVE = _CALLS.words("mpi_collective")
MPI_SEND = _CALLS.words("mpi_send")
MPI_RECEIVE = _CALLS.words("mpi_receive")
MPI_POSTED_RECEIVE = _CALLS.words("mpi_posted_receive")
SETUP_OVERHEAD = _CALLS.words("setup_overhead")
BUFFER_OVERHEAD = _CALLS.words("buffer_overhead")
PREFETCH_CALL = _CALLS.words("prefetch")
NOT_OVERHEAD = _CALLS.words("not_overhead")
GRAPH_LAUNCH_CALL = _CALLS.words("graph_launch")
HOST_CALLBACK_CALL = _CALLS.words("host_callback")
REQUEST_WAIT_CALL = _CALLS.words("request_wait")
SOCKET_CALL = _CALLS.words("socket")
LOAD_CALL = _CALLS.words("load")
COMPILED_LOAD_CALL = _CALLS.words("compiled_load")
CHILD_PROCESS_CALL = _CALLS.words("child_process")
INTEROP_CALL = _CALLS.words("interop")
SLEEP_CALL = _CALLS.words("sleep")

_CODE = load("code")
SYSTEM_BINARY = re.compile(_CODE.regex("system_binary"))
LIBRARY_BINARY = re.compile(_CODE.regex("library_binary"))
PLUMBING_FUNCTION = re.compile(_CODE.regex("plumbing"))
INLINED_FUNCTION = re.compile(_CODE.regex("inlined"))
HEAP_FUNCTION = re.compile(_CODE.regex("heap"))
SHIM_FUNCTION = re.compile(_CODE.regex("shim"))
PACKAGE_FILE = re.compile(_CODE.regex("package"))
DIRECTIVE_KERNEL = re.compile(_CODE.regex("directive_kernel"))

_FRAMEWORKS = load("frameworks")
FRAMEWORK_NAMES = _FRAMEWORKS.regexes_in("framework")
ENGINE_NAMES = _FRAMEWORKS.regexes_in("engine")
FRAMEWORK_THREADS = _FRAMEWORKS.regexes_in("framework_thread")
ENGINE_THREADS = _FRAMEWORKS.regexes_in("engine_thread")
OPTIMIZER_NAMES = _FRAMEWORKS.regexes_in("optimizer")
BATCH_OPERATORS = _FRAMEWORKS.regexes_in("batch_operator")
TRITON_KERNEL = _FRAMEWORKS.regex("triton")
OPTIMIZER_RANGE = _FRAMEWORKS.regex("optimizer_step")
OPTIMIZER_WORK_RANGE = _FRAMEWORKS.regex("optimizer_work")
PYTHON_THREAD = _FRAMEWORKS.regex("python_thread")
GRADIENT_OPERATOR = _FRAMEWORKS.regex("gradient_operator")
DDP_RANGE = _FRAMEWORKS.regex("ddp")
DDP_FORWARD_RANGE = _FRAMEWORKS.regex("ddp_forward")
FUSABLE_OPTIMIZERS = frozenset(("Adam", "AdamW", "SGD", "Adagrad"))  # no other in torch.optim takes `fused`

_RANGES = load("ranges")
LOADER_RANGE = _RANGES.words("loader")
NOT_LOADER_RANGE = _RANGES.words("not_loader")
WORKER_WAIT_RANGE = _RANGES.words("worker_wait")
INLINE_LOADER_RANGE = _RANGES.words("inline_loader")
REPORTING_RANGE = _RANGES.words("reporting")
DALI_RANGE = _RANGES.words("dali")
TORCH_LOADER_RANGE = _RANGES.words("torch_loader")
VIDEO_DECODER_RANGE = _RANGES.words("video_decoder")
REQUEST_WAIT_RANGE = _RANGES.words("request_wait")
GARBAGE_COLLECTION_RANGE = _RANGES.words("garbage_collection")
COLLECTIVE_RANGE = _RANGES.words("collective")
SETUP_RANGE = _RANGES.words("setup")
STEP_RANGE = _RANGES.words("step")
NOT_STEP_RANGE = _RANGES.words("not_step")
WARM_UP_RANGE = _RANGES.words("warm_up")
LAYER_RANGE = _RANGES.words("layer")
OPTIMIZER_PASS_RANGE = _RANGES.words("optimizer")
ATTENTION_RANGE = _RANGES.words("attention")
FALLEN_BACK_ATTENTION_OPERATOR = _RANGES.words("fallen_back_attention")
MULTI_HEAD_ATTENTION_OPERATOR = _RANGES.words("multi_head_attention")
PREFILL_RANGE = _RANGES.words("prefill")
DECODE_RANGE = _RANGES.words("decode")
SINGLE_PASS_RANGE = _RANGES.words("single_pass")
PHASE_RANGE = _RANGES.words("phase")
STEP_PART_RANGE = LOADER_RANGE | NOT_LOADER_RANGE | _RANGES.words("step_part")
OCCASIONAL_WORK = dict(_RANGES.words_in("occasional"))
OPERATOR_RANGE = _RANGES.regex("operator")
CONVOLUTION_RANGE = _RANGES.regex("convolution")
NUMBERED_LAYER_RANGE, KEEPS_GRAPH_RANGE = map(_RANGES.regex, ("numbered_layer", "keeps_graph"))
# Where a name fits several, the first holds.
PASS_RANGES = (
    (Pass.PREFILL, PREFILL_RANGE),
    (Pass.DECODE, NamePattern(DECODE_RANGE.phrases, ignoring=VIDEO_DECODER_RANGE.phrases)),
    (Pass.BACKWARD, _RANGES.words("backward")),
    (Pass.OPTIMIZER, OPTIMIZER_PASS_RANGE),
    (Pass.FORWARD, _RANGES.words("forward")),
    (Pass.INPUT, LOADER_RANGE),
)

_KERNELS = load("kernels")
ALL_REDUCE_KERNEL = _KERNELS.words("all_reduce")
POINT_TO_POINT_KERNEL = _KERNELS.words("point_to_point")
AUTOTUNE_KERNEL = _KERNELS.words("autotune")
INITIALIZER_KERNEL = _KERNELS.words("initializer")
DECODING_KERNEL = _KERNELS.words("decoding")
BACKWARD_KERNEL = _KERNELS.words("backward")
GRADIENT_KERNEL = _KERNELS.words("gradient")
WEIGHT_REDUCTION_KERNEL = _KERNELS.words("weight_reduction")
LAYOUT_KERNEL = _KERNELS.words("layout")
UNFOLD_KERNEL = _KERNELS.words("unfold")
SPLIT_K_KERNEL = _KERNELS.words("split_k")
TILED_GRID_KERNEL = _KERNELS.regex("tiled_grid")
WIDENING_KERNEL = _KERNELS.regex("widening")
CUDNN_FFT_KERNEL = _KERNELS.words("cudnn_fft")
SOFTMAX_KERNEL = _KERNELS.words("softmax")
EXP_KERNEL = _KERNELS.words("exp")
NOT_ATTENTION_KERNEL = _KERNELS.words("not_attention")
INFERENCE_NORM_KERNEL = _KERNELS.words("inference_norm")
TRAINING_KERNEL = _KERNELS.words("gradient") | _KERNELS.words("update")
FOREACH_STEP_KERNEL = _KERNELS.words("foreach_step")
ADAPTIVE_STEP_KERNEL = _KERNELS.words("adaptive_step")
ONE_GENERATION_KERNEL = re.compile(_KERNELS.regex("one_generation"))
QUANTISED_KERNEL = _KERNELS.words("quantised")
EMBEDDING_TABLE_KERNEL = _KERNELS.regex("embedding_table")
FILL_KERNEL = _KERNELS.regex("fill")
CUDNN_HELPER_KERNEL = _KERNELS.regex("cudnn_helper")
NAN_TEST_KERNEL = _KERNELS.regex("nan_test")
ANY_REDUCTION_KERNEL = _KERNELS.regex("any_reduction")
SCALER_TEST_KERNEL = _KERNELS.regex("scaler_test")
SCALING_KERNEL = _KERNELS.regex("scaling")
THRUST_KERNEL = _KERNELS.regex("thrust")
AWAITED_KERNEL = _KERNELS.regex("awaited")
SORT_PASS_KERNEL = re.compile(_KERNELS.regex("sort_pass"))
PYTORCH_KERNEL = _KERNELS.regex("pytorch")
REDUCING_KERNEL = ALL_REDUCE_KERNEL | _KERNELS.words("reduce_scatter")
FILLING_KERNEL = INITIALIZER_KERNEL | _KERNELS.words("random")
INDUCTOR_PREFIX = re.compile(_KERNELS.regex("inductor"))
_COLLECTIVE_FUNCTION = ALL_REDUCE_KERNEL | _KERNELS.words("collective")
_COLLECTIVE_NAMESPACE = _KERNELS.regex("collective_namespace")
_LIBRARY_KERNEL = _KERNELS.regex("library")


def is_collective(name: str, user_pattern: str | None = None) -> bool:
    """Whether the kernel communicates with other GPUs: the one test for the ledger, the families and the advice.

    The catalogue reads only the function's name, so that an argument's type cannot make a kernel a collective.
    """
    if user_pattern and matches_user_pattern(name, user_pattern):
        return True
    qualified = qualified_name(name)
    if INDUCTOR_PREFIX.match(qualified):
        return False
    function = qualified.rpartition("::")[2]
    return bool(re.search(_COLLECTIVE_NAMESPACE, qualified)) or _COLLECTIVE_FUNCTION.search(function)


def is_library(name: str) -> bool:
    """Whether the kernel is somebody else's, so that the user cannot change its code."""
    return re.search(_LIBRARY_KERNEL, name) is not None and not re.search(FRAMEWORK_NAMES["Numba"], name)
