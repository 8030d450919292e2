// An A of unsigned bytes. They move as `Item`, which is signed, and tensor cores take their type from
// the instruction. The namespace `stored` has the matrix as it would otherwise be.
struct MatrixA : stored::MatrixA {
  DEVICE MatrixA(Sizes sizes, const Item* array, unsigned batch) : stored::MatrixA(sizes, array, batch) {}
};

template <unsigned COUNT> DEVICE void load_run(Sum* to, const MatrixA& matrix, unsigned row, unsigned column) {
  load_run<COUNT>(to, (const stored::MatrixA&)matrix, row, column);
#pragma unroll
  for (unsigned i = 0; i < COUNT; ++i) to[i] &= 0xff;
}
