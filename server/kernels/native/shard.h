// A range of a table's rows: resident in DRAM, or in a file behind the row cache.
#pragma once

#include <atomic>
#include <memory>

#include "cache.h"
#include "pool.h"
#include "reader.h"

namespace coldrow {

struct Shard {
  Shard(RowType type, size_t dim, uint64_t rows)
      : type(type), dim(dim), row_bytes(encoded_bytes(type, dim)), rows(rows) {}

  const RowType type;
  const size_t dim, row_bytes;
  const uint64_t rows;

  // Either this,
  const uint8_t* resident = nullptr;
  // or these. Row r has the cache key first_key + r.
  std::shared_ptr<TableFile> file;
  std::shared_ptr<Reader> reader;
  std::shared_ptr<RowCache> cache;
  uint64_t first_key = 0;

  std::atomic<uint64_t> lookups{0}, misses{0}, rows_read{0}, reads{0};
};

}  // namespace coldrow
