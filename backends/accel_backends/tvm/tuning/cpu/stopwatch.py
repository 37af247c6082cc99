"""The C source with which a trial's kernels time themselves.

TVM's time evaluator always warms the caches first, which would hide the cost of reading weights.
"""

from collections.abc import Iterable

_SOURCE = """
#include <time.h>

typedef struct { int type, padding; double number; } Result;
enum { FLOAT = 3 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

#define TIMED(name) \\
    int __tvm_ffi_##name(void *, void *, int, Result *); \\
    int __tvm_ffi_timed_##name(void *self, void *arguments, int count, Result *result) { \\
        double start = now(); \\
        int status = __tvm_ffi_##name(self, arguments, count, result); \\
        *result = (Result){FLOAT, 0, now() - start}; \\
        return status; \\
    }
"""


def source(symbols: Iterable[str]) -> str:
    return _SOURCE + "".join(f"TIMED({symbol})\n" for symbol in symbols)
