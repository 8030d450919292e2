// An 8-bit A whose bytes are read as Level, less a zero point. `Item` is B's type, and only carries
// them. Tensor cores take A's type from their instruction, and can't subtract a zero point.
template <class Matrix, class Level, int ZERO_POINT> struct Levels : Matrix {
  DEVICE Levels(const Item* array, unsigned batch) : Matrix(array, batch) {}
};

template <unsigned COUNT, class Matrix, class Level, int ZERO_POINT>
DEVICE void load_run(Sum* to, const Levels<Matrix, Level, ZERO_POINT>& matrix, unsigned row, unsigned column) {
  constexpr unsigned RUN = gcd(COUNT, Matrix::RUN);
#pragma unroll
  for (unsigned start = 0; start < COUNT; start += RUN) {
    const Element element = matrix.find(row, column, 0, start);
    const bool inside = row < Matrix::ROWS && column + start < Matrix::COLUMNS && element.is_stored;
    Pack<Level, RUN> run = {};
    if (inside) run = *(const Pack<Level, RUN>*)element.at;
#pragma unroll
    for (unsigned i = 0; i < RUN; ++i) to[start + i] = run.at[i] - (inside ? ZERO_POINT : 0);
  }
}
