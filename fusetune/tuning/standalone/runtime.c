// The functions of library.h, and what TVM's generated code expects of a runtime.
//
// It is the same for every export of a kind, and is built for the oldest processors. `prefix`
// becomes the export's name when it is linked. cpu.c or cuda.c supplies the device.
#define _GNU_SOURCE
#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tables.h"

enum { INTEGER = 1, TENSOR_POINTER = 7, RAW_STRING = 8 };  // TVMFFITypeIndex
enum { CPU = 1, GPU = 2, LINE_BYTES = 64, MOST_AXES = sizeof((prefix_shape*)0)->axes / 8 };
#define TRY(call) do { if (call) return -1; } while (0)

// A function of the runtime returns 0, or else -1 once `fail` has recorded why.
typedef struct Scratch Scratch;
typedef struct {
  prefix_status status;
  prefix_error* error;
  prefix_context* context;
  Scratch* scratch;  // taken when memory is first wanted
  int kernel;
  struct Pool* pool;  // if this call has the use of it
  void* stream;
} Job;

// TVM's callbacks take no context, so a thread's job is here while it is within the library.
static _Thread_local Job* current;

__attribute__((format(printf, 2, 3))) static int fail(prefix_status status, const char* format, ...) {
  if (current->status) return -1;  // the first failure is the cause
  current->status = status;
  va_list values;
  va_start(values, format);
  if (current->error) vsnprintf(current->error->message, sizeof(prefix_error), format, values);
  va_end(values);
  return -1;
}

#define AS_JOB(work, ...) Job job = {__VA_ARGS__}; current = &job; work; current = NULL; return job.status

void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message) {
  fail(PREFIX_ERROR_KERNEL, "%s: %s", kind, message);
}

void TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int32_t count) {
  char message[sizeof(prefix_error)] = "";
  for (int i = 0; i < count; ++i)
    if (parts[i]) strncat(message, parts[i], sizeof message - 1 - strlen(message));
  TVMFFIErrorSetRaisedFromCStr(kind, message);
}

static void* allocate_on_host(size_t bytes) {
  const size_t huge_page = 2 << 20;
  const int is_large = bytes >= 2 * huge_page;
  void* memory;
  if (posix_memalign(&memory, is_large ? huge_page : LINE_BYTES, bytes ? bytes : 1)) {
    fail(PREFIX_ERROR_MEMORY, "There is no memory for %zu bytes.", bytes);
    return NULL;
  }
  if (is_large) madvise(memory, bytes, MADV_HUGEPAGE);
  return memory;
}

static void* new_zeroed(size_t bytes) {
  void* memory = allocate_on_host(bytes);
  return memory ? memset(memory, 0, bytes) : NULL;
}

static size_t bytes_of(const prefix_array* array, const int64_t* shape) {
  size_t bytes = array->item_bytes;
  for (int axis = 0; axis < array->rank; ++axis) bytes *= shape[axis];
  return bytes;
}

// An argument of TVM's calling convention, with room for all that it points to.
typedef struct { Tensor tensor; int64_t shape[MOST_AXES], strides[MOST_AXES]; } Operand;

static Any as_argument(Operand* room, const prefix_array* array, const int64_t* shape, const void* data) {
  static const uint8_t codes[] = {2, 2, 2, 4, 0, 0, 0, 0, 1, 1, 6};  // DLPack's, by prefix_type
  room->tensor = (Tensor){(void*)data, ON_GPU ? GPU : CPU, 0, array->rank, codes[array->type],
                          8 * array->item_bytes, 1, room->shape, room->strides};
  for (int64_t axis = array->rank - 1, stride = 1; axis >= 0; stride *= shape[axis--])
    room->shape[axis] = shape[axis], room->strides[axis] = stride;
  return (Any){.kind = TENSOR_POINTER, .pointer = (char*)&room->tensor};
}

static int invoke(Kernel* kernel, const Any* arguments, int count) {
  Any result = {0};
  return kernel(NULL, arguments, count, &result) ? fail(PREFIX_ERROR_KERNEL, "A kernel has failed.") : 0;
}

static int check_address(const prefix_array* array, const void* data) {
  if (!data) return fail(PREFIX_ERROR_ARGUMENT, "%s is null.", array->name);
  if ((uintptr_t)data % array->alignment == 0) return 0;
  return fail(PREFIX_ERROR_ALIGNMENT, "%s must be aligned to %d bytes.", array->name, array->alignment);
}

static int check_kernel(int kernel) {
  if (prefix_describe(kernel)) return 0;
  return fail(PREFIX_ERROR_ARGUMENT, "kernel is %d, and must be from 0 to %d.", kernel, KERNEL_COUNT - 1);
}

// A kernel's arrays in one call: its inputs, and then its outputs.
typedef struct { const prefix_array* about; prefix_shape shape; char* data; } Given;

// Calls a kernel's function, with a model's weights and workspace after the arrays.
static int call_code(const Build* build, const Given* given, int count, void* weights, void* workspace) {
  static const prefix_array bytes = {.type = PREFIX_UINT8, .item_bytes = 1, .rank = 1};
  Operand room[count + 2];
  Any arguments[count + 2];
  int n = 0;
  for (const Given* each = given; each < given + count; ++each)
    if (each->about->updates < 0) arguments[n] = as_argument(room + n, each->about, each->shape.axes, each->data), ++n;
  if (build->weights_file) {
    arguments[n] = as_argument(room + n, &bytes, &build->weights_bytes, weights), ++n;
    arguments[n] = as_argument(room + n, &bytes, &build->workspace_bytes, workspace), ++n;
  }
  return invoke(build->code[current->kernel].run, arguments, n);
}

