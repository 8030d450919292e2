// mma.sync behind a ring of STAGES tiles in shared memory, which cp.async fills.
// A warp sums DOWN × ACROSS fragments of 16 × 16, and one mma step takes 32 bytes of K.
constexpr unsigned THREADS = 32 * WARPS_DOWN * WARPS_ACROSS;
constexpr unsigned BLOCK_M = 16 * DOWN * WARPS_DOWN, BLOCK_N = 16 * ACROSS * WARPS_ACROSS;
constexpr unsigned BLOCK_K = MMA_STEPS * 32 / sizeof(Item);
// ldmatrix transposes only pairs of bytes. A fragment's two halves are then its even and odd lines.
constexpr bool ROWS_INTERLEAVE = sizeof(Item) == 1 && A_TRANSPOSED, COLUMNS_INTERLEAVE = sizeof(Item) == 1 && !B_TRANSPOSED;

// LINES rows of A or columns of B, by BLOCK_K, in shared memory. It lies as its matrix does.
template <class Matrix, unsigned LINES, bool ALONG_K> struct Tile {
  static constexpr unsigned ROWS = ALONG_K ? LINES : BLOCK_K, COLUMNS = ALONG_K ? BLOCK_K : LINES;
  // Eight rows must fall in different banks: by a swizzle of their 16-byte chunks, or else by padding.
  static constexpr unsigned CHUNKS = COLUMNS * sizeof(Item) / 16, TWISTS = gcd(CHUNKS, 8);
  static constexpr bool SWIZZLED = SWIZZLE && (TWISTS == 8 || TWISTS == CHUNKS);
  static constexpr unsigned PITCH = 16 * (SWIZZLED ? CHUNKS : CHUNKS | 1), BYTES = ROWS * PITCH;

  // `down` and `along` are constants. What the swizzle ignores of them becomes an immediate offset.
  static DEVICE unsigned offset(unsigned row, unsigned byte, unsigned down, unsigned along) {
    const unsigned near_row = row + down % 8, twist = SWIZZLED ? near_row / (8 / TWISTS) % TWISTS : 0;
    return near_row * PITCH + ((byte + along % 128) ^ twist * 16) + (down / 8 * 8 * PITCH + along / 128 * 128);
  }

  static DEVICE void load(unsigned char* tile, const Matrix& matrix, unsigned line, unsigned k) {
    constexpr unsigned RUN = Matrix::RUN, RUN_BYTES = RUN * sizeof(Item);
    constexpr unsigned WIDE = smaller(COLUMNS / RUN, THREADS), TALL = THREADS / WIDE;
    constexpr unsigned SWEEPS = ceil_div(COLUMNS / RUN, WIDE), TURNS = ceil_div(ROWS, TALL) * SWEEPS;
    constexpr unsigned UNROLL = RUN_BYTES == 16 && TURNS <= 16 ? TURNS : 4;
    const unsigned row = threadIdx.x / WIDE, column = threadIdx.x % WIDE * RUN;
    if (THREADS % WIDE && row >= TALL) return;
    const unsigned top = ALONG_K ? line : k, left = ALONG_K ? k : line;
#pragma unroll UNROLL
    for (unsigned turn = 0; turn < TURNS; ++turn) {
      const unsigned down = turn / SWEEPS * TALL, along = turn % SWEEPS * WIDE * RUN;
      if ((ROWS % TALL && row + down >= ROWS) || (COLUMNS / RUN % WIDE && column + along >= COLUMNS)) continue;
      const Element element = matrix.find(top + row, left + column, down, along);
      const bool inside = (Matrix::ROW_FACTOR % ROWS == 0 || top + row + down < matrix.rows()) &&
                          (Matrix::COLUMN_FACTOR % COLUMNS == 0 || left + column + along < matrix.columns()) && element.is_stored;
      unsigned char* to = tile + offset(row, column * sizeof(Item), down, along * sizeof(Item));
      if constexpr (RUN_BYTES >= 4) {
        copy_async<RUN_BYTES>(shared_address(to), element.at, inside);
      } else {  // too ill-aligned for cp.async
        Pack<Item, RUN> run = {};
        if (inside) run = *(const Pack<Item, RUN>*)element.at;
        *(Pack<Item, RUN>*)to = run;
      }
    }
  }

  // The 16 lines from `first + 16 * index` on, over one mma step, as four quarters. Those of A run
  // across the lines first, and those of B along K first.
  template <bool K_FIRST>
  static DEVICE void load_fragment(unsigned (&to)[4], unsigned tile, unsigned first, unsigned index, unsigned step) {
    const unsigned lane = threadIdx.x % 32, line_half = K_FIRST ? lane / 16 : lane / 8 % 2, k_half = K_FIRST ? lane / 8 % 2 : lane / 16;
    if constexpr (ALONG_K) {
      load_matrices<false>(to, tile + offset(first + 8 * line_half + lane % 8, 16 * k_half, 16 * index, 32 * step));
    } else if constexpr (sizeof(Item) == 2) {
      load_matrices<true>(to, tile + offset(8 * k_half + lane % 8, 2 * first + 16 * line_half, 16 * step, 32 * index));
    } else {  // rows in the order that leaves a lane four steps of K, for two lines
      const unsigned row = lane / 16 * 16 + lane % 8 / 2 * 4 + lane / 8 % 2 * 2 + lane % 2;
      unsigned pairs[4];
      load_matrices<true>(pairs, tile + offset(row, first, 32 * step, 16 * index));
#pragma unroll
      for (unsigned quarter = 0; quarter < 4; ++quarter) {
        const unsigned later = K_FIRST ? quarter % 2 : quarter / 2, odd = K_FIRST ? quarter / 2 : quarter % 2;
        to[quarter] = __byte_perm(pairs[2 * later], pairs[2 * later + 1], odd ? 0x7531 : 0x6420);
      }
    }
  }
};

