/* A HIP library that accepts every launch and runs none, for Triton's real AMD driver and launcher.
 * STUB_ARCH names its card. It refuses what the real runtime would: an empty grid, too many lanes or too
 * much shared memory, and a pointer that it did not allocate. */
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_ALLOCATIONS = 4096, MOST_LANES = 1024, SHARED_BYTES = 64 << 10 };

static struct { char *start; size_t size; } allocations[MOST_ALLOCATIONS];

static int is_cdna(void) { return strncmp(getenv("STUB_ARCH"), "gfx9", 4) == 0; }

hipError_t hipMalloc(void **address, size_t size) {
    for (int index = 0; index < MOST_ALLOCATIONS; index++) {
        if (allocations[index].start) continue;
        *address = allocations[index].start = aligned_alloc(256, (size + 255) / 256 * 256);
        allocations[index].size = size;
        return hipSuccess;
    }
    return hipErrorOutOfMemory;
}

hipError_t hipFree(void *address) {
    for (int index = 0; index < MOST_ALLOCATIONS; index++)
        if (allocations[index].start == address) allocations[index].start = NULL;
    free(address);
    return hipSuccess;
}

hipError_t hipMemcpy(void *target, const void *source, size_t size, hipMemcpyKind kind) {
    memcpy(target, source, size);
    return hipSuccess;
}

hipError_t hipDeviceSynchronize(void) { return hipSuccess; }

hipError_t hipDriverGetVersion(int *version) {
    *version = 70200000;
    return hipSuccess;
}

static hipError_t device_pointer(void **found, int attribute, char *address) {
    for (int index = 0; index < MOST_ALLOCATIONS; index++) {
        char *start = allocations[index].start;
        if (start && start <= address && address < start + allocations[index].size) {
            *found = address;
            return hipSuccess;
        }
    }
    return hipErrorInvalidValue;
}

static hipError_t properties(hipDeviceProp_t *card, int device) {
    memset(card, 0, sizeof *card);
    strcpy(card->gcnArchName, getenv("STUB_ARCH"));
    card->warpSize = is_cdna() ? 64 : 32;
    card->sharedMemPerBlock = SHARED_BYTES;
    return hipSuccess;
}

static hipError_t handle(void **loaded) {
    *loaded = allocations;
    return hipSuccess;
}

static hipError_t function_attribute(int *value, int attribute) {
    *value = attribute == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MOST_LANES : 0;
    return hipSuccess;
}

static hipError_t launch(void *function, unsigned x, unsigned y, unsigned z, unsigned lanes, unsigned lanes_y,
                         unsigned lanes_z, unsigned shared_bytes) {
    int fits = x && y && z && lanes * lanes_y * lanes_z <= MOST_LANES && shared_bytes <= SHARED_BYTES;
    return fits ? hipSuccess : hipErrorInvalidValue;
}

static const char *error_text(int error) { return "refused by the stub"; }

static hipError_t nothing(void) { return hipSuccess; }

hipError_t hipGetProcAddress(const char *name, void **function, int version, uint64_t flags,
                             hipDriverProcAddressQueryResult *result) {
    static const struct { const char *prefix; void *function; } known[] = {
        {"hipGetErrorString", error_text},   {"hipGetDeviceProperties", properties},
        {"hipModuleLoadDataEx", handle},     {"hipModuleGetFunction", handle},
        {"hipModuleLaunchKernel", launch},   {"hipFuncGetAttribute", function_attribute},
        {"hipPointerGetAttribute", device_pointer},
    };
    *function = nothing;
    for (size_t index = 0; index < sizeof known / sizeof *known; index++)
        if (strncmp(name, known[index].prefix, strlen(known[index].prefix)) == 0) *function = known[index].function;
    return hipSuccess;
}
