// A catalog's records: a header of 16-bit numbers, and then sections of 32-bit words. docs/format.md has the bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace coldrow {

// The header is the record's state, followed by the length of each section.
inline size_t header_words(size_t sections) { return (sections + 2) / 2; }

struct RecordView {
  uint32_t* words;
  size_t size;
};

// The lengths that a section may have. Readers join a section of all records, so a record with another length would
// shift the values of those after it. server/bundle/records.py has the same kinds.
struct SectionRule {
  enum Kind : uint32_t {
    any,          // Any number of values of `words`, which is 1 or 2.
    fixed,        // Exactly `words`.
    paired,       // `words` for each value of the section `source`.
    id_vectors,   // The same, or nothing.
    bag_vector,   // `words` if the section `source` has any value, or nothing.
  } kind;
  uint32_t words, source;
};

// Fills in `states`, and `lengths` as [sections, records]. Returns the words in all sections, or throws.
size_t measure_records(const std::vector<RecordView>& records, const std::vector<SectionRule>& rules, int64_t* states,
                       int64_t* lengths);
// Copies the first section of every record to `flat`, then the second of every record, and so on.
void split_records(const std::vector<RecordView>& records, size_t sections, const int64_t* lengths, uint32_t* flat);
// The reverse, into zeroed records. It skips the words of a record that has no memory.
void join_records(const std::vector<RecordView>& records, size_t sections, const int64_t* states,
                  const int64_t* lengths, const uint32_t* flat, size_t flat_size);

}  // namespace coldrow
