// The runtime's device, for a CPU export.
#include "processor.c"
#include "pool.c"

struct prefix_context {
  const Build* build;
  const void* weights;
  void* owned_weights;
  Pool* pool;
  Scratches scratches;
};

struct prefix_packed { const Code* code; void* data; };

static const Build* best_build(const char* isa) {
  for (const Build* build = BUILDS; build < BUILDS + BUILD_COUNT; ++build)
    if ((!isa || !strcmp(isa, build->isa)) && !lacking(build)) return build;
  return NULL;
}

static int refuse_processor(const char* isa) {
  for (const Build* build = BUILDS + BUILD_COUNT; build-- > BUILDS;)
    if (!isa || !strcmp(isa, build->isa))
      return fail(PREFIX_ERROR_UNSUPPORTED, "This export's %s kernels need %s, which this processor lacks.", build->isa,
                  lacking(build));
  return fail(PREFIX_ERROR_UNSUPPORTED, "This export has no kernels for %s.", isa);
}

const char* prefix_isa(const prefix_context* context) { return context ? context->build->isa : NULL; }

const char* prefix_weights_file(const char* isa) {
  const Build* build = best_build(isa);
  return build ? build->weights_file : NULL;
}

static int open_device(prefix_context* context, const prefix_options* options) {
  if (options->threads < 0) return fail(PREFIX_ERROR_ARGUMENT, "threads is %d, and must be 0 or more.", options->threads);
  const Build* build = context->build = best_build(options->isa);
  if (!build) return refuse_processor(options->isa);
  if (build->weights_file) {
    TRY(find_weights(build, options, &context->owned_weights));
    if ((uintptr_t)options->weights % LINE_BYTES) {
      TRY(!(context->owned_weights = allocate_on_host(build->weights_bytes)));
      memcpy(context->owned_weights, options->weights, build->weights_bytes);
    }
    context->weights = context->owned_weights ? context->owned_weights : options->weights;
  }
  // A kernel's loops are divided for the threads that it was tuned with, so more would be idle.
  const int wanted = options->threads && options->threads < build->threads ? options->threads : build->threads;
  const int threads = usable_threads(wanted);
  return threads > 1 ? start_pool(&context->pool, threads) : 0;
}

static void close_device(prefix_context* context) {
  if (context->pool) stop_pool(context->pool);
  for (Scratch *each = context->scratches, *next; each; each = next) {
    next = each->next;
    if (!each->is_borrowed) free_blocks(each, free_on_host, context);  // else by a thread that a fork left behind
    free(each);
  }
  free(context->owned_weights);
}

// Kernels free in reverse order, so the nth block grows to the largest nth allocation.
static void* take_memory(int device_type, size_t bytes) {
  if (!current->scratch) {
    Scratch* found = current->context->scratches;
    while (found && !borrow(found)) found = found->next;
    if (!(current->scratch = found ? found : add_scratch(&current->context->scratches, 0, 0))) return NULL;
  }
  Block* block = free_block(current->scratch, 0);
  if (!block) return NULL;
  if (!block->data || block->bytes < bytes) {
    free(block->data);
    block->data = allocate_on_host(block->bytes = bytes);
  }
  block->is_taken = block->data != NULL;
  return block->data;
}

static void end_job(void) {
  if (current->pool) atomic_store(&current->pool->is_borrowed, 0);
  if (current->scratch) give_back(current->scratch);
}

static int check_values(const prefix_array* array, const void* data, size_t bytes) {
#define CHECK(type) \
  for (const type *each = data, *end = each + bytes / sizeof(type); each < end; ++each) \
    if (*each < least || *each > most) \
      return fail(PREFIX_ERROR_VALUE, "%s holds %" PRId64 ", and must be from %" PRId64 " to %" PRId64 ".", \
                  array->name, (int64_t)*each, least, most); \
  return 0
  const int64_t least = array->least, most = array->most;
  if (!array->is_limited || !bytes) return 0;
  switch (array->type) {
    case PREFIX_INT64: CHECK(int64_t);
    case PREFIX_INT32: CHECK(int32_t);
    case PREFIX_INT16: CHECK(int16_t);
    case PREFIX_INT8: CHECK(int8_t);
    case PREFIX_UINT32: CHECK(uint32_t);
    case PREFIX_UINT8: CHECK(uint8_t);
    default: return 0;
  }
}

