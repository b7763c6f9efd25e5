// Loads and stores of 16 bytes, at any address.
//
// A thread always holds the same *positions* of a row, so a row's sums do not depend on where it lies. In an ALIGNED
// variant every vector is whole and aligned. Otherwise a thread reads the two aligned blocks that its vector straddles
// and shifts them. Only blocks that hold a byte of the tensor are read, so no read leaves its pages. Nothing outside the
// tensor is written.
#pragma once
#include "launch.cuh"

template <int WORDS> struct alignas(WORDS * 4) Block { unsigned words[WORDS]; };

__device__ inline int phase_of(const void* address) { return (unsigned long long)address & 15; }

// The 16 bytes that begin `bytes` (0 to 15) into `low`, and run on into `high`.
__device__ inline void shift(unsigned* out, const unsigned* low, const unsigned* high, int bytes) {
  unsigned w[8];
#pragma unroll
  for (int i = 0; i < 4; ++i) w[i] = low[i], w[4 + i] = high[i];
#pragma unroll
  for (int i = 0; i < 6; ++i) w[i] = bytes & 8 ? w[i + 2] : w[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) w[i] = bytes & 4 ? w[i + 1] : w[i];
#pragma unroll
  for (int i = 0; i < 4; ++i) out[i] = sizeof(T) >= 4 && sizeof(Y) >= 4 ? w[i] : __funnelshift_r(w[i], w[i + 1], bytes * 8);
}

// The address must be aligned for the whole pack, or for 16 bytes of it.
template <class E> __device__ inline Pack<E, V> load_whole(const E* address) {
  using P = Pack<E, V>;
  P pack{};
  if constexpr (P::BYTES < 4) {
    pack.words[0] = *(const unsigned short*)address;
  } else {
    constexpr int STEP = P::WORDS < 4 ? P::WORDS : 4;
#pragma unroll
    for (int w = 0; w < P::WORDS; w += STEP) {
      const Block<STEP> block = ((const Block<STEP>*)address)[w / STEP];
#pragma unroll
      for (int i = 0; i < STEP; ++i) pack.words[w + i] = block.words[i];
    }
  }
  return pack;
}

template <class E> __device__ inline Pack<E, V> load_each(const E* address, int n) {
  Pack<E, V> pack{};
#pragma unroll
  for (int i = 0; i < V; ++i)
    if (i < n) pack.set(i, address[i]);
  return pack;
}

// A load of x, dy or a residual in two steps, so that a thread can have several in flight before it uses the first.
// The values from the n-th on are arbitrary.
struct Fetch {
  static constexpr bool SHIFTED = !ALIGNED && Pack<T, V>::BYTES == 16;
  Pack<T, V> low{}, high{};
  int phase, n;

  __device__ void start(const T* address, int count) {
    n = count;
    if constexpr (SHIFTED) {
      phase = phase_of(address);
      const T* block = address - phase / int(sizeof(T));
      if (n > 0) low = load_whole(block);
      if (phase + min(n, V) * int(sizeof(T)) > 16) high = load_whole(block + V);
    } else if (n > 0) {
      low = ALIGNED ? load_whole(address) : load_each(address, n);
    }
  }

  __device__ Pack<T, V> finish() const {
    if constexpr (!SHIFTED) return low;
    else {
      Pack<T, V> pack;
      shift(pack.words, low.words, high.words, phase);
      return pack;
    }
  }
};

// A vector of a weight or bias, which come from the cache. `absent` stands in where there is none.
template <class E> __device__ inline Pack<E, V> load_affine(const E* values, i64 position, int n, E absent) {
  Pack<E, V> pack = Pack<E, V>::filled(absent);
  if (!values || n <= 0) return pack;
  values += position;
  if constexpr (WEIGHTS_ALIGNED && Pack<E, V>::BYTES >= 16) {
#pragma unroll
    for (int w = 0; w < Pack<E, V>::WORDS; w += 4)
      if (ALIGNED || w * 4 < n * int(sizeof(E))) load_constant(pack.words + w, (const unsigned*)values + w);
    return pack;
  }
  return WEIGHTS_ALIGNED && (ALIGNED || n >= V) ? load_whole(values) : load_each(values, n);
}

__device__ inline void store_whole(Y* address, const Pack<Y, V>& pack) {
  Block<Pack<Y, V>::WORDS> block;
#pragma unroll
  for (int w = 0; w < Pack<Y, V>::WORDS; ++w) block.words[w] = pack.words[w];
  *(decltype(block)*)address = block;
}

__device__ inline void store_each(Y* address, const Pack<Y, V>& pack, int n) {
  if (n <= 0) return;
#pragma unroll
  for (int i = 0; i < V; ++i)
    if (i < n) address[i] = pack.raw(i);
}

// Writes a pack's first n values, straight to their place.
__device__ inline void store_alone(Y* address, const Pack<Y, V>& pack, int n) {
  if (ALIGNED ? n > 0 : n >= V && !phase_of(address)) store_whole(address, pack);
  else if (!ALIGNED) store_each(address, pack, n);
}
