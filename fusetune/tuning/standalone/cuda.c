// The runtime's device, for a CUDA export. It loads the driver itself, and needs none of its headers.
#include <dlfcn.h>

enum { CU_OUT_OF_MEMORY = 2, CU_NO_BINARY_FOR_GPU = 209, OLDEST_DRIVER = 13000 };
enum { MULTIPROCESSORS = 16, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, SHARED_BYTES_OPT_IN = 97 };
enum { DYNAMIC_SHARED_BYTES = 8, CAPTURE_RELAXED = 2, EVENT_UNTIMED = 2 };
// With this many streams, a new one takes over another's memory, and waits on the GPU for its calls.
enum { MOST_STREAMS = 16 };

typedef struct { unsigned extents[7]; void *stream, *attributes; unsigned attribute_count; } LaunchConfig;

#define DRIVER(X) \
  X(Init, unsigned) X(DriverGetVersion, int*) X(GetErrorName, int, const char**) \
  X(DeviceGet, int*, int) X(DeviceGetAttribute, int*, int, int) \
  X(DevicePrimaryCtxRetain, void**, int) X(DevicePrimaryCtxRelease_v2, int) \
  X(CtxPushCurrent_v2, void*) X(CtxPopCurrent_v2, void**) \
  X(MemAlloc_v2, void**, size_t) X(MemFree_v2, void*) X(MemcpyHtoD_v2, void*, const void*, size_t) \
  X(ModuleLoadData, void**, const void*) X(ModuleUnload, void*) X(ModuleGetFunction, void**, void*, const char*) \
  X(FuncSetAttribute, void*, int, int) X(LaunchKernelEx, const LaunchConfig*, void*, void**, void**) \
  X(TensorMapEncodeTiled, void*, int, unsigned, void*, const uint64_t*, const uint64_t*, const unsigned*, \
    const unsigned*, int, int, int, int) \
  X(StreamSynchronize, void*) X(StreamGetId, void*, uint64_t*) X(StreamWaitEvent, void*, void*, unsigned) \
  X(StreamGetCaptureInfo_v2, void*, int*, uint64_t*, void*, void*, void*) X(ThreadExchangeStreamCaptureMode, int*) \
  X(EventCreate, void**, unsigned) X(EventRecord, void*, void*) X(EventDestroy_v2, void*)

typedef struct { void* handle; atomic_uint shared_bytes; } Function;  // with what it has opted in to

struct prefix_context {
#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
  DRIVER(DECLARE)
  int device, multiprocessors, capability, most_shared_bytes;
  void *primary, *weights, **modules;
  Function* functions;  // for each launch
  pthread_mutex_t opting_in;
  Scratches scratches;
};

static int check_driver(int code, const char* function) {
  const char* name = NULL;
  if (!code) return 0;
  current->context->GetErrorName(code, &name);
  return fail(code == CU_OUT_OF_MEMORY ? PREFIX_ERROR_MEMORY : PREFIX_ERROR_KERNEL, "%s gave %s.", function,
              name ? name : "an unknown error");
}

#define CU(name, ...) check_driver(current->context->name(__VA_ARGS__), "cu" #name)

// The driver stays loaded, since it has threads of its own.
static int load_driver(prefix_context* context) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) return fail(PREFIX_ERROR_UNSUPPORTED, "NVIDIA's driver was not found: %s", dlerror());
  int is_whole = 1, version = 0;
#define FIND(name, ...) is_whole &= (context->name = dlsym(library, "cu" #name)) != NULL;
  DRIVER(FIND)
  if (context->DriverGetVersion) context->DriverGetVersion(&version);
  if (is_whole && version >= OLDEST_DRIVER) return 0;
  return fail(PREFIX_ERROR_UNSUPPORTED, "The driver supports CUDA %d.%d, and this export needs %d.", version / 1000,
              version % 1000 / 10, OLDEST_DRIVER / 1000);
}

