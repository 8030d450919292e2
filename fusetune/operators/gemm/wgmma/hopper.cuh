// Hopper's barriers, tensor copies and matrix descriptors. Shared memory is named by its address.
struct alignas(64) TensorMap { Size opaque[16]; };

DEVICE void init_barrier(unsigned barrier, unsigned arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void arrive_expecting(unsigned barrier, unsigned bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "r"(bytes) : "memory");
}

DEVICE void arrive(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
}

// At the same barrier in another block of the cluster.
DEVICE void arrive_in(unsigned rank, unsigned barrier) {
  asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(barrier) : "r"(barrier), "r"(rank));
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" :: "r"(barrier) : "memory");
}

// Until the phase of this parity is over. On a new barrier, parity 1 counts as over.
DEVICE void wait_for(unsigned barrier, unsigned parity) {
  unsigned over;
  do {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(over) : "r"(barrier), "r"(parity) : "memory");
  } while (!over);
}

// Lets the copy engine see what this thread has written to shared memory.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void sync_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  asm volatile("barrier.cluster.arrive;" ::: "memory");
  asm volatile("barrier.cluster.wait;" ::: "memory");
}

// With MULTICAST, the box and its signal go to the same addresses in each block of `ranks`.
template <bool MULTICAST>
DEVICE void load_box(unsigned to, const TensorMap& map, unsigned column, unsigned row, unsigned plane,
                     unsigned barrier, unsigned short ranks) {
  if constexpr (MULTICAST)
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;"
        :: "r"(to), "l"(&map), "r"(column), "r"(row), "r"(plane), "r"(barrier), "h"(ranks) : "memory");
  else
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
        :: "r"(to), "l"(&map), "r"(column), "r"(row), "r"(plane), "r"(barrier) : "memory");
}

DEVICE void store_box(const TensorMap& map, unsigned column, unsigned row, unsigned plane, unsigned from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
      :: "l"(&map), "r"(column), "r"(row), "r"(plane), "r"(from) : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Until all but the last few of this thread's stores have been read out of shared memory.
template <unsigned UNFINISHED> DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(UNFINISHED) : "memory");
}

template <unsigned UNFINISHED> DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(UNFINISHED) : "memory");
}

// A matrix of 128-byte rows in the 128-byte swizzle, so eight rows take 1,024 bytes. When its rows
// run along M or N, the next 64 of those lie `panel_bytes` further on.
DEVICE Size describe(unsigned address, unsigned panel_bytes) {
  return (address & 0x3ffff) >> 4 | (Size)(panel_bytes >> 4) << 16 | (Size)(1024 >> 4) << 32 | 1ull << 62;
}
