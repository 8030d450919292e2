// A program that holds two exports: `layer`, with a ranged GEMM on two threads, and the model `net`.
// It runs the check that its argument names, and exits with 0 if that holds.
#define _GNU_SOURCE
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "layer/layer.h"
#include "net/net.h"

#define HOLDS(condition) do { if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1); } while (0)
#define REFUSED(call, status, words) do { HOLDS(call == status); HOLDS(strstr(error.message, words)); } while (0)
enum { M = 40, K = 24, N = 48, THREADS = 4 };

static float a[M * K], b[K * N], x[3 * 8], right_y[3 * 8];
static int64_t ids[3] = {4, 0, 2};
static layer_context* layer;
static layer_packed* packed;
static net_context* net;

static void multiply(int64_t m, const layer_packed* given) {
  float c[M * N];
  const void* inputs[] = {a, given ? NULL : b};
  void* outputs[] = {c};
  HOLDS(!layer_run(layer, &(layer_call){layer_find("up"), &m, inputs, outputs, given}, NULL));
  for (int i = 0; i < m * N; ++i) {
    float sum = 0;
    for (int k = 0; k < K; ++k) sum += a[i / N * K + k] * b[k * N + i % N];
    HOLDS(c[i] == sum);
  }
}

static net_status infer(net_context* context, const void* given_ids, const void* given_x, void* y, net_error* error) {
  const void* inputs[] = {given_ids, given_x};
  return net_run(context, &(net_call){.inputs = inputs, .outputs = &y}, error);
}

static void infer_alike(net_context* context) {
  float y[3 * 8];
  HOLDS(!infer(context, ids, x, y, NULL) && !memcmp(y, right_y, sizeof y));
}

static void* call_both(void* seed) {
  for (long i = 0; i < 40; ++i) multiply(1 + (7 * i + (long)seed) % M, i % 2 ? packed : NULL), infer_alike(net);
  return NULL;
}

static void threads(void) {
  pthread_t each[THREADS];
  for (long i = 0; i < THREADS; ++i) HOLDS(!pthread_create(each + i, NULL, call_both, (void*)i));
  for (int i = 0; i < THREADS; ++i) pthread_join(each[i], NULL);
}

static long allocations;  // The static link sends the libraries' calls here.
int __real_posix_memalign(void**, size_t, size_t);
int __wrap_posix_memalign(void** made, size_t alignment, size_t bytes) {
  __atomic_add_fetch(&allocations, 1, __ATOMIC_RELAXED);
  return __real_posix_memalign(made, alignment, bytes);
}

static void warm_calls(void) {
  call_both(0);
  const long before = allocations;
  const size_t in_use = mallinfo2().uordblks;
  call_both(0);
  HOLDS(before > 0 && allocations == before && mallinfo2().uordblks == in_use);
}

static void sleeping_and_forking(void) {
  usleep(50000);
  multiply(M, packed);
  int status;
  if (!fork()) call_both(0), layer_free(layer), net_free(net), _exit(7);
  HOLDS(wait(&status) > 0 && WEXITSTATUS(status) == 7);
}

static void one_processor(void) {
  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET(sched_getcpu(), &one);
  HOLDS(!sched_setaffinity(0, sizeof one, &one));
  multiply(M, packed);
  layer_free(layer);
  HOLDS(!layer_create(NULL, &layer, NULL));
  multiply(M, packed);
}

static void descriptions(void) {
  const layer_kernel* up = layer_describe(layer_find("up"));
  HOLDS(up->size_count == 1 && !strcmp(up->sizes->name, "m") && up->sizes->least == 1 && up->sizes->most == M);
  HOLDS(up->packed_input == 1 && up->inputs->shape[0] < 0 && up->inputs->shape[1] == K && up->inputs->type == LAYER_FLOAT32);
  layer_shape c;
  HOLDS(!layer_shapes(0, (int64_t[]){7}, NULL, &c, NULL) && c.rank == 2 && c.axes[0] == 7 && c.bytes == 7 * N * 4);
  HOLDS(layer_find("down") == 1 && layer_find("sideways") == -1 && !layer_describe(2) && !layer_weights_file(NULL));
  const net_array* inputs = net_describe(0)->inputs;
  HOLDS(inputs->is_limited && inputs->most == 4 && !strcmp(inputs[1].name, "x*/\n#error \"%s?\?/\\"));
}