static int find_gpu(prefix_context* context, int number) {
  int major, minor;
  TRY(CU(Init, 0) || CU(DeviceGet, &context->device, number));
  TRY(CU(DeviceGetAttribute, &major, CAPABILITY_MAJOR, context->device));
  TRY(CU(DeviceGetAttribute, &minor, CAPABILITY_MINOR, context->device));
  context->capability = 10 * major + minor;
  TRY(CU(DeviceGetAttribute, &context->multiprocessors, MULTIPROCESSORS, context->device));
  TRY(CU(DeviceGetAttribute, &context->most_shared_bytes, SHARED_BYTES_OPT_IN, context->device));
  return CU(DevicePrimaryCtxRetain, &context->primary, context->device);
}

static int load_kernels(prefix_context* context) {
  TRY(!(context->modules = new_zeroed(BUILDS->cubin_count * sizeof(void*))));
  TRY(!(context->functions = new_zeroed(BUILDS->launch_count * sizeof(Function))));
  for (int i = 0; i < BUILDS->cubin_count; ++i) {
    const int code = context->ModuleLoadData(context->modules + i, BUILDS->cubins[i]);
    if (code == CU_NO_BINARY_FOR_GPU)
      return fail(PREFIX_ERROR_UNSUPPORTED, "This export was built for an %s GPU, and this one is sm_%d.", BUILDS->isa,
                  context->capability);
    TRY(check_driver(code, "cuModuleLoadData"));
  }
  for (int i = 0; i < BUILDS->launch_count; ++i) {
    const Launch* launch = BUILDS->launches + i;
    TRY(CU(ModuleGetFunction, &context->functions[i].handle, context->modules[launch->cubin], launch->name));
  }
  return 0;
}

// A copy may still be under way when it returns, and any stream may read the weights next.
static int upload_weights(prefix_context* context, const prefix_options* options) {
  void* owned = NULL;
  const size_t bytes = BUILDS->weights_bytes;
  const int failed = find_weights(BUILDS, options, &owned) || CU(MemAlloc_v2, &context->weights, bytes) ||
                     CU(MemcpyHtoD_v2, context->weights, owned ? owned : options->weights, bytes) ||
                     CU(StreamSynchronize, NULL);
  free(owned);
  return -failed;
}

static int open_device(prefix_context* context, const prefix_options* options) {
  pthread_mutex_init(&context->opting_in, NULL);
  TRY(load_driver(context));
  if (find_gpu(context, options->device)) {
    if (current->status == PREFIX_ERROR_KERNEL) current->status = PREFIX_ERROR_UNSUPPORTED;
    return -1;
  }
  TRY(CU(CtxPushCurrent_v2, context->primary));
  const int failed = load_kernels(context) || (BUILDS->weights_file && upload_weights(context, options));
  context->CtxPopCurrent_v2(&(void*){0});
  return -failed;
}

static void free_on_gpu(prefix_context* context, void* data) { context->MemFree_v2(data); }

static void close_device(prefix_context* context) {
  pthread_mutex_destroy(&context->opting_in);
  if (!context->primary) return;
  const int is_current = !context->CtxPushCurrent_v2(context->primary);
  for (Scratch *each = context->scratches, *next; each; each = next) {
    next = each->next;
    free_blocks(each, free_on_gpu, context);
    if (each->event) context->EventDestroy_v2(each->event);
    free(each);
  }
  if (context->weights) free_on_gpu(context, context->weights);
  for (int i = 0; context->modules && i < BUILDS->cubin_count; ++i)
    if (context->modules[i]) context->ModuleUnload(context->modules[i]);
  if (is_current) context->CtxPopCurrent_v2(&(void*){0});
  context->DevicePrimaryCtxRelease_v2(context->device);
  free(context->modules);
  free(context->functions);
}

// Memory.

