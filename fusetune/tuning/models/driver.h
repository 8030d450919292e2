// The types of the tables that driver.c runs.

// A negative number stands for sizes[~number], which find_sizes works out at each call.
typedef int64_t Number;
typedef struct { int rank; uint8_t code, bits; const Number* shape; } Array;
typedef struct { int parameter; Number offset_bytes; Array array; } Operand;
// One kernel for a step. It runs if its deciding size is from `least` to `most`.
typedef struct {
  int number;
  Kernel* kernel;
  Number deciding_size;
  int64_t least, most;
  int size_count, array_count;
  const Number* sizes;
  const Operand* operands;
} Step;

static _Alignas(256) const char NOWHERE[256];
