// The instructions that CUDA C++ has no name for without the toolkit's headers.
#pragma once

__device__ inline float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned floats_to_halves(float low, float high) {
  unsigned pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{.reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
      : "=r"(pair) : "f"(low), "f"(high));
#endif
  return pair;
}

__device__ inline unsigned floats_to_bfloats(float low, float high) {
#if __CUDA_ARCH__ >= 800
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
#else
  auto nearest = [](float value) {
    unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
  };
  return nearest(low) | nearest(high) << 16;
#endif
}

// Hides a word's value from the optimizer, which would otherwise keep what it derives from it in registers as well.
__device__ inline void forget(unsigned& word) { asm volatile("" : "+r"(word)); }
__device__ inline void forget(double& value) { asm volatile("" : "+d"(value)); }

// Sixteen bytes that no kernel writes, so that the load can pass earlier stores.
__device__ inline void load_constant(unsigned* words, const unsigned* address) {
  const uint4 block = __ldg((const uint4*)address);
  words[0] = block.x, words[1] = block.y, words[2] = block.z, words[3] = block.w;
}

__device__ inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Copies 16 bytes to shared memory in the background. `await_copies` waits for all that this thread has begun.
__device__ inline void copy_later(void* target, const void* source) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(target)), "l"(source) : "memory");
#else
  *(uint4*)target = *(const uint4*)source;
#endif
}

__device__ inline void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// A barrier for `threads` threads of a block. Barrier 0 is __syncthreads'.
__device__ inline void sync_some(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Blocks of a cluster (sm_90) send each other words, and a mailbox counts the bytes that have arrived.
using Mailbox = unsigned long long;

__device__ inline unsigned address_in_block(const void* pointer, int block) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(block));
  return address;
}

__device__ inline void open_mailbox(Mailbox* box) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(shared_address(box))
               : "memory");
}

__device__ inline void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

__device__ inline void expect_mail(Mailbox* box, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(box)), "r"(bytes)
               : "memory");
}

__device__ inline void send_mail(float* slot, float value, Mailbox* box, int block) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(
                   address_in_block(slot, block)), "f"(value), "r"(address_in_block(box, block)) : "memory");
}

__device__ inline void send_mail(double* slot, double value, Mailbox* box, int block) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f64 [%0], %1, [%2];" ::"r"(
                   address_in_block(slot, block)), "d"(value), "r"(address_in_block(box, block)) : "memory");
}

__device__ inline void await_mail(Mailbox* box, int parity) {
  unsigned arrived;
  do {
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
                 : "=r"(arrived) : "r"(shared_address(box)), "r"(parity) : "memory");
  } while (!arrived);
}
