#include "cache.h"

#include <algorithm>
#include <cerrno>
#include <map>
#include <system_error>

#include "indexes.h"

#if defined(__SSE2__) && !defined(__SANITIZE_THREAD__)
#include <emmintrin.h>
#define COLDROW_SSE_TAGS
#endif

namespace coldrow {
namespace {

constexpr uint64_t kHeaderBytes = 256 << 10;
// A reader that loses a race may follow a stale offset for one row's length before it notices.
constexpr uint64_t kSlackBytes = 128 << 10;
constexpr uint64_t kMaxGapBytes = 64 << 10;
constexpr uint64_t kRowsPerBucket = 4;
constexpr size_t kBucketsAhead = 128;
// Long walks give the lock up this often, so that no batch waits for more than about 100 µs.
constexpr size_t kStepsPerLock = 512;

// Readers race with this copy by design and discard what they read, so TSan is kept out of it.
__attribute__((no_sanitize("thread"))) void overwrite(uint8_t* to, const void* from, size_t bytes) {
#if defined(__SANITIZE_THREAD__)
  for (size_t i = 0; i < bytes; ++i)
    static_cast<volatile uint8_t*>(to)[i] = static_cast<const uint8_t*>(from)[i];
#else
  std::memmove(to, from, bytes);
#endif
}

void write_entry_header(uint8_t* entry, uint64_t key, uint32_t row_bytes) {
  overwrite(entry, &key, sizeof key);
  overwrite(entry + sizeof key, &row_bytes, sizeof row_bytes);
}

uint8_t uses_of(const uint8_t& counter) { return __atomic_load_n(&counter, __ATOMIC_RELAXED); }

}  // namespace

RowCache::Lock::Lock(RowCache& cache) : mutex_(&cache.header_->mutex) {
  int status = pthread_mutex_lock(mutex_);
#ifdef __linux__
  if (status == EOWNERDEAD) {  // A process died in the middle of a write.
    cache.clear();
    status = pthread_mutex_consistent(mutex_);
  }
#endif
  if (status) throw std::system_error(status, std::generic_category(), "row cache lock");
}

size_t RowCache::mapping_bytes(uint64_t size_bytes) { return kHeaderBytes + size_bytes + kSlackBytes; }

RowCache::RowCache(uint8_t* mapping, uint64_t size_bytes, uint32_t row_bytes)
    : header_(reinterpret_cast<Header*>(mapping)),
      buckets_(reinterpret_cast<Bucket*>(mapping + kHeaderBytes)) {
  static_assert(sizeof(Header) <= kHeaderBytes && sizeof(Bucket) == 64);
  if (!header_->formatted) format(size_bytes, row_bytes);
  bucket_count_ = header_->buckets;
  unit_shift_ = header_->unit_shift;
  entries_ = reinterpret_cast<uint8_t*>(buckets_ + bucket_count_);
}

void RowCache::format(uint64_t size_bytes, uint32_t row_bytes) {
  for (unit_shift_ = 4; size_bytes >> unit_shift_ > UINT32_MAX;) ++unit_shift_;
  const auto whole_units = [&](uint64_t bytes) { return bytes >> unit_shift_ << unit_shift_; };
  const uint64_t buckets =
      std::max<uint64_t>(1, size_bytes / (sizeof(Bucket) + kRowsPerBucket * entry_bytes(row_bytes)));
  const uint64_t ring_bytes = size_bytes - std::min(size_bytes, buckets * sizeof(Bucket));
  const uint64_t small_bytes = whole_units(ring_bytes / 10);

  header_->size_bytes = size_bytes;
  header_->buckets = buckets;
  header_->unit_shift = unit_shift_;
  header_->gap_bytes = std::min(kMaxGapBytes, ring_bytes / 256);
  header_->small = {0, small_bytes, 0, 0, 0};
  header_->main = {small_bytes, whole_units(ring_bytes - small_bytes), 0, 0, 0};
  header_->next_key = 1;

  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
#ifdef __linux__
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
#endif
  pthread_mutex_init(&header_->mutex, &attributes);
  pthread_mutexattr_destroy(&attributes);
  header_->formatted = true;
}

void RowCache::clear() {
  for (uint64_t index = 0; index < bucket_count_; ++index) {
    for (uint64_t& word : buckets_[index].tag_words) __atomic_store_n(&word, 0, __ATOMIC_RELEASE);
  }
  header_->written_bytes.fetch_add(header_->gap_bytes + 1);  // Every reader starts again.
  for (Ring* ring : {&header_->small, &header_->main}) ring->head = ring->tail = ring->used = 0;
  header_->rows = header_->row_bytes = 0;
}

inline int RowCache::way_of(const Bucket& bucket, uint16_t tag) {
#ifdef COLDROW_SSE_TAGS
  const __m128i tags = _mm_load_si128(reinterpret_cast<const __m128i*>(bucket.tags));
  const unsigned matches = _mm_movemask_epi8(_mm_cmpeq_epi16(tags, _mm_set1_epi16(tag)));
  std::atomic_signal_fence(std::memory_order_acquire);  // x86 keeps loads in order by itself.
  return matches ? unsigned(__builtin_ctz(matches)) / 2 : -1;
#else
  // Finds the lowest zero among the four 16-bit fields of a word.
  constexpr uint64_t kOnes = 0x0001000100010001ull;
  uint64_t zeros[2];
  for (int half = 0; half < 2; ++half) {
    const uint64_t word = __atomic_load_n(&bucket.tag_words[half], __ATOMIC_ACQUIRE) ^ (tag * kOnes);
    zeros[half] = (word - kOnes) & ~word & (kOnes << 15);
  }
  if (!(zeros[0] | zeros[1])) return -1;
  return (zeros[0] ? 0 : 4) + __builtin_ctzll(zeros[0] ? zeros[0] : zeros[1]) / 16;
#endif
}

size_t RowCache::find(const uint64_t* keys, size_t count, const uint8_t** rows) const {
  // Copies, or the compiler would load the members again after every store.
  Bucket* const buckets = buckets_;
  const uint64_t bucket_count = bucket_count_, unit_bytes = uint64_t{1} << unit_shift_;
  const uint8_t* const first_row = entries_ + kEntryHeaderBytes;
  const auto bucket_for = [=](uint64_t key) { return buckets + index_of(hash(key), bucket_count); };

  for (size_t index = 0; index < std::min(count, kBucketsAhead); ++index) __builtin_prefetch(bucket_for(keys[index]));
  size_t misses = 0;
  uint8_t spare;
  for (size_t index = 0; index < count; ++index) {
    if (index + kBucketsAhead < count) __builtin_prefetch(bucket_for(keys[index + kBucketsAhead]));
    if (!keys[index]) continue;
    Bucket& bucket = *bucket_for(keys[index]);
    const int way = way_of(bucket, tag_of(hash(keys[index])));
    if (way < 0) {
      rows[index] = nullptr;
      misses += 1;
      continue;
    }
    // A full counter is left alone, so the lines of hot rows stay shared between cores. Its store
    // is diverted rather than skipped, as that branch cannot be predicted. A race loses one count.
    const uint8_t uses = uses_of(bucket.uses[way]);
    uint8_t* const counters[] = {&spare, &bucket.uses[way]};
    __atomic_store_n(counters[uses < kMaxUses], uses + 1, __ATOMIC_RELAXED);
    rows[index] = first_row + __atomic_load_n(&bucket.places[way], __ATOMIC_ACQUIRE) * unit_bytes;
  }
  return misses;
}

uint64_t RowCache::keys_for(const FileId& file, uint64_t rows) {
  Lock lock(*this);
  uint64_t first_key = 0;
  for (size_t age = 1; !first_key && age <= std::min<uint64_t>(header_->files_seen, kKnownFiles); ++age) {
    const KnownFile& known = header_->files[(header_->files_seen - age) % kKnownFiles];
    if (known.id != file || known.rows != rows) continue;
    first_key = known.first_key;
    if (age < kKnownFiles / 4) return first_key;  // An older one is noted again, so that it is not forgotten.
  }
  if (!first_key) {
    first_key = header_->next_key;
    header_->next_key += rows;
  }
  // The row count goes last: a record that its writer's death left half made matches no file.
  KnownFile& known = header_->files[header_->files_seen++ % kKnownFiles];
  __atomic_store_n(&known.rows, 0, __ATOMIC_SEQ_CST);
  known.id = file;
  known.first_key = first_key;
  __atomic_store_n(&known.rows, rows, __ATOMIC_SEQ_CST);
  return first_key;
}

uint64_t RowCache::entry_bytes(uint64_t row_bytes) const {
  const uint64_t unit = uint64_t{1} << unit_shift_;
  return (kEntryHeaderBytes + row_bytes + unit - 1) & ~(unit - 1);
}

uint32_t RowCache::row_bytes_at(uint64_t offset) const {
  uint32_t bytes;
  std::memcpy(&bytes, entries_ + offset + sizeof(uint64_t), sizeof bytes);
  return bytes;
}

RowCache::Link RowCache::link_of(uint64_t offset) const {
  const uint64_t hashed = hash(key_at(entries_ + offset));
  Bucket& bucket = bucket_of(hashed);
  const int way = way_of(bucket, tag_of(hashed));
  return {&bucket, way >= 0 && bucket.places[way] == offset >> unit_shift_ ? way : -1};
}

void RowCache::unlink(Link link) {
  __atomic_store_n(&link.bucket->tags[link.way], 0, __ATOMIC_RELEASE);
  header_->rows -= 1;
  header_->row_bytes -= row_bytes_at(uint64_t{link.bucket->places[link.way]} << unit_shift_);
}

bool RowCache::has_room(const Ring& ring, uint64_t row_bytes) const {
  const uint64_t bytes = entry_bytes(row_bytes), to_end = ring.capacity - ring.head;
  const uint64_t padding = bytes > to_end ? to_end : 0;
  return ring.used + padding + bytes + header_->gap_bytes <= ring.capacity;
}

bool RowCache::make_room(Ring& ring, uint64_t row_bytes) {
  if (2 * entry_bytes(row_bytes) + header_->gap_bytes > ring.capacity) return false;
  // Readers may raise counts as fast as this lowers them, so second chances have a bound.
  for (size_t step = 0; !has_room(ring, row_bytes); ++step) {
    if (step >= kStepsPerLock) return false;
    retire_oldest(ring);
  }
  return true;
}

// Takes the entry at the ring's tail, and either evicts it or appends it to the main ring.
void RowCache::retire_oldest(Ring& ring) {
  Ring& main = header_->main;
  const bool from_small = &ring != &main;
  const uint64_t offset = ring.begin + ring.tail;
  const uint64_t key = key_at(entries_ + offset);
  const uint32_t row_bytes = row_bytes_at(offset);
  const uint64_t bytes = entry_bytes(row_bytes);

  // Most neighbours have the same size, so this is likely to be a key that retires soon.
  if (ring.tail + 9 * bytes <= ring.capacity) prefetch(key_at(entries_ + offset + 8 * bytes));
  ring.tail = ring.tail + bytes == ring.capacity ? 0 : ring.tail + bytes;
  ring.used -= bytes;

  const Link link = link_of(offset);
  if (link.way < 0) return;
  const uint8_t uses = uses_of(link.bucket->uses[link.way]);
  unlink(link);

  bool keep;
  if (from_small) {  // While the cache is filling, there is no reason to evict anything.
    keep = uses > 0 ? make_room(main, row_bytes) : has_room(main, row_bytes);
  } else {
    keep = uses > 0 && has_room(main, row_bytes);
  }
  if (keep) {
    const uint32_t uses_left = uses > 0 && !from_small ? uses - 1 : 0;
    return append(main, link, {key, entries_ + offset + kEntryHeaderBytes, row_bytes, uses_left});
  }
  header_->evictions += 1;
  if (from_small) link.bucket->ghosts = link.bucket->ghosts << 16 | tag_of(hash(key));
}

// The ring has room, and the link's way is free.
void RowCache::append(Ring& ring, Link link, const Row& row) {
  const uint64_t bytes = entry_bytes(row.bytes), to_end = ring.capacity - ring.head;
  const uint64_t padding = bytes > to_end ? to_end : 0;

  // Readers must be able to learn of the write before any of its bytes land.
  const uint64_t written = header_->written_bytes.load(std::memory_order_relaxed);
  header_->written_bytes.store(written + padding + bytes, std::memory_order_release);
  std::atomic_thread_fence(std::memory_order_release);

  // The row goes first: in a tiny ring, a row that moves may lie under the headers written here.
  const uint64_t start = padding ? 0 : ring.head, offset = ring.begin + start;
  overwrite(entries_ + offset + kEntryHeaderBytes, row.data, row.bytes);
  write_entry_header(entries_ + offset, row.key, row.bytes);
  if (padding) write_entry_header(entries_ + ring.begin + ring.head, 0, padding - kEntryHeaderBytes);
  ring.head = start + bytes == ring.capacity ? 0 : start + bytes;
  ring.used += padding + bytes;

  Bucket& bucket = *link.bucket;
  __atomic_store_n(&bucket.uses[link.way], std::min<uint32_t>(row.uses, kMaxUses), __ATOMIC_RELAXED);
  __atomic_store_n(&bucket.places[link.way], offset >> unit_shift_, __ATOMIC_RELEASE);
  __atomic_store_n(&bucket.tags[link.way], tag_of(hash(row.key)), __ATOMIC_RELEASE);
  header_->rows += 1;
  header_->row_bytes += row.bytes;
}

void RowCache::admit(const Row& row, bool proven) {
  const uint64_t hashed = hash(row.key);
  const uint16_t tag = tag_of(hashed);
  Bucket& bucket = bucket_of(hashed);

  if (const int way = way_of(bucket, tag); way >= 0) {
    // Another batch has brought the row in, or another key has the same tag and must give way.
    if (key_at(entries_ + (uint64_t{bucket.places[way]} << unit_shift_)) == row.key) return;
    unlink({&bucket, way});
  }
  for (int shift = 0; shift < 64; shift += 16) {
    if (static_cast<uint16_t>(bucket.ghosts >> shift) != tag) continue;
    bucket.ghosts &= ~(uint64_t{0xffff} << shift);
    proven = true;
  }

  Ring* ring = proven ? &header_->main : &header_->small;
  if (!make_room(*ring, row.bytes)) {
    if (proven || !make_room(header_->main, row.bytes)) return;
    ring = &header_->main;
  }

  int way = way_of(bucket, 0);
  if (way < 0) {
    way = 0;
    for (int other = 1; other < kWays; ++other) {
      if (uses_of(bucket.uses[other]) < uses_of(bucket.uses[way])) way = other;
    }
    unlink({&bucket, way});
    header_->evictions += 1;
  }
  append(*ring, {&bucket, way}, row);
}

void RowCache::insert(const std::vector<Row>& rows, bool proven) {
  for (size_t first = 0; first < rows.size(); first += kStepsPerLock) {
    const size_t end = std::min(rows.size(), first + kStepsPerLock);
    for (size_t index = first; index < end; ++index) prefetch(rows[index].key);
    Lock lock(*this);
    for (size_t index = first; index < end; ++index) admit(rows[index], proven);
  }
}

template <class Visit>
void RowCache::scan(const std::vector<KeyRange>& files, Visit visit) {
  std::map<uint64_t, size_t> by_end;
  for (size_t file = 0; file < files.size(); ++file) by_end[files[file].first_key + files[file].rows] = file;

  constexpr uint64_t kBucketsPerLock = kStepsPerLock / kRowsPerBucket;
  for (uint64_t first = 0; first < bucket_count_; first += kBucketsPerLock) {
    const uint64_t end = std::min(bucket_count_, first + kBucketsPerLock);
    for (uint64_t index = first; index < end; ++index) {
      for (const uint32_t& place : buckets_[index].places)
        __builtin_prefetch(entries_ + (uint64_t{__atomic_load_n(&place, __ATOMIC_RELAXED)} << unit_shift_));
    }
    Lock lock(*this);
    for (uint64_t index = first; index < end; ++index) {
      Bucket& bucket = buckets_[index];
      for (int way = 0; way < kWays; ++way) {
        if (!bucket.tags[way]) continue;
        const uint64_t offset = uint64_t{bucket.places[way]} << unit_shift_;
        uint64_t key = key_at(entries_ + offset);
        const bool of_id = is_of_id(key);
        const int64_t id = of_id ? id_at(entries_ + offset + kEntryHeaderBytes + row_bytes_at(offset) - sizeof id) : 0;
        if (of_id) key = (key - hash_of(id)) & ~kIdKeyBit;
        const auto found = by_end.upper_bound(key);
        if (found != by_end.end() && key >= files[found->second].first_key)
          visit(found->second, of_id ? id : key - files[found->second].first_key, bucket.uses[way]);
      }
    }
  }
}

std::vector<RowCache::HotRows> RowCache::hot_rows(const std::vector<KeyRange>& files) {
  std::vector<HotRows> found(files.size());
  // Untouched memory is free, and growing would leave copies behind.
  for (size_t file = 0; file < files.size(); ++file)
    found[file].reserve(std::min({files[file].rows, bucket_count_ * kWays, stats().rows}));
  scan(files, [&](size_t file, int64_t row, uint8_t& uses) { found[file].push_back({row, uses_of(uses)}); });
  for (HotRows& rows : found) {
    std::sort(rows.begin(), rows.end(), [](HotRow a, HotRow b) { return a.row < b.row; });
    rows.erase(std::unique(rows.begin(), rows.end(), [](HotRow a, HotRow b) { return a.row == b.row; }), rows.end());
  }
  return found;
}

void RowCache::replay(const uint64_t* keys, const uint32_t* row_bytes, const int64_t* requests, size_t count,
                      bool* missed) {
  const std::vector<uint8_t> zeros(count ? *std::max_element(row_bytes, row_bytes + count) : 0);
  std::vector<const uint8_t*> found;
  std::vector<Row> misses, distinct;
  for (size_t first = 0, end; first < count; first = end) {
    for (end = first + 1; end < count && requests[end] == requests[first];) ++end;
    found.assign(end - first, nullptr);
    find(keys + first, end - first, found.data());
    misses.clear();
    distinct.clear();
    for (size_t index = first; index < end; ++index) {
      missed[index] = !found[index - first] || !holds(found[index - first], keys[index]);
      if (missed[index]) misses.push_back({keys[index], zeros.data(), row_bytes[index], 0});
    }
    std::sort(misses.begin(), misses.end(), [](const Row& a, const Row& b) { return a.key < b.key; });
    for (const Row& row : misses) {
      if (!distinct.empty() && distinct.back().key == row.key) distinct.back().uses += 1;
      else distinct.push_back(row);
    }
    insert(distinct, false);
  }
}

void RowCache::demote(const std::vector<KeyRange>& files) {
  scan(files, [](size_t, uint64_t, uint8_t& uses) { __atomic_store_n(&uses, 0, __ATOMIC_RELAXED); });
}

RowCache::Stats RowCache::stats() {
  Lock lock(*this);
  const Header& header = *header_;
  const uint64_t index_bytes = std::min(header.size_bytes, bucket_count_ * sizeof(Bucket));
  return {header.size_bytes, index_bytes,      index_bytes + header.small.used + header.main.used,
          header.rows,       header.row_bytes, header.evictions};
}

}  // namespace coldrow
