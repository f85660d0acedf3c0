#include "stored.h"

#include <cstring>

#include "indexes.h"

namespace coldrow {
namespace {

uint64_t hash_of_bag(uint32_t embedding, StoredVectors::Bag bag) {
  uint64_t hash = embedding;
  for (size_t index = 0; index < bag.size; ++index) {
    uint32_t weight = 0;
    if (bag.weights) std::memcpy(&weight, bag.weights + index, sizeof weight);
    hash += hash_of(uint64_t(bag.ids[index]) + (index + 1) * 0x9e3779b97f4a7c15ull + (uint64_t{weight} << 32));
  }
  return hash;
}

}  // namespace

void StoredVectors::add(uint32_t embedding, Bag bag, const float* vector, size_t dim) {
  if (bag.size) entries_.try_emplace(hash_of_bag(embedding, bag), Entry{embedding, bag, vector, dim});
}

const float* StoredVectors::find(uint32_t embedding, Bag bag, size_t dim) const {
  const auto found = entries_.find(hash_of_bag(embedding, bag));
  if (found == entries_.end()) return nullptr;
  const Entry& entry = found->second;
  const bool is_same = entry.embedding == embedding && entry.dim >= dim && entry.bag.size == bag.size &&
                       !entry.bag.weights == !bag.weights &&
                       !std::memcmp(entry.bag.ids, bag.ids, bag.size * sizeof(int64_t)) &&
                       !(bag.weights && std::memcmp(entry.bag.weights, bag.weights, bag.size * sizeof(float)));
  return is_same ? entry.vector : nullptr;
}

}  // namespace coldrow
