// What both kernels share: the division of the work, and the online softmax.
//
// The queries of all the heads that share a head of k and v are the rows of one matrix, with the heads
// of a query next to each other. So k and v are read once for them all, even if there is one query.
// A block takes BLOCK_ROWS rows, and walks along the keys in steps of BLOCK_KEYS.
constexpr unsigned THREADS = 32 * WARPS, BLOCK_ROWS = WARPS * WARP_ROWS;
// LANES adjacent lanes share a row, and each has runs of eight adjacent keys.
constexpr unsigned OWN_ROWS = WARP_ROWS * LANES / 32, OWN_KEYS = BLOCK_KEYS / LANES;
// With SPLITS above 1, each share of the keys stores rows of plain sums in a plane of its own. A row
// ends with its largest score and its total weight, from which `combine` puts the shares together.
constexpr unsigned PARTIAL_PITCH = ceil_div(HEAD, 2) * 2 + 2;
#define PLANE ((Size)BATCH * KV_HEADS * ROWS * PARTIAL_PITCH)

DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }

// The number of keys that a row sees.
DEVICE unsigned visible_keys(Sizes sizes, unsigned row) {
  const int count = (int)(row / GROUP) + DIAGONAL + 1;
  return !CAUSAL || count > (int)KEYS ? KEYS : count < 0 ? 0 : count;
}

// The rows that share a head of k and v.
struct Matrix {
  Sizes sizes;
  unsigned index;

  template <class Array> DEVICE Size kv_offset() const { return Array::head(sizes, index / KV_HEADS, index % KV_HEADS); }

  template <class Array> DEVICE Size row_offset(unsigned row) const {
    return Array::head(sizes, index / KV_HEADS, index % KV_HEADS * GROUP + row % GROUP) + row / GROUP * Array::position(sizes);
  }

  // Its place among the rows of the scores' operands.
  DEVICE Size scores_row(unsigned row) const { return ((Size)index * GROUP + row % GROUP) * QUERIES + row / GROUP; }

  DEVICE Size partial_offset(unsigned row) const { return ((Size)index * ROWS + row) * PARTIAL_PITCH; }
};

// A block's rows, and its share of their keys.
struct Work {
  Matrix matrix;
  unsigned top, share, first_key, end_key;

  // Causal blocks grow longer down the rows. The longest start first, within each band of matrices
  // whose keys and values L2 can hold, so that none is left to run alone at the end.
  DEVICE Work(Sizes sizes, unsigned block) {
    const unsigned tiles = ceil_div(ROWS, BLOCK_ROWS), matrices = BATCH * KV_HEADS;
    share = block % SPLITS, block /= SPLITS;
    const unsigned first = block / (BAND * tiles) * BAND, place = block % (BAND * tiles);
    const unsigned band = matrices % BAND ? smaller(BAND, matrices - first) : BAND;
    matrix = {sizes, first + place % band};
    top = (tiles - 1 - place / band) * BLOCK_ROWS;
    const unsigned steps = ceil_div(visible_keys(sizes, smaller(top + BLOCK_ROWS, ROWS) - 1), BLOCK_KEYS);
    first_key = steps * share / SPLITS * BLOCK_KEYS;
    end_key = steps * (share + 1) / SPLITS * BLOCK_KEYS;
  }

  DEVICE unsigned warp_top() const { return top + threadIdx.x / 32 * WARP_ROWS; }
  DEVICE unsigned own_row(unsigned r) const { return warp_top() + threadIdx.x % 32 / LANES + r * (32 / LANES); }
};

// Rows past the last are computed as copies of it, and never stored.
DEVICE unsigned clamped(Sizes sizes, unsigned row) { return ROWS_FACTOR % BLOCK_ROWS ? smaller(row, ROWS - 1) : row; }

// A score's weight. The subtraction comes first, since a score may be float32's least number.
DEVICE float weight_of(float score, float reference) { return power_of_two((score - reference) * EXPONENT_FACTOR); }

// What a row's weights are relative to. A row that has seen no key must not subtract infinities.
DEVICE float reference_of(float largest) { return largest == minus_infinity() ? 0 : largest; }

// Turns a row's sums into its results.
struct Divisor {
  float inverse;
  bool is_cleared;

  DEVICE Divisor(float total)
      : inverse(CLEARS_MASKED && total == 0 ? 0 : reciprocal(total)), is_cleared(CLEARS_NAN && total != total) {}
  DEVICE float operator()(float sum) const { return is_cleared ? 0 : sum * inverse; }
};

using Products = float[OWN_ROWS][OWN_KEYS];

