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
  std::vector<int64_t> places;  // Only for the misses of virtual tables: the row in its shard.
};
thread_local Scratch scratch;

PoolTask task_for(const Slot& slot) {
  const Shard& shard = slot.shape();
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
  int64_t* places = nullptr;

  // Whether the cache has given another row than was asked for.
  bool is_mistaken(size_t index, size_t row_bytes) const {
    const uint8_t* row = rows[index];
    const uint64_t key = keys[index];
    return key && row && (!cache->holds(row, key) || has_other_id(index, row, row_bytes));
  }
  bool has_other_id(size_t index, const uint8_t* row, size_t row_bytes) const {
    return RowCache::is_of_id(keys[index]) && id_at(row + row_bytes) != ids[index];
  }
};

Lookup::Lookup(const std::vector<Slot>& slots, const std::vector<const Bags*>& requests,
               const std::vector<Output>& outputs, int64_t sequence, StoredVectors* stored)
    : sequence_(sequence) {
  for (const Slot& slot : slots) {
    const Output& output = outputs.at(slot.output);
    size_t row = 0;
    for (const Bags* bags : requests) {
      const Bags::Stream& stream = bags->streams.at(slot.stream);
      const size_t rows = slot.pooling == Pooling::none ? stream.id_count : bags->samples;
      if ((slot.weighted && stream.id_count && !stream.weights) || stream.bags > bags->samples ||
          row + rows > output.rows || slot.column + slot.shape().dim > output.columns)
        throw std::invalid_argument("the bags or the output do not fit the slot");
      run_stream(slot, *bags, output.data + row * output.columns + slot.column, output.columns, stored);
      row += rows;
    }
  }
  fetch_.start();
}

// Copies the stored vectors that still hold, and pools the stretches of bags between them.
void Lookup::run_stream(const Slot& slot, const Bags& bags, float* out, size_t out_stride, StoredVectors* stored) {
  const Bags::Stream& stream = bags.streams[slot.stream];
  const int64_t* offsets = bags.offsets.data() + stream.first_offset;
  const bool pooled = slot.pooling != Pooling::none;
  const size_t total = pooled ? stream.bags : stream.id_count, dim = slot.shape().dim;
  size_t done = 0;
  for (size_t index = 0; stored && slot.stored_embedding >= 0 && index < total; ++index) {
    const size_t first = pooled ? offsets[index] : index, size = pooled ? offsets[index + 1] - first : 1;
    const StoredVectors::Bag bag{stream.ids + first, slot.weighted && size ? stream.weights + first : nullptr, size};
    const float* vector = stored->find(slot.stored_embedding, bag, slot.stored_column + dim);
    if (!vector) continue;
    if (slot.has_changed(bag.ids, size, std::min(sequence_, stored->stale_sequence))) {
      stored->stale += 1;
      continue;
    }
    stored->used += 1;
    std::copy_n(vector + slot.stored_column, dim, out + index * out_stride);
    if (done < index) run_bags(slot, bags, out, out_stride, done, index);
    done = index + 1;
  }
  if (done < total) run_bags(slot, bags, out, out_stride, done, total);
}

void Lookup::run_bags(const Slot& slot, const Bags& bags, float* out, size_t out_stride, size_t first_bag,
                      size_t end_bag) {
  const Bags::Stream& stream = bags.streams[slot.stream];
  const int64_t* offsets = bags.offsets.data() + stream.first_offset;
  const bool pooled = slot.pooling != Pooling::none;
  Chunk chunk{slot, slot.cache(), nullptr, 0, task_for(slot)};
  chunk.task.out_stride = out_stride;

  for (size_t first = first_bag, end; first < end_bag; first = end) {
    end = std::min(end_bag, first + kChunkIds);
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
    space.places.resize(chunk.id_count);
  }
  chunk.task.rows = chunk.rows = space.rows.data();
  chunk.keys = space.keys.data();
  chunk.places = space.places.data();
  chunk.slot.locate(chunk.ids, chunk.id_count, sequence_, chunk.rows, chunk.keys);
  if (!chunk.cache) return pool(chunk.task);

  const size_t wants = fetch_.wants.size(), bags = waiting_.size();
  const size_t terms = term_offsets_.size(), held_bytes = held_rows_.size();
  if (pool_in_place(chunk)) return;

  // A writer overtook this chunk, or two long keys shared a tag.
  fetch_.wants.resize(wants);
  waiting_.resize(bags);
  term_offsets_.resize(terms);
  term_weights_.resize(terms);
  held_rows_.resize(held_bytes);
  chunk.slot.ranges.front().shard->repeated.fetch_add(chunk.id_count, std::memory_order_relaxed);
  pool_copies(chunk);
}

// Pools rows where they lie in the cache. Returns false if any may not have been the right one.
bool Lookup::pool_in_place(Chunk& original) {
  const Chunk chunk = original;  // A copy stays in registers.
  const size_t row_bytes = chunk.slot.shape().row_bytes;
  const uint64_t mark = chunk.cache->mark();
  const RowCache::Found found = chunk.cache->find(chunk.keys, chunk.id_count, chunk.rows, row_bytes);
  original.task.lead_bytes = found.has_long_keys ? sizeof(uint64_t) : 0;
  pool_found(original, found.misses);

  for (size_t index = 0; found.has_long_keys && index < chunk.id_count; ++index) {
    if (chunk.is_mistaken(index, row_bytes)) return false;
  }
  return chunk.cache->intact_since(mark);
}

