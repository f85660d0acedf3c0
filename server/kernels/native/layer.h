// A linear layer with fixed weights, in float32 or int8, for the small batches of serving.
//
// A general library waits for each piece of the weights and then multiplies. These kernels keep the weights in the
// order of their use, and fetch the next piece while they multiply this one. A row's result has the same bits in
// every batch, and with every instruction set.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <string>
#include <vector>

namespace coldrow {

constexpr size_t kPanelColumns = 16;  // A panel is the weights of so many outputs, input by input.
constexpr size_t kBlockDepth = 256;   // A block is the panels of so many inputs. Each is summed from zero.
constexpr size_t kMostLayerRows = 128;
constexpr size_t kMostInt8Inputs = 1 << 16;  // So that no sum overflows.
constexpr float kCodeRange = 255, kLeastStep = 1e-30f;

constexpr size_t rounded_up(size_t count, size_t unit) { return (count + unit - 1) / unit * unit; }

// An elementwise step after the product. Its operand has a row for each of the layer's, or a stride of zero.
struct Finish {
  enum Kind { add, multiply, relu } kind;
  const float* operand;
  size_t stride;
};

// Both matrices have room for whole panels in each row.
struct LayerTask {
  const float* in;
  float* out;
  size_t in_stride, out_stride, rows;
  const std::vector<Finish>& finishes;
  void* scratch;
};

// The names of the instruction sets that this CPU can run and gains by, fastest first. There may be none.
std::vector<std::string> layer_instruction_sets();

struct LayerKernels;

struct Layer {
  // `weights` is [outputs, inputs], as in PyTorch.
  Layer(const float* weights, size_t outputs, size_t inputs, const std::string& instruction_set);
  // The arithmetic is that of `int8_linear` in graph/precision.py. The last three have a value for each output.
  Layer(const int8_t* codes, size_t outputs, size_t inputs, const std::string& instruction_set, const float* scales,
        const float* sums, const float* bias);

  size_t scratch_bytes(size_t rows) const;
  void run(const LayerTask& task) const;

  const size_t outputs, inputs, panels;
  const LayerKernels& kernels;
  std::unique_ptr<uint8_t, void (*)(void*)> packed{nullptr, std::free};
  std::vector<float> scales, sums, bias;  // These are empty in float32.
  bool is_finite = true;                  // Only then may an input of zero be skipped.
};

}  // namespace coldrow
