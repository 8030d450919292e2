// Integer sums with a float32 epilogue, which the namespace `floats` holds. A result stays in the
// register that held its sum, as the bits of a float, until it is stored in an array of `Scaled`.
using floats::Place;
using floats::OUTPUT_RUN;
using floats::output_offset;

struct Epilogue : floats::Epilogue {
  template <unsigned COUNT> DEVICE void apply(int (&sums)[COUNT], const Place& place) const {
    float values[COUNT];
#pragma unroll
    for (unsigned i = 0; i < COUNT; ++i) values[i] = sums[i];
    floats::Epilogue::apply(values, place);
#pragma unroll
    for (unsigned i = 0; i < COUNT; ++i) sums[i] = __float_as_uint(values[i]);
  }
};

struct Scaled { $result value; };

DEVICE void narrow(Scaled& to, int bits) { narrow(to.value, __uint_as_float(bits)); }
DEVICE void store_pair(Scaled* to, int x, int y) { store_pair(&to->value, __uint_as_float(x), __uint_as_float(y)); }
