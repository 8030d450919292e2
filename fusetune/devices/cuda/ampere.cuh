// The instructions of sm_80 and later that move tiles: cp.async and ldmatrix.

// Copies nothing and writes zeros unless `inside`.
template <unsigned BYTES> DEVICE void copy_async(unsigned address, const void* from, bool inside) {
  const unsigned taken = inside ? BYTES : 0;
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" :: "r"(address), "l"(from), "r"(taken) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" :: "r"(address), "l"(from), "n"(BYTES), "r"(taken) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <unsigned UNFINISHED> DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(UNFINISHED) : "memory");
  __syncthreads();
}

template <bool TRANSPOSE> DEVICE void load_matrices(unsigned (&r)[4], unsigned address) {
  if constexpr (TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
        : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
        : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
}