using TileA = Tile<MatrixA, BLOCK_M, !A_TRANSPOSED>;
using TileB = Tile<MatrixB, BLOCK_N, B_TRANSPOSED>;
constexpr unsigned STAGE_BYTES = TileA::BYTES + TileB::BYTES;

// A warp's operands for one mma step.
struct Operands {
  unsigned a[DOWN][4], b[ACROSS][4];

  DEVICE void load(unsigned stage, unsigned top, unsigned left, unsigned step) {
#pragma unroll
    for (unsigned i = 0; i < DOWN; ++i) TileA::load_fragment<false>(a[i], stage, top, i, step);
#pragma unroll
    for (unsigned j = 0; j < ACROSS; ++j) TileB::load_fragment<true>(b[j], stage + TileA::BYTES, left, j, step);
  }
};

using Sums = Sum[DOWN][ACROSS][2][4];

DEVICE void multiply_all(Sums& sums, const Operands& x) {
#pragma unroll
  for (unsigned i = 0; i < DOWN; ++i)
#pragma unroll
    for (unsigned turn = 0; turn < 2 * ACROSS; ++turn) {
      const unsigned at = i % 2 ? 2 * ACROSS - 1 - turn : turn;  // there and back reuses an operand
      multiply(sums[i][at / 2][at % 2], x.a[i], x.b[at / 2][at % 2 * 2], x.b[at / 2][at % 2 * 2 + 1]);
    }
}

