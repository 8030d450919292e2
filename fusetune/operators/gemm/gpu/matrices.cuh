// A kernel reads A and B through a matrix type, which is made from the sizes, an array and an entry of
// the batch. Its `rows` and `columns` are multiples of ROW_FACTOR and COLUMN_FACTOR, and RUN columns at a
// time are adjacent and aligned. Its `find` takes a thread's corner and constant steps from it, which a
// dense matrix turns into an immediate offset.

// Where an element lies. One that isn't stored is zero.
struct Element { const Item* at; bool is_stored; };

template <class Shape> struct Dense : Shape {
  static constexpr unsigned RUN = aligned_run<Item>(Shape::COLUMN_FACTOR);
  const Item* first;

  DEVICE Dense(Sizes sizes, const Item* array, unsigned batch)
      : Shape{sizes}, first(array + (Size)batch * Shape::rows() * Shape::columns()) {}

  DEVICE Element find(unsigned row, unsigned column, unsigned down, unsigned along) const {
    return {first + (Size)row * Shape::columns() + column + ((Size)down * Shape::columns() + along), true};
  }
};

#define DEFINE_SHAPE(NAME, ROWS, COLUMNS)                                                   \
  struct NAME {                                                                             \
    static constexpr unsigned ROW_FACTOR = ROWS##_FACTOR, COLUMN_FACTOR = COLUMNS##_FACTOR; \
    Sizes sizes;                                                                            \
    DEVICE unsigned rows() const { return ROWS; }                                           \
    DEVICE unsigned columns() const { return COLUMNS; }                                     \
  };

// COUNT values from `column` on, which is a multiple of COUNT. Outside the matrix they are zero.
template <unsigned COUNT, class Matrix>
DEVICE void load_run(Sum* to, const Matrix& matrix, unsigned row, unsigned column) {
  constexpr unsigned RUN = gcd(COUNT, Matrix::RUN);
#pragma unroll
  for (unsigned start = 0; start < COUNT; start += RUN) {
    const Element element = matrix.find(row, column, 0, start);
    Pack<Item, RUN> run = {};
    if (row < matrix.rows() && column + start < matrix.columns() && element.is_stored) run = *(const Pack<Item, RUN>*)element.at;
#pragma unroll
    for (unsigned i = 0; i < RUN; ++i) to[start + i] = widen(run.at[i]);
  }
}
