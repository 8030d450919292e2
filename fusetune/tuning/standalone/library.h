// The library of an export. Link libprefix.a or libprefix.so.
//
// Arrays are dense and row-major. Every function may be called from several threads at once, on
// one context too, except that nothing may use what is being freed.
//
// @KERNELS@
#ifndef PREFIX_FUSETUNE_H
#define PREFIX_FUSETUNE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Errors.

typedef enum {
  PREFIX_OK = 0,
  PREFIX_ERROR_ARGUMENT = 1,     // a null pointer, no such kernel, or an output that overlaps an array
  PREFIX_ERROR_ALIGNMENT = 2,    // an array's address is no multiple of its `alignment`
  PREFIX_ERROR_SIZE = 3,         // a named size is out of its range
  PREFIX_ERROR_VALUE = 4,        // an input holds a value beyond its limits
  PREFIX_ERROR_WEIGHTS = 5,      // they are missing, truncated, damaged or another export's
  PREFIX_ERROR_UNSUPPORTED = 6,  // this machine can't run the kernels
  PREFIX_ERROR_MEMORY = 7,       // there is too little memory, or a thread can't be started
  PREFIX_ERROR_KERNEL = 8        // a kernel or the device's driver has failed
} prefix_status;

// A function that fails says why in its last argument, unless that is null.
typedef struct {
  char message[512];
} prefix_error;

// Returns a few words for a status.
const char* prefix_status_text(prefix_status status);

// What the kernels take and give. None of this needs a context.

typedef enum {
  PREFIX_FLOAT64, PREFIX_FLOAT32, PREFIX_FLOAT16, PREFIX_BFLOAT16, PREFIX_INT64, PREFIX_INT32,
  PREFIX_INT16, PREFIX_INT8, PREFIX_UINT32, PREFIX_UINT8, PREFIX_BOOL
} prefix_type;

typedef struct {
  const char* name;
  const char* text;      // such as "float32[batch,384]"
  prefix_type type;
  int item_bytes, rank;
  const int64_t* shape;  // negative where it depends on the named sizes
  int alignment;         // what its address must be a multiple of
  int is_limited;        // whether its values must be from `least` to `most`, as token ids must
  int64_t least, most;
  int updates;           // for an output that is an input changed in place, that input; or else -1
} prefix_array;

// @SIZES@
// A size that each call chooses.
typedef struct {
  const char* name;
  int64_t least, most;
} prefix_size;

typedef struct {
  const char* workload;
  int size_count, input_count, output_count;
  const prefix_size* sizes;
  const prefix_array *inputs, *outputs;
  int packed_input;  // the constant input that can be packed ahead of the calls, or -1
} prefix_kernel;

typedef struct {
  int rank;
  int64_t axes[16];
  size_t bytes;
} prefix_shape;

// Describes a kernel. They are numbered from 0, and after the last it returns null.
const prefix_kernel* prefix_describe(int kernel);

// Returns the number of the first kernel with this name in the spec, or this workload, or else -1.
int prefix_find(const char* name);

// Works out the shape of each input and output at these sizes. Either list may be null.
prefix_status prefix_shapes(int kernel, const int64_t* sizes, prefix_shape* inputs,
                            prefix_shape* outputs, prefix_error* error);

// A context holds the weights, and the memory that calls work in.

typedef struct prefix_context prefix_context;

// Zero is each field's default. Only a model needs weights, from a path or from memory.
typedef struct {
  const char* weights_path;  // the export's folder, or the file of weights itself
#if ON_GPU
  const void* weights;       // that file's bytes in the host's memory, which are copied to the GPU
  size_t weights_bytes;
  int device;                // the GPU's number. The library works in its primary context.
#else
  const void* weights;       // that file's bytes. They must outlive the context, which uses them in
  size_t weights_bytes;      // place if they are aligned to 64 bytes, and otherwise copies them.
  int threads;               // the most to use; by default as many as were tuned for
  const char* isa;           // one of those named above; by default the best that this processor can run
#endif
} prefix_options;

// Checks the machine and the weights, and makes a context. `options` may be null.
prefix_status prefix_create(const prefix_options* options, prefix_context** context,
                            prefix_error* error);

#if ON_GPU
// Frees a context, unless it is null. Its calls must have finished on the GPU, and no graph that
// captured one may be launched again.
void prefix_free(prefix_context* context);
#else
// Frees a context, unless it is null, and stops its threads.
void prefix_free(prefix_context* context);

// Returns the instruction set that a context has chosen.
const char* prefix_isa(const prefix_context* context);

// Returns the path, within the export, of the weights that a context with this `isa` would want.
// It returns null if there are no weights, or if this processor can run no such kernels.
const char* prefix_weights_file(const char* isa);

// A constant input, laid out as its kernel reads it. It serves any number of calls at once.
typedef struct prefix_packed prefix_packed;

// Packs a kernel's `packed_input`. The array isn't needed afterwards.
prefix_status prefix_pack(prefix_context* context, int kernel, const void* input,
                          prefix_packed** packed, prefix_error* error);
void prefix_free_packed(prefix_packed* packed);
#endif

// Calling a kernel.

// Zero is each field's default. The lists are in the order of the kernel's description.
typedef struct {
  int kernel;
  const int64_t* sizes;
  const void* const* inputs;  // An array with no elements may be null.
  void* const* outputs;       // One that updates an input must be that same array.
#if ON_GPU
  void* stream;               // a CUstream or a cudaStream_t
#else
  const prefix_packed* packed;  // stands for the packed input, which is otherwise packed each time
#endif
} prefix_call;

#if ON_GPU
// Launches a kernel on arrays in the GPU's memory, and doesn't wait for it. The stream may be
// capturing a graph. The inputs' values aren't checked.
#else
// Runs a kernel. Once calls of this size have been made, it allocates nothing.
#endif
prefix_status prefix_run(prefix_context* context, const prefix_call* call, prefix_error* error);

#ifdef __cplusplus
}
#endif

#endif
