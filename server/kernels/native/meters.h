// Measures the memory that three libraries take for a client, as none offers a limit to Python.
//
// Each meter stands between a loaded library and one function that it calls, as a heap profiler does: the library's
// entry for that function in its table of imports is pointed at the meter. Nothing on disk changes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace coldrow {

// Returns false if PyTorch or ONNX Runtime is not loaded, or does not call its CPU allocator through that table.
bool meter_tensors();

// From now on, the tensors that this thread allocates may hold that many bytes at once. One more throws.
void limit_tensors(size_t bytes);
// Lifts the limit. Returns what the tensors would have come to if one was refused, and otherwise zero.
size_t unlimit_tensors();

// Memory for a native kernel's own tensor, which counts against that limit. It is aligned to a cache line.
using TensorMemory = std::unique_ptr<void, void (*)(void*)>;
TensorMemory metered_memory(size_t bytes);

// Returns false if grpcio is not loaded, or does not read its sockets with recvmsg.
bool meter_received();

// For each remote port, the bytes that grpcio has read from TCP connections with it. The counts wrap around.
constexpr size_t kPorts = 1 << 16;
const uint32_t* received_by_port();

// grpcio may read so much until the next call. Past that, each read waits for that call, up to a tenth of a second.
void allow_received(int64_t bytes);

}  // namespace coldrow