static void bad_calls(void) {
  float c[M * N];
  const void* inputs[] = {a, b};
  void* outputs[] = {c};
  int64_t m = 3;
  {
    layer_error error;
    layer_packed* other;
#define RUN(...) layer_run(layer, &(layer_call){__VA_ARGS__}, &error)
    REFUSED(RUN(0, (int64_t[]){M + 1}, inputs, outputs), LAYER_ERROR_SIZE, "m is 41, and must be from 1 to 40.");
    REFUSED(RUN(0, (int64_t[]){0}, inputs, outputs), LAYER_ERROR_SIZE, "m is 0");
    REFUSED(RUN(0, NULL, inputs, outputs), LAYER_ERROR_ARGUMENT, "sizes is null");
    REFUSED(RUN(-1, &m, inputs, outputs), LAYER_ERROR_ARGUMENT, "from 0 to 1");
    REFUSED(RUN(0, &m, NULL, outputs), LAYER_ERROR_ARGUMENT, "inputs is null");
    REFUSED(RUN(0, &m, (const void*[]){a, NULL}, outputs), LAYER_ERROR_ARGUMENT, "b is null");
    REFUSED(RUN(0, &m, inputs, (void*[]){b + 1}), LAYER_ERROR_ARGUMENT, "c overlaps b");
    REFUSED(RUN(0, &m, inputs, (void*[]){(char*)c + 2}), LAYER_ERROR_ALIGNMENT, "c must be aligned to 4 bytes");
    REFUSED(RUN(1, NULL, inputs, outputs, packed), LAYER_ERROR_ARGUMENT, "another kernel");
    REFUSED(layer_run(NULL, NULL, &error), LAYER_ERROR_ARGUMENT, "context is null");
    REFUSED(layer_pack(layer, 1, b, &other, &error), LAYER_ERROR_ARGUMENT, "no input to pack");
  }
  net_error error;
  REFUSED(infer(net, (int64_t[]){0, 5, 0}, x, c, &error), NET_ERROR_VALUE, "ids holds 5, and must be from");
  HOLDS(!strcmp(net_status_text(NET_ERROR_VALUE), "value out of range"));
  infer_alike(net);
}

static void weights(void) {
  static _Alignas(64) char content[1 << 16];
  char path[100];
  net_error error;
  net_context* other;
  sprintf(path, "net/%s", net_weights_file(NULL));
  FILE* file = fopen(path, "rb");
  const size_t bytes = fread(content, 1, sizeof content, file);
  fclose(file);
#define CREATE(...) net_create(&(net_options){__VA_ARGS__}, &other, &error)
  for (int offset = 0; offset < 2; memmove(content + 1, content, bytes * !offset), ++offset) {
    HOLDS(!CREATE(.weights = content + offset, .weights_bytes = bytes));
    infer_alike(other), net_free(other);
  }
  REFUSED(CREATE(.weights = content + 1, .weights_bytes = bytes - 1), NET_ERROR_WEIGHTS, "this export's weights.bin has");
  content[bytes] ^= 1;
  REFUSED(CREATE(.weights = content + 1, .weights_bytes = bytes), NET_ERROR_WEIGHTS, "is damaged");
  REFUSED(CREATE(.weights_path = "layer"), NET_ERROR_WEIGHTS, "layer/weights.bin: No such file");
  REFUSED(CREATE(.weights_path = "net/net.h"), NET_ERROR_WEIGHTS, "net/net.h has");
  REFUSED(CREATE(0), NET_ERROR_WEIGHTS, "either weights_path or weights");
  REFUSED(CREATE(.weights_path = "net", .isa = "z80"), NET_ERROR_UNSUPPORTED, "no kernels for z80");
  HOLDS(!other);
}

int main(int argc, char** argv) {
  for (int i = 0; i < M * K; ++i) a[i] = i % 5 - 2;
  for (int i = 0; i < K * N; ++i) b[i] = i % 7 - 3;
  for (int i = 0; i < 3 * 8; ++i) x[i] = i / 8.f;
  HOLDS(!layer_create(NULL, &layer, NULL) && !layer_pack(layer, 0, b, &packed, NULL));
  HOLDS(!net_create(&(net_options){.weights_path = "net"}, &net, NULL) && !infer(net, ids, x, right_y, NULL));
  int ran = 0;
#define CHECK(name) if (!strcmp(argv[1], #name)) name(), ++ran;
  CHECK(threads) CHECK(warm_calls) CHECK(sleeping_and_forking) CHECK(one_processor)
  CHECK(descriptions) CHECK(bad_calls) CHECK(weights)
  layer_free_packed(packed), layer_free(layer), net_free(net);
  return !ran;
}
