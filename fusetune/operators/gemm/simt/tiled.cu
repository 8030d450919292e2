// Ordinary multiply-adds on tiles in shared memory. A thread sums ROWS × COLUMNS outputs, and holds
// its part of the next tiles in registers while it works on these.
constexpr unsigned THREADS = THREADS_DOWN * THREADS_ACROSS;
constexpr unsigned BLOCK_M = THREADS_DOWN * ROWS, BLOCK_N = THREADS_ACROSS * COLUMNS;

// A strip of A or of B, WIDTH lines wide, of which a thread multiplies OWNED.
// In shared memory it is [DEPTH][WIDTH], whichever way the matrix lies.
template <class Matrix, unsigned WIDTH, unsigned OWNED, bool ALONG_K> struct Strip {
  static constexpr unsigned PITCH = (WIDTH + 7) / 4 * 4, SIZE = DEPTH * PITCH;
  static constexpr unsigned LENGTH = ALONG_K ? DEPTH : WIDTH, RUN = gcd(4, LENGTH);
  static constexpr unsigned RUNS = WIDTH * DEPTH / RUN, TURNS = ceil_div(RUNS, THREADS);
  // A thread's lines come in groups of up to four, so that a warp's reads meet no bank conflict.
  static constexpr unsigned GROUP = gcd(4, OWNED);
  Sum held[TURNS][RUN];

  static DEVICE unsigned line(unsigned thread, unsigned i) { return i * (WIDTH / OWNED) + thread * GROUP; }

  DEVICE void fetch(const Matrix& matrix, unsigned first, unsigned k) {
#pragma unroll
    for (unsigned turn = 0; turn < TURNS; ++turn) {
      const unsigned at = (turn * THREADS + threadIdx.x) * RUN;
      if (RUNS % THREADS && at >= WIDTH * DEPTH) break;
      if constexpr (ALONG_K) load_run<RUN>(held[turn], matrix, first + at / LENGTH, k + at % LENGTH);
      else load_run<RUN>(held[turn], matrix, k + at / LENGTH, first + at % LENGTH);
    }
  }

  DEVICE void stash(Sum* tile) const {
#pragma unroll
    for (unsigned turn = 0; turn < TURNS; ++turn) {
      const unsigned at = (turn * THREADS + threadIdx.x) * RUN;
      if (RUNS % THREADS && at >= WIDTH * DEPTH) break;
      Pack<Sum, RUN> run;
#pragma unroll
      for (unsigned i = 0; i < RUN; ++i) {
        run.at[i] = held[turn][i];
        if constexpr (ALONG_K) tile[(at % LENGTH + i) * PITCH + at / LENGTH] = run.at[i];
      }
      if constexpr (!ALONG_K) *(Pack<Sum, RUN>*)(tile + at / LENGTH * PITCH + at % LENGTH) = run;
    }
  }

  static DEVICE void read(Sum (&values)[OWNED], const Sum* tile, unsigned thread, unsigned k) {
#pragma unroll
    for (unsigned start = 0; start < OWNED; start += GROUP) {
      const Pack<Sum, GROUP> group = *(const Pack<Sum, GROUP>*)(tile + k * PITCH + line(thread, start));
#pragma unroll
      for (unsigned i = 0; i < GROUP; ++i) values[start + i] = group.at[i];
    }
  }
};

using StripA = Strip<MatrixA, BLOCK_M, ROWS, !A_TRANSPOSED>;
using StripB = Strip<MatrixB, BLOCK_N, COLUMNS, B_TRANSPOSED>;

extern "C" __global__ void __launch_bounds__(THREADS, 1)
multiply_tiles(SIZE_PARAMETERS const Item* __restrict__ a_array, const Item* __restrict__ b_array, OPERAND_PARAMETERS
               Stored* __restrict__ c) {
  extern __shared__ __align__(16) unsigned char shared[];
  constexpr unsigned STAGE = StripA::SIZE + StripB::SIZE;
  static_assert(2 * STAGE * sizeof(Sum) <= SHARED_BYTES);
  const Sizes sizes = SIZES;
  const Work work = Tiles<BLOCK_M, BLOCK_N, DEPTH>::locate(sizes, blockIdx.x);
  const unsigned down = threadIdx.x / THREADS_ACROSS, across = threadIdx.x % THREADS_ACROSS;
  const MatrixA a(sizes, a_array, work.batch);
  const MatrixB b(sizes, b_array, work.batch);
  const Epilogue epilogue = {sizes, OPERANDS};

  StripA strip_a;
  StripB strip_b;
  const auto fetch = [&](unsigned step) {
    strip_a.fetch(a, work.row, work.first_k + step * DEPTH);
    strip_b.fetch(b, work.column, work.first_k + step * DEPTH);
  };
  Sum sums[ROWS][COLUMNS] = {};
  fetch(0);
#pragma unroll 1
  for (unsigned step = 0; step < work.steps; ++step) {
    // Two stages in turn need one barrier a step.
    Sum* tile_a = (Sum*)shared + step % 2 * STAGE;
    Sum* tile_b = tile_a + StripA::SIZE;
    strip_a.stash(tile_a);
    strip_b.stash(tile_b);
    __syncthreads();
    if (step + 1 < work.steps) fetch(step + 1);
#pragma unroll
    for (unsigned k = 0; k < DEPTH; ++k) {
      Sum from_a[ROWS], from_b[COLUMNS];
      StripA::read(from_a, tile_a, down, k);
      StripB::read(from_b, tile_b, across, k);
#pragma unroll
      for (unsigned i = 0; i < ROWS; ++i)
#pragma unroll
        for (unsigned j = 0; j < COLUMNS; ++j) sums[i][j] += from_a[i] * from_b[j];
    }
  }
#pragma unroll
  for (unsigned i = 0; i < ROWS; ++i) {
    const unsigned row = work.row + StripA::line(down, i - i % StripA::GROUP) + i % StripA::GROUP;
#pragma unroll
    for (unsigned j = 0; j < COLUMNS; j += StripB::GROUP)
      store_run<StripB::GROUP>(c, sums[i] + j, epilogue, work, row, work.column + StripB::line(across, j));
  }
}
