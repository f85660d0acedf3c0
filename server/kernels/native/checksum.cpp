#include "checksum.h"

#include <cstring>

#if defined(__x86_64__)
#include <nmmintrin.h>
#define CRC_TARGET __attribute__((target("sse4.2")))
#define CRC_WORD(crc, word) static_cast<uint32_t>(_mm_crc32_u64(crc, word))
#define CRC_AVAILABLE (__builtin_cpu_init(), __builtin_cpu_supports("sse4.2"))
#elif defined(__aarch64__) && defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#define CRC_TARGET
#define CRC_WORD(crc, word) __crc32cd(crc, word)
#define CRC_AVAILABLE true
#elif defined(__aarch64__) && defined(__linux__) && !defined(__clang__)
#include <arm_acle.h>
#include <sys/auxv.h>
#define CRC_TARGET __attribute__((target("+crc")))
#define CRC_WORD(crc, word) __crc32cd(crc, word)
#define CRC_AVAILABLE (getauxval(AT_HWCAP) & HWCAP_CRC32)
#endif

namespace coldrow {
namespace {

// The CRC instruction has a latency of three cycles, so three stripes of a page run side by side.
constexpr size_t kStripeBytes = 1360;

struct Tables {
  uint32_t next_byte[256];
  uint32_t skip_stripe[4][256];  // What a stripe of zeros does to each byte of the state.

  Tables() {
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t state = byte;
      for (int bit = 0; bit < 8; ++bit) state = (state >> 1) ^ (state & 1 ? 0x82f63b78u : 0);
      next_byte[byte] = state;
    }
    for (int place = 0; place < 4; ++place) {
      for (uint32_t byte = 0; byte < 256; ++byte) {
        uint32_t state = byte << (8 * place);
        for (size_t i = 0; i < kStripeBytes; ++i) state = step(state, 0);
        skip_stripe[place][byte] = state;
      }
    }
  }

  uint32_t step(uint32_t state, uint8_t byte) const {
    return next_byte[(state ^ byte) & 255] ^ (state >> 8);
  }

  uint32_t skip(uint32_t state) const {
    return skip_stripe[0][state & 255] ^ skip_stripe[1][(state >> 8) & 255] ^
           skip_stripe[2][(state >> 16) & 255] ^ skip_stripe[3][state >> 24];
  }
};

const Tables tables;

#ifdef CRC_WORD
const bool has_crc_instruction = CRC_AVAILABLE;

uint64_t word_at(const uint8_t* data) {
  uint64_t word;
  std::memcpy(&word, data, sizeof word);
  return word;
}

// Consumes all whole words of the input.
CRC_TARGET uint32_t step_words(uint32_t state, const uint8_t*& data, size_t& size) {
  for (; size >= 3 * kStripeBytes; data += 3 * kStripeBytes, size -= 3 * kStripeBytes) {
    uint32_t second = 0, third = 0;
    for (size_t i = 0; i < kStripeBytes; i += 8) {
      state = CRC_WORD(state, word_at(data + i));
      second = CRC_WORD(second, word_at(data + kStripeBytes + i));
      third = CRC_WORD(third, word_at(data + 2 * kStripeBytes + i));
    }
    state = tables.skip(tables.skip(state) ^ second) ^ third;
  }
  for (; size >= 8; data += 8, size -= 8) state = CRC_WORD(state, word_at(data));
  return state;
}
#endif

}  // namespace

uint32_t crc32c(uint32_t crc, const uint8_t* data, size_t size) {
  uint32_t state = ~crc;
#ifdef CRC_WORD
  if (has_crc_instruction) state = step_words(state, data, size);
#endif
  for (size_t i = 0; i < size; ++i) state = tables.step(state, data[i]);
  return ~state;
}

void seal_block(uint8_t* block, size_t block_bytes, uint32_t seed) {
  const uint32_t crc = crc32c(seed, block, block_bytes - kChecksumBytes);
  std::memcpy(block + block_bytes - kChecksumBytes, &crc, kChecksumBytes);
}

bool block_is_sound(const uint8_t* block, size_t block_bytes, uint32_t seed) {
  const uint32_t crc = crc32c(seed, block, block_bytes - kChecksumBytes);
  return std::memcmp(block + block_bytes - kChecksumBytes, &crc, kChecksumBytes) == 0;
}

}  // namespace coldrow
