#include "slot.h"

#include <algorithm>

namespace coldrow {
namespace {

using Ranges = std::vector<Slot::Range>;

const Slot::Range& range_of(const Ranges& ranges, uint64_t place) {
  const auto is_before = [](uint64_t value, const Slot::Range& range) { return value < range.first; };
  return std::upper_bound(ranges.begin() + 1, ranges.end(), place, is_before)[-1];
}

const Slot::Cached& cached_of(const Slot& slot) {
  Slot::Cached& cached = *slot.cached;
  std::call_once(cached.is_sorted, [&] {
    const auto add = [&](const Ranges& ranges) {
      for (const Slot::Range& range : ranges) {
        Shard& shard = *range.shard;
        if (shard.cache) cached.cache = shard.cache.get();
        if (shard.cache && shard.rows) cached.by_first_key.emplace_back(shard.first_key, &shard);
      }
    };
    add(slot.ranges);
    for (const Slot::Layer& layer : slot.layers) add(layer.ranges);
    std::sort(cached.by_first_key.begin(), cached.by_first_key.end());
  });
  return cached;
}

// All ones if row < rows, else zero. Unlike a comparison, baseline x86-64 can vectorize this.
inline uint64_t mask_below(uint64_t row, uint64_t rows) { return 0 - ((~row & (row - rows)) >> 63); }

// The usual case, with everything about the shard in registers. Returns the number of keys.
uint64_t locate_in(const Slot::Range& range, const int64_t* ids, size_t count, const uint8_t** rows, uint64_t* keys) {
  const Shard& shard = *range.shard;
  const uint64_t first_row = range.first, shard_rows = shard.rows, first_key = shard.first_key;
  if (const uint8_t* const resident = shard.resident) {
    const size_t row_bytes = shard.row_bytes;
    for (size_t index = 0; index < count; ++index) {
      const uint64_t row = ids[index] - first_row;
      rows[index] = row < shard_rows ? resident + row * row_bytes : nullptr;
    }
    std::fill_n(keys, count, 0);
    return 0;
  }
  std::fill_n(rows, count, nullptr);
  if (shard.index) {
    for (size_t index = 0; index < count; ++index) keys[index] = RowCache::key_of(first_key, hash_of(ids[index]));
    return count;
  }
  uint64_t lookups = 0;
  for (size_t index = 0; index < count; ++index) {
    const uint64_t row = ids[index] - first_row, mask = mask_below(row, shard_rows);
    keys[index] = (first_key + row) & mask;
    lookups -= mask;
  }
  return lookups;
}

void locate_row(const Ranges& ranges, uint64_t place, const uint8_t*& row, uint64_t& key) {
  const Slot::Range& range = range_of(ranges, place);
  const Shard& shard = *range.shard;
  const uint64_t number = place - range.first;
  row = number < shard.rows && shard.resident ? shard.resident + number * shard.record_bytes : nullptr;
  key = number < shard.rows && !shard.resident ? shard.first_key + number : 0;
}

void locate_id(const Ranges& ranges, int64_t id, const uint8_t*& row, uint64_t& key) {
  const uint64_t hash = hash_of(id);
  const Shard& shard = *range_of(ranges, hash).shard;
  key = shard.cache ? RowCache::key_of(shard.first_key, hash) : 0;
  const int64_t number = key ? kNoRow : shard.index->find(hash);
  row = number == kNoRow ? nullptr : shard.resident + number * shard.record_bytes;
  if (row && id_at(row + shard.row_bytes) != id) row = nullptr;
}

}  // namespace

RowCache* Slot::cache() const { return cached_of(*this).cache; }

Shard& Slot::virtual_shard_of(int64_t id) const { return *range_of(ranges, hash_of(id)).shard; }

Shard& Slot::shard_of(uint64_t key) const {
  const auto& shards = cached_of(*this).by_first_key;
  const auto is_before = [](uint64_t value, const auto& shard) { return value < shard.first; };
  return *std::upper_bound(shards.begin() + 1, shards.end(), key, is_before)[-1].second;
}

bool Slot::has_changed(const int64_t* ids, size_t count, int64_t sequence) const {
  const auto is_stale = [=](const Layer& layer) { return layer.index->makes_stale(layer.table, ids, count, sequence); };
  return std::any_of(layers.begin(), layers.end(), is_stale);
}

void Slot::locate(const int64_t* ids, size_t count, int64_t sequence, const uint8_t** rows, uint64_t* keys) const {
  Shard& first = *ranges.front().shard;
  const bool is_virtual = first.index.has_value();
  uint64_t lookups = 0;
  bool counted = ranges.size() == 1 && !(is_virtual && first.resident);
  if (counted) {
    lookups = locate_in(ranges.front(), ids, count, rows, keys);
  } else {
    for (size_t index = 0; index < count; ++index) {
      if (is_virtual) locate_id(ranges, ids[index], rows[index], keys[index]);
      else locate_row(ranges, ids[index], rows[index], keys[index]);
    }
  }

  thread_local std::vector<int64_t> changed;
  for (const Layer& layer : layers) {
    if (!layer.index->may_hold(layer.table)) continue;
    changed.assign(count, Changes::kUnchanged);
    layer.index->find(layer.table, ids, count, sequence, changed.data());
    for (size_t index = 0; index < count; ++index) {
      if (changed[index] != Changes::kUnchanged) locate_row(layer.ranges, changed[index], rows[index], keys[index]);
    }
    counted = false;
  }

  if (!counted) {
    uint64_t unknown = 0;
    lookups = 0;
    for (size_t index = 0; index < count; ++index) {
      lookups += keys[index] != 0;
      unknown += is_virtual && !keys[index] && !rows[index];
    }
    if (unknown) first.unknown.fetch_add(unknown, std::memory_order_relaxed);
    lookups += unknown;
  }
  // Counters are read by table, so any of its shards can take these.
  if (lookups) first.lookups.fetch_add(lookups, std::memory_order_relaxed);
}

}  // namespace coldrow