void Lookup::pool_copies(const Chunk& chunk) {
  const size_t row_bytes = chunk.slot.shape().row_bytes, stride = row_bytes + sizeof(int64_t);
  const std::unique_ptr<uint8_t[]> copies(new uint8_t[chunk.id_count * stride]);
  size_t misses = 0;
  for (size_t index = 0; index < chunk.id_count; ++index) {
    const uint64_t key = chunk.keys[index];
    if (!key) continue;
    uint8_t* const row = copies.get() + index * stride;
    const bool hits = chunk.cache->copy(key, row, RowCache::is_of_id(key) ? stride : row_bytes) &&
                      !chunk.has_other_id(index, row, row_bytes);
    chunk.rows[index] = hits ? row : nullptr;
    misses += !hits;
  }
  pool_found(chunk, misses);
}

void Lookup::pool_found(const Chunk& chunk, size_t misses) {
  if (misses && chunk.slot.shape().index) misses -= drop_unknown(chunk);
  pool(chunk.task);
  if (misses) set_aside(chunk);
}

// Finds the rows of a virtual table's misses. Ids that have none lose their key, and are counted.
size_t Lookup::drop_unknown(const Chunk& chunk) {
  size_t unknown = 0;
  for (size_t index = 0; index < chunk.id_count; ++index) {
    if (chunk.rows[index] || !RowCache::is_of_id(chunk.keys[index])) continue;
    const int64_t id = chunk.ids[index];
    const Shard& shard = chunk.slot.virtual_shard_of(id);
    chunk.places[index] = shard.cache ? shard.index->find(hash_of(id)) : kNoRow;
    if (chunk.places[index] != kNoRow) continue;
    chunk.keys[index] = 0;
    unknown += 1;
  }
  chunk.slot.ranges.front().shard->unknown.fetch_add(unknown, std::memory_order_relaxed);
  return unknown;
}

void Lookup::set_aside(const Chunk& chunk) {
  const uint8_t* const* rows = chunk.rows;
  const uint64_t* keys = chunk.keys;
  const PoolTask& task = chunk.task;
  const size_t row_bytes = chunk.slot.shape().row_bytes;

  for (size_t bag = 0; bag < task.bags; ++bag) {
    const size_t first = task.offsets[bag] - task.offsets[0];
    const size_t end = task.offsets[bag + 1] - task.offsets[0];
    size_t present = first;
    while (present < end && (rows[present] || !keys[present])) ++present;
    if (present == end) continue;

    waiting_.push_back({&chunk.slot, task.out + bag * task.out_stride, term_offsets_.size(), end - first, 0});
    const size_t earlier_wants = fetch_.wants.size();
    for (size_t index = first; index < end; ++index) {
      if (!rows[index] && RowCache::is_of_id(keys[index])) {
        const int64_t id = chunk.ids[index];
        Shard& shard = chunk.slot.virtual_shard_of(id);
        // The test holds unless another thread has changed the caller's ids meanwhile.
        if (shard.cache && uint64_t(chunk.places[index]) < shard.rows)
          fetch_.wants.push_back({&shard, uint64_t(chunk.places[index]), id, 0, term_offsets_.size()});
      } else if (!rows[index] && keys[index]) {
        Shard& shard = chunk.slot.shard_of(keys[index]);
        fetch_.wants.push_back({&shard, keys[index] - shard.first_key, 0, 0, term_offsets_.size()});
      }
      term_offsets_.push_back(rows[index] ? held_rows_.size() : kNotHeld);
      term_weights_.push_back(task.weights ? task.weights[index] : 1.0f);
      if (rows[index]) held_rows_.insert(held_rows_.end(), rows[index], rows[index] + row_bytes);
    }
    waiting_.back().missing = fetch_.wants.size() - earlier_wants;
  }
}

void Lookup::finish(std::chrono::milliseconds patience) {
  if (waiting_.empty()) return;
  std::vector<const uint8_t*> rows(term_offsets_.size());
  for (size_t term = 0; term < rows.size(); ++term) {
    if (term_offsets_[term] != kNotHeld) rows[term] = held_rows_.data() + term_offsets_[term];
  }
  for (const WaitingBag& bag : waiting_) {
    if (!bag.missing) pool_waiting(bag, rows.data());
  }
  const auto is_before = [](size_t term, const WaitingBag& bag) { return term < bag.first_term; };
  for (size_t done = 0; done < fetch_.wants.size();) {
    for (const size_t arrived = fetch_.advance(patience, false); done < arrived; ++done) {
      const Fetch::Want& want = fetch_.wants[done];
      rows[want.ticket] = want.row;
      (want.row ? want.shard->misses : want.shard->unknown).fetch_add(1, std::memory_order_relaxed);
      WaitingBag& bag = std::upper_bound(waiting_.begin(), waiting_.end(), want.ticket, is_before)[-1];
      if (--bag.missing == 0) pool_waiting(bag, rows.data());
    }
  }
  waiting_.clear();
}

void Lookup::pool_waiting(const WaitingBag& bag, const uint8_t* const* term_rows) const {
  const int64_t offsets[] = {0, static_cast<int64_t>(bag.terms)};
  PoolTask task = task_for(*bag.slot);
  task.bags = 1;
  task.offsets = offsets;
  task.rows = term_rows + bag.first_term;
  task.weights = bag.slot->weighted ? term_weights_.data() + bag.first_term : nullptr;
  task.out = bag.out;
  pool(task);
}

}  // namespace coldrow
