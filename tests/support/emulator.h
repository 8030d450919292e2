// Enough of CUDA to run a generated mma kernel on a CPU. Each thread is a fiber, and each warp runs
// alone up to its next __syncthreads, so a missing barrier gives a wrong answer.
// ldmatrix and mma follow the fragment layouts in the PTX manual.
#include <ucontext.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

using half = _Float16;
using uchar = unsigned char;
using uint = unsigned;
struct alignas(4) half2 { half x, y; };
struct alignas(8) float2 { float x, y; };
struct alignas(8) int2 { int x, y; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
inline half2 make_half2(half x, half y) { return {x, y}; }
inline float2 make_float2(float x, float y) { return {x, y}; }
inline int2 make_int2(int x, int y) { return {x, y}; }

static struct { unsigned x, y; } threadIdx, blockIdx;
alignas(1024) static uchar dynamic_shared[256 * 1024];

namespace emulator {

enum State { kRunning, kAtBarrier, kDone };
struct Fiber { ucontext_t context; State state; std::vector<char> stack; };
static ucontext_t scheduler;
static Fiber* current;
static std::function<void()> body;

inline void pause(State state) {
  current->state = state;
  swapcontext(&current->context, &scheduler);
}

// Every lane leaves its registers here, waits for the others, reads, and waits again.
static uint32_t posted[32][10];
inline void meet() { pause(kRunning); }

template <class To, class From> To bits(const From& from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

inline void ldmatrix(bool transposed, std::vector<void*> registers, unsigned address) {
  const unsigned lane = threadIdx.x;
  if (address % 16) abort();
  posted[lane][0] = address;
  meet();
  for (int matrix = 0; matrix < 4; ++matrix) {
    uint16_t pair[2];
    for (unsigned side = 0; side < 2; ++side) {
      unsigned row = lane / 4, column = lane % 4 * 2 + side;
      if (transposed) std::swap(row, column);
      memcpy(pair + side, dynamic_shared + int32_t(posted[matrix * 8 + row][0]) + 2 * column, 2);
    }
    memcpy(registers[matrix], pair, 4);
  }
  meet();
}

template <class Item, class Sum>
void mma(std::vector<void*> d, std::vector<void*> a, std::vector<void*> b, std::vector<void*> c) {
  constexpr int run = 4 / sizeof(Item);
  const unsigned lane = threadIdx.x;
  for (int i = 0; i < 4; ++i) memcpy(&posted[lane][i], a[i], 4);
  for (int i = 0; i < 2; ++i) memcpy(&posted[lane][4 + i], b[i], 4);
  Sum sums[4];
  for (size_t i = 0; i < c.size(); ++i) memcpy((char*)sums + 4 * i, c[i], 4);
  meet();
  auto item = [](int holder, int slot, int k) {
    Item items[run];
    memcpy(items, &posted[holder][slot], 4);
    return double(items[k % run]);
  };
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    double sum = sums[i];
    for (int k = 0; k < 8 * run; ++k) {
      const int quad = k / run % 4, upper = k / (4 * run);
      sum += item(row % 8 * 4 + quad, row / 8 + 2 * upper, k) * item(column * 4 + quad, 4 + upper, k);
    }
    sums[i] = Sum(sum);
  }
  for (size_t i = 0; i < d.size(); ++i) memcpy(d[i], (char*)sums + 4 * i, 4);
  meet();
}

inline void run_block(std::vector<Fiber>& fibers, bool backwards) {
  for (Fiber& fiber : fibers) {
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack.data(), 0, fiber.stack.size()};
    makecontext(&fiber.context, [] { body(); pause(kDone); }, 0);
    fiber.state = kRunning;
  }
  const unsigned warps = fibers.size() / 32;
  while (fibers[0].state != kDone)
    for (unsigned turn = 0; turn < warps; ++turn) {
      const unsigned warp = backwards ? warps - 1 - turn : turn;
      do
        for (unsigned lane = 0; lane < 32; ++lane) {
          threadIdx = {lane, warp};
          current = &fibers[warp * 32 + lane];
          swapcontext(&scheduler, &current->context);
        }
      while (current->state == kRunning);
    }
}

// Sizes are grid x, y, z, block x, y, z, and dynamic shared bytes.
inline int launch(const unsigned* sizes, std::function<void()> kernel) {
  if (sizes[3] != 32 || sizes[4] > 32 || sizes[1] > 65535 || sizes[6] > 232448) return 1;
  body = kernel;
  static std::vector<Fiber> fibers;
  fibers.resize(32 * sizes[4]);
  for (Fiber& fiber : fibers) fiber.stack.resize(256 * 1024);
  memset(dynamic_shared, 0xff, sizeof dynamic_shared);
  for (unsigned block = 0; block < sizes[0] * sizes[1]; ++block) {
    blockIdx = {block % sizes[0], block / sizes[0]};
    run_block(fibers, block % 2);
  }
  for (size_t at = sizes[6]; at < sizeof dynamic_shared; ++at)
    if (dynamic_shared[at] != 0xff) return 700;
  return 0;
}

}  // namespace emulator

inline void __syncthreads() { emulator::pause(emulator::kAtBarrier); }
inline unsigned __cvta_generic_to_shared(const void* at) { return (const uchar*)at - dynamic_shared; }
