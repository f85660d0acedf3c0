#include "pool.h"

#include <atomic>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "targets.h"

namespace coldrow {
namespace {

template <class T>
T unaligned(const uint8_t* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

// Most rows are hot and pooled in a few nanoseconds, so a cold one has to be asked for this early.
// Asking for many more at once only fills the CPU's queue of misses, and stalls it.
constexpr size_t kRowsAhead = 24;

constexpr size_t kBagsAhead = 4;

// A span of at least kLeastBytes, which takes no loop if it has no more. Spans are mostly whole words, so the last
// word needs one line. Prefetching past a null row is harmless, so the sums are done on integers.
template <size_t kLeastBytes, bool kToWrite = false>
inline void prefetch_span(const void* start, size_t lead_bytes, size_t bytes) {
  const uintptr_t first = reinterpret_cast<uintptr_t>(start) - lead_bytes;
  constexpr size_t kLines = (kLeastBytes + 59) / 64;
  UNROLLED for (size_t line = 0; line < kLines; ++line)
    __builtin_prefetch(reinterpret_cast<void*>(first + 64 * line), kToWrite);
  for (size_t offset = 64 * kLines; __builtin_expect(offset + 4 < bytes, false); offset += 64)
    __builtin_prefetch(reinterpret_cast<void*>(first + offset), kToWrite);
  __builtin_prefetch(reinterpret_cast<void*>(first + bytes - 1), kToWrite);
}

namespace portable {

inline float half_to_float(const uint8_t* bytes) {
  const uint16_t half = unaligned<uint16_t>(bytes);
  const int exponent = (half >> 10) & 31, fraction = half & 1023;
  const float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                     : exponent == 0 ? fraction * 0x1p-24f
                                     : (fraction + 1024) * 0x1p-25f * (1 << exponent);
  return half >> 15 ? -size : size;
}

#include "pool_loops.h"

void pool(const PoolTask& task) { pool_columns<OneLane>(task, 0); }

}  // namespace portable

#if defined(__x86_64__)

BEGIN_TARGET("avx2,fma,f16c")
namespace avx2 {

inline float half_to_float(const uint8_t* bytes) { return _cvtsh_ss(unaligned<uint16_t>(bytes)); }

struct EightLanes {
  using Vector = __m256;
  static constexpr size_t kWidth = 8;
  static Vector splat(float value) { return _mm256_set1_ps(value); }
  static Vector add(Vector a, Vector b) { return _mm256_add_ps(a, b); }
  static Vector multiply(Vector a, Vector b) { return _mm256_mul_ps(a, b); }
  static Vector fma(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }
  static void store(float* out, Vector value) { _mm256_storeu_ps(out, value); }

  template <int kBits>
  static Vector unpack(uint32_t codes) {
    const __m256i shifts = _mm256_setr_epi32(0, kBits, 2 * kBits, 3 * kBits, 4 * kBits, 5 * kBits,
                                             6 * kBits, 7 * kBits);
    const __m256i unpacked = _mm256_srlv_epi32(_mm256_set1_epi32(codes), shifts);
    return _mm256_cvtepi32_ps(_mm256_and_si256(unpacked, _mm256_set1_epi32((1 << kBits) - 1)));
  }

  template <RowType kType>
  static Vector load(const uint8_t* values, size_t column) {
    if constexpr (kType == RowType::fp32) return _mm256_loadu_ps((const float*)values + column);
    if constexpr (kType == RowType::fp16)
      return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)(values + 2 * column)));
    if constexpr (kType == RowType::int8)
      return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(values + column)));
    if constexpr (kType == RowType::int4) return unpack<4>(unaligned<uint32_t>(values + column / 2));
    if constexpr (kType == RowType::int2) return unpack<2>(unaligned<uint16_t>(values + column / 4));
  }
};

#include "pool_loops.h"

void pool_from(const PoolTask& task, size_t column) {
  pool_columns<OneLane>(task, pool_columns<EightLanes>(task, column));
}

void pool(const PoolTask& task) { pool_from(task, 0); }

}  // namespace avx2
END_TARGET

BEGIN_TARGET("avx512f,avx512bw,avx512vl,avx2,fma,f16c")
namespace avx512 {

using avx2::half_to_float;

struct SixteenLanes {
  using Vector = __m512;
  static constexpr size_t kWidth = 16;
  static Vector splat(float value) { return _mm512_set1_ps(value); }
  static Vector add(Vector a, Vector b) { return _mm512_add_ps(a, b); }
  static Vector multiply(Vector a, Vector b) { return _mm512_mul_ps(a, b); }
  static Vector fma(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }
  static void store(float* out, Vector value) { _mm512_storeu_ps(out, value); }

  static Vector widen(__m128i codes) { return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(codes)); }