// A thread's part of the softmax of its rows, and of their weighted sums of values.
template <unsigned COLUMNS> struct Softmax {
  float largest[OWN_ROWS], totals[OWN_ROWS] = {}, sums[OWN_ROWS][COLUMNS] = {};
  Scores::Fetched fetched[OWN_ROWS][OWN_KEYS / 8];

  DEVICE Softmax() {
#pragma unroll
    for (unsigned r = 0; r < OWN_ROWS; ++r) largest[r] = minus_infinity();
  }

  // The distance of a thread's key from the first of its step.
  static DEVICE unsigned own_key(unsigned i) { return threadIdx.x % LANES * 8 + (i / 8 * 8 * LANES + i % 8); }

  template <bool ALIGNED> DEVICE void fetch_all(const Scores& scores, const Work& work, unsigned key) {
#pragma unroll
    for (unsigned r = 0; r < OWN_ROWS; ++r)
#pragma unroll
      for (unsigned i = 0; i < OWN_KEYS; i += 8)
        scores.fetch<ALIGNED>(fetched[r][i / 8], work.matrix.scores_row(0),
                              work.matrix.scores_row(clamped(scores.sizes, work.own_row(r))), key + own_key(i));
  }

  // Load the operands of a step's scores. Ahead of its products, that hides their latency.
  DEVICE void fetch(const Scores& scores, const Work& work, unsigned key) {
    if (scores.are_aligned()) fetch_all<true>(scores, work, key);
    else fetch_all<false>(scores, work, key);
  }

  // Replace a step's products with their weights, and rescale the sums to match.
  DEVICE void weigh(Products& x, const Work& work, unsigned key) {
    const Sizes sizes = work.matrix.sizes;
#pragma unroll
    for (unsigned r = 0; r < OWN_ROWS; ++r)
#pragma unroll
      for (unsigned i = 0; i < OWN_KEYS; ++i) x[r][i] = Scores::of(x[r][i], fetched[r][i / 8], i % 8);
    if ((CAUSAL || KEYS_FACTOR % BLOCK_KEYS) && key + BLOCK_KEYS > visible_keys(sizes, work.top)) {
#pragma unroll
      for (unsigned r = 0; r < OWN_ROWS; ++r) {
        const int seen = visible_keys(sizes, work.own_row(r)) - key - own_key(0);
#pragma unroll
        for (unsigned i = 0; i < OWN_KEYS; ++i)
          if ((int)(own_key(i) - own_key(0)) >= seen) x[r][i] = minus_infinity();
      }
    }
#pragma unroll
    for (unsigned r = 0; r < OWN_ROWS; ++r) {
      float most = largest[r];  // It skips a NaN, which the weights then carry.
#pragma unroll
      for (unsigned i = 0; i < OWN_KEYS; ++i) most = fmaxf(most, x[r][i]);
#pragma unroll
      for (unsigned span = 1; span < LANES; span *= 2) most = fmaxf(most, __shfl_xor_sync(~0u, most, span));
      const float reference = reference_of(most), shrink = weight_of(largest[r], reference);
      largest[r] = most;
      totals[r] *= shrink;
#pragma unroll
      for (unsigned i = 0; i < OWN_KEYS; ++i) totals[r] += x[r][i] = weight_of(x[r][i], reference);
#pragma unroll
      for (unsigned i = 0; i < COLUMNS; ++i) sums[r][i] *= shrink;
    }
  }

  // Until the last step, each lane keeps the total of its own keys.
  DEVICE void join_totals() {
#pragma unroll
    for (unsigned r = 0; r < OWN_ROWS; ++r)
#pragma unroll
      for (unsigned span = 1; span < LANES; span *= 2) totals[r] += __shfl_xor_sync(~0u, totals[r], span);
  }

  // For `combine`. A lane has runs of RUN adjacent columns, from `left` on.
  template <unsigned RUN> DEVICE void store_partial(float* planes, const Work& work, unsigned left) const {
    const Sizes sizes = work.matrix.sizes;
#pragma unroll
    for (unsigned r = 0; r < OWN_ROWS; ++r) {
      if (work.own_row(r) >= ROWS) continue;
      float* to = planes + work.share * PLANE + work.matrix.partial_offset(work.own_row(r));
#pragma unroll
      for (unsigned i = 0; i < COLUMNS; i += 2) {
        const unsigned column = left + (i / RUN * LANES + threadIdx.x % LANES) * RUN + i % RUN;
        if (column < HEAD) store_pair(to + column, sums[r][i], sums[r][i + 1]);
      }
      if (left == 0 && threadIdx.x % LANES == 0) store_pair(to + PARTIAL_PITCH - 2, largest[r], totals[r]);
    }
  }
};
