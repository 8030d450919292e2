// Stands in for libcuda, libcudart and libcublas, so that the CUDA runner's own code runs with no
// GPU. Kernels are emulated. Events count launches and know no clock, so no time here is a speed.
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>

#include "machine.h"

using emulator::Kernel;

static constexpr int kInvalidValue = 1, kBadImage = 200, kIllegalAddress = 700;
static constexpr unsigned kPage = 4096, kMostShared = 232448;
static std::string sticky_fault;  // as after an illegal address: only a new process clears it
static std::map<const void*, unsigned> opted_in;
static std::map<void*, std::pair<void*, size_t>> mappings;
static unsigned launches;

static int status() { return sticky_fault.empty() ? 0 : kIllegalAddress; }
static int setting(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

static double read_item(const void* base, int type, size_t at) {
  if (type == 0) return ((const float*)base)[at];
  if (type == 3) return ((const signed char*)base)[at];
  return ptx::to_float(type == 2 ? ptx::f16 : ptx::bf16, ((const uint16_t*)base)[at]);
}

extern "C" {

int cuInit(unsigned) { return setting("STAND_IN_INIT_ERROR", 0); }
int cuDriverGetVersion(int* version) { *version = setting("STAND_IN_VERSION", 13000); return 0; }
int cuDeviceGet(int* device, int) { *device = 0; return 0; }
int cuDeviceGetName(char* name, int, int) { strcpy(name, "Stand-in (not a GPU)"); return 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int) { *bytes = 1 << 28; return 0; }
int cuDeviceGetAttribute(int* value, int which, int) {
  switch (which) {
    case 16: *value = 4; return 0;
    case 38: *value = 1 << 20; return 0;
    case 75: *value = setting("STAND_IN_CAPABILITY", 90) / 10; return 0;
    case 76: *value = setting("STAND_IN_CAPABILITY", 90) % 10; return 0;
    case 97: *value = kMostShared; return 0;
  }
  return kInvalidValue;
}
int cuGetErrorName(int code, const char** name) {
  *name = code == kIllegalAddress ? sticky_fault.c_str() : "STAND_IN_ERROR";
  return 0;
}
int cuGetErrorString(int code, const char** name) { return cuGetErrorName(code, name); }
int cuDevicePrimaryCtxRetain(void** context, int) { *context = &launches; return 0; }
int cuCtxSetCurrent(void* context) { return context != &launches; }

// Between two unreadable pages, and ending at the second, so that a stray read is a crash.
int cuMemAlloc_v2(void** at, size_t bytes) {
  const size_t used = (bytes + 15) / 16 * 16, usable = (used + kPage - 1) / kPage * kPage;
  char* start = (char*)mmap(nullptr, usable + 2 * kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(start + kPage, usable, PROT_READ | PROT_WRITE);
  mappings[*at = start + kPage + usable - used] = {start, usable + 2 * kPage};
  return status();
}
int cuMemFree_v2(void* at) { return munmap(mappings.at(at).first, mappings.at(at).second); }
int cuMemcpyHtoD_v2(void* to, const void* from, size_t bytes) { memcpy(to, from, bytes); return status(); }
int cuMemcpyDtoH_v2(void* to, const void* from, size_t bytes) { return cuMemcpyHtoD_v2(to, from, bytes); }
int cuMemcpyDtoD_v2(void* to, const void* from, size_t bytes) { return cuMemcpyHtoD_v2(to, from, bytes); }
int cuMemsetD16_v2(uint16_t* at, uint16_t value, size_t count) { std::fill_n(at, count, value); return status(); }
int cuMemsetD8Async(char* at, int value, size_t bytes, void*) { at[0] = at[bytes - 1] = value; return status(); }

int cuEventCreate(unsigned** event, unsigned) { *event = new unsigned; return 0; }
int cuEventRecord(unsigned* event, void*) { *event = launches; return status(); }
int cuEventSynchronize(void*) { return status(); }
int cuEventElapsedTime(float* ms, unsigned* start, unsigned* stop) { *ms = 1000.0f * (*stop - *start); return 0; }

// The image is a real cubin, or else CUDA source, which saves a test the compiler's time.
int cuModuleLoadData(void** module, const char* image) {
  const auto* elf = (const Elf64_Ehdr*)image;
  const bool compiled = !memcmp(image, ELFMAG, SELFMAG);
  if (compiled && elf->e_machine != EM_CUDA) return kBadImage;
  const std::string content(image, compiled ? elf->e_shoff + elf->e_shnum * elf->e_shentsize : strlen(image));
  const std::string path = getenv("STAND_IN_FOLDER") + ("/" + std::to_string(std::hash<std::string>()(content)));
  if (access((path + ".so").c_str(), R_OK)) {
    std::ofstream(path, std::ios::binary) << content;
    if (system((getenv("STAND_IN_TRANSLATOR") + (" '" + path + "'")).c_str())) return kBadImage;
  }
  if ((*module = dlopen((path + ".so").c_str(), RTLD_NOW))) return 0;
  fputs(dlerror(), stderr);
  return kBadImage;
}
int cuModuleUnload(void* module) { return dlclose(module); }
int cuModuleGetFunction(void** function, void* module, const char* name) {
  return (*function = dlsym(module, (std::string("emulated_") + name).c_str())) ? 0 : 500;
}
int cuFuncSetAttribute(void* kernel, int which, unsigned bytes) {
  if (which != 8 || bytes > kMostShared) return kInvalidValue;
  opted_in[kernel] = bytes;
  return 0;
}

int cuLaunchKernelEx(const unsigned* sizes, Kernel* kernel, void** arguments, void**) {
  const unsigned threads = sizes[3] * sizes[4];
  if (!sizes[0] || sizes[0] % kernel->cluster || !sizes[1] || sizes[1] > 65535 || sizes[2] != 1 || sizes[5] != 1 ||
      threads % 32 || threads > kernel->max_threads || sizes[6] > std::max(49152u, opted_in[kernel]))
    return kInvalidValue;
  if (unlink("poison-the-next-launch") == 0) sticky_fault = "a planted illegal address";
  if (unlink("hang-the-next-launch") == 0) pause();
  if (sticky_fault.empty()) sticky_fault = emulator::launch(*kernel, sizes, arguments);
  ++launches;
  return 0;  // a launch is asynchronous, so its error comes later
}

// It refuses what the driver's reference refuses, and the options that have no model.
int cuTensorMapEncodeTiled(emulator::TensorMap* map, int type, unsigned rank, char* base, const uint64_t* sizes,
                           const uint64_t* strides, const unsigned* box, const unsigned* steps, int interleave,
                           int swizzle, int promotion, int fill) {
  const unsigned item_bytes = type == 7 ? 4 : 2;
  bool good = (uintptr_t)map % 64 == 0 && (uintptr_t)base % 16 == 0 && (type == 6 || type == 7 || type == 9);
  good &= rank == 3 && !interleave && swizzle == 3 && promotion <= 3 && !fill && box[0] * item_bytes == 128 && box[2] == 1;
  for (int axis = 0; axis < 3; ++axis) good &= sizes[axis] - 1 < 1ull << 32 && box[axis] - 1 < 256 && steps[axis] == 1;
  for (int axis = 0; axis < 2; ++axis) good &= strides[axis] % 16 == 0 && strides[axis] < 1ull << 40;
  if (!good) return kInvalidValue;
  *map = {base, item_bytes, {box[0], box[1], box[2]}, {sizes[0], sizes[1], sizes[2]}, {strides[0], strides[1]}};
  return 0;
}

int cudaSetDevice(int device) { return device != 0; }
int cudaGetDevice(int* device) { *device = 0; return 0; }
int cudaGetDeviceCount(int* count) { *count = 1; return 0; }
int cudaDeviceGetAttribute(int* value, int which, int) { return cuDeviceGetAttribute(value, which, 0); }
int cudaMalloc(void** at, size_t bytes) { return cuMemAlloc_v2(at, (bytes + 255) / 256 * 256); }
int cudaMemGetInfo(size_t* left, size_t* all) { return cuDeviceTotalMem_v2(left, 0) | cuDeviceTotalMem_v2(all, 0); }
int cudaFree(void* at) { return cuMemFree_v2(at); }
int cudaMemcpyAsync(void* to, const void* from, size_t bytes, int, void*) { return cuMemcpyHtoD_v2(to, from, bytes); }
int cudaStreamSynchronize(void*) { return status(); }
int cudaEventCreate(unsigned** event) { return cuEventCreate(event, 0); }
int cudaEventDestroy(unsigned* event) { delete event; return 0; }
int cudaEventRecord(unsigned* event, void* stream) { return cuEventRecord(event, stream); }
int cudaEventSynchronize(void*) { return status(); }
int cudaEventElapsedTime(float* ms, unsigned* start, unsigned* stop) { return cuEventElapsedTime(ms, start, stop); }
// Its memory follows its name and three identifiers.
int cudaGetDeviceProperties(char* properties, int) { return cuDeviceTotalMem_v2((size_t*)(properties + 288), 0); }
int cudaGetLastError() { return status(); }
int cudaPeekAtLastError() { return status(); }
const char* cudaGetErrorString(int) { return sticky_fault.c_str(); }
const char* cudaGetErrorName(int code) { return cudaGetErrorString(code); }

int cublasCreate_v2(void** handle) { *handle = &launches; return 0; }
// Column-major c = op(a) · b, with alpha 1 and beta 0.
int cublasGemmStridedBatchedEx(void*, int transpose_a, int transpose_b, int m, int n, int k, const void* alpha,
                               const void* a, int a_type, int lda, long long a_stride, const void* b, int b_type,
                               int ldb, long long b_stride, const void* beta, void* c, int c_type, int ldc,
                               long long c_stride, int batch, int compute, int) {
  const bool whole = c_type == 10, one = whole ? *(const int*)alpha == 1 : *(const float*)alpha == 1;
  if (transpose_b || !one || *(const int*)beta || compute != (whole ? 72 : 68)) return 15;
  for (int each = 0; each < batch; ++each)
    for (int j = 0; j < n; ++j)
      for (int i = 0; i < m; ++i) {
        double sum = 0;
        for (int p = 0; p < k; ++p)
          sum += read_item(a, a_type, each * a_stride + (transpose_a ? p + i * lda : i + p * lda)) *
                 read_item(b, b_type, each * b_stride + p + j * ldb);
        const size_t at = each * c_stride + i + j * ldc;
        if (whole) ((int*)c)[at] = sum;
        else if (c_type == 0) ((float*)c)[at] = sum;
        else ((uint16_t*)c)[at] = ptx::from_float(c_type == 2 ? ptx::f16 : ptx::bf16, sum);
      }
  ++launches;
  return 0;
}
int cublasGemmEx(void* handle, int transpose_a, int transpose_b, int m, int n, int k, const void* alpha, const void* a,
                 int a_type, int lda, const void* b, int b_type, int ldb, const void* beta, void* c, int c_type,
                 int ldc, int compute, int algorithm) {
  return cublasGemmStridedBatchedEx(handle, transpose_a, transpose_b, m, n, k, alpha, a, a_type, lda, 0, b, b_type, ldb,
                                    0, beta, c, c_type, ldc, 0, 1, compute, algorithm);
}

// TVM's runtime links these, and the runner never reaches them.
#define UNUSED(name) int name() { fputs(#name " was called\n", stderr); abort(); }
UNUSED(cudaFreeHost) UNUSED(cudaGraphDestroy)
UNUSED(cudaGraphExecDestroy) UNUSED(cudaGraphInstantiate) UNUSED(cudaGraphLaunch)
UNUSED(cudaMallocHost) UNUSED(cudaMemcpyPeerAsync)
UNUSED(cudaStreamBeginCapture) UNUSED(cudaStreamCreate) UNUSED(cudaStreamCreateWithFlags)
UNUSED(cudaStreamDestroy) UNUSED(cudaStreamEndCapture) UNUSED(cudaStreamWaitEvent)
}
