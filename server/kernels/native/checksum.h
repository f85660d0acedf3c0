// The checksum that ends every block of a table file.
#pragma once

#include <cstddef>
#include <cstdint>

namespace coldrow {

constexpr size_t kPageBytes = 4096;
constexpr size_t kChecksumBytes = 4;

// CRC-32C of `data`, continuing from `crc` as zlib's crc32 does.
uint32_t crc32c(uint32_t crc, const uint8_t* data, size_t size);

// The seed is the file's salt plus the block's number, so a whole block that lies in the wrong
// place or the wrong file fails too.
void seal_block(uint8_t* block, size_t block_bytes, uint32_t seed);
bool block_is_sound(const uint8_t* block, size_t block_bytes, uint32_t seed);

}  // namespace coldrow
