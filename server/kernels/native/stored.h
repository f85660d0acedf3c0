// The embeddings that came with a batch's catalog records, which spare a lookup their rows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <unordered_map>

namespace coldrow {

// A stored vector is found by its bag's ids and weights, so it cannot stand in for another bag's.
class StoredVectors {
 public:
  struct Bag {
    const int64_t* ids;
    const float* weights;  // Or null.
    size_t size;
  };

  // A vector is stale if one of its rows had changed by update batch `stale_sequence`.
  explicit StoredVectors(int64_t stale_sequence) : stale_sequence(stale_sequence) {}

  // The bag and the vector are borrowed.
  void add(uint32_t embedding, Bag bag, const float* vector, size_t dim);
  // Null unless that bag has a vector with at least `dim` columns.
  const float* find(uint32_t embedding, Bag bag, size_t dim) const;

  const int64_t stale_sequence;
  uint64_t used = 0, stale = 0;

 private:
  struct Entry {
    uint32_t embedding;
    Bag bag;
    const float* vector;
    size_t dim;
  };
  std::unordered_map<uint64_t, Entry> entries_;  // By hash. Of two bags with one hash, the second is pooled afresh.
};

}  // namespace coldrow
