// Attention on tensor cores. A warp has WARP_ROWS rows of the scores, which never leave its registers:
// the sums of the first mma lie just as the second wants its left operand.
constexpr unsigned DOWN = WARP_ROWS / 16, DEEP = ceil_div(HEAD, 16), WIDTH = 16 * DEEP;
// Eight rows of a tile must fall in different banks: by a swizzle of their 16-byte chunks, or else by padding.
constexpr bool SWIZZLED = WIDTH % 64 == 0;
constexpr unsigned PITCH = 2 * WIDTH + (SWIZZLED ? 0 : 16), KEY_TILE_BYTES = BLOCK_KEYS * PITCH;
constexpr unsigned STAGE_BYTES = 2 * KEY_TILE_BYTES, RING_BYTES = STAGES * STAGE_BYTES;
// Queries that move to registers borrow the end of the ring, past the first tile of keys.
constexpr unsigned QUERY_START = SHARED_BYTES - BLOCK_ROWS * PITCH;
static_assert(RING_BYTES <= SHARED_BYTES && QUERY_START >= (HOLDS_QUERIES ? KEY_TILE_BYTES : RING_BYTES));

DEVICE unsigned tile_offset(unsigned row, unsigned byte) { return row * PITCH + (SWIZZLED ? byte ^ row % 8 * 16 : byte); }

// A thread's first address in a tile, from which its others are constant steps.
struct Corner {
  unsigned address;

  // With the address's origin hidden, the compiler keeps it in one register and uses immediate offsets.
  DEVICE Corner(unsigned tile, unsigned row, unsigned byte) : address(tile + tile_offset(row, byte)) { asm("" : "+r"(address)); }

  // A step shares no bit with the corner's row or byte.
  DEVICE unsigned at(unsigned down, unsigned along) const {
    if (!SWIZZLED) return address + (down * PITCH + along);
    return (address ^ (along % 128 ^ down % 8 * 16)) + (down * PITCH + along / 128 * 128);
  }
};

// The key in a row of a tile. An mma gives a lane two of every eight rows, and this order makes them
// eight adjacent keys, so that a mask comes in wide loads. It only moves bits, so it distributes over |.
CONSTANT unsigned key_in_row(unsigned row) { return row / 32 * 32 + row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2; }

template <unsigned HEIGHT, unsigned RUN, class Find> DEVICE void copy_tile(unsigned char* tile, Size feature, Find find) {
  constexpr unsigned RUNS = WIDTH / RUN, WIDE = smaller(RUNS > 16 ? 32 : RUNS > 8 ? 16 : RUNS > 4 ? 8 : RUNS, 64 / RUN);
  constexpr unsigned TALL = THREADS / WIDE, SWEEPS = ceil_div(RUNS, WIDE), TURNS = ceil_div(HEIGHT, TALL);
  constexpr unsigned UNROLL = RUN < 8 ? 1 : TURNS * SWEEPS <= 32 ? TURNS : 2;
  const unsigned row = threadIdx.x / WIDE, column = threadIdx.x % WIDE * RUN;
  const Corner corner(shared_address(tile), row, 2 * column);
#pragma unroll UNROLL
  for (unsigned down = 0; down < HEIGHT; down += TALL) {
    if (HEIGHT % TALL && row + down >= HEIGHT) break;
    const Line line = find(row, down);
#pragma unroll
    for (unsigned along = 0; along < WIDTH; along += WIDE * RUN) {
      if (along + WIDE * RUN > WIDTH && column + along >= WIDTH) continue;
      const bool inside = line.inside && (along + WIDE * RUN <= HEAD || column + along < HEAD);
      const Item* from = line.at + column * feature + along * feature;
      if constexpr (RUN > 1) copy_async<2 * RUN>(corner.at(down, 2 * along), from, inside);
      else *(Item*)(tile + tile_offset(row + down, 2 * (column + along))) = inside ? *from : Item{};  // too ill-aligned for cp.async
    }
  }
}

template <unsigned HEIGHT, class Array, class Find> DEVICE void load_tile(Sizes sizes, unsigned char* tile, const Item* array, Find find) {
  if (is_aligned(array, 2 * Array::RUN)) copy_tile<HEIGHT, Array::RUN>(tile, Array::feature(sizes), find);
  else copy_tile<HEIGHT, 1>(tile, Array::feature(sizes), find);
}

