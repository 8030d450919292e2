// Transposes a matrix in tiles, checks the result, and prints the best of a few times in ms.
// Needs -DTILE_ROWS and -DTILE_COLUMNS. -DUNROLL unrolls the innermost loop.
#include <stdio.h>
#include <time.h>

#define N 1024
#define TEXT(words) #words
#define UNROLLED(times) _Pragma(TEXT(GCC unroll times))

static float from[N][N], to[N][N];

__attribute__((noinline)) static void transpose(void) {
  for (int top = 0; top < N; top += TILE_ROWS)
    for (int left = 0; left < N; left += TILE_COLUMNS)
      for (int row = top; row < top + TILE_ROWS; row++) {
#ifdef UNROLL
        UNROLLED(UNROLL)
#endif
        for (int column = left; column < left + TILE_COLUMNS; column++)
          to[row][column] = from[column][row];
      }
}

static double now_ms(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

int main(void) {
  for (int i = 0; i < N * N; i++) from[i / N][i % N] = i;
  double best_ms = 1e9;
  for (int repeat = 0; repeat < 5; repeat++) {
    double start_ms = now_ms();
    transpose();
    double time_ms = now_ms() - start_ms;
    if (time_ms < best_ms) best_ms = time_ms;
  }
  for (int i = 0; i < N * N; i++)
    if (to[i % N][i / N] != i) return 1;
  printf("%f\n", best_ms);
}
