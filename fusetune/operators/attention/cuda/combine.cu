// Put together the shares of the keys. Each thread takes one element of y.
extern "C" __global__ void __launch_bounds__(COMBINE_THREADS) combine(SIZE_PARAMETERS const float* __restrict__ planes, Item* __restrict__ y) {
  const Sizes sizes = SIZES;
  const Size element = (Size)blockIdx.x * COMBINE_THREADS + threadIdx.x;
  if (element >= (Size)BATCH * KV_HEADS * ROWS * HEAD) return;
  const Matrix matrix = {sizes, (unsigned)(element / HEAD / ROWS)};
  const unsigned row = element / HEAD % ROWS, column = element % HEAD;
  const float* sums = planes + matrix.partial_offset(row);
  const float* ends = sums + PARTIAL_PITCH - 2;
  float largest = minus_infinity(), total = 0, sum = 0;
#pragma unroll 16
  for (unsigned share = 0; share < SPLITS; ++share) largest = fmaxf(largest, ends[share * PLANE]);
#pragma unroll 8
  for (unsigned share = 0; share < SPLITS; ++share) {
    const float weight = weight_of(ends[share * PLANE], reference_of(largest));
    total += weight * ends[share * PLANE + 1];
    sum += weight * sums[share * PLANE + column];
  }
  narrow(y[matrix.row_offset<Y>(row) + column * Y::feature(sizes)], Divisor(total)(sum));
}
