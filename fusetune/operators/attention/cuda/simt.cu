// Attention in float32, with no tensor cores. A thread has OWN_ROWS × 8 scores of a step.
//
// A head passes through shared memory in slices of WIDTH features. The scores add up over them all, and
// blockIdx.y picks the slice of y that a block computes.
constexpr unsigned SLICES = ceil_div(HEAD, WIDTH), COLUMNS = WIDTH / LANES;
// The padding puts the same four floats of eight adjacent rows in different banks.
constexpr unsigned PITCH = WIDTH + 4, WEIGHT_PITCH = BLOCK_KEYS + 4;
static_assert(4 * ((BLOCK_ROWS + BLOCK_KEYS) * PITCH + BLOCK_ROWS * WEIGHT_PITCH) <= SHARED_BYTES);
using Four = Pack<float, 4>;

// The key in a row of a tile. A row's eight lanes read adjacent rows, and each gets eight adjacent keys.
CONSTANT unsigned key_in_row(unsigned row) { return row % 8 * 8 + row / 8; }

template <unsigned HEIGHT, unsigned RUN, class Find> DEVICE void copy_tile(float* tile, Size feature, unsigned left, Find find) {
  constexpr unsigned RUNS = WIDTH / RUN;
#pragma unroll 4
  for (unsigned turn = 0; turn < ceil_div(HEIGHT * RUNS, THREADS); ++turn) {
    const unsigned at = turn * THREADS + threadIdx.x, row = at / RUNS, column = at % RUNS * RUN;
    if (HEIGHT * RUNS % THREADS && row >= HEIGHT) continue;
    const Line line = find(row);
    Pack<Item, RUN> run = {};
    if (line.inside && (HEAD % WIDTH == 0 || left + column < HEAD)) run = *(const Pack<Item, RUN>*)(line.at + (left + column) * feature);
    Pack<float, RUN> wide;
#pragma unroll
    for (unsigned i = 0; i < RUN; ++i) wide.at[i] = widen(run.at[i]);
    *(Pack<float, RUN>*)(tile + row * PITCH + column) = wide;
  }
}

template <unsigned HEIGHT, class Array, class Find> DEVICE void load_tile(Sizes sizes, float* tile, const Item* array, unsigned left, Find find) {
  constexpr unsigned RUN = gcd(4, Array::RUN);
  if (is_aligned(array, RUN * sizeof(Item))) copy_tile<HEIGHT, RUN>(tile, Array::feature(sizes), left, find);
  else copy_tile<HEIGHT, 1>(tile, Array::feature(sizes), left, find);
}

template <class Array> DEVICE void load_step(float* tile, const Item* array, const Work& work, unsigned key, unsigned left) {
  const Sizes sizes = work.matrix.sizes;
  const Item* first = array + work.matrix.kv_offset<Array>() + key * Array::position(sizes);
  load_tile<BLOCK_KEYS, Array>(sizes, tile, array, left, [&](unsigned row) {
    return Line{first + key_in_row(row) * Array::position(sizes), KEYS_FACTOR % BLOCK_KEYS == 0 || key + key_in_row(row) < KEYS};
  });
}

// A thread's rows of a tile start at `queries` or `weights`, and lie 32 / LANES apart.
DEVICE void multiply_keys(Products& products, const float* queries, const float* tile) {
#pragma unroll 2
  for (unsigned feature = 0; feature < smaller(WIDTH, HEAD); feature += 4) {
    Four own[OWN_ROWS];
#pragma unroll
    for (unsigned r = 0; r < OWN_ROWS; ++r) own[r] = *(const Four*)(queries + r * (32 / LANES) * PITCH + feature);
#pragma unroll
    for (unsigned i = 0; i < OWN_KEYS; ++i) {
      const Four key = *(const Four*)(tile + (8 * i + threadIdx.x % LANES) * PITCH + feature);
#pragma unroll
      for (unsigned n = 0; n < 4 * OWN_ROWS; ++n) products[n % OWN_ROWS][i] += own[n % OWN_ROWS].at[n / OWN_ROWS] * key.at[n / OWN_ROWS];
    }
  }
}

