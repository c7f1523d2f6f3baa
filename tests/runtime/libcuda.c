// A driver with one device, number 2, and one kernel, scale(long *, int), which reports how it was launched.
#include <stddef.h>
#include <string.h>

enum { OK = 0, INVALID_VALUE = 1, INVALID_CONTEXT = 201, NOT_FOUND = 500, OUT_OF_RESOURCES = 701 };
// Handles are wider than an int.
static const long CONTEXT = 1L << 40, MODULE = 2L << 40, FUNCTION = 3L << 40;
static long contexts[8];
static int depth, attributes[32] = {[8] = 48 * 1024};

typedef struct { int id, pad; unsigned value[16]; } Attribute;
typedef struct { unsigned grid[3], block[3], shared; long stream; Attribute *attributes; unsigned count; } Config;

static int ready(long function) { return contexts[depth] != CONTEXT ? INVALID_CONTEXT : function != FUNCTION; }

int cuInit(unsigned flags) { return flags; }
int cuDriverGetVersion(int *version) { *version = 13000; return OK; }
int cuGetErrorString(int status, const char **text) { *text = "it went wrong"; return OK; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return OK; }
int cuDevicePrimaryCtxRetain(long *context, int device) { *context = CONTEXT; return device != 2; }
int cuCtxGetCurrent(long *context) { *context = contexts[depth]; return OK; }
int cuCtxSetCurrent(long context) { contexts[depth] = context; return OK; }
int cuCtxPushCurrent(long context) { contexts[++depth] = context; return OK; }
int cuCtxPopCurrent(long *context) { *context = contexts[depth--]; return OK; }
int cuModuleLoadData(long *module, const void *image) { *module = MODULE; return !!memcmp(image, "cu\0bin", 7); }
int cuFuncGetAttribute(int *value, int which, long function) { *value = attributes[which]; return ready(function); }

int cuModuleGetFunction(long *function, long module, const char *name) {
    *function = FUNCTION;
    return module != MODULE || strcmp(name, "scale") ? NOT_FOUND : OK;
}

int cuFuncGetParamInfo(long function, size_t index, size_t *offset, size_t *size) {
    *offset = 8 * index, *size = index ? 4 : 8;
    return index > 1 ? INVALID_VALUE : ready(function);
}

int cuFuncSetAttribute(long function, int which, int value) {
    if (value > 227 * 1024) return INVALID_VALUE;
    attributes[which] = value;
    return ready(function);
}

int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *count, long function, int threads, size_t shared) {
    *count = threads + shared;
    return ready(function);
}

int cuOccupancyMaxActiveClusters(int *count, long function, const Config *config) {
    *count = config->grid[0] + config->block[0] + config->shared + config->attributes[config->count - 1].value[0];
    return ready(function);
}

int cuLaunchKernelEx(const Config *config, long function, void **parameters, void **extra) {
    long *out = *(long **)parameters[0];
    long seen[] = {config->grid[0], *(int *)parameters[1], config->stream, attributes[8], attributes[14]};
    if (ready(function)) return ready(function);
    if (!out) return OUT_OF_RESOURCES;
    memcpy(out, seen, sizeof seen);
    return OK;
}

#define OFFER(function) if (!strcmp(name, #function)) *found = function;

int cuGetProcAddress_v2(const char *name, void **found, int version, long flags, int *status) {
    *found = NULL;
    OFFER(cuInit) OFFER(cuDriverGetVersion) OFFER(cuGetErrorString) OFFER(cuDeviceGet) OFFER(cuDevicePrimaryCtxRetain)
    OFFER(cuCtxGetCurrent) OFFER(cuCtxSetCurrent) OFFER(cuCtxPushCurrent) OFFER(cuCtxPopCurrent)
    OFFER(cuModuleLoadData) OFFER(cuModuleGetFunction) OFFER(cuFuncGetParamInfo) OFFER(cuFuncGetAttribute)
    OFFER(cuFuncSetAttribute) OFFER(cuOccupancyMaxActiveBlocksPerMultiprocessor) OFFER(cuOccupancyMaxActiveClusters)
    return OK;
}
