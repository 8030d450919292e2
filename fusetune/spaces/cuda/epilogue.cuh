// Where the run of sums that a thread finishes starts. Its row exists, but it may hang over the last column.
struct Place {
  Size row;
  unsigned column;
  int columns_left;  // those that exist, from `column` on
};

template <class T> DEVICE Sum as_sum(T x) { return x; }
DEVICE Sum as_sum(Half x) { return widen(x); }
DEVICE Sum as_sum(BFloat x) { return widen(x); }

// An operand's values at a place, or zeros where there are none. `offset` locates a column.
template <unsigned RUN, unsigned COUNT, class T, class Offset>
DEVICE void load_operand(Sum (&to)[COUNT], const T* operand, const Place& place, Offset offset) {
#pragma unroll
  for (unsigned start = 0; start < COUNT; start += RUN) {
    Pack<T, RUN> run = {};
    if ((int)start < place.columns_left) run = *(const Pack<T, RUN>*)(operand + offset(place.column + start));
#pragma unroll
    for (unsigned i = 0; i < RUN; ++i) to[start + i] = as_sum(run.at[i]);
  }
}

DEVICE void prefetch_line(const void* at) { asm volatile("prefetch.global.L1 [%0];" :: "l"(at)); }
