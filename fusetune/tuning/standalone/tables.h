// The types of the tables that tables.py generates for an export, and that the runtime follows.
#include "library.h"
#include "native.h"

typedef struct {
  prefix_kernel about;
  const char* const* keys;                   // ends with null
  int64_t (*axis)(int, const int64_t* sizes);  // gives the axis that a shape has as ~number
  int alignment;                             // what the code assumes of its arrays
} Description;

// A function in a cubin. It has a letter for each argument that the host function passes: v for a
// value, f for a float, and m for a tensor map. The launch's extents follow those, and each has a
// digit: 0 to 2 for the grid, 3 to 5 for the block, and 6 for dynamic shared memory.
typedef struct { const char* name; int kernel, cubin; const char *arguments, *extents; } Launch;

// One kernel's code for one instruction set. `pack` turns its second input into `packed`.
typedef struct { Kernel *run, *pack; const prefix_array* packed; } Code;

typedef struct {
  const char* isa;
  const char* const* needs;  // the level and its extensions, ending with null
  int threads;
  const Code* code;          // for each kernel
  const char* weights_file;  // null unless it is a model
  int64_t weights_bytes, workspace_bytes;
  uint32_t weights_crc;
  int cubin_count, launch_count;
  const char* const* cubins;
  const Launch* launches;
} Build;

extern const int KERNEL_COUNT, BUILD_COUNT;
extern const Description DESCRIPTIONS[];
extern const Build BUILDS[];  // best first