// Returns the array, or a copy of it if it is less aligned than the kernel assumes.
static char* aligned(const void* data, size_t bytes, int is_read) {
  if (!bytes || (uintptr_t)data % DESCRIPTIONS[current->kernel].alignment == 0) return (char*)data;
  char* copy = take_memory(CPU, bytes);
  return copy && is_read ? memcpy(copy, data, bytes) : copy;
}

static size_t packed_bytes(const Code* code) { return bytes_of(code->packed, code->packed->shape); }

// Packs an input. A kernel that reads it as it is gets a copy.
static int pack_into(const Code* code, const prefix_array* array, const void* input, void* packed) {
  if (!code->pack) return memcpy(packed, input, packed_bytes(code)), 0;
  Operand room[2];
  const Any arguments[] = {as_argument(room, array, array->shape, input),
                           as_argument(room + 1, code->packed, code->packed->shape, packed)};
  return invoke(code->pack, arguments, 2);
}

static int pack(prefix_context* context, const void* input, prefix_packed** made) {
  if (made) *made = NULL;
  if (!context || !made) return fail(PREFIX_ERROR_ARGUMENT, "%s is null.", context ? "packed" : "context");
  TRY(check_kernel(current->kernel));
  const prefix_kernel* about = prefix_describe(current->kernel);
  if (about->packed_input < 0) return fail(PREFIX_ERROR_ARGUMENT, "%s has no input to pack.", about->workload);
  const prefix_array* array = about->inputs + about->packed_input;
  const size_t bytes = bytes_of(array, array->shape);
  TRY(check_address(array, input) || check_values(array, input, bytes) || !(input = aligned(input, bytes, 1)));
  prefix_packed* packed = new_zeroed(sizeof *packed);
  TRY(!packed);
  packed->code = context->build->code + current->kernel;
  packed->data = allocate_on_host(packed_bytes(packed->code));
  current->pool = borrow_pool(context->pool);
  if (!packed->data || pack_into(packed->code, array, input, packed->data)) return prefix_free_packed(packed), -1;
  *made = packed;
  return 0;
}

prefix_status prefix_pack(prefix_context* context, int kernel, const void* input, prefix_packed** packed,
                          prefix_error* error) {
  AS_JOB((pack(context, input, packed), end_job()), .error = error, .context = context, .kernel = kernel);
}

void prefix_free_packed(prefix_packed* packed) {
  if (packed) free(packed->data);
  free(packed);
}

static int has_packed(const prefix_call* call) { return call->packed != NULL; }

static int use_packed(const Code* code, const prefix_packed* packed, Given* input) {
  void* data = packed ? packed->data : take_memory(CPU, packed_bytes(code));
  TRY(!data || (!packed && pack_into(code, input->about, input->data, data)));
  input->about = code->packed, input->data = data;
  memcpy(input->shape.axes, code->packed->shape, code->packed->rank * sizeof(int64_t));
  return 0;
}

static int run_here(prefix_context* context, const prefix_call* call, Given* given, int count) {
  const Build* build = context->build;
  const Code* code = build->code + call->kernel;
  const prefix_kernel* about = prefix_describe(call->kernel);
  if (call->packed && call->packed->code != code)
    return fail(PREFIX_ERROR_ARGUMENT, "packed was made for another kernel, or another instruction set.");
  for (int i = 0; i < about->input_count; ++i) TRY(check_values(given[i].about, given[i].data, given[i].shape.bytes));
  void* workspace = NULL;
  TRY(build->weights_file && !(workspace = take_memory(CPU, build->workspace_bytes)));
  for (Given* each = given; each < given + count; ++each) {
    const int updates = each->about->updates;
    each->data = updates >= 0 ? given[updates].data : aligned(each->data, each->shape.bytes, each < given + about->input_count);
    TRY(current->status);
  }
  current->pool = borrow_pool(context->pool);
  if (code->pack || call->packed) TRY(use_packed(code, call->packed, given + about->packed_input));
  TRY(call_code(build, given, count, (void*)context->weights, workspace));
  for (int i = 0; i < about->output_count; ++i) {
    const Given* output = given + about->input_count + i;
    if (output->data != call->outputs[i] && output->shape.bytes) memcpy(call->outputs[i], output->data, output->shape.bytes);
  }
  return 0;
}

static int run_on_device(prefix_context* context, const prefix_call* call, Given* given, int count) {
  const int failed = run_here(context, call, given, count);
  end_job();
  return failed;
}
