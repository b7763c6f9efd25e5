// What a kernel is told. `launches.py` packs the same fields, in the same order.
//
// A variant's compile-time settings come from "variant.cuh", which `compiler.py` writes: the operands' types (T for x,
// Y, Weight, Bias, Mean, Spread), Acc (the type of the arithmetic), and constants in capitals.
#pragma once
#include "values.cuh"
#include "variant.cuh"

// Values in one thread's load or store.
constexpr int V = 16 / (sizeof(T) > sizeof(Y) ? sizeof(T) : sizeof(Y));

enum Norm : i64 { LAYER, RMS, L2 };

// One call's operands, by slot. An absent one is null.
struct Job {
  const T* x;
  const T* other;
  const Weight* weight;
  const Bias* bias;
  Mean* mean;
  Spread* spread;
  Y* y;
  void* first;
  void* second;
  i64 units;
  double scalar;  // eps, or ddof
};

struct Launch {
  Job job;
  const Job* table;  // in a BATCHED variant, a job for each blockIdx.y
  void* partials;    // scratch: sums that a later kernel merges
  void* settled;     // scratch: a `Settled` for each statistic
  Norm norm;
  i64 samples, repeats, groups, inner;  // x's shape; a statistic spans the repeats and the inner axis
  i64 run, period;                      // a sample's i-th value takes weight[i / run % period]
  i64 lanes;                            // threads that work together on a row, a statistic or a strip of columns
  i64 tiles;                            // parts into which one row or statistic is cut
  i64 extent;                           // the size of one such part
  i64 columns;                          // values in a row of the folded matrix of `columns.cuh`, or 0
  double per_value;                     // 1 / (repeats * inner)
};

#define KERNEL extern "C" __global__ void __launch_bounds__(MAX_THREADS, MIN_BLOCKS) CLUSTER_DIMS
