// Every random choice is a hash of seed, id and step, so it depends on neither order, device nor shard. The
// float arithmetic is spelled with fmaf, because a compiler that fused differently would change the last bit.
#pragma once

namespace gpuemb {

GPUEMB_FN u64 mix(u64 bits) {
  bits = (bits ^ (bits >> 32)) * 0xd6e8feb86659fd93ull;
  bits = (bits ^ (bits >> 32)) * 0xd6e8feb86659fd93ull;
  return bits ^ (bits >> 32);
}

// The shard or rank that holds an id: the twin of owner_of in gpuemb/distributed/routing.py.
GPUEMB_FN u32 owner_of(u64 id, u32 owners) {
  id = (id ^ (id >> 33)) * 0xff51afd7ed558ccdull;
  id = (id ^ (id >> 33)) * 0xc4ceb9fe1a85ec53ull;
  return (id >> 32) * owners >> 32;
}

enum Draw : u64 { kFirstVector = 1, kAdmission = 2, kRounding = 3 };

GPUEMB_FN u64 draw(const Table& table, Draw purpose, u64 id, u64 step) {
  return mix(mix(table.seed + mix(step * 4 + purpose)) ^ mix(id));
}

// 32 bits for one column of a draw, in 32-bit arithmetic so that it vectorises.
GPUEMB_FN u32 column_bits(u64 drawn, int column) {
  u32 bits = u32(drawn) + u32(column) * 0x9e3779b9u;
  bits = (bits ^ (bits >> 16)) * 0x7feb352du + u32(drawn >> 32);
  bits = (bits ^ (bits >> 15)) * 0x846ca68bu;
  return bits ^ (bits >> 16);
}

// Uniform on (-1, 1).
GPUEMB_FN float centered(u32 bits) { return float((i32(bits) >> 7 | 1)) * 0x1p-24f; }

// The normal quantile of (x + 1) / 2, within 0.0004: x times a fit in sqrt(-log2(1 - x^2)).
GPUEMB_FN float normal_quantile(float x) {
  const u32 bits = bit_cast<u32>(fmaf(-x, x, 1.f));
  const float fraction = bit_cast<float>((bits & 0x7fffff) | 0x3f800000) - 1.f;
  float logarithm = 0.0202339161f;
  logarithm = fmaf(logarithm, fraction, -0.0948779806f);
  logarithm = fmaf(logarithm, fraction, 0.213662595f);
  logarithm = fmaf(logarithm, fraction, -0.337834954f);
  logarithm = fmaf(logarithm, fraction, 0.477224171f);
  logarithm = fmaf(logarithm, fraction, -0.721095502f);
  logarithm = fmaf(logarithm, fraction, 1.44269073f);
  const float depth = sqrtf(fabsf(fmaf(logarithm, fraction, float(i32(bits >> 23) - 127))));
  float ratio = 7.73984644e-05f;
  ratio = fmaf(ratio, depth, -0.00175940484f);
  ratio = fmaf(ratio, depth, 0.015885197f);
  ratio = fmaf(ratio, depth, -0.0708323882f);
  ratio = fmaf(ratio, depth, 0.155264704f);
  ratio = fmaf(ratio, depth, -0.160074872f);
  ratio = fmaf(ratio, depth, 0.313379373f);
  ratio = fmaf(ratio, depth, -0.0189664311f);
  return x * fmaf(ratio, depth, 1.25432267f);
}

// Whether any of `trials` occurrences wins admission.
GPUEMB_FN bool wins_admission(const Table& table, u64 id, u64 step, u32 trials) {
  double all_lose = 1, lose = 1 - table.admit_probability;
  for (; trials; trials /= 2, lose *= lose)
    if (trials & 1) all_lose *= lose;
  return double(draw(table, kAdmission, id, step) >> 11) * 0x1p-53 >= all_lose;
}

}  // namespace gpuemb
