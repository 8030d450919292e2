// For a few rows, where reading B is all the cost: B goes from memory straight to registers, once.
// A thread takes DEPTH steps of K by COLUMNS columns at a time, for all ROWS rows. THREADS_DOWN
// threads share K, and add up their sums at the end.
constexpr unsigned THREADS = THREADS_DOWN * THREADS_ACROSS, WARPS = THREADS / 32;
constexpr unsigned BLOCK_N = THREADS_ACROSS * COLUMNS, BLOCK_K = THREADS_DOWN * DEPTH;
// Neighbouring lanes read neighbouring memory: along K for a transposed B, and else along N.
constexpr unsigned LANES_DOWN = 32 / THREADS_ACROSS, LANE_STRIDE = B_TRANSPOSED ? 1 : THREADS_ACROSS;

extern "C" __global__ void __launch_bounds__(THREADS, 1)
multiply_tiles(SIZE_PARAMETERS const Item* __restrict__ a_array, const Item* __restrict__ b_array, OPERAND_PARAMETERS
               Stored* __restrict__ c) {
  extern __shared__ __align__(16) unsigned char shared[];
  static_assert(WARPS * ROWS * BLOCK_N * sizeof(Sum) <= SHARED_BYTES);
  const Sizes sizes = SIZES;
  const Work work = Tiles<ROWS, BLOCK_N, BLOCK_K>::locate(sizes, blockIdx.x);
  const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32, down = lane / LANE_STRIDE % LANES_DOWN;
  const unsigned left = (B_TRANSPOSED ? lane / LANES_DOWN : lane % THREADS_ACROSS) * COLUMNS;
  const MatrixA a(sizes, a_array, work.batch);
  const MatrixB b(sizes, b_array, work.batch);
  const Epilogue epilogue = {sizes, OPERANDS};

  Sum sums[ROWS][COLUMNS] = {};
#pragma unroll 1
  for (unsigned step = 0; step < work.steps; ++step) {
    const unsigned k = work.first_k + step * BLOCK_K + (warp * LANES_DOWN + down) * DEPTH;
    Sum from_b[DEPTH * COLUMNS];
#pragma unroll
    for (unsigned run = 0; run < (B_TRANSPOSED ? COLUMNS : DEPTH); ++run) {
      if constexpr (B_TRANSPOSED) load_run<DEPTH>(from_b + run * DEPTH, b, work.column + left + run, k);
      else load_run<COLUMNS>(from_b + run * COLUMNS, b, k + run, work.column + left);
    }
#pragma unroll
    for (unsigned i = 0; i < ROWS; ++i) {
      Sum from_a[DEPTH];
#pragma unroll
      for (unsigned d = 0; d < (A_TRANSPOSED ? DEPTH : 1); ++d) {
        if constexpr (A_TRANSPOSED) load_run<1>(from_a + d, a, k + d, work.row + i);
        else load_run<DEPTH>(from_a, a, work.row + i, k);
      }
#pragma unroll
      for (unsigned d = 0; d < DEPTH; ++d)
#pragma unroll
        for (unsigned j = 0; j < COLUMNS; ++j)
          sums[i][j] += from_a[d] * from_b[B_TRANSPOSED ? j * DEPTH + d : d * COLUMNS + j];
    }
  }

  Sum* warp_sums = (Sum*)shared;  // [WARPS][ROWS][BLOCK_N]
#pragma unroll
  for (unsigned i = 0; i < ROWS; ++i)
#pragma unroll
    for (unsigned j = 0; j < COLUMNS; ++j) {
#pragma unroll
      for (unsigned span = 1; span < LANES_DOWN; span *= 2) sums[i][j] += __shfl_xor_sync(~0u, sums[i][j], span * LANE_STRIDE);
      if (down == 0) warp_sums[(warp * ROWS + i) * BLOCK_N + left + j] = sums[i][j];
    }
  __syncthreads();
  for (unsigned at = threadIdx.x; at < ROWS * BLOCK_N; at += THREADS) {
    Sum total = 0;
#pragma unroll
    for (unsigned each = 0; each < WARPS; ++each) total += warp_sums[each * ROWS * BLOCK_N + at];
    store_run<1>(c, &total, epilogue, work, work.row + at / BLOCK_N, work.column + at % BLOCK_N);
  }
}
