// A warp's strips are one stretch of memory, whether they are part of a row or several short ones. A *tray* in shared
// memory holds such a stretch at its own phase. So it moves as aligned blocks, and threads use it at any position.
#pragma once
#include "memory.cuh"

constexpr int STRIDE = (LANES < 32 ? LANES : 32) * V;  // from one of a thread's vectors to the next
constexpr bool WRITES_BY_TRAY = !ALIGNED && !MOMENTS && Pack<Y, V>::BYTES == 16;
constexpr int TRAY_BYTES = (32 * VECTORS + 2) * 16;  // `Variant.shared_bytes` counts the same
constexpr int INPUT_TRAYS = !STAGED ? 0 : GRADIENT || RESIDUAL ? 2 : 1, TRAYS = INPUT_TRAYS + WRITES_BY_TRAY;

// In values: from a stretch's start to this thread's first, and to its end.
struct Stretch {
  int before, length;
};

template <class E> struct Tray {
  char* bytes;
  E* blocks;        // in the tensor, the aligned block in which the stretch begins
  int begin, end;   // of the stretch, in bytes from there
  int mine;         // of this thread's first value, likewise

  __device__ Tray(int index, E* first, Stretch stretch) {
    extern __shared__ uint4 trays[];
    bytes = (char*)trays + (threadIdx.x / 32 * TRAYS + index) * TRAY_BYTES;
    begin = ALIGNED ? 0 : phase_of(first - stretch.before);
    blocks = first - stretch.before - begin / int(sizeof(E));
    end = stretch.length > 0 ? begin + stretch.length * int(sizeof(E)) : 0;
    mine = begin + stretch.before * int(sizeof(E));
  }

  template <class Visit> __device__ void for_each_block(Visit visit) const {
#pragma unroll
    for (int k = 0; k < VECTORS + !ALIGNED; ++k) visit(int(k * 32 + threadIdx.x % 32) * 16);
  }

  // Starts to fill the tray. Before `take`, the warp must call `await_copies` and `__syncwarp`.
  __device__ void order() const {
    for_each_block([&](int at) {
      if (at < end) copy_later(bytes + at, (const char*)blocks + at);
    });
  }

  // The words in which this thread's k-th vector lies.
  __device__ unsigned* words_of(int k) const { return (unsigned*)(bytes + (mine & ~3)) + k * STRIDE / V * 4; }

  __device__ Pack<T, V> take(int k) const {
    const unsigned* words = words_of(k);
    if constexpr (ALIGNED) return load_whole((const T*)words);
    Pack<T, V> pack;
#pragma unroll
    for (int w = 0; w < Pack<T, V>::WORDS; ++w)
      pack.words[w] = sizeof(E) >= 4 ? words[w] : __funnelshift_r(words[w], words[w + 1], mine * 8);
    return pack;
  }

  __device__ void put(int k, const Pack<Y, V>& pack) const {
    const bool split = sizeof(E) == 2 && mine & 2;
    unsigned* words = words_of(k);
#pragma unroll
    for (int w = 1; w < Pack<Y, V>::WORDS; ++w) words[w] = __funnelshift_l(pack.words[w - 1], pack.words[w], split ? 16 : 0);
    if (split) ((Y*)words)[1] = pack.raw(0), *(Y*)(words + 4) = pack.raw(V - 1);
    else words[0] = pack.words[0];
  }

  // Writes the stretch out: whole blocks, and then the values before the first and after the last, one to a lane.
  __device__ void deliver() const {
    __syncwarp();
    for_each_block([&](int at) {
      if (at >= begin && at + 16 <= end) *(uint4*)((char*)blocks + at) = *(const uint4*)(bytes + at);
    });
    const int lane = threadIdx.x % 32, at = (lane < V ? 0 : end & ~15) + lane % V * int(sizeof(E));
    if (at >= begin && at < end && (lane < V ? begin : lane < 2 * V && (end > 16 || !begin)))
      blocks[at / int(sizeof(E))] = *(const E*)(bytes + at);
    __syncwarp();
  }
};

// Writes a thread's strip, vector by vector. Every lane of the warp must call `finish`.
//
// A row's last vector goes into the tray whole. Where the next row follows there, its first vector is put afterwards.
struct Writer {
  Y* first;
  Tray<Y> tray;
  Pack<Y, V> held;
  int held_values;

  __device__ Writer(Y* first, Stretch stretch) : first(first), tray(INPUT_TRAYS, first, stretch) {}

  // n is the number of values from the k-th vector to the end of the tile.
  __device__ void write(int k, const Pack<Y, V>& pack, int n) {
    if constexpr (!WRITES_BY_TRAY) store_alone(first + k * STRIDE, pack, n);
    else if (LANES < 32 && k == 0) held = pack, held_values = n;
    else if (LANES >= 32 || n > 0) tray.put(k, pack);
  }

  __device__ void finish() const {
    if constexpr (WRITES_BY_TRAY) {
      if constexpr (LANES < 32) {
        __syncwarp();
        if constexpr (VECTORS == 1) store_each((Y*)(tray.bytes + tray.mine), held, held_values);
        else tray.put(0, held);
      }
      tray.deliver();
    }
  }
};
