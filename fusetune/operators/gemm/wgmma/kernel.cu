// One producer warp fills a ring of STAGES tiles by TMA. Each of CONSUMERS warpgroups multiplies
// SLABS slabs of 64 rows. A block takes tiles until none is left, so with a persistent grid the
// producer is loading the next tile while the consumers write this one back.
//
// A cluster's blocks take neighbouring tiles. Each loads its part of the strips that they share.
constexpr unsigned BLOCK_M = 64 * SLABS * CONSUMERS, BLOCK_K = $depth, ROW_BYTES = 128;
constexpr unsigned CLUSTER = CLUSTER_DOWN * CLUSTER_ACROSS, CONSUMER_WARPS = 4 * CONSUMERS;
constexpr unsigned A_BYTES = BLOCK_M * ROW_BYTES, STAGE_BYTES = A_BYTES + BLOCK_N * ROW_BYTES;
constexpr unsigned PANEL_BYTES = BLOCK_K * ROW_BYTES;  // 64 columns of a plain B, or a slab of A
constexpr unsigned BOX_BYTES = 16 * ROW_BYTES;         // a warp stores C in these, two in turn
constexpr unsigned BOXES_AT = STAGES * STAGE_BYTES, BARRIERS_AT = BOXES_AT + CONSUMER_WARPS * 2 * BOX_BYTES;
static_assert(1024 + BARRIERS_AT + 16 * STAGES <= SHARED_BYTES);

using ClusterTiles = Tiles<BLOCK_M * CLUSTER_DOWN, BLOCK_N * CLUSTER_ACROSS, BLOCK_K>;
using Sums = $sum[SLABS][BLOCK_N / 2];

// A place in the ring. `full` ends a phase when its tiles have landed, and `empty` when every
// consumer warp of the cluster has done with them.
struct Slot {
  unsigned ring, stage, parity;

