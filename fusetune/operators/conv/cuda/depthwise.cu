// Each output channel has one input channel. A thread sums VECTOR channels for a strip of PIXELS along
// the last axis, whose windows share their loads. LANES neighbouring threads take neighbouring channels.
constexpr unsigned TAPS = Depth::TAPS * Height::TAPS * Width::TAPS;
constexpr unsigned BLOCK_CHANNELS = LANES * VECTOR, CHANNEL_BLOCKS = ceil_div(CHANNELS, BLOCK_CHANNELS);
constexpr unsigned STRIPS_ACROSS = ceil_div(Width::OUTPUTS, PIXELS);
// The positions that a strip loads for HELD taps of the last axis, whose weights are in registers.
constexpr bool OVERLAPS = Width::DILATION == 1 && Width::STRIDE < HELD;
constexpr unsigned SPACING = OVERLAPS ? Width::STRIDE : HELD, LOADS = (PIXELS - 1) * SPACING + HELD;

using Vector = float[VECTOR];
using Sums = Vector[PIXELS];

// The inputs of VECTOR output channels at one position of x, or zeros in its padding.
DEVICE void load_inputs(Vector& to, const Item* x, Index offset, unsigned channel, bool is_inside) {
  constexpr unsigned RUN = CHANNEL_STEP == 1 && MULTIPLIER == 1 ? VECTOR : 1;
#pragma unroll
  for (unsigned start = 0; start < VECTOR; start += RUN) {
    Pack<Item, RUN> run = {};
    if (is_inside) run = *(const Pack<Item, RUN>*)(x + (offset + (channel + start) / MULTIPLIER * CHANNEL_STEP));
#pragma unroll
    for (unsigned i = 0; i < RUN; ++i) to[start + i] = widen(run.at[i]);
  }
}

// Adds COUNT taps of one row of the window. `weights` has the first, and `left` is its first position.
template <unsigned COUNT>
DEVICE void add_taps(Sums& sums, const Item* x, const Item* weights, Index row, Index left, unsigned channel, bool has_row) {
  Vector held[COUNT];
#pragma unroll
  for (unsigned tap = 0; tap < COUNT; ++tap) {
    const Pack<Item, VECTOR> run = *(const Pack<Item, VECTOR>*)(weights + tap * BLOCK_CHANNELS);
#pragma unroll
    for (unsigned i = 0; i < VECTOR; ++i) held[tap][i] = widen(run.at[i]);
  }
#pragma unroll
  for (unsigned load = 0; load < LOADS; ++load) {
    const Index position = left + (OVERLAPS ? load : load / HELD * Width::STRIDE + load % HELD * Width::DILATION);
    Vector inputs;
    load_inputs(inputs, x, row + position * Width::STEP, channel, has_row && Width::holds(position));
#pragma unroll
    for (unsigned pixel = 0; pixel < PIXELS; ++pixel) {
      const unsigned tap = load - pixel * SPACING;
      if (tap >= COUNT) continue;
#pragma unroll
      for (unsigned i = 0; i < VECTOR; ++i) sums[pixel][i] += inputs[i] * held[tap][i];
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
depthwise(SIZE_PARAMETERS const Item* __restrict__ x, const Item* __restrict__ w, OPERAND_PARAMETERS $result* __restrict__ y) {
  const Sizes sizes = SIZES;
  // w has a channel's taps together. Here they are [tap][channel], so that a thread reads vectors.
  extern __shared__ __align__(16) unsigned char shared[];
  Item* weights = (Item*)shared;
  const unsigned first_channel = blockIdx.x % CHANNEL_BLOCKS * BLOCK_CHANNELS;
  for (unsigned at = threadIdx.x; at < smaller(BLOCK_CHANNELS, CHANNELS - first_channel) * TAPS; at += THREADS)
    weights[at % TAPS * BLOCK_CHANNELS + at / TAPS] = w[(Size)first_channel * TAPS + at];
  __syncthreads();

  const unsigned own = threadIdx.x % LANES * VECTOR, channel = first_channel + own;
  const unsigned strip = blockIdx.x / CHANNEL_BLOCKS * (THREADS / LANES) + threadIdx.x / LANES;
  const unsigned row = strip / STRIPS_ACROSS, column = strip % STRIPS_ACROSS * PIXELS;
  if (row >= PIXEL_ROWS || channel >= CHANNELS) return;
  const Index image = row / Height::OUTPUTS / Depth::OUTPUTS * IMAGE_STEP, left = Width::start(column);
  const Index front = Depth::start(row / Height::OUTPUTS % Depth::OUTPUTS), top = Height::start(row % Height::OUTPUTS);

  Sums sums = {};
#pragma unroll UNROLL
  for (unsigned line = 0; line < Depth::TAPS * Height::TAPS; ++line) {
    const Index deep = front + line / Height::TAPS * Depth::DILATION, down = top + line % Height::TAPS * Height::DILATION;
    const Index offset = image + deep * Depth::STEP + down * Height::STEP;
    const bool has_row = (!Depth::IS_PADDED || Depth::holds(deep)) && (!Height::IS_PADDED || Height::holds(down));
    const Item* of_line = weights + line * Width::TAPS * BLOCK_CHANNELS + own;
    constexpr unsigned REST = Width::TAPS % HELD, WHOLE = Width::TAPS - REST;
#pragma unroll 1
    for (unsigned tap = 0; tap < WHOLE; tap += HELD)
      add_taps<HELD>(sums, x, of_line + tap * BLOCK_CHANNELS, offset, left + tap * Width::DILATION, channel, has_row);
    if constexpr (REST > 0)
      add_taps<REST ? REST : 1>(sums, x, of_line + WHOLE * BLOCK_CHANNELS, offset, left + WHOLE * Width::DILATION, channel, has_row);
  }

  const Epilogue epilogue = {sizes, OPERANDS};
  constexpr unsigned RUN = gcd(VECTOR, OUTPUT_RUN);
#pragma unroll
  for (unsigned pixel = 0; pixel < PIXELS; ++pixel) {
    if (Width::OUTPUTS % PIXELS && column + pixel >= Width::OUTPUTS) break;
    const Size number = (Size)row * Width::OUTPUTS + column + pixel;
    epilogue.apply(sums[pixel], {number, channel, VECTOR});
#pragma unroll
    for (unsigned start = 0; start < VECTOR; start += RUN) {
      Pack<$result, RUN> run;
#pragma unroll
      for (unsigned i = 0; i < RUN; ++i) narrow(run.at[i], sums[pixel][start + i]);
      *(Pack<$result, RUN>*)(y + output_offset(sizes, {number, channel + start, RUN})) = run;
    }
  }
}
