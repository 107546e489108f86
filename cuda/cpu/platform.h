// What the shared algorithms need from a CPU: a lane group of one, atomics, vectors and prefetching.
#pragma once

#include <cmath>
#include <cstring>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "../abi.h"

#define GPUEMB_FN inline __attribute__((always_inline))
#define GPUEMB_RARE_FN inline __attribute__((noinline))
#define GPUEMB_UNROLL _Pragma("GCC unroll 64")
#define GPUEMB_OVERLAP
#define GPUEMB_ROLLED
#define GPUEMB_INLINED __attribute__((always_inline))

namespace gpuemb {

struct Lanes {
  static constexpr int index = 0, count = 1;
  GPUEMB_FN float sum(float value) const { return value; }
  GPUEMB_FN float max(float value) const { return value; }
  GPUEMB_FN u32 from_first(u32 value) const { return value; }
  GPUEMB_FN void sync() const {}
};

template <class T>
GPUEMB_FN T atomic_load(const T* at) {
  return __atomic_load_n(at, __ATOMIC_RELAXED);
}
template <class T>
GPUEMB_FN void atomic_store(T* at, T value) {
  __atomic_store_n(at, value, __ATOMIC_RELAXED);
}
template <class T>
GPUEMB_FN T atomic_add(T* at, T value) {
  return __atomic_fetch_add(at, value, __ATOMIC_RELAXED);
}
// On success, sees all that was written before the `publish` of `expected`.
template <class T>
GPUEMB_FN bool claim(T* at, T expected, T value) {
  return __atomic_compare_exchange_n(at, &expected, value, false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED);
}
GPUEMB_FN void publish(u64* at, u64 value) { __atomic_store_n(at, value, __ATOMIC_RELEASE); }

constexpr bool kPrefetches = true;
GPUEMB_FN void prefetch(const void* at) { __builtin_prefetch(at); }
GPUEMB_FN void prefetch(const void* at, int bytes) {
  for (int offset = 0; offset < bytes; offset += 64) prefetch(static_cast<const u8*>(at) + offset);
  if (bytes % 64) prefetch(static_cast<const u8*>(at) + bytes - 1);
}

template <class To, class From>
GPUEMB_FN To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}
GPUEMB_FN int count_bits(u32 bits) { return __builtin_popcount(bits); }
GPUEMB_FN int lowest_bit(u32 bits) { return __builtin_ctz(bits); }

// A bit for each occupied slot that holds `id`.
GPUEMB_FN u32 matching_slots(const Bucket& bucket, u64 id) {
#if defined(__AVX512F__)
  const __m256i values = _mm256_load_si256(reinterpret_cast<const __m256i*>(bucket.values));
  const __m256i keys = _mm256_load_si256(reinterpret_cast<const __m256i*>(bucket.keys));
  return _mm256_mask_cmpeq_epi64_mask(_mm256_test_epi64_mask(values, values), keys, _mm256_set1_epi64x(id));
#else
  u32 slots = 0;
  for (int slot = 0; slot < kBucketSlots; ++slot)
    slots |= ((bucket.keys[slot] == id) & (atomic_load(&bucket.values[slot]) != 0)) << slot;
  return slots;
#endif
}

// The value of the slot that holds `id`, or 0.
GPUEMB_FN u64 value_in(const Bucket& bucket, u64 id) {
#if defined(__AVX512F__)
  const __m256i values = _mm256_load_si256(reinterpret_cast<const __m256i*>(bucket.values));
  return _mm256_maskz_compress_epi64(matching_slots(bucket, id), values)[0];
#else
  u64 value = 0;
  for (int slot = 0; slot < kBucketSlots; ++slot)
    value |= atomic_load(&bucket.values[slot]) & -u64(bucket.keys[slot] == id);
  return value;
#endif
}

// A bit for each zero among the first `count` values, up to 64.
GPUEMB_FN u64 zero_bits(const u64* values, int count) {
  u64 bits = 0;
  int index = 0;
#if defined(__AVX512F__)
  for (; index + 8 <= count && index < 64; index += 8)
    bits |= u64(_mm512_cmpeq_epi64_mask(_mm512_loadu_si512(values + index), __m512i{})) << index;
#endif
  for (; index < count && index < 64; ++index) bits |= u64(!values[index]) << index;
  return bits;
}

#if defined(__AVX512F__)
constexpr int kWidth = 16;
#elif defined(__AVX2__)
constexpr int kWidth = 8;
#else
constexpr int kWidth = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kWidth)));
using Shorts = u16 __attribute__((vector_size(2 * kWidth)));
using Words = u32 __attribute__((vector_size(4 * kWidth)));

GPUEMB_FN Vec splat(float value) { return value - Vec{}; }

// function(element, its index) for each element; the compiler turns the loop into vector code.
template <class Function>
GPUEMB_FN Vec map(Vec vector, Function function) {
  float elements[kWidth];
  std::memcpy(elements, &vector, sizeof vector);
#pragma omp simd
  for (int index = 0; index < kWidth; ++index) elements[index] = function(elements[index], index);
  std::memcpy(&vector, elements, sizeof vector);
  return vector;
}

