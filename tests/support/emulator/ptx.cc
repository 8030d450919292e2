// Models of PTX instructions, after NVIDIA's PTX manual. Whatever is asynchronous happens at the
// worst time: its target is poisoned when it is issued, and it is carried out only when waited for.
#include <cstring>
#include <utility>

#include "machine.h"

using namespace emulator;

namespace ptx {

template <class T> static T read(const void* at) {
  T value;
  memcpy(&value, at, sizeof value);
  return value;
}

float to_float(Type type, unsigned short bits) {
  static const std::vector<float> halves = [] {
    std::vector<float> all;
    for (unsigned each = 0; each < 65536; ++each) all.push_back(read<_Float16>(&each));
    return all;
  }();
  return type == f16 ? halves[bits] : __uint_as_float(bits << 16);
}

unsigned short from_float(Type type, float value) {
  if (type == f16) return __builtin_bit_cast(unsigned short, (_Float16)value);
  const unsigned bits = __float_as_uint(value), low = bits & 0xffff, high = bits >> 16;
  return value != value ? 0x7fff : high + (low > 0x8000 || (low == 0x8000 && high % 2));
}

static double item(Type type, const void* items, unsigned at) {
  if (type == s8) return ((const int8_t*)items)[at];
  if (type == u8) return ((const uint8_t*)items)[at];
  if (type == s32) return read<int32_t>((const char*)items + 4 * at);
  if (type == f32) return read<float>((const char*)items + 4 * at);
  return to_float(type, read<uint16_t>((const char*)items + 2 * at));
}

static bool is_byte(Type type) { return type == s8 || type == u8; }

void ldmatrix(bool transposed, Registers to, unsigned address) {
  const unsigned lane = self->number % 32;
  auto& posted = self->warp->posted;
  posted[lane][0] = address;
  __syncwarp();
  for (unsigned matrix = 0; matrix < to.size(); ++matrix)
    for (unsigned side = 0; side < 2; ++side) {
      unsigned row = lane / 4, column = lane % 4 * 2 + side;
      if (transposed) std::swap(row, column);
      memcpy((char*)to.begin()[matrix] + 2 * side, shared_at(posted[8 * matrix + row][0], 16, 16) + 2 * column, 2);
    }
  __syncwarp();
}

void mma(Type sum, Type a_type, Type b_type, unsigned depth, Registers d, Registers a, Registers b, Registers c) {
  const unsigned lane = self->number % 32, run = is_byte(a_type) ? 4 : 2;
  if (is_byte(a_type) ? !is_byte(b_type) || sum != s32 : a_type != b_type || sum == s32) fault("mma has no such mix of types");
  if (depth != 8 * run) fault("this shape of mma has no model");
  auto& posted = self->warp->posted;
  uint32_t sums[4];
  for (int i = 0; i < 4; ++i) posted[lane][i] = read<uint32_t>(a.begin()[i]);
  for (int i = 0; i < 2; ++i) posted[lane][4 + i] = read<uint32_t>(b.begin()[i]);
  for (size_t i = 0; i < c.size(); ++i) sums[i] = read<uint32_t>(c.begin()[i]);
  __syncwarp();
  for (int i = 0; i < 4; ++i) {
    const unsigned row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    double total = item(sum, sums, i);
    for (unsigned k = 0; k < depth; ++k) {
      const unsigned quad = k / run % 4, upper = k / (4 * run);
      total += item(a_type, &posted[row % 8 * 4 + quad][row / 8 + 2 * upper], k % run) *
               item(b_type, &posted[column * 4 + quad][4 + upper], k % run);
    }
    const uint16_t half = from_float(f16, total);
    if (sum == f16) memcpy((char*)sums + 2 * i, &half, 2);
    else sums[i] = sum == s32 ? uint32_t(int64_t(total)) : __float_as_uint(float(total));
  }
  for (size_t i = 0; i < d.size(); ++i) memcpy((void*)d.begin()[i], sums + i, 4);
  __syncwarp();
}

void commit(Queue queue) {
  Groups& groups = self->queues[queue];
  groups.committed.emplace_back().swap(groups.open);
}

void wait(Queue queue, unsigned unfinished) {
  if (queue == products) {
    __syncwarp();
    self->wgmma_fenced &= unfinished > 0;
  }
  for (auto& committed = self->queues[queue].committed; committed.size() > unfinished; committed.pop_front())
    for (const Deferred& work : committed.front()) work();
  if (queue == products) __syncwarp();  // the instruction is the whole warp's
}

void cp_async(unsigned to, const void* from, unsigned bytes, unsigned taken) {
  if (taken && (uintptr_t)from % bytes) fault("cp.async reads a misaligned address");
  unsigned char* target = shared_at(to, bytes, bytes);
  memset(target, kPoison, bytes);
  self->queues[copies].open.push_back([=] { memcpy(memset(target, 0, bytes), from, taken); });
}

static Barrier& barrier_at(unsigned address) {
  shared_at(address, 8, 8);
  if (!barriers.count(address)) fault("an mbarrier is used before its init");
  return barriers[address];
}

static void settle(Barrier& barrier) {
  if (barrier.pending < 0) fault("an mbarrier has too many arrivals");
  if (barrier.pending == 0 && barrier.bytes == 0) barrier.pending = barrier.arrivals, ++barrier.phase;
}

void mbarrier_init(unsigned address, unsigned arrivals) { barriers[address] = {(int)arrivals, (int)arrivals}; }

void mbarrier_arrive(unsigned address, unsigned expected_bytes, bool remote) {
  if (!remote && address / kBlockWindow != self->block->rank) fault("shared::cta names another block");
  Barrier& barrier = barrier_at(address);
  barrier.bytes += expected_bytes, --barrier.pending;
  settle(barrier);
}

bool mbarrier_try_wait(unsigned address, unsigned parity) {
  Barrier& barrier = barrier_at(address);
  wait_until([&barrier, parity] {
    while (barrier.phase % 2 == parity && !barrier.transfers.empty()) {
      barrier.transfers.back()();
      barrier.transfers.pop_back();
      settle(barrier);
    }
    return barrier.phase % 2 != parity;
  });
  return true;
}

unsigned mapa(unsigned address, unsigned rank) { return rank * kBlockWindow + address % kBlockWindow; }
void cluster_wait() { pass(cluster_gate, cluster.size() * blockDim.x * blockDim.y); }
void fence_proxy() { self->warp->proxy_fences |= 1u << self->number % 32; }

static unsigned swizzled(unsigned address) { return address ^ (address >> 7 & 7) << 4; }

// Calls visit(in shared memory, in the array or null beyond its edge) for each item of a box.
template <class Visit> static void each_item(const TensorMap& map, unsigned address, int x, int y, int z, Visit visit) {
  if (address % 1024) fault("a swizzled box is not aligned to 1,024 bytes");
  for (unsigned row = 0; row < map.box[1]; ++row)
    for (unsigned column = 0; column < map.box[0]; ++column) {
      const uint64_t i = x + (int)column, j = y + (int)row, k = z;
      const bool inside = i < map.sizes[0] && j < map.sizes[1] && k < map.sizes[2];
      visit(shared_at(swizzled(address + 128 * row + column * map.item_bytes), map.item_bytes, 1),
            inside ? map.base + i * map.item_bytes + j * map.strides[0] + k * map.strides[1] : nullptr);
    }
}

void tensor_load(unsigned to, const void* encoded, int x, int y, int z, unsigned address, int ranks) {
  const TensorMap map = read<TensorMap>(encoded);
  if (ranks < 0) ranks = 1 << to / kBlockWindow;
  for (unsigned rank = 0; ranks >> rank; ++rank) {
    if (!(ranks >> rank & 1)) continue;
    const unsigned target = mapa(to, rank), bytes = 128 * map.box[1];
    Barrier& barrier = barrier_at(mapa(address, rank));
    memset(shared_at(target, bytes, 128), kPoison, bytes);
    barrier.transfers.push_back([=, &barrier] {
      each_item(map, target, x, y, z, [&](void* shared, const void* global) {
        global ? memcpy(shared, global, map.item_bytes) : memset(shared, 0, map.item_bytes);
      });
      barrier.bytes -= bytes;
    });
  }
}

void tensor_store(const void* encoded, int x, int y, int z, unsigned from) {
  // Our kernels have one warp fill a box, so each of its lanes must have fenced.
  if (~std::exchange(self->warp->proxy_fences, 0)) fault("TMA reads shared memory with no proxy fence");
  const TensorMap map = read<TensorMap>(encoded);
  self->queues[stores].open.push_back([=] {
    each_item(map, from, x, y, z, [&](const void* shared, void* global) {
      if (global) memcpy(global, shared, map.item_bytes);
    });
  });
}

void wgmma_fence() { self->wgmma_fenced = true; }

// The 32 bytes along K, of one row of A or one column of B.
static void read_line(float* to, Type type, uint64_t descriptor, bool transposed, unsigned line) {
  if (descriptor >> 62 != 1 || descriptor >> 49 & 7) fault("only the plain 128-byte swizzle has a model");
  const auto field = [=](int shift) { return unsigned(descriptor >> shift & 0x3fff) << 4; };
  const unsigned start = mapa(field(0), self->block->rank), leading = field(16), stride = field(32);
  const unsigned bytes = is_byte(type) ? 1 : 2;
  for (unsigned k = 0; k < 32 / bytes; ++k) {
    const unsigned offset = transposed ? line / 64 * leading + line % 64 * 2 + k / 8 * stride + k % 8 * 128
                                       : line / 8 * stride + line % 8 * 128 + bytes * k;
    to[k] = item(type, shared_at(swizzled(start + offset), bytes, bytes), 0);
  }
}

void wgmma(Type a_type, Type b_type, unsigned columns, Registers d, unsigned long long a, unsigned long long b, bool adds,
           int a_sign, int b_sign, bool a_transposed, bool b_transposed) {
  if (!self->wgmma_fenced) fault("wgmma comes with no wgmma.fence before it");
  if (d.size() != columns / 2) fault("wgmma has the wrong number of registers");
  const unsigned lane = self->number % 32, top = self->number / 32 % 4 * 16 + lane / 4;
  self->queues[products].open.push_back([=, sums = std::vector<const void*>(d)] {
    float rows[2][32], column[32];
    for (unsigned lower = 0; lower < 2; ++lower) read_line(rows[lower], a_type, a, a_transposed, top + 8 * lower);
    for (unsigned held = 0; held < columns / 4; ++held) {
      read_line(column, b_type, b, b_transposed, held / 2 * 8 + lane % 4 * 2 + held % 2);
      for (unsigned lower = 0; lower < 2; ++lower) {
        void* sum = (void*)sums[held / 2 * 4 + 2 * lower + held % 2];
        double total = adds ? item(is_byte(a_type) ? s32 : f32, sum, 0) : 0;
        for (unsigned k = 0; k < (is_byte(a_type) ? 32 : 16); ++k) total += a_sign * b_sign * rows[lower][k] * column[k];
        if (is_byte(a_type)) *(uint32_t*)sum = int64_t(total);  // with no .satfinite, it wraps round
        else *(float*)sum = total;
      }
    }
  });
}

}  // namespace ptx
