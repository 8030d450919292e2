// One of x's three spatial axes. A convolution over fewer has leading axes of one element.
// Positions are unsigned, so one in the padding before the axis wraps round to beyond its end.
template <Index SIZE, unsigned OUTPUTS_, unsigned TAPS_, Index STRIDE_, Index PADDING, Index DILATION_, Index STEP_>
struct Axis {
  static constexpr unsigned OUTPUTS = OUTPUTS_, TAPS = TAPS_;
  static constexpr Index STRIDE = STRIDE_, DILATION = DILATION_, STEP = STEP_;  // STEP is its stride in memory
  static constexpr bool IS_PADDED = PADDING > 0 || (OUTPUTS - 1) * STRIDE + (TAPS - 1) * DILATION >= SIZE;

  static DEVICE Index start(unsigned output) { return output * STRIDE - PADDING; }
  static DEVICE bool holds(Index position) { return position < SIZE; }
};
