// Runs the export once, and prints the start of each output. Copy it before you change it.
//
//   @BUILD@
//   ./main [SIZE=NUMBER]... [INPUT=FILE]... [OUTPUT=FILE]... [--kernel=NAME] [--weights=PATH]
//
// A file holds an array's raw bytes, as numpy's tofile writes them. An input with no file is zeros,
// and a size that isn't given is its largest. Weights are looked for in the folder of the
// program's path, or else in the working folder.
#if ON_GPU
#include <dlfcn.h>
#endif
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "prefix.h"

static prefix_error error;
static char** words;  // of the command line

static void stop(const char* what, const char* why) {
  fprintf(stderr, "%s: %s\n", what, why);
  exit(64);
}

static void check(prefix_status status) {
  if (status == PREFIX_OK) return;
  fprintf(stderr, "%s: %s\n", prefix_status_text(status), error.message);
  exit(status);
}

// Returns the value of NAME=VALUE, or null, and takes that word off the command line.
static const char* option(const char* name) {
  const size_t length = strlen(name);
  for (char** word = words; *word; ++word) {
    if (strncmp(*word, name, length) || (*word)[length] != '=') continue;
    const char* value = *word + length + 1;
    for (; *word; ++word) word[0] = word[1];
    return value;
  }
  return NULL;
}

static void* zeros(size_t bytes) {
  void* data = calloc(bytes + 1, 1);
  if (!data) stop("calloc", "out of memory");
  return data;
}

static void* read_input(const char* path, size_t bytes) {
  void* data = zeros(bytes);
  if (!path) return data;
  FILE* file = fopen(path, "rb");
  if (!file) stop(path, "can't be read");
  if (fread(data, 1, bytes + 1, file) != bytes) stop(path, "is not as long as the input");
  fclose(file);
  return data;
}

static void write_output(const char* path, const void* data, size_t bytes) {
  FILE* file = fopen(path, "wb");
  if (!file || fwrite(data, 1, bytes, file) != bytes || fclose(file)) stop(path, "can't be written");
}

static double from_16_bits(uint16_t bits, int fraction_bits) {
  const int top = 0x7fff >> fraction_bits, exponent = (bits & 0x7fff) >> fraction_bits;
  const int one = 1 << fraction_bits, fraction = bits % one, scale = top / 2 + fraction_bits;
  double size = exponent ? ldexp(one + fraction, exponent - scale) : ldexp(fraction, 1 - scale);
  if (exponent == top) size = fraction ? NAN : INFINITY;
  return bits >> 15 ? -size : size;
}

static double element(prefix_type type, const void* data, size_t i) {
  switch (type) {
    case PREFIX_FLOAT64: return ((const double*)data)[i];
    case PREFIX_FLOAT32: return ((const float*)data)[i];
    case PREFIX_FLOAT16: return from_16_bits(((const uint16_t*)data)[i], 10);
    case PREFIX_BFLOAT16: return from_16_bits(((const uint16_t*)data)[i], 7);
    case PREFIX_INT64: return (double)((const int64_t*)data)[i];
    case PREFIX_INT32: return ((const int32_t*)data)[i];
    case PREFIX_INT16: return ((const int16_t*)data)[i];
    case PREFIX_INT8: return ((const int8_t*)data)[i];
    case PREFIX_UINT32: return ((const uint32_t*)data)[i];
    default: return ((const uint8_t*)data)[i];
  }
}

static void print(const prefix_array* array, const prefix_shape* shape, const void* data) {
  const size_t count = shape->bytes / array->item_bytes;
  printf("%s [", array->name);
  for (int axis = 0; axis < shape->rank; ++axis) printf(axis ? ", %lld" : "%lld", (long long)shape->axes[axis]);
  printf("]:");
  for (size_t i = 0; i < count && i < 6; ++i) printf(" %g", element(array->type, data, i));
  puts(count > 6 ? " ..." : "");
}

#if ON_GPU
// A program that has CUDA's headers would call these functions of the driver directly.
static void* driver;

static void (*driver_function(const char* name))(void) {
  union { void* object; void (*function)(void); } found = {dlsym(driver, name)};
  if (!found.object) stop(name, "is not in the driver");
  return found.function;
}