// Sixteen rows at a time pass through shared memory, so that a lane stores up to 16 adjacent bytes.
DEVICE void write_back(const Sums& sums, unsigned char* shared, Stored* c, const Epilogue& epilogue, const Work& work,
                       unsigned top, unsigned left) {
  constexpr unsigned WIDTH = 16 * ACROSS, PITCH = WIDTH + 8, RUN = STORED_RUN;
  static_assert(THREADS / 32 * 16 * PITCH * sizeof(Stored) <= SHARED_BYTES);
  const Sizes sizes = work.sizes;
  const unsigned lane = threadIdx.x % 32;
  Stored* staged = (Stored*)shared + threadIdx.x / 32 * 16 * PITCH;
#pragma unroll
  for (unsigned i = 0; i < DOWN; ++i) {
#pragma unroll
    for (unsigned pair = 0; pair < 4 * ACROSS; ++pair) {
      const unsigned j = pair / 4, side = pair / 2 % 2, lower = pair % 2;
      const unsigned row = ROWS_INTERLEAVE ? lane / 4 * 2 + lower : lane / 4 + 8 * lower;
      const unsigned column = 16 * j + (COLUMNS_INTERLEAVE ? lane % 4 * 4 + side * 2 : lane % 4 * 2 + side * 8);
      const Sum x = COLUMNS_INTERLEAVE ? sums[i][j][0][2 * lower + side] : sums[i][j][side][2 * lower];
      const Sum y = COLUMNS_INTERLEAVE ? sums[i][j][1][2 * lower + side] : sums[i][j][side][2 * lower + 1];
      stage_pair(staged + row * PITCH + column, x, y, epilogue, operands_at(sizes, work.batch, top + 16 * i + row, left + column));
    }
    __syncwarp();
#pragma unroll 4
    for (unsigned turn = 0; turn < 16 * WIDTH / RUN / 32; ++turn) {
      const unsigned at = (32 * turn + lane) * RUN;  // neighbouring lanes write neighbouring memory
      const unsigned down = IS_COLUMN_MAJOR ? at % 16 : at / WIDTH, along = IS_COLUMN_MAJOR ? at / 16 : at % WIDTH;
      const unsigned row = top + 16 * i + down, column = left + along;
      if ((M_FACTOR % BLOCK_M == 0 || row < M) && (N_FACTOR % BLOCK_N == 0 || column < N))
        *(Pack<Stored, RUN>*)(c + stored_offset(work, row, column)) = *(const Pack<Stored, RUN>*)(staged + down * PITCH + along);
    }
    __syncwarp();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
multiply_tiles(SIZE_PARAMETERS const Item* __restrict__ a_array, const Item* __restrict__ b_array, OPERAND_PARAMETERS
               Stored* __restrict__ c) {
#if STATIC_SHARED
  __shared__ __align__(128) unsigned char shared[SHARED_BYTES];
#else
  extern __shared__ __align__(128) unsigned char shared[];
#endif
  static_assert(STAGES * STAGE_BYTES <= SHARED_BYTES);
  const Sizes sizes = SIZES;
  const Work work = Tiles<BLOCK_M, BLOCK_N, BLOCK_K>::locate(sizes, blockIdx.x);
  const unsigned warp = threadIdx.x / 32, ring = shared_address(shared);
  const unsigned top = warp % WARPS_DOWN * 16 * DOWN, left = warp / WARPS_DOWN * 16 * ACROSS;
  const MatrixA a(sizes, a_array, work.batch);
  const MatrixB b(sizes, b_array, work.batch);
  const Epilogue epilogue = {sizes, OPERANDS};

  // Past the last step the group is empty, which keeps the count of unfinished groups the same.
  const auto fetch = [&](unsigned step, unsigned stage) {
    if (step < work.steps) {
      const unsigned k = work.first_k + step * BLOCK_K;
      TileA::load(shared + stage, a, work.row, k);
      TileB::load(shared + stage + TileA::BYTES, b, work.column, k);
    }
    commit_copies();
  };

  prefetch_operands<16 * DOWN, 16 * ACROSS>(epilogue, work.batch, work.row + top, work.column + left);
  Sums sums = {};
  Operands operands;
  if constexpr (STAGES == 1) {
#pragma unroll 1
    for (unsigned step = 0; step < work.steps; ++step) {
      fetch(step, 0);
      wait_for_copies<0>();
#pragma unroll
      for (unsigned part = 0; part < MMA_STEPS; ++part) {
        operands.load(ring, top, left, part);
        multiply_all(sums, operands);
      }
      __syncthreads();
    }
  } else {
    constexpr unsigned UNFINISHED = STAGES > 1 ? STAGES - 2 : 0;
#pragma unroll 1
    for (unsigned step = 0; step < STAGES - 1; ++step) fetch(step, step * STAGE_BYTES);
    wait_for_copies<UNFINISHED>();
    operands.load(ring, top, left, 0);
    unsigned reading = 0, spent = (STAGES - 1) * STAGE_BYTES;
#pragma unroll 1
    for (unsigned step = 0; step < work.steps; ++step) {
      fetch(step + STAGES - 1, spent);
      // Registers are loaded one mma step ahead, so the last part already reads the next stage.
#pragma unroll
      for (unsigned part = 1; part <= MMA_STEPS; ++part) {
        if (part == MMA_STEPS) {
          wait_for_copies<UNFINISHED>();
          spent = reading;
          reading = reading == (STAGES - 1) * STAGE_BYTES ? 0 : reading + STAGE_BYTES;
        }
        Operands following;
        following.load(ring + reading, top, left, part % MMA_STEPS);
        multiply_all(sums, operands);
        operands = following;
      }
    }
    __syncthreads();
  }
  write_back(sums, shared, c, epilogue, work, work.row + top, work.column + left);
}