DEVICE void multiply_values(float (&sums)[OWN_ROWS][COLUMNS], const float* weights, const float* tile) {
#pragma unroll 1
  for (unsigned first = 0; first < BLOCK_KEYS; first += 4) {
    Four own[OWN_ROWS];
#pragma unroll
    for (unsigned r = 0; r < OWN_ROWS; ++r) own[r] = *(const Four*)(weights + r * (32 / LANES) * WEIGHT_PITCH + first);
#pragma unroll
    for (unsigned row = 0; row < 4; ++row)
#pragma unroll
      for (unsigned i = 0; i < COLUMNS; i += 4) {
        const Four value = *(const Four*)(tile + (first + row) * PITCH + i * LANES + threadIdx.x % LANES * 4);
#pragma unroll
        for (unsigned n = 0; n < 4 * OWN_ROWS; ++n) sums[n / 4][i + n % 4] += own[n / 4].at[row] * value.at[n % 4];
      }
  }
}

DEVICE void write_back(const Softmax<COLUMNS>& softmax, Item* y, const Work& work, unsigned left) {
  const Sizes sizes = work.matrix.sizes;
  constexpr unsigned RUN = gcd(4, Y::RUN);
#pragma unroll
  for (unsigned r = 0; r < OWN_ROWS; ++r) {
    if (work.own_row(r) >= ROWS) continue;
    const Divisor divided(softmax.totals[r]);
    Item* to = y + work.matrix.row_offset<Y>(work.own_row(r));
#pragma unroll
    for (unsigned start = 0; start < COLUMNS; start += RUN) {
      const unsigned column = left + (start / 4 * LANES + threadIdx.x % LANES) * 4 + start % 4;
      Pack<Item, RUN> run;
#pragma unroll
      for (unsigned i = 0; i < RUN; ++i) narrow(run.at[i], divided(softmax.sums[r][start + i]));
      if (HEAD % WIDTH == 0 || column < HEAD) *(Pack<Item, RUN>*)(to + column * Y::feature(sizes)) = run;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
attend(SIZE_PARAMETERS const Item* __restrict__ q, const Item* __restrict__ k, const Item* __restrict__ v, OPERAND_PARAMETERS
       Stored* __restrict__ y) {
  extern __shared__ __align__(16) unsigned char shared[];
  const Sizes sizes = SIZES;
  const Work work(sizes, blockIdx.x);
  const Scores scores = {sizes, OPERANDS};
  const unsigned left = SLICES > 1 ? blockIdx.y * WIDTH : 0, own_row = work.own_row(0) - work.top;
  float* const queries = (float*)shared;
  float* const tile = queries + BLOCK_ROWS * PITCH;  // of keys, and then of values
  float* const weights = tile + BLOCK_KEYS * PITCH + own_row * WEIGHT_PITCH;

  Softmax<COLUMNS> softmax;
#pragma unroll 1
  for (unsigned key = work.first_key; key < work.end_key; key += BLOCK_KEYS) {
    Products products = {};
#pragma unroll 1
    for (unsigned slice = 0; slice < SLICES; ++slice) {
      if (SLICES > 1 || key == work.first_key)
        load_tile<BLOCK_ROWS, Q>(sizes, queries, q, slice * WIDTH, [&](unsigned row) {
          return Line{q + work.matrix.row_offset<Q>(clamped(sizes, work.top + row)), true};
        });
      load_step<K>(tile, k, work, key, slice * WIDTH);
      __syncthreads();
      multiply_keys(products, queries + own_row * PITCH, tile);
      __syncthreads();
    }
    softmax.fetch(scores, work, key);
    load_step<V>(tile, v, work, key, left);
    softmax.weigh(products, work, key);
#pragma unroll
    for (unsigned n = 0; n < OWN_ROWS * OWN_KEYS; ++n)
      weights[n / OWN_KEYS * (32 / LANES) * WEIGHT_PITCH + n % OWN_KEYS * 8 + threadIdx.x % LANES] = products[n / OWN_KEYS][n % OWN_KEYS];
    __syncthreads();
    multiply_values(softmax.sums, weights, tile);
    __syncthreads();
  }

  softmax.join_totals();
  if constexpr (SPLITS > 1) softmax.store_partial<4>((float*)y, work, left);
  else write_back(softmax, (Item*)y, work, left);
}
