#include "chain.h"

#include <algorithm>
#include <stdexcept>

namespace coldrow {
namespace {

// A large batch takes the whole chain in equal turns.
size_t rows_a_turn(size_t rows) {
  const size_t turns = std::max<size_t>(1, (rows + kMostLayerRows - 1) / kMostLayerRows);
  return (rows + turns - 1) / turns;
}

}  // namespace

Chain::Chain(std::vector<Link> links) : links_(std::move(links)) {
  if (links_.empty()) throw std::invalid_argument("a chain needs a layer");
  std::vector<size_t> last_read(links_.size() + 1);  // The last value that each is needed for.
  for (size_t value = 1; value <= links_.size(); ++value) {
    const Link& link = links_[value - 1];
    if (link.layer->inputs != width_of(value - 1)) throw std::invalid_argument("a layer does not fit the one before");
    last_read[value - 1] = last_read[value] = value;
    weights_ += link.layer->inputs * link.layer->outputs;
    for (const Link::Step& step : link.steps) {
      if (step.kind == Finish::relu) continue;
      const size_t width = !step.vector.empty() ? step.vector.size() : step.value < value ? width_of(step.value) : 0;
      if (width != width_of(value)) throw std::invalid_argument("an operand does not fit its layer");
      if (step.vector.empty()) last_read[step.value] = value;
    }
  }
  // Each value takes the first place that no living value has.
  for (size_t value = 0; value <= links_.size(); ++value) {
    size_t start = 0;
    for (size_t other = 0; other < value;) {
      const size_t end = starts_[other] + stride_of(other);
      const bool collides = last_read[other] >= value && start < end && starts_[other] < start + stride_of(value);
      start = collides ? end : start, other = collides ? 0 : other + 1;
    }
    starts_.push_back(start);
    row_floats_ = std::max(row_floats_, start + stride_of(value));
  }
}

// An odd number of cache lines keeps a column's rows out of each other's cache sets.
size_t Chain::stride_of(size_t value) const { return rounded_up(width_of(value), kPanelColumns) | kPanelColumns; }

size_t Chain::scratch_bytes(size_t rows) const {
  size_t of_layers = 0;
  for (const Link& link : links_) of_layers = std::max(of_layers, link.layer->scratch_bytes(rows_a_turn(rows)));
  return rows_a_turn(rows) * row_floats_ * sizeof(float) + of_layers;
}

void Chain::run(const std::vector<ColumnBlock>& blocks, size_t rows, float* out, void* scratch) const {
  const size_t most = rows_a_turn(rows), last = links_.size();
  float* const memory = static_cast<float*>(scratch);
  const auto place = [&](size_t value) { return memory + starts_[value] * most; };
  std::vector<Finish> finishes;
  for (size_t first = 0; first < rows; first += most) {
    const size_t count = std::min(most, rows - first);
    for (size_t row = 0; row < count; ++row) {
      float* next = place(0) + row * stride_of(0);
      for (const ColumnBlock& block : blocks)
        next = std::copy_n(block.data + (first + row) * block.width, block.width, next);
    }
    for (size_t value = 1; value <= last; ++value) {
      const Link& link = links_[value - 1];
      finishes.clear();
      for (const Link::Step& step : link.steps) {
        if (step.kind == Finish::relu || !step.vector.empty()) {
          finishes.push_back({step.kind, step.vector.data(), 0});
        } else {
          finishes.push_back({step.kind, place(step.value), stride_of(step.value)});
        }
      }
      link.layer->run({place(value - 1), place(value), stride_of(value - 1), stride_of(value), count, finishes,
                       memory + row_floats_ * most});
    }
    for (size_t row = 0; row < count; ++row)
      std::copy_n(place(last) + row * stride_of(last), outputs(), out + (first + row) * outputs());
  }
}

}  // namespace coldrow