// A step's keys or values, unless the block has no such step.
template <class Array> DEVICE void load_step(unsigned char* tile, const Item* array, const Work& work, unsigned key) {
  if (key >= work.end_key) return;
  const Sizes sizes = work.matrix.sizes;
  const Item* first = array + work.matrix.kv_offset<Array>() + key * Array::position(sizes);
  load_tile<BLOCK_KEYS, Array>(sizes, tile, array, [&](unsigned row, unsigned down) {
    const bool inside = KEYS_FACTOR % BLOCK_KEYS == 0 || (int)key_in_row(down) < (int)(KEYS - key - key_in_row(row));
    return Line{first + key_in_row(row) * Array::position(sizes) + key_in_row(down) * Array::position(sizes), inside};
  });
}

// Sixteen features of a warp's queries.
using Queries = unsigned[DOWN][4];

DEVICE void load_queries(Queries& to, unsigned tile, unsigned deep) {
  const unsigned lane = threadIdx.x % 32;
  const Corner corner(tile, threadIdx.x / 32 * WARP_ROWS + lane % 16, lane / 16 * 16);
#pragma unroll
  for (unsigned i = 0; i < DOWN; ++i) load_matrices<false>(to[i], corner.at(16 * i, 32 * deep));
}

DEVICE void multiply_keys(Products& products, Queries (&queries)[DEEP], unsigned query_tile, unsigned tile) {
  const unsigned lane = threadIdx.x % 32;
  const Corner corner(tile, lane % 8 + lane / 16 * 8, lane / 8 % 2 * 16);
#pragma unroll
  for (unsigned deep = 0; deep < DEEP; ++deep) {
    if constexpr (!HOLDS_QUERIES) load_queries(queries[deep], query_tile, deep);
#pragma unroll
    for (unsigned j = 0; j < BLOCK_KEYS / 16; ++j) {
      unsigned keys[4];
      load_matrices<false>(keys, corner.at(16 * j, 32 * deep));
#pragma unroll
      for (unsigned i = 0; i < DOWN; ++i)
#pragma unroll
        for (unsigned side = 0; side < 4; side += 2)
          multiply(&products[2 * i][4 * j + side], &products[2 * i + 1][4 * j + side], queries[deep][i], keys[side], keys[side + 1]);
    }
  }
}

using Sums = float[OWN_ROWS][WIDTH / 4];

DEVICE void multiply_values(Sums& sums, const Products& weights, unsigned tile) {
  const unsigned lane = threadIdx.x % 32;
  const Corner corner(tile, lane % 16, lane / 16 * 16);
#pragma unroll
  for (unsigned j = 0; j < BLOCK_KEYS / 16; ++j) {
    unsigned narrowed[DOWN][4];
#pragma unroll
    for (unsigned n = 0; n < 4 * DOWN; ++n) {
      const float* pair = &weights[n / 4 * 2 + n % 2][4 * j + n % 4 / 2 * 2];
      store_pair((Item*)&narrowed[n / 4][n % 4], pair[0], pair[1]);
    }
#pragma unroll
    for (unsigned deep = 0; deep < DEEP; ++deep) {
      unsigned values[4];
      load_matrices<true>(values, corner.at(16 * j, 32 * deep));
#pragma unroll
      for (unsigned i = 0; i < DOWN; ++i)
#pragma unroll
        for (unsigned side = 0; side < 4; side += 2)
          multiply(&sums[2 * i][4 * deep + side], &sums[2 * i + 1][4 * deep + side], narrowed[i], values[side], values[side + 1]);
    }
  }
}

