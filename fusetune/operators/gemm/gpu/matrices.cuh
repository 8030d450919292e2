// A kernel reads A and B through a matrix type, which is made from an array and an entry of the batch.
// It has ROWS and COLUMNS, of which RUN columns at a time are adjacent and aligned. Its `find` takes a
// thread's corner and constant steps from it, which a dense matrix turns into an immediate offset.

// Where an element lies. One that isn't stored is zero.
struct Element { const Item* at; bool is_stored; };

template <unsigned HEIGHT, unsigned WIDTH> struct Dense {
  static constexpr unsigned ROWS = HEIGHT, COLUMNS = WIDTH, RUN = aligned_run<Item>(WIDTH);
  const Item* first;

  DEVICE Dense(const Item* array, unsigned batch) : first(array + (Size)batch * ROWS * COLUMNS) {}

  DEVICE Element find(unsigned row, unsigned column, unsigned down, unsigned along) const {
    return {first + (Size)row * COLUMNS + column + ((Size)down * COLUMNS + along), true};
  }
};

// COUNT values from `column` on, which is a multiple of COUNT. Outside the matrix they are zero.
template <unsigned COUNT, class Matrix>
DEVICE void load_run(Sum* to, const Matrix& matrix, unsigned row, unsigned column) {
  constexpr unsigned RUN = gcd(COUNT, Matrix::RUN);
#pragma unroll
  for (unsigned start = 0; start < COUNT; start += RUN) {
    const Element element = matrix.find(row, column, 0, start);
    Pack<Item, RUN> run = {};
    if (row < Matrix::ROWS && column + start < Matrix::COLUMNS && element.is_stored) run = *(const Pack<Item, RUN>*)element.at;
#pragma unroll
    for (unsigned i = 0; i < RUN; ++i) to[start + i] = widen(run.at[i]);
  }
}
