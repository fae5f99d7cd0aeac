// A libcuda.so.1 with no GPU behind it. It prints what ringrl's driver asks of it, and like the
// real one it refuses to work unless a context is current.
#include <dlfcn.h>
#include <stdio.h>

static int contexts;
#define SAY(...) (printf(__VA_ARGS__), fflush(stdout))
#define NEEDS_CONTEXT if (contexts != 1) return 201

extern "C" {
int cuGetProcAddress_v2(const char *name, void **found, int, unsigned long long, void *) {
  *found = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  return 0;
}
int cuGetProcAddress(const char *name, void **found, int version, unsigned long long flags, void *) {
  return cuGetProcAddress_v2(name, found, version, flags, nullptr);
}
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) {
  *context = &contexts;
  SAY("device %d\n", device);
  return 0;
}
int cuCtxPushCurrent(void *context) { contexts += context == &contexts; return 0; }
int cuCtxPopCurrent(void **) { contexts--; return 0; }
int cuCtxSynchronize() { NEEDS_CONTEXT; return 0; }
int cuModuleLoadData(void **, const char *image) {
  NEEDS_CONTEXT;
  SAY("module %.3s\n", image + 1);
  return 0;
}
int cuModuleGetFunction(void **, void *, const char *name) { SAY("function %s\n", name); return 0; }
int cuLaunchKernel(void *, unsigned blocks, unsigned, unsigned, unsigned lanes, unsigned warps,
                   unsigned, unsigned, long stream, long long **arguments, void **) {
  NEEDS_CONTEXT;
  SAY("launch %ux%ux%u on stream %ld with %lld %lld\n", blocks, lanes, warps, stream,
      *arguments[0], *arguments[1]);
  return 0;
}
int cuMemHostRegister(void *, size_t bytes, unsigned flags) {
  NEEDS_CONTEXT;
  if (bytes < 64) return 801;  // so that a test can meet a device that cannot pin
  SAY("pin %zu bytes with flags %u\n", bytes, flags);
  return 0;
}
int cuMemHostGetDevicePointer(char **address, char *memory, unsigned) {
  *address = memory + 1;
  return 0;
}
int cuMemHostUnregister(void *) { NEEDS_CONTEXT; SAY("unpin\n"); return 0; }
}
