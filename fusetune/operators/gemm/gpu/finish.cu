// Add up the planes of a split K, and apply the epilogue. With one plane it can work in place.
extern "C" __global__ void __launch_bounds__(FINISH_THREADS) finish(SIZE_PARAMETERS const Stored* planes, OPERAND_PARAMETERS Out* c) {
  const Sizes sizes = SIZES;
  constexpr unsigned RUN = OUTPUT_RUN, PART = gcd(RUN, aligned_run<Stored>(N_FACTOR));
  const Size plane = (Size)BATCH * M * N;
  const Size first = ((Size)blockIdx.x * FINISH_THREADS + threadIdx.x) * RUN;
  if (first >= plane) return;
  Sum sums[RUN] = {};
#pragma unroll 8
  for (unsigned share = 0; share < SPLIT_K; ++share)
#pragma unroll
    for (unsigned start = 0; start < RUN; start += PART) {
      const Pack<Stored, PART> part = *(const Pack<Stored, PART>*)(planes + share * plane + first + start);
#pragma unroll
      for (unsigned i = 0; i < PART; ++i) sums[start + i] += widen(part.at[i]);
    }
  const Place place = place_of(sizes, BATCH > 1 ? first / N / M : 0, BATCH > 1 ? first / N % M : first / N, first % N);
  const Epilogue epilogue = {sizes, OPERANDS};
  epilogue.apply(sums, place);
  Pack<Out, RUN> run;
#pragma unroll
  for (unsigned i = 0; i < RUN; ++i) narrow(run.at[i], sums[i]);
  *(Pack<Out, RUN>*)(c + output_offset(sizes, place)) = run;
}
