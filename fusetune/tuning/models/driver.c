// Runs kernels in order. It follows the tables above it, and TVM's calling convention.
//   ENTRY(inputs..., outputs... [, weights, workspace] [, the one step to run])

enum { INTEGER = 1, TENSOR_POINTER = 7, TENSOR_OBJECT = 70, OBJECT_HEADER_BYTES = 24 };
#define COUNT(table) (int)(sizeof(table) / sizeof(*(table)))

void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message);

static int refuse(const char* message) {
  TVMFFIErrorSetRaisedFromCStr("ValueError", message);
  return -1;
}

static const Tensor* as_tensor(Any given) {
  if (given.kind == TENSOR_OBJECT) return (const Tensor*)(given.pointer + OBJECT_HEADER_BYTES);
  return given.kind == TENSOR_POINTER ? (const Tensor*)given.pointer : 0;
}

static int64_t value_of(Number number, const int64_t* sizes) {
  return number < 0 ? sizes[~number] : number;
}

// Describes a dense array in `tensor`, whose shape and strides are put into `room`.
static void describe(Tensor* tensor, const Array* array, const int64_t* sizes, int64_t room[2][MOST_AXES]) {
  *tensor = (Tensor){0, DEVICE_TYPE, 0, array->rank, array->code, array->bits, 1, room[0], room[1]};
  for (int64_t axis = array->rank - 1, stride = 1; axis >= 0; stride *= room[0][axis--]) {
    room[0][axis] = value_of(array->shape[axis], sizes);
    room[1][axis] = stride;
  }
}

static int matches(const Tensor* given, const Tensor* wanted) {
  if (given->device_type != wanted->device_type) return 0;
  if (given->code != wanted->code || given->bits != wanted->bits || given->lanes != 1) return 0;
  int is_dense = 1, is_empty = 0;
  for (int axis = 0; axis < wanted->rank; ++axis) {
    if (given->shape[axis] != wanted->shape[axis]) return 0;
    is_dense &= !given->strides || given->shape[axis] == 1 || given->strides[axis] == wanted->strides[axis];
    is_empty |= given->shape[axis] == 0;
  }
  return is_empty || (is_dense && ((uintptr_t)given->data + given->byte_offset) % ALIGNMENT_BYTES == 0);
}

static int overlaps(char* const* starts, char* const* ends) {
  int found = 0;
  for (int output = FIRST_OUTPUT; output < OUTPUTS_END; ++output) {
    const uintptr_t start = (uintptr_t)starts[output], end = (uintptr_t)ends[output];
    for (int i = 0; i < output; ++i) found |= ((uintptr_t)starts[i] < end) & (start < (uintptr_t)ends[i]);
  }
  return found;
}

static int run(const Step* step, char* const* arrays, const int64_t* sizes, Any* result) {
  Tensor tensors[step->array_count];
  int64_t room[step->array_count][2][MOST_AXES];
  Any arguments[step->array_count + step->size_count];
  for (int i = 0; i < step->array_count; ++i) {
    const Operand* operand = step->operands + i;
    describe(tensors + i, &operand->array, sizes, room[i]);
    tensors[i].data = arrays[operand->parameter] + value_of(operand->offset_bytes, sizes);
    arguments[i] = (Any){.kind = TENSOR_POINTER, .pointer = (char*)(tensors + i)};
  }
  for (int i = 0; i < step->size_count; ++i)
    arguments[step->array_count + i] = (Any){.kind = INTEGER, .number = value_of(step->sizes[i], sizes)};
  return step->kernel(0, arguments, step->array_count + step->size_count, result);
}

int ENTRY(void* self, const Any* given, int32_t count, Any* result) {
  const int one_step = count == COUNT(PARAMETERS) + 1 && given[count - 1].kind == INTEGER;
  if (count != COUNT(PARAMETERS) + one_step) return refuse(NAME " takes " SIGNATURE);
  const Tensor* tensors[COUNT(PARAMETERS)];
  for (int i = 0; i < COUNT(PARAMETERS); ++i) {
    tensors[i] = as_tensor(given[i]);
    if (!tensors[i] || tensors[i]->rank != PARAMETERS[i].rank) return refuse(NAME " takes " SIGNATURE);
  }
  int64_t sizes[SIZE_COUNT + 1];
  const char* out_of_range = find_sizes(tensors, sizes);
  if (out_of_range) return refuse(out_of_range);

  char *arrays[COUNT(PARAMETERS)], *ends[COUNT(PARAMETERS)];
  for (int i = 0; i < COUNT(PARAMETERS); ++i) {
    Tensor wanted;
    int64_t room[2][MOST_AXES];
    describe(&wanted, PARAMETERS + i, sizes, room);
    if (!matches(tensors[i], &wanted)) return refuse(NAME " takes, dense and aligned, " SIGNATURE);
    arrays[i] = (char*)tensors[i]->data + tensors[i]->byte_offset;
    const int64_t bytes = (wanted.rank ? wanted.shape[0] * wanted.strides[0] : 1) * (wanted.bits / 8);
    // An empty array may have any address, and a kernel wants one that is aligned and not null.
    if (!bytes) arrays[i] = (char*)NOWHERE;
    ends[i] = arrays[i] + bytes;
  }
  if (overlaps(arrays, ends)) return refuse("an output overlaps another array");
  const char* bad_index = one_step ? 0 : check_indices(arrays, ends);
  if (bad_index) return refuse(bad_index);

  const int64_t only = one_step ? given[count - 1].number : 0;
  if (only < 0 || only > STEPS[COUNT(STEPS) - 1].number) return refuse("there is no such step");
  for (const Step* step = STEPS; step < STEPS + COUNT(STEPS); ++step) {
    const int64_t size = value_of(step->deciding_size, sizes);
    if ((one_step && step->number != only) || size < step->least || size > step->most) continue;
    if (run(step, arrays, sizes, result)) return -1;
  }
  return 0;
}