#define CU(name, parameters, ...) \
  do { if (((int(*) parameters)driver_function(#name))(__VA_ARGS__)) stop(#name, "has failed"); } while (0)

// Copies the arrays to the GPU, runs the kernel on a stream of its own, and copies the outputs back.
static void run(prefix_context* context, prefix_call call, void** arrays, const prefix_shape* shapes) {
  const prefix_kernel* kernel = prefix_describe(call.kernel);
  const int inputs = kernel->input_count, count = inputs + kernel->output_count;
  void *primary, **on_gpu = zeros(count * sizeof(void*));
  driver = dlopen("libcuda.so.1", RTLD_NOW);  // which the library has loaded and started
  CU(cuDevicePrimaryCtxRetain, (void**, int), &primary, 0);
  CU(cuCtxSetCurrent, (void*), primary);
  CU(cuStreamCreate, (void**, unsigned), &call.stream, 0);
  for (int i = 0; i < count; ++i) {
    if (i >= inputs && kernel->outputs[i - inputs].updates >= 0)
      on_gpu[i] = on_gpu[kernel->outputs[i - inputs].updates];
    else if (shapes[i].bytes)
      CU(cuMemAlloc_v2, (void**, size_t), on_gpu + i, shapes[i].bytes);
    if (i < inputs && on_gpu[i])
      CU(cuMemcpyHtoDAsync_v2, (void*, void*, size_t, void*), on_gpu[i], arrays[i], shapes[i].bytes, call.stream);
  }
  call.inputs = (const void* const*)on_gpu, call.outputs = on_gpu + inputs;
  check(prefix_run(context, &call, &error));
  CU(cuStreamSynchronize, (void*), call.stream);
  for (int i = inputs; i < count; ++i)
    if (on_gpu[i]) CU(cuMemcpyDtoH_v2, (void*, void*, size_t), arrays[i], on_gpu[i], shapes[i].bytes);
  free(on_gpu);
}
#else
// A service would pack a constant input once, and give the result to each of its calls.
static void run(prefix_context* context, prefix_call call, void** arrays) {
  const prefix_kernel* kernel = prefix_describe(call.kernel);
  prefix_packed* packed = NULL;
  if (kernel->packed_input >= 0)
    check(prefix_pack(context, call.kernel, arrays[kernel->packed_input], &packed, &error));
  call.inputs = (const void* const*)arrays, call.outputs = arrays + kernel->input_count, call.packed = packed;
  check(prefix_run(context, &call, &error));
  prefix_free_packed(packed);
}
#endif

int main(int argc, char** argv) {
  words = argv + (argc > 0);
  const char* name = option("--kernel");
  prefix_call call = {.kernel = name ? prefix_find(name) : 0};
  const prefix_kernel* kernel = prefix_describe(call.kernel);
  if (!kernel) stop(name, "is not one of the kernels that prefix.h lists");

  // The sizes give the shapes.
  const int inputs = kernel->input_count, count = inputs + kernel->output_count;
  int64_t* sizes = zeros(kernel->size_count * sizeof *sizes);
  for (int i = 0; i < kernel->size_count; ++i) {
    const char* given = option(kernel->sizes[i].name);
    char* end = NULL;
    sizes[i] = given ? strtoll(given, &end, 10) : kernel->sizes[i].most;
    if (given && (end == given || *end)) stop(kernel->sizes[i].name, "must be a whole number");
  }
  call.sizes = sizes;
  prefix_shape* shapes = zeros(count * sizeof *shapes);
  check(prefix_shapes(call.kernel, sizes, shapes, shapes + inputs, &error));

  // The inputs, and then the outputs.
  void** arrays = zeros(count * sizeof *arrays);
  const char** paths = zeros(count * sizeof *paths);
  for (int i = 0; i < inputs; ++i) arrays[i] = read_input(option(kernel->inputs[i].name), shapes[i].bytes);
  for (int i = inputs; i < count; ++i) {
    const prefix_array* output = kernel->outputs + (i - inputs);
    arrays[i] = output->updates >= 0 ? arrays[output->updates] : zeros(shapes[i].bytes);
    paths[i] = option(output->name);
  }

  prefix_options options = {.weights_path = option("--weights")};
  char* slash = argc > 0 ? strrchr(argv[0], '/') : NULL;
  if (slash) slash[1] = 0;
  if (!options.weights_path) options.weights_path = slash ? argv[0] : ".";
  if (*words) stop(*words, "is not NAME=VALUE for a size, an input or an output that prefix.h lists. main.c starts with the usage");
  prefix_context* context;
  check(prefix_create(&options, &context, &error));
#if ON_GPU
  run(context, call, arrays, shapes);
#else
  run(context, call, arrays);
#endif
  prefix_free(context);

  for (int i = inputs; i < count; ++i) {
    print(kernel->outputs + (i - inputs), shapes + i, arrays[i]);
    if (paths[i]) write_output(paths[i], arrays[i], shapes[i].bytes);
  }
  for (int i = 0; i < count; ++i)
    if (i < inputs || kernel->outputs[i - inputs].updates < 0) free(arrays[i]);
  free(arrays), free(paths), free(shapes), free(sizes);
  return 0;
}
