// The matrix A of an implicit GEMM, as matrices.cuh describes it. It has one group's window of x for
// each pixel of y. Channels first, it is transposed, so that neighbouring lanes take neighbouring pixels.
struct MatrixA : ShapeA {
  static constexpr unsigned RUN = GATHERED_RUN;
  static constexpr unsigned TAPS = Depth::TAPS * Height::TAPS * Width::TAPS, CHANNELS = K / TAPS;
  const Item* first;

  DEVICE MatrixA(Sizes sizes, const Item* x, unsigned group) : ShapeA{sizes}, first(x + (Size)group * CHANNELS * CHANNEL_STEP) {}

  // An offset is a part for the pixel and a part for the step of K. A thread keeps its pixels from one
  // tile to the next, so the compiler finds their parts before the loop.
  struct Cursor {
    unsigned pixel, tap;
    Index of_pixel, of_k;
    bool is_inside;

    template <class Along> DEVICE void take() {
      const Index start = Along::start(pixel % Along::OUTPUTS), reach = tap % Along::TAPS * Along::DILATION;
      pixel /= Along::OUTPUTS, tap /= Along::TAPS;
      of_pixel += start * Along::STEP, of_k += reach * Along::STEP;
      if constexpr (Along::IS_PADDED) is_inside &= Along::holds(start + reach);
    }
  };

  DEVICE Element find(unsigned row, unsigned column, unsigned down, unsigned along) const {
    const unsigned pixel = A_TRANSPOSED ? column + along : row + down, k = A_TRANSPOSED ? row + down : column + along;
    const unsigned tap = A_TRANSPOSED ? k % TAPS : k / CHANNELS, channel = A_TRANSPOSED ? k / TAPS : k % CHANNELS;
    Cursor cursor = {pixel, tap, 0, channel * CHANNEL_STEP, true};
    cursor.take<Width>();
    cursor.take<Height>();
    cursor.take<Depth>();
    return {first + (cursor.pixel * IMAGE_STEP + cursor.of_pixel + cursor.of_k), cursor.is_inside};
  }
};