// Loads and stores move the first `count` elements, which may be more than a vector has. The rest load as 0.
template <class Vector, class Element>
GPUEMB_FN Vector load_elements(const Element* at, int count) {
  Vector vector{};
  if (count >= kWidth) {
    std::memcpy(&vector, at, sizeof vector);
  } else {
    for (int index = 0; index < count; ++index) vector[index] = at[index];
  }
  return vector;
}
template <class Vector, class Element>
GPUEMB_FN void store_elements(Element* at, int count, Vector vector) {
  if (count >= kWidth) {
    std::memcpy(at, &vector, sizeof vector);
  } else {
    for (int index = 0; index < count; ++index) at[index] = vector[index];
  }
}

#if defined(__AVX512F__)
GPUEMB_FN __mmask16 first_lanes(int count) { return _bzhi_u32(0xffff, count < 16 ? count : 16); }
GPUEMB_FN Vec load(const float* at, int count) { return _mm512_maskz_loadu_ps(first_lanes(count), at); }
GPUEMB_FN void store(float* at, int count, Vec vector) { _mm512_mask_storeu_ps(at, first_lanes(count), vector); }
GPUEMB_FN Shorts load_shorts(const u16* at, int count) {
  return (Shorts)_mm256_maskz_loadu_epi16(first_lanes(count), at);
}
GPUEMB_FN void store_shorts(u16* at, int count, Shorts shorts) {
  _mm256_mask_storeu_epi16(at, first_lanes(count), (__m256i)shorts);
}
GPUEMB_FN Vec from_float16(Shorts shorts) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)shorts); }
GPUEMB_FN Shorts to_float16(Vec vector) { return (Shorts)_mm512_maskz_cvtps_ph(0xffff, vector, 0); }
GPUEMB_FN Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
GPUEMB_FN float total(Vec vector) { return _mm512_reduce_add_ps(vector); }
#else
GPUEMB_FN Shorts load_shorts(const u16* at, int count) { return load_elements<Shorts>(at, count); }
GPUEMB_FN void store_shorts(u16* at, int count, Shorts shorts) { store_elements(at, count, shorts); }
GPUEMB_FN float total(Vec vector) {
  for (int half = kWidth / 2; half; half /= 2)
    for (int index = 0; index < half; ++index) vector[index] += vector[index + half];
  return vector[0];
}
#if defined(__AVX2__)
GPUEMB_FN __m256i first_lanes(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
GPUEMB_FN Vec load(const float* at, int count) {
  return count >= kWidth ? _mm256_loadu_ps(at) : _mm256_maskload_ps(at, first_lanes(count));
}
GPUEMB_FN void store(float* at, int count, Vec vector) { store_elements(at, count, vector); }
GPUEMB_FN Vec from_float16(Shorts shorts) { return _mm256_cvtph_ps((__m128i)shorts); }
GPUEMB_FN Shorts to_float16(Vec vector) { return (Shorts)_mm256_cvtps_ph(vector, 0); }
GPUEMB_FN Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
#else
using Halves = _Float16 __attribute__((vector_size(2 * kWidth)));
GPUEMB_FN Vec load(const float* at, int count) { return load_elements<Vec>(at, count); }
GPUEMB_FN void store(float* at, int count, Vec vector) { store_elements(at, count, vector); }
GPUEMB_FN Vec from_float16(Shorts shorts) { return __builtin_convertvector((Halves)shorts, Vec); }
GPUEMB_FN Shorts to_float16(Vec vector) { return (Shorts) __builtin_convertvector(vector, Halves); }
GPUEMB_FN Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }
#endif
#endif

// A store that bypasses the cache does not read the line first. It needs whole, aligned vectors, and
// `finish_outputs` before another thread reads them.
GPUEMB_FN void store_output(float* at, int count, Vec vector, [[maybe_unused]] bool bypasses_cache) {
#if defined(__AVX512F__)
  if (bypasses_cache) return _mm512_stream_ps(at, vector);
#elif defined(__AVX2__)
  if (bypasses_cache) return _mm256_stream_ps(at, vector);
#endif
  store(at, count, vector);
}
GPUEMB_FN void finish_outputs() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

using Bytes = i8 __attribute__((vector_size(kWidth)));
using Integers = i32 __attribute__((vector_size(4 * kWidth)));
GPUEMB_FN Vec load_bytes(const i8* at, int count) {
#if defined(__AVX512F__)
  const Integers integers = (Integers)_mm512_maskz_cvtepi8_epi32(0xffff, _mm_maskz_loadu_epi8(first_lanes(count), at));
#else
  const Integers integers = __builtin_convertvector(load_elements<Bytes>(at, count), Integers);
#endif
  return __builtin_convertvector(integers, Vec);
}
GPUEMB_FN void store_bytes(i8* at, int count, Vec whole_numbers) {
  store_elements(at, count, __builtin_convertvector(__builtin_convertvector(whole_numbers, Integers), Bytes));
}

GPUEMB_FN Vec from_high_halves(Shorts shorts) { return (Vec)(__builtin_convertvector(shorts, Words) << 16); }
GPUEMB_FN Shorts to_high_halves(Vec vector) { return __builtin_convertvector((Words)vector >> 16, Shorts); }

}  // namespace gpuemb
