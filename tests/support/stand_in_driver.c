/* A libcuda.so.1 for the real cuda-bindings to load. Its functions are those of stand_in_driver.py. */
#include <stdint.h>

int PyGILState_Ensure(void);
void PyGILState_Release(int), PyErr_Print(void), *PyLong_AsVoidPtr(void *);
void *PyImport_ImportModule(const char *), *PyObject_CallMethod(void *, const char *, const char *, ...);

int cuGetProcAddress_v2(const char *symbol, void **function, int version, uint64_t flags, int *status) {
    int state = PyGILState_Ensure();
    void *module = PyImport_ImportModule("stand_in_driver");
    void *address = module ? PyObject_CallMethod(module, "address_of", "s", symbol) : 0;
    if (!address) PyErr_Print();
    *function = address ? PyLong_AsVoidPtr(address) : 0;
    PyGILState_Release(state);
    if (status) *status = !*function;
    return 0;
}
