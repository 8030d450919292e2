// The operations of a formula that common.cuh lacks.
template <class T> DEVICE float as_float(T x) { return x; }
DEVICE float as_float(Half x) { return widen(x); }
DEVICE float as_float(BFloat x) { return widen(x); }

// NaN if either is, where fmaxf would give the other.
template <class T> DEVICE T larger(T a, T b) { return a < b || b != b ? b : a; }

// powf(x, 0.5f), which unlike a square root is defined at minus infinity.
DEVICE float half_power(float x) { return fabsf(sqrtf(x < -3.40282347e38f ? -x : x)); }

template <class T> DEVICE float round_to(float x) {
  T narrowed;
  narrow(narrowed, x);
  return widen(narrowed);
}
