// A chain of linear layers that runs in one call, such as an MLP or a cross network.
#pragma once

#include "layer.h"

namespace coldrow {

// The chain's values are numbered: 0 is its input, and n is the result of its n-th layer with that layer's finishes.
struct Link {
  struct Step {
    Finish::Kind kind;
    std::vector<float> vector;  // The operand, with a number for each output.
    size_t value;               // The operand, if there is no vector.
  };

  std::shared_ptr<const Layer> layer;
  std::vector<Step> steps;
};

// Some of the input's columns, as a contiguous matrix.
struct ColumnBlock {
  const float* data;
  size_t width;
};

class Chain {
 public:
  explicit Chain(std::vector<Link> links);

  size_t inputs() const { return links_.front().layer->inputs; }
  size_t outputs() const { return links_.back().layer->outputs; }
  size_t weights() const { return weights_; }
  size_t scratch_bytes(size_t rows) const;
  // `scratch` is aligned to a cache line. Many threads may run a chain at once.
  void run(const std::vector<ColumnBlock>& blocks, size_t rows, float* out, void* scratch) const;

 private:
  size_t width_of(size_t value) const { return value ? links_[value - 1].layer->outputs : inputs(); }
  size_t stride_of(size_t value) const;

  const std::vector<Link> links_;
  std::vector<size_t> starts_;  // Where each value lies in the scratch memory, in floats for each row.
  size_t row_floats_ = 0, weights_ = 0;
};

}  // namespace coldrow
