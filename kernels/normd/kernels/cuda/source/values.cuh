// The value types, and short vectors of them packed into words.
#pragma once
#include "ptx.cuh"

using i64 = long long;
struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };
using float32 = float;
using float64 = double;
using int8 = signed char;
using uint8 = unsigned char;
using int32 = int;

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

// A value as a type that arithmetic works on, without loss.
template <class E> __device__ inline E widen(E value) { return value; }
__device__ inline float widen(float16 value) { return half_to_float(value.bits); }
__device__ inline float widen(bfloat16 value) { return __uint_as_float(unsigned(value.bits) << 16); }

template <class E> __device__ inline E one() {
  if constexpr (same<E, float16>) return {0x3c00};
  else if constexpr (same<E, bfloat16>) return {0x3f80};
  else return 1;
}

// N values of type E. Indices must be compile-time constants after unrolling, or the words leave the registers.
template <class E, int N> struct Pack {
  static constexpr int BYTES = N * sizeof(E), WORDS = (BYTES + 3) / 4;
  unsigned words[WORDS];

  __device__ E raw(int i) const {
    if constexpr (sizeof(E) == 8) return __hiloint2double(words[2 * i + 1], words[2 * i]);
    else if constexpr (same<E, float>) return __uint_as_float(words[i]);
    else if constexpr (sizeof(E) == 4) return words[i];
    else if constexpr (sizeof(E) == 2) return {(unsigned short)(words[i / 2] >> i % 2 * 16)};
    else return E(words[i / 4] >> i % 4 * 8);
  }

  __device__ auto operator[](int i) const {
    if constexpr (same<E, bfloat16>) return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
    else return widen(raw(i));
  }

  // The value at i must be zero so far.
  __device__ void set(int i, E value) {
    if constexpr (sizeof(E) == 8) words[2 * i] = __double2loint(value), words[2 * i + 1] = __double2hiint(value);
    else if constexpr (same<E, float>) words[i] = __float_as_uint(value);
    else if constexpr (sizeof(E) == 4) words[i] = value;
    else if constexpr (sizeof(E) == 2) words[i / 2] |= unsigned(value.bits) << i % 2 * 16;
    else words[i / 4] |= unsigned(uint8(value)) << i % 4 * 8;
  }

  __device__ void hide() {
#pragma unroll
    for (int w = 0; w < WORDS; ++w) forget(words[w]);
  }

  __device__ static Pack filled(E value) {
    Pack pack{};
#pragma unroll
    for (int i = 0; i < N; ++i) pack.set(i, value);
    return pack;
  }

  template <class A> __device__ static Pack rounded(const A (&values)[N]) {
    Pack pack{};
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      if constexpr (same<E, float16>) pack.words[i / 2] = floats_to_halves(values[i], values[i + 1]);
      else if constexpr (same<E, bfloat16>) pack.words[i / 2] = floats_to_bfloats(values[i], values[i + 1]);
      else pack.set(i, E(values[i])), pack.set(i + 1, E(values[i + 1]));
    }
    return pack;
  }
};
