// What a lookup reads from, and where in it each id lies.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "shard.h"

namespace coldrow {

enum class Pooling { sum, mean, none };

// One stream looked up in one column range of one table.
struct Slot {
  struct Range {
    uint64_t first;  // Its first row, or in a virtual table its first hash.
    std::shared_ptr<Shard> shard;
  };
  // Changed rows, which hide those below them. The index numbers them through the ranges.
  struct Layer {
    std::shared_ptr<Changes> index;
    uint32_t table;
    std::vector<Range> ranges;
  };
  size_t stream;
  Pooling pooling;
  bool weighted;
  size_t output, column;
  // In order, all of one type and width. An id that none of them holds adds nothing.
  std::vector<Range> ranges;
  std::vector<Layer> layers;  // Oldest first.
  // If a catalog stores vectors for it: its embedding's number among those, and its first column in a vector.
  int32_t stored_embedding = -1;
  size_t stored_column = 0;
  // A slot may have thousands of shards and runs. Those in the cache are sorted by key, once it is first used.
  struct Cached {
    std::once_flag is_sorted;
    RowCache* cache = nullptr;
    std::vector<std::pair<uint64_t, Shard*>> by_first_key;
  };
  std::shared_ptr<Cached> cached = std::make_shared<Cached>();

  const Shard& shape() const { return *ranges.front().shard; }
  RowCache* cache() const;
  Shard& virtual_shard_of(int64_t id) const;
  // The shard with that key among its rows. Not for the keys of virtual tables.
  Shard& shard_of(uint64_t key) const;

  // For each id, either the address of its row or its key in the cache, or neither if it has no row.
  // Rows are as they were after batch `sequence`.
  void locate(const int64_t* ids, size_t count, int64_t sequence, const uint8_t** rows, uint64_t* keys) const;
  // Whether a layer had another row after batch `sequence` than a catalog's stored vectors have, for any of the ids.
  bool has_changed(const int64_t* ids, size_t count, int64_t sequence) const;
};

}  // namespace coldrow
