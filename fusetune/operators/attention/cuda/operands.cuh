// How the arrays are read. In a spec each starts at a multiple of 16 bytes, and in a model a view
// may start anywhere.
DEVICE bool is_aligned(const void* at, unsigned bytes) { return !HAS_VIEWS || (Size)at % bytes == 0; }

// Where a row of a tile comes from. One that isn't inside its array is zero.
struct Line { const Item* at; bool inside; };

// An operand of the scores, such as a mask, at eight adjacent keys. Narrow values stay packed.
template <class T> union EightKeys {
  unsigned words[2 * sizeof(T)];
  T at[8];

  // RUN keys move in one instruction, and `offset` locates a key. Those past the last are zero.
  template <unsigned RUN, class Offset> DEVICE void load(Sizes sizes, const T* row, unsigned first, Offset offset) {
    constexpr unsigned WORDS = RUN * sizeof(T) / 4;
#pragma unroll
    for (unsigned i = 0; i < 2 * sizeof(T); ++i) words[i] = 0;
#pragma unroll
    for (unsigned start = 0; start < 8; start += RUN) {
      if (KEYS_FACTOR % BLOCK_KEYS && first + start >= KEYS) continue;
      const T* from = row + offset((Size)first + start);
      if constexpr (WORDS) {
        const auto run = *(const Pack<unsigned, WORDS>*)from;
#pragma unroll
        for (unsigned i = 0; i < WORDS; ++i) words[start / RUN * WORDS + i] = run.at[i];
      } else {
        const unsigned bits = RUN * sizeof(T) == 2 ? *(const unsigned short*)from : *(const unsigned char*)from;
        words[start * sizeof(T) / 4] |= bits << start * sizeof(T) % 4 * 8;
      }
    }
  }
};
