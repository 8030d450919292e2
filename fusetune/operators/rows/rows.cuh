// How a model's row kernels read and write.

// A view may start anywhere, so a run moves in one instruction only where it is aligned.
template <unsigned RUN, class T> DEVICE Pack<T, RUN> read_run(const T* from) {
  if ((Size)from % sizeof(Pack<T, RUN>) == 0) return *(const Pack<T, RUN>*)from;
  Pack<T, RUN> run;
#pragma unroll
  for (unsigned i = 0; i < RUN; ++i) run.at[i] = from[i];
  return run;
}

// Outputs are whole arrays, whose rows are multiples of the run.
template <unsigned RUN, class T> DEVICE void write_run(T* to, Pack<T, RUN> run) { *(Pack<T, RUN>*)to = run; }