// Calls on one stream run in order, so they can share memory. A captured graph keeps its own.
static int borrow_for_stream(void) {
  Scratches* list = &current->context->scratches;
  int is_captured, streams = 0;
  uint64_t owner;
  TRY(CU(StreamGetCaptureInfo_v2, current->stream, &is_captured, &owner, NULL, NULL, NULL));
  if (is_captured > 1) return fail(PREFIX_ERROR_KERNEL, "The stream's capture has been invalidated.");
  TRY(!is_captured && CU(StreamGetId, current->stream, &owner));
  for (Scratch* each = *list; each; each = each->next) {
    streams += !each->is_captured;
    if (each->is_captured != is_captured || each->owner != owner || !borrow(each)) continue;
    if (each->owner == owner) return current->scratch = each, 0;
    give_back(each);  // another stream has just taken it over
  }
  for (Scratch* each = *list; each && !is_captured && streams >= MOST_STREAMS; each = each->next) {
    if (each->is_captured || !borrow(each)) continue;
    if (each->event && CU(StreamWaitEvent, current->stream, each->event, 0)) return give_back(each), -1;
    each->owner = owner;
    current->scratch = each;
    return 0;
  }
  TRY(!(current->scratch = add_scratch(list, owner, is_captured)));
  return is_captured ? 0 : CU(EventCreate, &current->scratch->event, EVENT_UNTIMED);
}

// No block is freed before the context is, since work that uses it may be waiting to run.
static void* take_on_gpu(size_t bytes) {
  if (!current->scratch && borrow_for_stream()) return NULL;
  Block* block = free_block(current->scratch, bytes);
  if (!block) return NULL;
  if (!block->data) {
    int mode = CAPTURE_RELAXED;  // in which an allocation spoils no capture
    if (CU(ThreadExchangeStreamCaptureMode, &mode)) return NULL;
    if (CU(MemAlloc_v2, &block->data, block->bytes = bytes)) block->data = NULL;
    current->context->ThreadExchangeStreamCaptureMode(&mode);
  }
  block->is_taken = block->data != NULL;
  return block->data;
}

// Where sizes vary, powers of two keep the outgrown blocks smaller in all than the last.
static void* take_memory(int device_type, size_t bytes) {
  if (device_type == CPU) return allocate_on_host(bytes);
  size_t rounded = 256;
  while (rounded < bytes && rounded < SIZE_MAX / 2) rounded *= 2;
  return take_on_gpu(prefix_describe(current->kernel)->size_count || !bytes ? rounded : bytes);
}

// The functions that TVM's host code calls by name.

static int opt_in(Function* function, unsigned bytes) {
  prefix_context* context = current->context;
  if (bytes > (unsigned)context->most_shared_bytes)
    return fail(PREFIX_ERROR_UNSUPPORTED, "A kernel needs %u bytes of shared memory, and this sm_%d GPU gives a block %d.",
                bytes, context->capability, context->most_shared_bytes);
  pthread_mutex_lock(&context->opting_in);
  if (bytes > function->shared_bytes && !CU(FuncSetAttribute, function->handle, DYNAMIC_SHARED_BYTES, bytes))
    function->shared_bytes = bytes;
  pthread_mutex_unlock(&context->opting_in);
  return current->status ? -1 : 0;
}

static int launch_kernel(const Launch* launch, const Any* given) {
  const int count = strlen(launch->arguments);
  void* values[count + 1];
  float floats[count + 1];
  for (int i = 0; i < count; ++i) {
    values[i] = launch->arguments[i] == 'm' ? given[i].pointer : (void*)&given[i].number;  // little-endian
    if (launch->arguments[i] != 'f') continue;
    double wide;
    memcpy(&wide, values[i], sizeof wide);
    floats[i] = wide, values[i] = floats + i;
  }
  LaunchConfig config = {{1, 1, 1, 1, 1, 1, 0}, current->stream};
  for (int i = 0; launch->extents[i]; ++i)  // as in TVM, an extent of 0 launches 1
    if (given[count + i].number > 0) config.extents[launch->extents[i] - '0'] = given[count + i].number;
  Function* function = current->context->functions + (launch - BUILDS->launches);
  TRY(config.extents[6] > function->shared_bytes && opt_in(function, config.extents[6]));
  return CU(LaunchKernelEx, &config, function->handle, values, NULL);
}

