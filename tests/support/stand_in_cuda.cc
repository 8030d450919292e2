// Stands in for libcuda, libcudart and libcublas, so that the CUDA runner's own code runs with no
// GPU. Device memory is host memory and kernels are emulated. Its times mean nothing.
#include <dlfcn.h>
#include <elf.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>

static int sticky_error = 0;  // as after an illegal address: only a new process clears it

static int setting(const char* name, int otherwise) {
  return getenv(name) ? atoi(getenv(name)) : otherwise;
}

static double read_item(const void* base, int type, size_t at) {
  return type == 2 ? double(((const _Float16*)base)[at]) : ((const signed char*)base)[at];
}

extern "C" {

int cuInit(unsigned) { return setting("STAND_IN_INIT_ERROR", 0); }
int cuDriverGetVersion(int* version) { *version = setting("STAND_IN_VERSION", 13000); return 0; }
int cuDeviceGet(int* device, int) { *device = 0; return 0; }
int cuDeviceGetName(char* name, int, int) { strcpy(name, "Stand-in"); return 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int) { *bytes = 1 << 28; return 0; }
int cuDeviceGetAttribute(int* value, int which, int) {
  switch (which) {
    case 16: *value = 4; return 0;
    case 38: *value = 1 << 20; return 0;
    case 75: *value = setting("STAND_IN_MAJOR", 9); return 0;
    case 76: *value = 0; return 0;
    case 97: *value = 232448; return 0;
  }
  return 1;
}
int cuGetErrorName(int, const char** name) { *name = "STAND_IN_ERROR"; return 0; }
int cuGetErrorString(int code, const char** name) { return cuGetErrorName(code, name); }
int cuDevicePrimaryCtxRetain(void** context, int) { *context = &sticky_error; return 0; }
int cuCtxSetCurrent(void* context) { return context != &sticky_error; }
int cuMemAlloc_v2(void** at, size_t bytes) { return posix_memalign(at, 256, bytes); }
int cuMemsetD8Async(char* at, int value, size_t bytes, void*) {
  at[0] = at[bytes - 1] = value;
  return sticky_error;
}
int cuEventCreate(double** event, unsigned) { *event = new double; return 0; }
int cuEventRecord(double* event, void*) {
  auto now = std::chrono::steady_clock::now().time_since_epoch();
  *event = std::chrono::duration<double, std::milli>(now).count();
  return sticky_error;
}
int cuEventSynchronize(void*) { return sticky_error; }
int cuEventElapsedTime(float* ms, double* start, double* stop) { *ms = *stop - *start; return 0; }

int cuModuleLoadData(void** module, const char* image) {
  auto* elf = (const Elf64_Ehdr*)image;
  if (memcmp(image, ELFMAG, SELFMAG) || elf->e_machine != EM_CUDA) return 200;
  std::string cubin(image, elf->e_shoff + elf->e_shnum * elf->e_shentsize);
  std::string path = getenv("TMPDIR") + ("/emulated-" + std::to_string(std::hash<std::string>()(cubin)));
  if (access((path + ".so").c_str(), R_OK)) {
    std::ofstream(path, std::ios::binary) << cubin;
    if (system((getenv("STAND_IN_EMULATOR") + (" " + path + " " + path + ".so")).c_str())) return 200;
  }
  return (*module = dlopen((path + ".so").c_str(), RTLD_NOW)) ? 0 : 200;
}
int cuModuleUnload(void* module) { return dlclose(module); }
int cuModuleGetFunction(void** function, void* module, const char*) {
  return (*function = dlsym(module, "launch")) ? 0 : 500;
}
int cuFuncSetAttribute(void*, int, int) { return 0; }
int cuLaunchKernelEx(const unsigned* sizes, int (*kernel)(const unsigned*, void**), void** arguments, void**) {
  if (unlink("poison-the-next-launch") == 0) sticky_error = 700;
  if (!sticky_error) sticky_error = kernel(sizes, arguments);
  return 0;  // a launch is asynchronous, so its error comes later
}

int cudaSetDevice(int device) { return device != 0; }
int cudaGetDevice(int* device) { *device = 0; return 0; }
int cudaGetDeviceCount(int* count) { *count = 1; return 0; }
int cudaDeviceGetAttribute(int* value, int which, int) { return cuDeviceGetAttribute(value, which, 0); }
int cudaMalloc(void** at, size_t bytes) { return cuMemAlloc_v2(at, bytes); }
int cudaMemGetInfo(size_t* left, size_t* all) { return cuDeviceTotalMem_v2(left, 0) | cuDeviceTotalMem_v2(all, 0); }
int cudaFree(void* at) { free(at); return 0; }
int cudaMemcpyAsync(void* to, const void* from, size_t bytes, int, void*) {
  memcpy(to, from, bytes);
  return sticky_error;
}
int cudaStreamSynchronize(void*) { return sticky_error; }
int cudaGetLastError() { return sticky_error; }
int cudaPeekAtLastError() { return sticky_error; }
const char* cudaGetErrorString(int) { return "an illegal memory access was encountered"; }
const char* cudaGetErrorName(int code) { return cudaGetErrorString(code); }

int cublasCreate_v2(void** handle) { *handle = &sticky_error; return 0; }
// Column-major c = op(a) · b, with alpha 1 and beta 0.
int cublasGemmEx(void*, int transpose_a, int transpose_b, int m, int n, int k, const void* alpha,
                 const void* a, int a_type, int lda, const void* b, int b_type, int ldb,
                 const void* beta, void* c, int c_type, int ldc, int compute, int) {
  bool whole = c_type == 10;
  bool one = whole ? *(const int*)alpha == 1 : *(const float*)alpha == 1;
  if (transpose_b || !one || *(const int*)beta || compute != (whole ? 72 : 68)) return 15;
  for (int j = 0; j < n; ++j)
    for (int i = 0; i < m; ++i) {
      double sum = 0;
      for (int p = 0; p < k; ++p)
        sum += read_item(a, a_type, transpose_a ? p + i * lda : i + p * lda) * read_item(b, b_type, p + j * ldb);
      if (whole) ((int*)c)[i + j * ldc] = sum;
      else if (c_type == 2) ((_Float16*)c)[i + j * ldc] = sum;
      else ((float*)c)[i + j * ldc] = sum;
    }
  return 0;
}

// TVM's runtime links these, and the runner never reaches them.
#define UNUSED(name) int name() { fputs(#name " was called\n", stderr); abort(); }
UNUSED(cuTensorMapEncodeTiled) UNUSED(cudaEventCreate) UNUSED(cudaEventDestroy)
UNUSED(cudaEventElapsedTime) UNUSED(cudaEventRecord) UNUSED(cudaEventSynchronize)
UNUSED(cudaFreeHost) UNUSED(cudaGetDeviceProperties) UNUSED(cudaGraphDestroy)
UNUSED(cudaGraphExecDestroy) UNUSED(cudaGraphInstantiate) UNUSED(cudaGraphLaunch)
UNUSED(cudaMallocHost) UNUSED(cudaMemcpyPeerAsync)
UNUSED(cudaStreamBeginCapture) UNUSED(cudaStreamCreate) UNUSED(cudaStreamCreateWithFlags)
UNUSED(cudaStreamDestroy) UNUSED(cudaStreamEndCapture) UNUSED(cudaStreamWaitEvent)
}
