// What generated CUDA sees when it is compiled for the CPU. machine.cc and ptx.cc implement it.
#pragma once
#include <initializer_list>

#define __global__
#define __host__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, x)
#define fabs __builtin_fabs
#define fminf __builtin_fminf
#define fmaxf __builtin_fmaxf
#define fabsf __builtin_fabsf
#define sqrtf __builtin_sqrtf
#define logf __builtin_logf
#define expf __builtin_expf
#define erff __builtin_erff
#define tanhf __builtin_tanhf
#define powf __builtin_powf
#define sinf __builtin_sinf
#define atanf __builtin_atanf
#define rintf __builtin_rintf
#define floorf __builtin_floorf
#define isnan __builtin_isnan
#define CUDART_INF_F __builtin_inff()

struct Dim { unsigned x, y, z; };
extern Dim threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads();
void __syncwarp();
unsigned __cvta_generic_to_shared(const void* at);

namespace emulator {
struct Parameter { unsigned bytes; bool is_pointer; };
struct Parameters {
  Parameter each[64];
  unsigned count;
  unsigned size() const { return count; }
  const Parameter& operator[](unsigned place) const { return each[place]; }
};
struct Kernel { void (*body)(void** arguments); Parameters parameters; unsigned cluster, max_threads, launches; };
unsigned char* dynamic_shared();
unsigned char* static_shared(unsigned bytes);
unsigned shuffle(unsigned value, unsigned lane);
}  // namespace emulator

template <class T> T __shfl_sync(unsigned, T value, unsigned lane) {
  return __builtin_bit_cast(T, emulator::shuffle(__builtin_bit_cast(unsigned, value), lane));
}
template <class T> T __shfl_xor_sync(unsigned, T value, unsigned mask) {
  return __shfl_sync(0, value, threadIdx.x % 32 ^ mask);
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
  unsigned long long both = (unsigned long long)high << 32 | low, word = 0;
  for (int i = 0; i < 4; ++i) word |= (both >> 8 * (picks >> 4 * i & 7) & 0xff) << 8 * i;
  return word;
}

namespace ptx {
using Registers = std::initializer_list<const void*>;
enum Type { f16, bf16, f32, s8, u8, s32 };
float to_float(Type type, unsigned short bits);
unsigned short from_float(Type type, float value);
void ldmatrix(bool transposed, Registers to, unsigned address);
void mma(Type sum, Type a_type, Type b_type, unsigned depth, Registers d, Registers a, Registers b, Registers c);
void cp_async(unsigned to, const void* from, unsigned bytes, unsigned taken);
void mbarrier_init(unsigned barrier, unsigned arrivals);
void mbarrier_arrive(unsigned barrier, unsigned expected_bytes, bool remote);
bool mbarrier_try_wait(unsigned barrier, unsigned parity);
unsigned mapa(unsigned address, unsigned rank);
void cluster_wait();
void fence_proxy();
void tensor_load(unsigned to, const void* map, int x, int y, int z, unsigned barrier, int ranks);
void tensor_store(const void* map, int x, int y, int z, unsigned from);
void wgmma_fence();
void wgmma(Type a_type, Type b_type, unsigned columns, Registers d, unsigned long long a, unsigned long long b, bool adds,
           int a_sign, int b_sign, bool a_transposed, bool b_transposed);
enum Queue { copies, stores, products };
void commit(Queue queue);
void wait(Queue queue, unsigned unfinished);
}  // namespace ptx
