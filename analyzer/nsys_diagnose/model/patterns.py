"""What names mean. The patterns ignore case, and are valid for both `re` and polars."""

from collections.abc import Iterable
from typing import NamedTuple

import polars as pl

from nsys_diagnose.model.errors import OptionError

# Matched against the function's own name, so that an argument type cannot make a kernel a collective.
COLLECTIVE_KERNEL = (
    r"^nccl|^rccl|nvshmem|deep_ep::|cross_device_reduce|(one|two)_?shot_?all_?reduce|multimem_all_|^mscclpp"
)
POINT_TO_POINT_KERNEL = r"SendRecv|_(Send|Recv)(_|\(|$)"
AUTOTUNE_KERNEL = r"RepeatBufferKernel|redzone_?(checker|allocator)|DelayKernel|xla_\w+_comparison"
OPTIMIZER = r"multi_tensor_apply|adam|sgd|lamb_|^optim"

LOADER_RANGE = (
    r"data[ _.-]?(load|fetch|wait|iter|read|prep)|(^|[^a-z])(load|loading|fetch|get|next|read|wait|waiting|prepare)"
    r"[ _.-]?(for[ _.-]|the[ _.-]|next[ _.-])?(data|batch|input|sample)(e?s|set)?($|[^a-z])"
    r"|batch[ _.-]?(load|fetch|generator)|iteratorgetnext|input[ _.-]?pipeline|^\[dali\]|^data$"
)
WORKER_WAIT_RANGE = r"MultiProcessingDataLoaderIter|iteratorgetnext"
COLLECTIVE_RANGE = (
    r"^p?mpi[_:]|^nccl|^gloo|^c10d::|^nvshmem|^ucp_|all[ _-]?reduce|all[ _-]?gather|reduce[ _-]?scatter"
    r"|all[ _-]?to[ _-]?all|halo[ _-]?exchange|(^|[^a-z])barrier($|[^a-z])"
)
SETUP_RANGE = (
    r"^p?mpi[_:](init|finalize)|^ncclcomm(init|destroy|split|finalize|abort)|^xla(compile|autotun|pass|emit)"
    r"|dynamo_timed|compile_inner|^jit[ _]?compil|^compil(e|ing|ation)($|[^a-z])|init_process_group"
)
# Host work with one of these names is not data loading, even if an upload follows it.
NOT_LOADER_RANGE = (
    r"checkpoint|ckpt|(^|[^a-z])(sav(e|ing)|log(ging)?|gc|metrics?|plot)($|[^a-z])|garbage|optim|post[ _-]?process"
)
STEP_RANGE = r"(^|[^a-z])(train(ing)?|profiler|time|global|mini)?[ _]?(step|iter|iteration|batch)[^a-z]*$"
STEP_PART_RANGE = rf"{LOADER_RANGE}|{NOT_LOADER_RANGE}|copy|micro"
# These repeat inside one step, within a library, or before each run, whether or not the program has a loop.
NOT_STEP_RANGE = (
    r"::|warm[ _-]?up|layer|block|attention|attn|softmax|matmul|^nccl|^p?mpi[_:]|^cu(blas|dnn|fft)|^xla|^\[dali\]"
)
SINGLE_PASS_RANGE = r"(^|[^a-z])(forward|backward|fwd|bwd|prefill)($|[^a-z])"
PHASE_RANGE = (
    r"^(train(ing)?|val(id(ate|ation)?)?|eval(uat(e|ion))?|test(ing)?|prefill|decod(e|ing)|inference|warm[ _-]?up)"
    r"([ _-]?(step|loop|epoch|phase|batch))?[^a-z]*$"
)
# What a program does every so many steps, by the names of its ranges.
OCCASIONAL_WORK = {
    "a checkpoint": r"checkpoint|ckpt|(^|[^a-z])sav(e|ing)",
    "evaluation": r"(^|[^a-z])(eval|valid|val$|val[^a-z]|test)",
    "garbage collection": r"(^|[^a-z])gc($|[^a-z])|garbage",
}

FRAMEWORK_NAMES = {
    "PyTorch": r"\bat::|\bc10::|^triton_(poi|red|per|tem)_|^aten::",
    "TensorFlow": r"tensorflow::|Eigen::GpuDevice",
    "JAX": r"^Xla[A-Z]|^(loop|input|wrapped|gemm)_\w*fusion|^fusion(_\d+)?$",
}


def matches(column: str, pattern: str) -> pl.Expr:
    return pl.col(column).cast(pl.String).str.contains(f"(?i){pattern}")


def named(frame: pl.DataFrame, column: str, pattern: str) -> pl.DataFrame:
    """The rows whose `column` matches. The pattern runs once for each distinct name, not for each row."""
    dtype = frame.schema[column]
    distinct = pl.Series(dtype.categories, dtype=dtype) if isinstance(dtype, pl.Enum) else frame[column].unique()
    names = distinct.to_frame(column).filter(matches(column, pattern))
    return frame.filter(pl.col(column).is_in(names[column].implode())) if names.height else frame.clear()


class UserPatterns(NamedTuple):
    """For the names that our own patterns miss."""

    data_loading: str | None
    collectives: str | None


def any_of(given: Iterable[str]) -> str | None:
    """One pattern for the user's own, each checked."""
    patterns = list(given)
    for pattern in patterns:
        try:
            if pl.Series([""]).str.contains(f"(?i){pattern}").item():
                raise OptionError(f"the pattern {pattern!r} matches every name; make it narrower")
        except (pl.exceptions.PolarsError, UnicodeError) as error:
            raise OptionError(
                f"the pattern {pattern!r} is not a regular expression; escape any of ( [ * + with a backslash"
            ) from error
    return "|".join(f"(?:{pattern})" for pattern in patterns) or None
