// TVMFFIAny, DLTensor and a kernel. No header of TVM's is needed to build this.
#include <stdint.h>

typedef struct { int32_t kind, padding; union { int64_t number; char* pointer; }; } Any;
typedef struct {
  void* data;
  int32_t device_type, device_id, rank;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
} Tensor;

typedef int Kernel(void* self, const Any* arguments, int32_t count, Any* result);
