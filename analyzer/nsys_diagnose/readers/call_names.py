"""What CUDA and OS calls do, by name. Numeric type codes disagree between versions; names do not."""

import re

from nsys_diagnose.model.trace import CallKind, OsKind

_SUFFIX = re.compile(r"(_v\d+|_ptsz|_ptds)+$")

# The first match wins.
_CUDA_CALLS = (
    (CallKind.OTHER, r"LaunchHostFunc|Graph(Exec)?(Add|Kernel|Mem)|GetLoadingMode"),
    (CallKind.LAUNCH, r"^cu(da)?(Graph)?Launch"),
    (CallKind.ASYNC_COPY, r"^cu(da)?Memcpy.*Async"),
    (CallKind.COPY, r"^cu(da)?Memcpy"),
    (CallKind.MEMSET, r"^cu(da)?Memset"),
    (CallKind.DEVICE_SYNC, r"(Device|Ctx|Thread)Synchronize"),
    (CallKind.STREAM_SYNC, r"StreamSynchronize"),
    (CallKind.EVENT_SYNC, r"EventSynchronize"),
    (CallKind.QUERY, r"(Event|Stream)Query"),
    (CallKind.EVENT_RECORD, r"EventRecord"),
    (CallKind.STREAM_WAIT, r"StreamWaitEvent"),
    (CallKind.CAPTURE_BEGIN, r"StreamBeginCapture"),
    (CallKind.CAPTURE_END, r"StreamEndCapture"),
    (CallKind.FREE, r"^cudaFree(Host|Array)?$|^cuMemFree(Host)?$"),
    (
        CallKind.ALLOCATE,
        r"Malloc|HostAlloc|MemAlloc|FreeAsync|Host(Unr|R)egister|^cuMem(Create|Map|Unmap|Release|SetAccess|Address)"
        r"|MemPoolTrim",
    ),
    (
        CallKind.INITIALIZE,
        r"^cuInit|Ctx(Create|Destroy|Retain)|(Module|Library)(Load|Unload)|^cuLink|GraphInstantiate|GraphUpload"
        r"|Stream(Create|Destroy)|Ipc(Open|Close)|GetDeviceProperties|DeviceReset|EnablePeerAccess|ShareableHandle",
    ),
)
_OS_CALLS = (
    (
        OsKind.WAIT,
        r"^(p?poll|p?select|epoll_p?wait|futex|sem_\w*wait|pthread_(cond_\w*wait|join|mutex_\w*lock|barrier_wait)"
        r"|wait\w*|\w*sleep)",
    ),
    (OsKind.READ, r"^(p?read|fread|fget|getc|f?open|mmap|recv|[fl]?stat|lseek|fseek|connect|io_getevents|aio_)"),
    (OsKind.WRITE, r"^(p?write|fwrite|fput|putc|fflush|f(data)?sync|msync|send)"),
)


def plain_call_name(name: str) -> str:
    return _SUFFIX.sub("", name)


def call_kind(name: str) -> CallKind:
    return next((kind for kind, pattern in _CUDA_CALLS if re.search(pattern, name)), CallKind.OTHER)


def os_kind(name: str) -> OsKind:
    return next((kind for kind, pattern in _OS_CALLS if re.search(pattern, name)), OsKind.OTHER)