// It takes the map, the type, the rank and the array; four lists; and then four options.
static int encode_tensor_map(const Any* given) {
  static const char* const types[] = {"uint8",   "uint16",  "uint32",  "int32",    "uint64",
                                      "int64",   "float16", "float32", "float64", "bfloat16"};  // in the driver's order
  const int rank = given[2].number;
  const char* name = given[1].kind == RAW_STRING ? given[1].pointer : "";
  int type = sizeof types / sizeof *types - 1;
  while (type >= 0 && strcmp(types[type], strcmp(name, "int8") ? name : "uint8")) --type;
  if (type < 0 || rank < 1 || rank > 5) return fail(PREFIX_ERROR_KERNEL, "A tensor map's type or rank is not supported.");
  uint64_t sizes[5], strides[5];
  unsigned box[5], steps[5];
  const Any* next = given + 4;
  for (int i = 0; i < rank; ++i) sizes[i] = next++->number;
  for (int i = 0; i < rank - 1; ++i) strides[i] = next++->number;
  for (int i = 0; i < rank; ++i) box[i] = next++->number;
  for (int i = 0; i < rank; ++i) steps[i] = next++->number;
  return CU(TensorMapEncodeTiled, given[0].pointer, type, rank, given[3].pointer, sizes, strides, box, steps,
            next[0].number, next[1].number, next[2].number, next[3].number);
}

enum { SET_DEVICE, GET_ATTRIBUTE, ENCODE_TENSOR_MAP, BUILT_IN_COUNT, TVM_MULTIPROCESSORS = 7 };
static const Launch BUILT_IN[] = {{"__tvm_set_device"}, {"runtime.GetDeviceAttr"}, {"runtime.cuTensorMapEncodeTiled"}};

static int call_function(const Launch* function, const Any* given, int32_t count, Any* result) {
  if (function == BUILT_IN + SET_DEVICE) return 0;
  if (function == BUILT_IN + ENCODE_TENSOR_MAP) return encode_tensor_map(given);
  if (function != BUILT_IN + GET_ATTRIBUTE) return launch_kernel(function, given);
  if (given[2].number != TVM_MULTIPROCESSORS) return fail(PREFIX_ERROR_KERNEL, "A kernel asks for an attribute that only TVM has.");
  *result = (Any){.kind = INTEGER, .number = current->context->multiprocessors};
  return 0;
}

static int look_up(void* module, const char* name, const Launch** found) {
  for (*found = BUILT_IN; *found < BUILT_IN + BUILT_IN_COUNT; ++*found)
    if (!strcmp((*found)->name, name)) return 0;
  for (*found = BUILDS->launches; *found < BUILDS->launches + BUILDS->launch_count; ++*found)
    if ((*found)->kernel == current->kernel && !strcmp((*found)->name, name)) return 0;
  return fail(PREFIX_ERROR_KERNEL, "A kernel calls %s, which only TVM has.", name);
}

// The host code remembers each function. That is a row of a constant table, whichever context asks.
static int initialise_once(void* _Atomic* handle, int initialise(void**)) {
  void *found, *unset = NULL;
  if (*handle) return 0;
  TRY(initialise(&found));
  atomic_compare_exchange_strong(handle, &unset, found);
  return 0;
}

void* const __TVMFFIFunctionCall = call_function;
void* const __TVMFFIEnvModLookupFromImports = look_up;
void* const __TVMFFIHandleInitOnce = initialise_once;

static int has_packed(const prefix_call* call) { return 0; }

static int run_on_device(prefix_context* context, const prefix_call* call, Given* given, int count) {
  current->stream = call->stream;
  TRY(CU(CtxPushCurrent_v2, context->primary));
  void* workspace = NULL;
  if (!BUILDS->weights_file || (workspace = take_on_gpu(BUILDS->workspace_bytes)))
    call_code(BUILDS, given, count, context->weights, workspace);
  Scratch* scratch = current->scratch;
  if (scratch && scratch->event) CU(EventRecord, scratch->event, call->stream);
  if (scratch) give_back(scratch);
  context->CtxPopCurrent_v2(&(void*){0});
  return current->status ? -1 : 0;
}