#include "scratch.c"
#include "weights.c"
#if ON_GPU
#include "cuda.c"
#else
#include "cpu.c"
#endif

const char* prefix_status_text(prefix_status status) {
  static const char* const texts[] = {
      "success",     "bad argument",        "misaligned array", "size out of range", "value out of range",
      "bad weights", "unsupported machine", "out of memory",    "kernel failure"};
  return (unsigned)status <= PREFIX_ERROR_KERNEL ? texts[status] : "unknown status";
}

const prefix_kernel* prefix_describe(int kernel) {
  return kernel >= 0 && kernel < KERNEL_COUNT ? &DESCRIPTIONS[kernel].about : NULL;
}

int prefix_find(const char* name) {
  for (int kernel = 0; name && kernel < KERNEL_COUNT; ++kernel)
    for (const char* const* key = DESCRIPTIONS[kernel].keys; *key; ++key)
      if (!strcmp(*key, name)) return kernel;
  return -1;
}

static int check_sizes(int kernel, const int64_t* sizes) {
  TRY(check_kernel(kernel));
  const prefix_kernel* about = prefix_describe(kernel);
  for (int i = 0; i < about->size_count; ++i) {
    const prefix_size* size = about->sizes + i;
    if (!sizes) return fail(PREFIX_ERROR_ARGUMENT, "sizes is null, and must give %s.", size->name);
    if (sizes[i] < size->least || sizes[i] > size->most)
      return fail(PREFIX_ERROR_SIZE, "%s is %" PRId64 ", and must be from %" PRId64 " to %" PRId64 ".",
                  size->name, sizes[i], size->least, size->most);
  }
  return 0;
}

static void find_shape(int kernel, const prefix_array* array, const int64_t* sizes, prefix_shape* shape) {
  shape->rank = array->rank;
  for (int axis = 0; axis < array->rank; ++axis) {
    const int64_t length = array->shape[axis];
    shape->axes[axis] = length < 0 ? DESCRIPTIONS[kernel].axis(~length, sizes) : length;
  }
  shape->bytes = bytes_of(array, shape->axes);
}

static int find_shapes(int kernel, const int64_t* sizes, prefix_shape* inputs, prefix_shape* outputs) {
  TRY(check_sizes(kernel, sizes));
  const prefix_kernel* about = prefix_describe(kernel);
  for (int i = 0; inputs && i < about->input_count; ++i) find_shape(kernel, about->inputs + i, sizes, inputs + i);
  for (int i = 0; outputs && i < about->output_count; ++i) find_shape(kernel, about->outputs + i, sizes, outputs + i);
  return 0;
}

prefix_status prefix_shapes(int kernel, const int64_t* sizes, prefix_shape* inputs, prefix_shape* outputs,
                            prefix_error* error) {
  AS_JOB(find_shapes(kernel, sizes, inputs, outputs), .error = error);
}

static int create(const prefix_options* options, prefix_context** context) {
  if (!context) return fail(PREFIX_ERROR_ARGUMENT, "context is null.");
  TRY(!(current->context = *context = new_zeroed(sizeof **context)));
  if (!open_device(*context, options ? options : &(prefix_options){0})) return 0;
  prefix_free(*context);
  *context = NULL;
  return -1;
}

prefix_status prefix_create(const prefix_options* options, prefix_context** context, prefix_error* error) {
  AS_JOB(create(options, context), .error = error);
}

void prefix_free(prefix_context* context) {
  if (context) close_device(context);
  free(context);
}

static int check_output(const Given* given, int output) {
  const Given* own = given + output;
  const int updates = own->about->updates;
  if (updates >= 0 && own->data != given[updates].data)
    return fail(PREFIX_ERROR_ARGUMENT, "%s is updated in place, so give the same array as the output.", own->about->name);
  const uintptr_t start = (uintptr_t)own->data, end = start + own->shape.bytes;
  for (int i = 0; i < output && start < end; ++i) {
    const uintptr_t other = (uintptr_t)given[i].data;
    if (i != updates && given[i].shape.bytes && other < end && start < other + given[i].shape.bytes)
      return fail(PREFIX_ERROR_ARGUMENT, "%s overlaps %s. Give it memory of its own.", own->about->name, given[i].about->name);
  }
  return 0;
}

static int run(prefix_context* context, const prefix_call* call) {
  if (!context || !call) return fail(PREFIX_ERROR_ARGUMENT, "%s is null.", context ? "call" : "context");
  TRY(check_sizes(current->kernel = call->kernel, call->sizes));
  const prefix_kernel* about = prefix_describe(call->kernel);
  const int inputs = about->input_count, count = inputs + about->output_count;
  if (!call->outputs || (inputs && !call->inputs))
    return fail(PREFIX_ERROR_ARGUMENT, "%s is null.", call->outputs ? "inputs" : "outputs");
  Given given[count];
  for (int i = 0; i < count; ++i) {
    Given* each = given + i;
    each->about = i < inputs ? about->inputs + i : about->outputs + (i - inputs);
    each->data = i < inputs ? (char*)call->inputs[i] : call->outputs[i - inputs];
    find_shape(call->kernel, each->about, call->sizes, &each->shape);
    if (i == about->packed_input && has_packed(call)) each->shape.bytes = 0;  // it isn't read
    if (each->shape.bytes) TRY(check_address(each->about, each->data));
    if (i >= inputs) TRY(check_output(given, i));
  }
  return run_on_device(context, call, given, count);
}

prefix_status prefix_run(prefix_context* context, const prefix_call* call, prefix_error* error) {
  AS_JOB(run(context, call), .error = error, .context = context);
}