  DEVICE unsigned tiles() const { return ring + stage * STAGE_BYTES; }
  DEVICE unsigned full() const { return ring + BARRIERS_AT + 16 * stage; }
  DEVICE unsigned empty() const { return full() + 8; }
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

DEVICE Work locate(Sizes sizes, unsigned index) {
  Work work = ClusterTiles::locate(sizes, index);
  work.row += blockIdx.x % CLUSTER_DOWN * BLOCK_M;
  work.column += blockIdx.x % CLUSTER / CLUSTER_DOWN * BLOCK_N;
  return work;
}

// This block's part of a strip of A or B, which is LINES wide from `line` on. Unless the matrix's rows
// run ALONG_K, the strip lies in panels of 64 lines, and the blocks that share it divide its K.
template <unsigned LINES, bool ALONG_K, unsigned SHARERS>
DEVICE void load_strip(unsigned to, const TensorMap& map, unsigned line, unsigned k, unsigned batch, unsigned sharer,
                       unsigned barrier, unsigned short ranks) {
  const unsigned part = sharer * ((ALONG_K ? LINES : BLOCK_K) / SHARERS);
  if constexpr (ALONG_K) {
    load_box<(SHARERS > 1)>(to + part * ROW_BYTES, map, k, line + part, batch, barrier, ranks);
  } else {
#pragma unroll
    for (unsigned panel = 0; panel < LINES / 64; ++panel)
      load_box<(SHARERS > 1)>(to + part * ROW_BYTES + panel * PANEL_BYTES, map, line + 64 * panel, k + part, batch, barrier, ranks);
  }
}

DEVICE void produce(Sizes sizes, Slot slot, const TensorMap& a, const TensorMap& b) {
  const unsigned down = blockIdx.x % CLUSTER_DOWN, across = blockIdx.x % CLUSTER / CLUSTER_DOWN;
  const unsigned short b_ranks = ((1 << CLUSTER_DOWN) - 1) << across * CLUSTER_DOWN;
  const unsigned short a_ranks = ((1 << CLUSTER) - 1) / ((1 << CLUSTER_DOWN) - 1) << down;
  for (unsigned index = blockIdx.x / CLUSTER; index < ClusterTiles::count(sizes); index += gridDim.x / CLUSTER) {
    const Work work = locate(sizes, index);
#pragma unroll 1
    for (unsigned step = 0; step < work.steps; ++step, slot.advance()) {
      const unsigned k = work.first_k + step * BLOCK_K;
      wait_for(slot.empty(), slot.parity ^ 1);
      arrive_expecting(slot.full(), STAGE_BYTES);
      load_strip<BLOCK_M, !A_TRANSPOSED, CLUSTER_ACROSS>(slot.tiles(), a, work.row, k, work.batch, across, slot.full(), a_ranks);
      load_strip<BLOCK_N, B_TRANSPOSED, CLUSTER_DOWN>(slot.tiles() + A_BYTES, b, work.column, k, work.batch, down, slot.full(), b_ranks);
    }
  }
  // A block's shared memory must outlive the other blocks' last arrivals.
  if constexpr (CLUSTER > 1)
    for (unsigned stage = 0; stage < STAGES; ++stage, slot.advance()) wait_for(slot.empty(), slot.parity ^ 1);
}

DEVICE void release(unsigned barrier) {
  const unsigned lane = threadIdx.x % 32;
  if constexpr (CLUSTER > 1) {
    if (lane < CLUSTER) arrive_in(lane, barrier);
  } else {
    if (lane == 0) arrive(barrier);
  }
}

// wgmma writes the sums behind the compiler's back, so their uses must not move across this.
DEVICE void pin(Sums& sums) {
#pragma unroll
  for (unsigned slab = 0; slab < SLABS; ++slab)
#pragma unroll
    for (unsigned i = 0; i < BLOCK_N / 2; ++i) asm volatile("" : "+$register"(sums[slab][i]) :: "memory");
}

// One step's products run while the next are issued, so a slot is released a step late.
DEVICE void sum_tile(Sums& sums, Slot& slot, unsigned top, unsigned steps) {
  unsigned previous = 0;
  pin(sums);
#pragma unroll 1
  for (unsigned step = 0; step < steps; ++step, slot.advance()) {
    wait_for(slot.full(), slot.parity);
    const Size a = describe(slot.tiles() + top * ROW_BYTES, A_TRANSPOSED ? PANEL_BYTES : 16);
    const Size b = describe(slot.tiles() + A_BYTES, B_TRANSPOSED ? 16 : PANEL_BYTES);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (unsigned k = 0; k < BLOCK_K; k += $step)
#pragma unroll
      for (unsigned slab = 0; slab < SLABS; ++slab)
        multiply(sums[slab], a + (slab * $slab_bytes + k * (A_TRANSPOSED ? ROW_BYTES : $item_bytes)) / 16,
                 b + k * (B_TRANSPOSED ? $item_bytes : ROW_BYTES) / 16, k > 0 || step > 0);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    wait_for_products<1>();
    if (step > 0) release(previous);
    previous = slot.empty();
  }
  wait_for_products<0>();
  pin(sums);
  release(previous);
}

// Each warp fills a box in the 128-byte swizzle while TMA stores its other one, and clips the edges.
DEVICE void write_back(const Sums& sums, unsigned char* boxes, unsigned& turn, const TensorMap& c, const Epilogue& epilogue,
                       const Work& work, unsigned top) {
  constexpr unsigned BOX_COLUMNS = ROW_BYTES / sizeof(Stored);
  const unsigned lane = threadIdx.x % 32;
#pragma unroll
  for (unsigned left = 0; left < BLOCK_N; left += BOX_COLUMNS)  // outermost, so a bias is held only briefly
#pragma unroll
    for (unsigned slab = 0; slab < SLABS; ++slab) {
      unsigned char* box = boxes + (turn ^= BOX_BYTES);
      if (lane == 0) wait_for_stores<1>();
      __syncwarp();
#pragma unroll
      for (unsigned pair = 0; pair < BOX_COLUMNS / 4; ++pair) {
        const unsigned row = lane / 4 + pair % 2 * 8, along = pair / 2 * 8 + lane % 4 * 2;
        // This keeps the compiler from loading a whole box of a residual at once, which spills.
        if (Epilogue::READS_EACH_ROW && pair == 8) __syncwarp();
        const unsigned at = left / 2 + 2 * pair, column = work.column + left + along;
        stage_pair((Stored*)(box + row * ROW_BYTES + ((unsigned)(along * sizeof(Stored)) ^ lane / 4 * 16)),
                   sums[slab][at], sums[slab][at + 1], epilogue,
                   operands_at(work.sizes, work.batch, work.row + top + 64 * slab + row, column));
      }
      publish_shared();
      __syncwarp();
      if (lane == 0) store_box(c, work.column + left, work.row + top + 64 * slab, work.plane, shared_address(box));
    }
}

extern "C" __global__ void CLUSTER_DIMS __launch_bounds__(32 * CONSUMER_WARPS + 32, 1)
multiply_tiles(SIZE_PARAMETERS const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, OPERAND_PARAMETERS
               const __grid_constant__ TensorMap c) {
  extern __shared__ __align__(16) unsigned char unaligned[];
  unsigned char* shared = unaligned + -shared_address(unaligned) % 1024;  // as the swizzle needs
  const Sizes sizes = SIZES;
  Slot slot = {shared_address(shared), 0, 0};
  if (threadIdx.x == 0) {
    for (Slot each = slot; each.parity == 0; each.advance()) {
      init_barrier(each.full(), 1);
      init_barrier(each.empty(), CONSUMER_WARPS * CLUSTER);
    }
    publish_shared();
  }
  if constexpr (CLUSTER > 1) sync_cluster();
  else __syncthreads();

  // The shuffle tells the compiler that a warp agrees on this, and descriptors stay in uniform registers.
  const unsigned warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp == CONSUMER_WARPS) {
    if (threadIdx.x % 32 == 0) produce(sizes, slot, a, b);
  } else {
    const unsigned top = warp / 4 * 64 * SLABS, own_top = top + warp % 4 * 16;
    const Epilogue epilogue = {sizes, OPERANDS};
    unsigned turn = 0;
    Sums sums = {};
    for (unsigned index = blockIdx.x / CLUSTER; index < ClusterTiles::count(sizes); index += gridDim.x / CLUSTER) {
      const Work work = locate(sizes, index);
      for (unsigned slab = 0; slab < (Epilogue::READS_EACH_ROW ? SLABS : 1); ++slab)
        prefetch_operands<16, BLOCK_N>(epilogue, work.batch, work.row + own_top + 64 * slab, work.column);
      sum_tile(sums, slot, top, work.steps);
      write_back(sums, shared + BOXES_AT + warp * 2 * BOX_BYTES, turn, c, epilogue, work, own_top);
    }
    if (threadIdx.x % 32 == 0) wait_for_stores<0>();
  }
}
