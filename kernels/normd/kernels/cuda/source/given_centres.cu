// Turns a batch norm's mean and variance into a `Centre` for each channel, at their full precision.
#include "centring.cuh"

KERNEL run(const __grid_constant__ Launch launch) {
  const Job& job = launch.job;
  const i64 channel = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (channel >= launch.groups) return;
  const double mean = widen(job.mean[channel]), var = widen(job.spread[channel]), eps = job.scalar;
  const double rstd = var + eps <= 0x1p1023 ? rsqrt(var + eps) : rsqrt(var / 4 + eps / 4) / 2;

  // Scaled so that neither x - mean nor rstd leaves Acc's range.
  const double magnitude = fmax(fabs(mean), 1 / rstd);
  Centre centre;
  centre.scale = within(magnitude, GRADIENTS_MAX) ? 1 : scale_for(magnitude);
  set_mean(centre, mean * centre.scale, 0.0);
  const double gain = rstd / centre.scale;
  centre.gain = gain > ACC_MAX && var + eps > 0 ? ACC_MAX : gain;
  ((Centre*)launch.settled)[channel] = centre;
}