  template <RowType kType>
  static Vector load(const uint8_t* values, size_t column) {
    if constexpr (kType == RowType::fp32) return _mm512_loadu_ps(values + 4 * column);
    if constexpr (kType == RowType::fp16)
      return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)(values + 2 * column)));
    if constexpr (kType == RowType::int8)
      return widen(_mm_loadu_si128((const __m128i*)(values + column)));
    if constexpr (kType == RowType::int4) {
      const __m128i pairs = _mm_loadu_si64(values + column / 2);
      const __m128i unpacked = _mm_unpacklo_epi8(pairs, _mm_srli_epi16(pairs, 4));
      return widen(_mm_and_si128(unpacked, _mm_set1_epi8(15)));
    }
    if constexpr (kType == RowType::int2) {
      const __m512i shifts =
          _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
      const __m512i codes = _mm512_set1_epi32(unaligned<uint32_t>(values + column / 4));
      const __m512i unpacked = _mm512_srlv_epi32(codes, shifts);
      return _mm512_cvtepi32_ps(_mm512_and_si512(unpacked, _mm512_set1_epi32(3)));
    }
  }
};

#include "pool_loops.h"

void pool(const PoolTask& task) {
  const size_t column = pool_columns<SixteenLanes>(task, 0);
  if (column < task.dim) avx2::pool_from(task, column);
}

}  // namespace avx512
END_TARGET

#elif defined(__aarch64__)

namespace neon {

inline float half_to_float(const uint8_t* bytes) {
  __fp16 half;
  std::memcpy(&half, bytes, sizeof half);
  return half;
}

struct FourLanes {
  using Vector = float32x4_t;
  static constexpr size_t kWidth = 4;
  static Vector splat(float value) { return vdupq_n_f32(value); }
  static Vector add(Vector a, Vector b) { return vaddq_f32(a, b); }
  static Vector multiply(Vector a, Vector b) { return vmulq_f32(a, b); }
  static Vector fma(Vector a, Vector b, Vector c) { return vfmaq_f32(c, a, b); }
  static void store(float* out, Vector value) { vst1q_f32(out, value); }

  template <int kBits>
  static Vector unpack(uint32_t codes) {
    const int32x4_t shifts = {0, -kBits, -2 * kBits, -3 * kBits};
    const uint32x4_t unpacked = vshlq_u32(vdupq_n_u32(codes), shifts);
    return vcvtq_f32_u32(vandq_u32(unpacked, vdupq_n_u32((1 << kBits) - 1)));
  }

  template <RowType kType>
  static Vector load(const uint8_t* values, size_t column) {
    if constexpr (kType == RowType::fp32) return vreinterpretq_f32_u8(vld1q_u8(values + 4 * column));
    if constexpr (kType == RowType::fp16)
      return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(values + 2 * column)));
    if constexpr (kType == RowType::int8) return unpack<8>(unaligned<uint32_t>(values + column));
    if constexpr (kType == RowType::int4) return unpack<4>(unaligned<uint16_t>(values + column / 2));
    if constexpr (kType == RowType::int2) return unpack<2>(values[column / 4]);
  }
};

#include "pool_loops.h"

void pool(const PoolTask& task) { pool_columns<OneLane>(task, pool_columns<FourLanes>(task, 0)); }

}  // namespace neon

#endif

using PoolFunction = void (*)(const PoolTask&);

std::vector<std::pair<std::string, PoolFunction>> runnable() {
  std::vector<std::pair<std::string, PoolFunction>> found;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
    found.emplace_back("avx512", avx512::pool);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    found.emplace_back("avx2", avx2::pool);
#elif defined(__aarch64__)
  found.emplace_back("neon", neon::pool);
#endif
  found.emplace_back("portable", portable::pool);
  return found;
}

std::atomic<PoolFunction> chosen{runnable().front().second};

}  // namespace

void pool(const PoolTask& task) {
  if (task.type != RowType::raw) return chosen.load(std::memory_order_relaxed)(task);
  for (size_t bag = 0; bag < task.bags; ++bag) {
    const bool is_empty = task.offsets[bag] == task.offsets[bag + 1];
    const uint8_t* row = is_empty ? nullptr : task.rows[task.offsets[bag] - task.offsets[0]];
    float* out = task.out + bag * task.out_stride;
    row ? std::memcpy(out, row, 4 * task.dim) : std::memset(out, 0, 4 * task.dim);
  }
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& entry : runnable()) names.push_back(entry.first);
  return names;
}

void use_instruction_set(const std::string& name) {
  for (const auto& entry : runnable()) {
    if (entry.first == name) return chosen.store(entry.second);
  }
  throw std::invalid_argument("this CPU cannot run " + name);
}

}  // namespace coldrow
