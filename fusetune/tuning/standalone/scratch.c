// The memory that calls work in, which a context keeps from one call to the next.
//
// A call borrows a whole Scratch, so its own allocations need no lock. Nor does borrowing one,
// and so a forked child never waits for a thread that it doesn't have.

typedef struct Block { struct Block* next; void* data; size_t bytes; int is_taken; } Block;

struct Scratch {
  Scratch* next;
  atomic_int is_borrowed;
  Block* blocks;
  // On a GPU: the stream or the capture that it serves, and the end of its last call.
  _Atomic uint64_t owner;
  int is_captured;
  void* event;
};
typedef Scratch* _Atomic Scratches;  // a list that only grows

static int borrow(Scratch* scratch) { return !atomic_exchange(&scratch->is_borrowed, 1); }

// Adds a Scratch to the list, already borrowed.
static Scratch* add_scratch(Scratches* list, uint64_t owner, int is_captured) {
  Scratch* scratch = new_zeroed(sizeof *scratch);
  if (!scratch) return NULL;
  scratch->is_borrowed = 1;
  scratch->owner = owner;
  scratch->is_captured = is_captured;
  while (!atomic_compare_exchange_weak(list, &scratch->next, scratch)) {}
  return scratch;
}

// Returns the first free block of at least this size, or else a new one that has no memory yet.
static Block* free_block(Scratch* scratch, size_t bytes) {
  Block** place = &scratch->blocks;
  while (*place && ((*place)->is_taken || ((*place)->data && (*place)->bytes < bytes))) place = &(*place)->next;
  return *place ? *place : (*place = new_zeroed(sizeof(Block)));
}

// A kernel that fails doesn't free what it took, so this follows each call.
static void release_blocks(Scratch* scratch) {
  for (Block* block = scratch->blocks; block; block = block->next) block->is_taken = 0;
}

static void give_back(Scratch* scratch) {
  release_blocks(scratch);
  atomic_store(&scratch->is_borrowed, 0);
}

static void free_blocks(Scratch* scratch, void free_memory(prefix_context*, void*), prefix_context* context) {
  for (Block *block = scratch->blocks, *next; block; block = next) {
    next = block->next;
    if (block->data) free_memory(context, block->data);
    free(block);
  }
}

static void* take_memory(int device_type, size_t bytes);

static void* allocate_workspace(int device_type, int device, uint64_t bytes, int code, int bits) {
  return take_memory(device_type, bytes);
}

static int free_workspace(int device_type, int device, void* data) {
  if (ON_GPU && device_type == CPU) return free(data), 0;
  for (Block* block = current->scratch->blocks; block; block = block->next)
    if (block->data == data) block->is_taken = 0;
  return 0;
}

// TVM's code calls through weak pointers, which its own runtime would fill in. These replace them.
void* const __TVMBackendAllocWorkspace = allocate_workspace;
void* const __TVMBackendFreeWorkspace = free_workspace;
