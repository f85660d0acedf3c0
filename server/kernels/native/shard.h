// A range of a table's rows: resident in DRAM, or in a file behind the row cache.
#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "cache.h"
#include "indexes.h"
#include "pool.h"
#include "reader.h"

namespace coldrow {

struct Shard {
  // In a virtual table, each row is followed by its id, a time and a score. The cache keeps the id.
  // A run of such a table `has_tails` too, but its rows are found and cached by number.
  static constexpr size_t kTailBytes = 16;

  Shard(RowType type, size_t dim, uint64_t rows, std::optional<IdIndex> index, bool has_tails = false)
      : type(type),
        dim(dim),
        row_bytes(encoded_bytes(type, dim)),
        record_bytes(row_bytes + (index || has_tails ? kTailBytes : 0)),
        cached_bytes(row_bytes + (index ? sizeof(int64_t) : 0)),
        rows(rows),
        index(index) {}

  const RowType type;
  const size_t dim, row_bytes, record_bytes, cached_bytes;
  const uint64_t rows;
  const std::optional<IdIndex> index;

  // Either this,
  const uint8_t* resident = nullptr;
  // or these. Row r has the cache key first_key + r, unless the table is virtual.
  std::shared_ptr<TableFile> file;
  std::shared_ptr<Reader> reader;
  std::shared_ptr<RowCache> cache;
  uint64_t first_key = 0;
  // With a layout, misses are read from here where they can be. Their keys stay the same.
  std::shared_ptr<TableFile> packed;
  LayoutIndex layout{};

  // Each lookup is a hit, a miss or unknown.
  std::atomic<uint64_t> lookups{0}, misses{0}, unknown{0}, rows_read{0}, reads{0};
  std::atomic<uint64_t> repeated{0};  // Lookups that were made again on copies of their rows.
};

}  // namespace coldrow
