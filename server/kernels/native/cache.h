// The row cache: S3-FIFO over two rings of bytes, with readers that take no lock.
//
// Rows of any size are appended to a small ring (a tenth of the space) or a main ring, and leave
// at the tail, so there are no size classes and nothing fragments. A row that was hit while in the
// small ring moves to the main one. The rest leave a fingerprint, a "ghost", which sends them
// straight to the main ring if they come back soon. A scan therefore churns the small ring only.
//
// Everything lies in one mapping and is addressed by offsets, so processes can share it.
// Writers take one robust mutex. Readers hold nothing: each ring keeps a gap between the rows that
// it has unlinked and the bytes that it overwrites, so whatever a reader found is intact as long as
// fewer bytes than the gap have been written since it began. It checks that when it is done.
#pragma once

#include <pthread.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <vector>

namespace coldrow {

using FileId = std::array<uint8_t, 16>;

class RowCache {
 public:
  struct Row {
    uint64_t key;
    const uint8_t* data;
    uint32_t bytes;
    uint32_t uses;  // How often it has been asked for already.
  };
  struct KeyRange {
    uint64_t first_key, rows;
  };
  struct __attribute__((packed)) HotRow {
    int64_t row;
    uint8_t uses;
  };
  using HotRows = std::vector<HotRow>;
  struct Stats {
    uint64_t size_bytes, index_bytes, used_bytes, rows, row_bytes, evictions;
  };

  // A key and a length precede each row.
  static constexpr size_t kEntryHeaderBytes = 12;

  // The memory to map for a cache of `size_bytes`: that much, a fixed header, and slack at the end
  // that is never written.
  static size_t mapping_bytes(uint64_t size_bytes);

  // Lays a cache out in zeroed memory, with an index sized for rows of about `row_bytes`.
  // Memory that already holds a cache is joined as it is.
  RowCache(uint8_t* mapping, uint64_t size_bytes, uint32_t row_bytes);

  // The first of `rows` consecutive keys for a file's rows. Keys are never zero and never reused,
  // so nothing has to be invalidated. The same file gets the same keys.
  uint64_t keys_for(const FileId& file, uint64_t rows);

  // A virtual table's rows have keys made from their id's hash, so that a hit needs no index. Such a
  // key may occur twice, but not with the same id, which is stored in the row's last eight bytes.
  static uint64_t key_of(uint64_t first_key, uint64_t hash) { return (first_key + hash) | kIdKeyBit; }
  static bool is_of_id(uint64_t key) { return key & kIdKeyBit; }

  // Reading. Take a `mark`, `find` rows and use them, then check each with `holds` and all with
  // `intact_since`. If a check fails, do it again under a `Lock`, where only `holds` can fail.
  uint64_t mark() const { return header_->written_bytes.load(std::memory_order_acquire); }
  // Sets rows[i] for each keys[i] that is not zero, to null if it is not cached. Returns the misses.
  size_t find(const uint64_t* keys, size_t count, const uint8_t** rows) const;
  static bool holds(const uint8_t* row, uint64_t key) { return key_at(row - kEntryHeaderBytes) == key; }
  bool intact_since(uint64_t mark) const;

  // `proven` rows are known to be hot, and skip the small ring.
  void insert(const std::vector<Row>& rows, bool proven);
  // For the planner: takes requests as a lookup would, with rows of zeros, and marks the keys that miss.
  void replay(const uint64_t* keys, const uint32_t* row_bytes, const int64_t* requests, size_t count, bool* missed);

  // The cached rows of each of some files, or for a virtual table their ids, in order.
  std::vector<HotRows> hot_rows(const std::vector<KeyRange>& files);
  // Lets those rows go first, because nobody will ask for them again.
  void demote(const std::vector<KeyRange>& files);
  Stats stats();

  class Lock {
   public:
    explicit Lock(RowCache& cache);
    ~Lock() { pthread_mutex_unlock(mutex_); }
    Lock(const Lock&) = delete;

   private:
    pthread_mutex_t* mutex_;
  };

 private:
  static constexpr uint64_t kIdKeyBit = uint64_t{1} << 63;
  static constexpr int kWays = 8;
  static constexpr uint8_t kMaxUses = 7;
  static constexpr size_t kKnownFiles = 4096;

  // One cache line. Buckets are half full on average; a full one drops its least used row.
  struct alignas(64) Bucket {
    union {
      uint16_t tags[kWays];  // Zero marks a free way.
      uint64_t tag_words[2];
    };
    uint8_t uses[kWays];
    uint64_t ghosts;  // The tags of the last four rows that left the small ring unused.
    uint32_t places[kWays];
  };
  struct Ring {
    uint64_t begin, capacity, head, tail, used;
  };
  struct KnownFile {
    FileId id;
    uint64_t first_key, rows;
  };
  struct Header {
    uint64_t size_bytes, buckets, gap_bytes;
    uint32_t unit_shift;  // Entries are aligned to 1 << unit_shift, so 32 bits can address them.
    bool formatted;
    alignas(64) std::atomic<uint64_t> written_bytes;
    alignas(64) pthread_mutex_t mutex;
    Ring small, main;
    uint64_t rows, row_bytes, evictions, next_key, files_seen;
    KnownFile files[kKnownFiles];  // The latest ones. A forgotten file just gets new keys.
  };
  struct Link {
    Bucket* bucket;
    int way;  // Negative when the index no longer points at the entry.
  };

  static uint64_t hash(uint64_t key) { return key * 0x9e3779b97f4a7c15ull; }
  static uint16_t tag_of(uint64_t hashed) { return static_cast<uint16_t>(hashed >> 16) | 1; }
  static uint64_t key_at(const uint8_t* entry) {
    uint64_t key;
    std::memcpy(&key, entry, sizeof key);
    return key;
  }
  static int way_of(const Bucket& bucket, uint16_t tag);
  static uint64_t index_of(uint64_t hashed, uint64_t buckets) {
    return (static_cast<unsigned __int128>(hashed) * buckets) >> 64;
  }
  Bucket& bucket_of(uint64_t hashed) const { return buckets_[index_of(hashed, bucket_count_)]; }
  void prefetch(uint64_t key) const { __builtin_prefetch(&bucket_of(hash(key))); }

  void format(uint64_t size_bytes, uint32_t row_bytes);
  void clear();
  uint64_t entry_bytes(uint64_t row_bytes) const;
  uint32_t row_bytes_at(uint64_t offset) const;
  Link link_of(uint64_t offset) const;
  void unlink(Link link);
  bool has_room(const Ring& ring, uint64_t row_bytes) const;
  bool make_room(Ring& ring, uint64_t row_bytes);
  void retire_oldest(Ring& ring);
  void append(Ring& ring, Link link, const Row& row);
  void admit(const Row& row, bool proven);
  template <class Visit>
  void scan(const std::vector<KeyRange>& files, Visit visit);

  Header* header_;
  Bucket* buckets_;
  uint8_t* entries_;
  uint64_t bucket_count_;
  uint32_t unit_shift_;
};

inline bool RowCache::intact_since(uint64_t mark) const {
  std::atomic_thread_fence(std::memory_order_acquire);
  return header_->written_bytes.load(std::memory_order_relaxed) - mark <= header_->gap_bytes;
}

}  // namespace coldrow
