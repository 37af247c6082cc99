"""The C source that lets TVM's runtime launch one of our fat binaries.

Builds launch kernels from Python, but an RPC server has only TVM. So a trial is a library that
holds the very image that a build would, behind `symbol(blocks, threads, *tensors, *integers)`.
"""

from string import Template

_SOURCE = Template("""
#include <dlfcn.h>
#include <stdio.h>

typedef struct { int type, padding; union { long integer; char *pointer; }; } Any;
enum { INTEGER = 1, BARE_TENSOR = 7, OBJECT_HEADER = 24 };
void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *message);

static const unsigned char image[] __attribute__((aligned(64))) = {$image};
static void *module, *kernel;
static int (*launch)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                     void *, void **, void **);

static int load(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver) return -1;
    int (*load_data)(void **, const void *) = dlsym(driver, "cuModuleLoadData");
    int (*get_function)(void **, void *, const char *) = dlsym(driver, "cuModuleGetFunction");
    launch = dlsym(driver, "cuLaunchKernel");
    int status = load_data(&module, image);
    return status ? status : get_function(&kernel, module, "$symbol");
}

int __tvm_ffi_$symbol(void *self, Any *arguments, int count, Any *result) {
    void *addresses[count];
    for (int i = 0; i < count; i++) {
        Any *each = &arguments[i];
        /* A tensor begins with its address, and a long with its low 32 bits. */
        if (each->type == INTEGER) addresses[i] = &each->integer;
        else addresses[i] = each->pointer + (each->type == BARE_TENSOR ? 0 : OBJECT_HEADER);
    }
    unsigned blocks = arguments[0].integer, threads = arguments[1].integer;
    int status = kernel ? 0 : load();
    if (!status) status = launch(kernel, blocks, 1, 1, threads, 1, 1, 0, 0, addresses + 2, 0);
    if (!status) return 0;
    char message[64];
    snprintf(message, sizeof message, "the CUDA driver returned error %d", status);
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", message);
    return -1;
}
""")


def source(symbol: str, image: bytes) -> str:
    return _SOURCE.substitute(symbol=symbol, image=",".join(map(str, image)))
