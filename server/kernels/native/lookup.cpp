#include "lookup.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>

namespace coldrow {
namespace {

// Ids are located, found, pooled and checked this many at a time.
constexpr size_t kChunkIds = 2048;

// An unpooled lookup is a pooled one over bags of one id.
const std::array<int64_t, kChunkIds + 1> one_id_bags = [] {
  std::array<int64_t, kChunkIds + 1> offsets;
  std::iota(offsets.begin(), offsets.end(), 0);
  return offsets;
}();

// For each id of the current chunk.
struct Scratch {
  std::vector<const uint8_t*> rows;
  std::vector<uint64_t> keys;  // Zero unless the row belongs in the cache.
  std::vector<uint64_t> lookups;  // This one is for each shard.
};
thread_local Scratch scratch;

const Slot::Range& range_of(const Slot& slot, uint64_t id) {
  const auto after = std::upper_bound(
      slot.ranges.begin() + 1, slot.ranges.end(), id,
      [](uint64_t row, const Slot::Range& range) { return row < range.first_row; });
  return after[-1];
}

RowCache* cache_of(const Slot& slot) {
  for (const Slot::Range& range : slot.ranges) {
    if (range.shard->cache) return range.shard->cache.get();
  }
  return nullptr;
}

// All ones if row < rows, else zero. Unlike a comparison, baseline x86-64 can vectorize this.
inline uint64_t mask_below(uint64_t row, uint64_t rows) { return 0 - ((~row & (row - rows)) >> 63); }

// For each id, either the address of its row or its key in the cache, or neither if it has no row.
void locate(const Slot& slot, const int64_t* ids, size_t count, const uint8_t** rows, uint64_t* keys) {
  if (slot.ranges.size() > 1) {
    std::vector<uint64_t>& lookups = scratch.lookups;
    lookups.assign(slot.ranges.size(), 0);
    for (size_t index = 0; index < count; ++index) {
      const uint64_t id = ids[index];
      const Slot::Range& range = range_of(slot, id);
      const Shard& shard = *range.shard;
      const uint64_t row = id - range.first_row;
      rows[index] = row < shard.rows && shard.resident ? shard.resident + row * shard.row_bytes : nullptr;
      keys[index] = row < shard.rows && !shard.resident ? shard.first_key + row : 0;
      lookups[&range - slot.ranges.data()] += keys[index] != 0;
    }
    for (size_t index = 0; index < lookups.size(); ++index) {
      if (lookups[index]) slot.ranges[index].shard->lookups.fetch_add(lookups[index], std::memory_order_relaxed);
    }
    return;
  }

  // The usual case, with everything about the shard in registers.
  Shard& shard = *slot.ranges.front().shard;
  const uint64_t first_row = slot.ranges.front().first_row, shard_rows = shard.rows;
  if (const uint8_t* const resident = shard.resident) {
    const size_t row_bytes = shard.row_bytes;
    for (size_t index = 0; index < count; ++index) {
      const uint64_t row = ids[index] - first_row;
      rows[index] = row < shard_rows ? resident + row * row_bytes : nullptr;
    }
    return;
  }
  const uint64_t first_key = shard.first_key;
  uint64_t lookups = 0;
  for (size_t index = 0; index < count; ++index) {
    const uint64_t row = ids[index] - first_row, mask = mask_below(row, shard_rows);
    keys[index] = (first_key + row) & mask;
    lookups -= mask;
  }
  std::fill_n(rows, count, nullptr);
  shard.lookups.fetch_add(lookups, std::memory_order_relaxed);
}

PoolTask task_for(const Slot& slot) {
  const Shard& shard = *slot.ranges.front().shard;
  PoolTask task{};
  task.type = shard.type;
  task.dim = shard.dim;
  task.mean = slot.pooling == Pooling::mean;
  return task;
}

}  // namespace

struct Lookup::Chunk {
  const Slot& slot;
  RowCache* cache;
  const int64_t* ids;
  size_t id_count;
  PoolTask task;
  const uint8_t** rows = nullptr;
  uint64_t* keys = nullptr;
};

Lookup::Lookup(const std::vector<Slot>& slots, const std::vector<const Bags*>& requests,
               const std::vector<Output>& outputs) {
  for (const Slot& slot : slots) {
    const Output& output = outputs.at(slot.output);
    size_t row = 0;
    for (const Bags* bags : requests) {
      const Bags::Stream& stream = bags->streams.at(slot.stream);
      const size_t rows = slot.pooling == Pooling::none ? stream.id_count : bags->samples;
      if ((slot.weighted && stream.id_count && !stream.weights) || stream.bags > bags->samples ||
          row + rows > output.rows || slot.column + slot.ranges.front().shard->dim > output.columns)
        throw std::invalid_argument("the bags or the output do not fit the slot");
      run_stream(slot, *bags, output.data + row * output.columns + slot.column, output.columns);
      row += rows;
    }
  }
  fetch_.start();
}

void Lookup::run_stream(const Slot& slot, const Bags& bags, float* out, size_t out_stride) {
  const Bags::Stream& stream = bags.streams[slot.stream];
  const int64_t* offsets = bags.offsets.data() + stream.first_offset;
  const bool pooled = slot.pooling != Pooling::none;
  const size_t total = pooled ? stream.bags : stream.id_count;
  Chunk chunk{slot, cache_of(slot), nullptr, 0, task_for(slot)};
  chunk.task.out_stride = out_stride;
  chunk.task.lead_bytes = chunk.cache ? RowCache::kEntryHeaderBytes : 0;

  for (size_t first = 0, end; first < total; first = end) {
    end = std::min(total, first + kChunkIds);
    if (pooled) {  // Whole bags, and at least one.
      const int64_t limit = offsets[first] + kChunkIds;
      end = std::upper_bound(offsets + first + 2, offsets + end + 1, limit) - offsets - 1;
    }
    const size_t first_id = pooled ? offsets[first] : first;
    chunk.ids = stream.ids + first_id;
    chunk.id_count = (pooled ? offsets[end] : end) - first_id;
    chunk.task.bags = end - first;
    chunk.task.offsets = pooled ? offsets + first : one_id_bags.data();
    chunk.task.weights = slot.weighted ? stream.weights + first_id : nullptr;
    chunk.task.out = out + first * out_stride;
    run_chunk(chunk);
  }
}

void Lookup::run_chunk(Chunk& chunk) {
  Scratch& space = scratch;
  if (space.rows.size() < chunk.id_count) {
    space.rows.resize(chunk.id_count);
    space.keys.resize(chunk.id_count);
  }
  chunk.task.rows = chunk.rows = space.rows.data();
  chunk.keys = space.keys.data();
  locate(chunk.slot, chunk.ids, chunk.id_count, chunk.rows, chunk.keys);
  if (!chunk.cache) return pool(chunk.task);

  const size_t wants = fetch_.wants.size(), bags = waiting_.size();
  const size_t terms = term_offsets_.size(), held_bytes = held_rows_.size();
  if (attempt(chunk, false)) return;

  // A writer overtook this chunk, or two keys shared a tag.
  fetch_.wants.resize(wants);
  waiting_.resize(bags);
  term_offsets_.resize(terms);
  term_weights_.resize(terms);
  held_rows_.resize(held_bytes);
  RowCache::Lock lock(*chunk.cache);
  attempt(chunk, true);
}

bool Lookup::attempt(const Chunk& chunk, bool locked) {
  const size_t count = chunk.id_count;
  const uint8_t** rows = chunk.rows;
  const uint64_t* keys = chunk.keys;
  const RowCache* cache = chunk.cache;

  const uint64_t mark = cache->mark();
  size_t misses = cache->find(keys, count, rows);
  for (size_t index = 0; locked && index < count; ++index) {
    if (!keys[index] || !rows[index] || RowCache::holds(rows[index], keys[index])) continue;
    rows[index] = nullptr;
    misses += 1;
  }
  pool(chunk.task);
  if (misses) set_aside(chunk);

  for (size_t index = 0; index < count; ++index) {
    if (keys[index] && rows[index] && !RowCache::holds(rows[index], keys[index])) return false;
  }
  return cache->intact_since(mark);
}

void Lookup::set_aside(const Chunk& chunk) {
  const uint8_t* const* rows = chunk.rows;
  const uint64_t* keys = chunk.keys;
  const PoolTask& task = chunk.task;
  const size_t row_bytes = chunk.slot.ranges.front().shard->row_bytes;

  for (size_t bag = 0; bag < task.bags; ++bag) {
    const size_t first = task.offsets[bag] - task.offsets[0];
    const size_t end = task.offsets[bag + 1] - task.offsets[0];
    size_t present = first;
    while (present < end && (rows[present] || !keys[present])) ++present;
    if (present == end) continue;

    waiting_.push_back({&chunk.slot, task.out + bag * task.out_stride, term_offsets_.size(), end - first});
    for (size_t index = first; index < end; ++index) {
      if (!rows[index] && keys[index]) {
        // By key, not by id: the caller's ids are read once, in case another thread changes them.
        for (const Slot::Range& range : chunk.slot.ranges) {
          Shard* shard = range.shard.get();
          if (!shard->cache || keys[index] - shard->first_key >= shard->rows) continue;
          fetch_.wants.push_back({keys[index], shard, 0, term_offsets_.size()});
          break;
        }
      }
      term_offsets_.push_back(rows[index] ? held_rows_.size() : kNotHeld);
      term_weights_.push_back(task.weights ? task.weights[index] : 1.0f);
      if (rows[index]) held_rows_.insert(held_rows_.end(), rows[index], rows[index] + row_bytes);
    }
  }
}

void Lookup::finish(std::chrono::milliseconds patience) {
  if (waiting_.empty()) return;
  fetch_.finish(patience, false);

  std::vector<const uint8_t*> rows(term_offsets_.size());
  for (size_t term = 0; term < rows.size(); ++term) {
    if (term_offsets_[term] != kNotHeld) rows[term] = held_rows_.data() + term_offsets_[term];
  }
  for (const Fetch::Want& want : fetch_.wants) {
    rows[want.ticket] = want.row;
    want.shard->misses.fetch_add(1, std::memory_order_relaxed);
  }
  for (const WaitingBag& bag : waiting_) {
    const int64_t offsets[] = {0, static_cast<int64_t>(bag.terms)};
    PoolTask task = task_for(*bag.slot);
    task.bags = 1;
    task.offsets = offsets;
    task.rows = rows.data() + bag.first_term;
    task.weights = bag.slot->weighted ? term_weights_.data() + bag.first_term : nullptr;
    task.out = bag.out;
    pool(task);
  }
  waiting_.clear();
}

}  // namespace coldrow
