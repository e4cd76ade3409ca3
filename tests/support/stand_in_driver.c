/* A libcuda.so.1 for the real cuda-bindings to load, which is a libcublas too. Its functions are those of
 * stand_in_driver.py. */
#include <stdint.h>

int PyGILState_Ensure(void);
void PyGILState_Release(int), PyErr_Print(void), *PyLong_AsVoidPtr(void *);
void *PyImport_ImportModule(const char *), *PyObject_CallMethod(void *, const char *, const char *, ...);

static void *find(const char *symbol) {
    int state = PyGILState_Ensure();
    void *module = PyImport_ImportModule("stand_in_driver");
    void *address = module ? PyObject_CallMethod(module, "address_of", "s", symbol) : 0;
    if (!address) PyErr_Print();
    void *function = address ? PyLong_AsVoidPtr(address) : 0;
    PyGILState_Release(state);
    return function;
}

int cuGetProcAddress_v2(const char *symbol, void **function, int version, uint64_t flags, int *status) {
    *function = find(symbol);
    if (status) *status = !*function;
    return 0;
}

/* These functions are looked up with dlsym, which asks each one's resolver for its address. */
#define EXPORT(name) \
    static void *resolve_##name(void) { return find(#name); } \
    void name(void) __attribute__((ifunc("resolve_" #name)));

EXPORT(cuTensorMapEncodeTiled)
EXPORT(cublasCreate_v2)
EXPORT(cublasSetStream_v2)
EXPORT(cublasSetWorkspace_v2)
EXPORT(cublasGetVersion_v2)
EXPORT(cublasGemmEx)
EXPORT(cublasGemmStridedBatchedEx)
