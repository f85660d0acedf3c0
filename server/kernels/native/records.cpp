#include "records.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace coldrow {
namespace {

// `lengths` is [sections, records].
bool keeps_rule(const std::vector<SectionRule>& rules, size_t section, const int64_t* lengths, size_t records) {
  const auto [kind, words, source] = rules[section];
  const unsigned shift = rules.at(source).words == 2;
  const int64_t *own = lengths + section * records, *of_source = lengths + source * records;
  const auto holds = [=](auto test) {
    bool all = true;
    for (size_t index = 0; index < records; ++index) all &= test(own[index], of_source[index] >> shift);
    return all;
  };
  const int64_t size = words;
  switch (kind) {
    case SectionRule::any: return size != 2 || holds([](int64_t length, int64_t) { return length % 2 == 0; });
    case SectionRule::fixed: return holds([=](int64_t length, int64_t) { return length == size; });
    case SectionRule::paired: return holds([=](int64_t length, int64_t values) { return length == values * size; });
    case SectionRule::id_vectors:
      return holds([=](int64_t length, int64_t values) { return !length | (length == values * size); });
    case SectionRule::bag_vector:
      return holds([=](int64_t length, int64_t values) { return !length | ((values > 0) & (length == size)); });
  }
  return false;
}

}  // namespace

size_t measure_records(const std::vector<RecordView>& records, const std::vector<SectionRule>& rules, int64_t* states,
                       int64_t* lengths) {
  const size_t sections = rules.size();
  size_t total = 0;
  std::vector<uint16_t> header(2 * header_words(sections));
  for (size_t index = 0; index < records.size(); ++index) {
    const RecordView& record = records[index];
    if (record.size < header_words(sections)) throw std::invalid_argument("a record is smaller than its header");
    std::memcpy(header.data(), record.words, 2 * header.size());
    states[index] = header[0];
    size_t size = 0;
    for (size_t section = 0; section < sections; ++section)
      size += lengths[section * records.size() + index] = header[1 + section];
    if (header_words(sections) + size > record.size) throw std::invalid_argument("a record's sections do not fit it");
    total += size;
  }
  for (size_t section = 0; section < sections; ++section) {
    if (!keeps_rule(rules, section, lengths, records.size()))
      throw std::invalid_argument("a record has a section of the wrong length");
  }
  return total;
}

void split_records(const std::vector<RecordView>& records, size_t sections, const int64_t* lengths, uint32_t* flat) {
  std::vector<size_t> done(records.size(), header_words(sections));
  for (size_t section = 0; section < sections; ++section) {
    for (size_t index = 0; index < records.size(); ++index) {
      const size_t length = *lengths++;
      flat = std::copy_n(records[index].words + done[index], length, flat);
      done[index] += length;
    }
  }
}

void join_records(const std::vector<RecordView>& records, size_t sections, const int64_t* states,
                  const int64_t* lengths, const uint32_t* flat, size_t flat_size) {
  const auto put = [](const RecordView& record, size_t field, uint16_t value) {
    std::memcpy(reinterpret_cast<uint8_t*>(record.words) + 2 * field, &value, sizeof value);
  };
  std::vector<size_t> done(records.size(), header_words(sections));
  for (size_t section = 0; section < sections; ++section) {
    for (size_t index = 0; index < records.size(); ++index) {
      const RecordView& record = records[index];
      const size_t length = *lengths++;
      if (length > flat_size) throw std::invalid_argument("the lengths do not fit the words");
      if (record.words) {
        if (length > UINT16_MAX || done[index] + length > record.size)
          throw std::invalid_argument("a record's sections do not fit it");
        put(record, 0, states[index]);
        put(record, 1 + section, length);
        std::copy_n(flat, length, record.words + done[index]);
        done[index] += length;
      }
      flat += length;
      flat_size -= length;
    }
  }
}

}  // namespace coldrow