// The results pass through shared memory, so that a lane stores up to 16 adjacent bytes.
DEVICE void write_back(const Softmax<WIDTH / 4>& softmax, unsigned char* shared, Item* y, const Work& work) {
  const Sizes sizes = work.matrix.sizes;
  const unsigned lane = threadIdx.x % 32;
  unsigned char* staged = shared + threadIdx.x / 32 * WARP_ROWS * PITCH;
#pragma unroll
  for (unsigned r = 0; r < OWN_ROWS; ++r) {
    const Divisor divided(softmax.totals[r]);
#pragma unroll
    for (unsigned i = 0; i < WIDTH / 4; i += 2)
      store_pair((Item*)(staged + 8 * r * PITCH + tile_offset(lane / 4, lane % 4 * 4 + 8 * i)), divided(softmax.sums[r][i]), divided(softmax.sums[r][i + 1]));
  }
  __syncwarp();
  using Run = Pack<Item, Y::RUN>;
#pragma unroll 4
  for (unsigned turn = 0; turn < WARP_ROWS * WIDTH / Y::RUN / 32; ++turn) {
    const unsigned at = (32 * turn + lane) * Y::RUN, row = work.warp_top() + at / WIDTH, column = at % WIDTH;
    if ((ROWS_FACTOR % BLOCK_ROWS == 0 || row < ROWS) && (HEAD == WIDTH || column < HEAD))
      *(Run*)(y + work.matrix.row_offset<Y>(row) + column * Y::feature(sizes)) = *(const Run*)(staged + tile_offset(at / WIDTH, 2 * column));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
attend(SIZE_PARAMETERS const Item* __restrict__ q, const Item* __restrict__ k, const Item* __restrict__ v, OPERAND_PARAMETERS
       Stored* __restrict__ y) {
  extern __shared__ __align__(128) unsigned char shared[];
  const unsigned ring = shared_address(shared);
  const Sizes sizes = SIZES;
  const Work work(sizes, blockIdx.x);
  const Scores scores = {sizes, OPERANDS};

  load_tile<BLOCK_ROWS, Q>(sizes, shared + QUERY_START, q, [&](unsigned row, unsigned down) {
    return Line{q + work.matrix.row_offset<Q>(clamped(sizes, work.top + row + down)), true};
  });
  commit_copies();
  load_step<K>(shared, k, work, work.first_key);
  commit_copies();
  Queries queries[DEEP];
  if constexpr (HOLDS_QUERIES) {
    wait_for_copies<1>();
#pragma unroll
    for (unsigned deep = 0; deep < DEEP; ++deep) load_queries(queries[deep], ring + QUERY_START, deep);
    __syncthreads();
  }
  // Past the last step a group is empty, which keeps the count of unfinished groups the same.
#pragma unroll 1
  for (unsigned stage = 0; stage + 1 < STAGES; ++stage) {
    if (stage) load_step<K>(shared + stage * STAGE_BYTES, k, work, work.first_key + stage * BLOCK_KEYS);
    load_step<V>(shared + stage * STAGE_BYTES + KEY_TILE_BYTES, v, work, work.first_key + stage * BLOCK_KEYS);
    commit_copies();
  }

  // With one stage, the values arrive while the keys are multiplied, and the next keys while the values
  // are. With more, a step's keys and values arrive together, and it has one barrier in place of two.
  Softmax<WIDTH / 4> softmax;
  unsigned reading = 0, spent = RING_BYTES - STAGE_BYTES;
#pragma unroll 1
  for (unsigned key = work.first_key; key < work.end_key; key += BLOCK_KEYS) {
    wait_for_copies<(STAGES > 1 ? STAGES - 2 : 0)>();
    if constexpr (STAGES > 1) load_step<K>(shared + spent, k, work, key + (STAGES - 1) * BLOCK_KEYS);
    load_step<V>(shared + spent + KEY_TILE_BYTES, v, work, key + (STAGES - 1) * BLOCK_KEYS);
    commit_copies();
    if constexpr (Scores::FETCHES_EARLY) softmax.fetch(scores, work, key);
    Products products = {};
    multiply_keys(products, queries, ring + QUERY_START, ring + reading);
    if constexpr (STAGES == 1) {
      wait_for_copies<0>();
      load_step<K>(shared, k, work, key + BLOCK_KEYS);
      commit_copies();
    }
    if constexpr (!Scores::FETCHES_EARLY) softmax.fetch(scores, work, key);
    softmax.weigh(products, work, key);
    multiply_values(softmax.sums, products, ring + reading + KEY_TILE_BYTES);
    spent = reading;
    reading = STAGES == 1 || reading == RING_BYTES - STAGE_BYTES ? 0 : reading + STAGE_BYTES;
  }

  // A block with no step hasn't waited for its queries yet.
  wait_for_copies<0>();
  softmax.join_totals();
  if constexpr (SPLITS > 1) softmax.store_partial<2>((float*)y, work, 0);
  else write_back(softmax, shared, (Item*)y, work);
}
