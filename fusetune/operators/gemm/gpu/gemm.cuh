// The GEMM's division into tiles, and the way of a tile's sums to C.
//
// With SPLIT_K above 1, each share of K stores plain sums in a plane of its own, and `finish` adds
// the planes up. That keeps results the same from run to run, which atomics would not.

// One tile of C, over one share of K.
struct Work { Sizes sizes; unsigned plane, batch, row, column, first_k, steps; };

// The batch's entries lie one below another in the result, or side by side as a convolution's groups do.
DEVICE Place place_of(Sizes sizes, unsigned batch, unsigned row, unsigned column) {
  const int columns_left = OVERHANGS_ACROSS ? N - column : 0x7fffffff;
  return {SIDE_BY_SIDE ? row : (Size)batch * M + row, SIDE_BY_SIDE ? batch * N + column : column, columns_left};
}

// A row beyond the edge reads the last one's operands: a test for each load would spill registers.
DEVICE Place operands_at(Sizes sizes, unsigned batch, unsigned row, unsigned column) {
  return place_of(sizes, batch, OVERHANGS_DOWN ? smaller(row, M - 1) : row, column);
}

constexpr unsigned STORED_RUN = SPLIT_K > 1 ? aligned_run<Stored>(N_FACTOR) : OUTPUT_RUN;

DEVICE Size stored_offset(const Work& work, unsigned row, unsigned column) {
  const Sizes sizes = work.sizes;
  if constexpr (SPLIT_K > 1) return ((Size)work.plane * M + row) * N + column;
  else return output_offset(sizes, place_of(sizes, work.batch, row, column));
}

// So that the write-back doesn't wait for memory. A warp's lanes share its HEIGHT × WIDTH of C.
template <unsigned HEIGHT, unsigned WIDTH>
DEVICE void prefetch_operands(const Epilogue& epilogue, unsigned batch, unsigned top, unsigned left) {
  constexpr unsigned SECTOR = 32 / sizeof(Out), SECTORS = ceil_div(WIDTH, SECTOR);
  if constexpr (Epilogue::PREFETCHES && SPLIT_K == 1) {
#pragma unroll 1
    for (unsigned at = threadIdx.x % 32; at < (Epilogue::READS_EACH_ROW ? HEIGHT : 1) * SECTORS; at += 32) {
      const Place place = operands_at(epilogue.sizes, batch, top + at / SECTORS, left + at % SECTORS * SECTOR);
      if (place.columns_left > 0) epilogue.prefetch(place, at < SECTORS);
    }
  }
}

// The sums of two neighbouring columns, on their way to C through shared memory.
DEVICE void stage_pair(Stored* to, Sum x, Sum y, const Epilogue& epilogue, const Place& place) {
  Sum pair[2] = {x, y};
  if constexpr (SPLIT_K == 1) epilogue.apply(pair, place);
  store_pair(to, pair[0], pair[1]);
}

template <unsigned COUNT>
DEVICE void store_run(Stored* c, const Sum* sums, const Epilogue& epilogue, const Work& work, unsigned row, unsigned column) {
  constexpr unsigned RUN = gcd(COUNT, STORED_RUN);
  const Sizes sizes = work.sizes;
#pragma unroll
  for (unsigned start = 0; start < COUNT; start += RUN) {
    Sum values[RUN];
    Pack<Stored, RUN> run;
#pragma unroll
    for (unsigned i = 0; i < RUN; ++i) values[i] = sums[start + i];
    if constexpr (SPLIT_K == 1) epilogue.apply(values, operands_at(sizes, work.batch, row, column + start));
#pragma unroll
    for (unsigned i = 0; i < RUN; ++i) narrow(run.at[i], values[i]);
    if (row < M && column + start < N) *(Pack<Stored, RUN>*)(c + stored_offset(work, row, column + start)) = run;
  }
}

// Tiles are numbered down a band of RASTER rows of tiles, then across it. Blocks that run together
// then read the same few strips of A and B, which L2 can hold.
template <unsigned HEIGHT, unsigned WIDTH, unsigned DEPTH> struct Tiles {
  static DEVICE unsigned count(Sizes sizes) { return ceil_div(M, HEIGHT) * ceil_div(N, WIDTH) * BATCH * SPLIT_K; }

  // If K varies, a share may have no steps.
  static DEVICE Work locate(Sizes sizes, unsigned index) {
    const unsigned down = ceil_div(M, HEIGHT), across = ceil_div(N, WIDTH), all_steps = ceil_div(K, DEPTH);
    const unsigned plane = BATCH * SPLIT_K > 1 ? index / (down * across) : 0;
    const unsigned tile = index - plane * (down * across), share = plane / BATCH;
    const unsigned top = tile / (RASTER * across) * RASTER, place = tile % (RASTER * across);
    const unsigned band = down % RASTER ? smaller(RASTER, down - top) : RASTER;
    const unsigned first = share * (all_steps / SPLIT_K) + smaller(share, all_steps % SPLIT_K);
    const unsigned steps = all_steps / SPLIT_K + (share < all_steps % SPLIT_K);
    return {sizes, plane, plane % BATCH, (top + place % band) * HEIGHT, place / band * WIDTH, first * DEPTH, steps};
  }
};
