// A work-group stages DEPTH steps of A and B in local memory. Each work-item sums ROWS rows of
// VECTORS vectors, spread out so that neighbouring items read neighbouring memory.
#define BLOCK_M (DOWN * ROWS)
#define BLOCK_N (ACROSS * VECTORS * WIDTH)
#define THREADS (DOWN * ACROSS)

// 16-bit floats are only stored, which needs no extension.
#define load_float32(array, at) array[at]
#define load_float16(array, at) vload_half(at, array)
#define load_bfloat16(array, at) as_float((uint)array[at] << 16)
#define load_int8(array, at) (int)array[at]
#define load_int32(array, at) array[at]
#define store_float32(array, at, x) array[at] = x
#define store_float16(array, at, x) vstore_half_rte(x, at, array)
#define store_bfloat16(array, at, x) array[at] = isnan(x) ? 0x7fff : (as_uint(x) + 0x7fff + (as_uint(x) >> 16 & 1)) >> 16
#define store_int32(array, at, x) array[at] = x

Sum relu(Sum x) { return x < 0 ? 0 : x; }
float gelu(float x) { return 0.5f * x * erfc(-0.70710678f * x); }
float gelu_tanh(float x) { return x / (1 + exp(-1.59576912f * x * (1 + 0.044715f * x * x))); }
float silu(float x) { return x / (1 + exp(-x)); }

kernel __attribute__((reqd_work_group_size(ACROSS, DOWN, 1))) void gemm(
    global const Item* restrict a, global const Item* restrict b, OPERAND_PARAMETERS global Out* restrict c) {
  local Sum a_tile[BLOCK_M * DEPTH], b_tile[DEPTH * BLOCK_N];
  const int across = get_local_id(0), down = get_local_id(1), item = down * ACROSS + across;
  const Index top = get_group_id(1) * BLOCK_M, left = get_group_id(0) * BLOCK_N;
  a += get_group_id(2) * M * K, b += get_group_id(2) * K * N;

  Vector sums[ROWS][VECTORS];
  #pragma unroll
  for (int n = 0; n < ROWS * VECTORS; ++n) sums[n / VECTORS][n % VECTORS] = 0;

  for (Index first = 0; first < K; first += DEPTH) {
    for (int at = item; at < BLOCK_M * DEPTH; at += THREADS) {
      const int step = A_TRANSPOSED ? at / BLOCK_M : at % DEPTH;
      const int offset = A_TRANSPOSED ? at % BLOCK_M : at / DEPTH;
      const Index row = top + offset, k = first + step;
      const bool inside = (M % BLOCK_M == 0 || row < M) && (K % DEPTH == 0 || k < K);
      a_tile[offset * DEPTH + step] = inside ? LOAD_ITEM(a, A_TRANSPOSED ? k * M + row : row * K + k) : 0;
    }
#if WHOLE_VECTORS
    for (int at = item * WIDTH; at < DEPTH * BLOCK_N; at += THREADS * WIDTH) {
      const Index k = first + at / BLOCK_N, column = left + at % BLOCK_N;
      const bool inside = (N % BLOCK_N == 0 || column < N) && (K % DEPTH == 0 || k < K);
      STORE_VECTOR(inside ? LOAD_VECTOR(b + k * N + column) : (Vector)0, b_tile + at);
    }
#else
    for (int at = item; at < DEPTH * BLOCK_N; at += THREADS) {
      const int step = B_TRANSPOSED ? at % DEPTH : at / BLOCK_N;
      const int offset = B_TRANSPOSED ? at / DEPTH : at % BLOCK_N;
      const Index k = first + step, column = left + offset;
      const bool inside = (N % BLOCK_N == 0 || column < N) && (K % DEPTH == 0 || k < K);
      b_tile[step * BLOCK_N + offset] = inside ? LOAD_ITEM(b, B_TRANSPOSED ? column * K + k : k * N + column) : 0;
    }
#endif
    barrier(CLK_LOCAL_MEM_FENCE);
    #pragma unroll
    for (int step = 0; step < DEPTH; ++step) {
      #pragma unroll
      for (int v = 0; v < VECTORS; ++v) {
        const Vector from_b = LOAD_VECTOR(b_tile + step * BLOCK_N + (v * ACROSS + across) * WIDTH);
        #pragma unroll
        for (int r = 0; r < ROWS; ++r) sums[r][v] += a_tile[(r * DOWN + down) * DEPTH + step] * from_b;
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  Sum results[ROWS * VECTORS * WIDTH];
  #pragma unroll
  for (int n = 0; n < ROWS * VECTORS; ++n) STORE_VECTOR(sums[n / VECTORS][n % VECTORS], results + n * WIDTH);
  for (int n = 0; n < ROWS * VECTORS; ++n) {
    const Index row = top + n / VECTORS * DOWN + down, start = left + (n % VECTORS * ACROSS + across) * WIDTH;
    for (int lane = 0; lane < WIDTH; ++lane) {
      const Index column = start + lane;
      if ((M % BLOCK_M == 0 || row < M) && (N % BLOCK_N == 0 || column < N)) {
        const Index at = ((Index)get_group_id(2) * M + row) * N + column;
        const Sum result = EPILOGUE(results[n * WIDTH + lane], column, at);
        STORE_OUT(c, at, result);
      }
    }
  }
}
