// Reads blocks of table files in the background, checks them, and copies the wanted rows out.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace coldrow {

struct ReadError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The disk has stopped answering, which no one row is the cause of.
struct StallError : ReadError {
  using ReadError::ReadError;
};

// An open table file: one header page, then blocks of rows.
struct TableFile {
  TableFile(int borrowed_fd, std::string name, uint32_t salt, uint32_t row_bytes);
  TableFile(const TableFile&) = delete;
  ~TableFile();

  const int fd;
  const std::string name;
  const uint32_t salt, row_bytes, block_bytes, rows_per_block;
};

// The reads of one batch. Readers share its ownership, so its buffer outlives a caller who gives up.
class ReadJob {
 public:
  struct Read {
    const TableFile* file;
    uint64_t block;
    size_t first_copy, copies;
  };
  struct Copy {
    uint32_t from;  // In the block.
    size_t to;      // In `rows`.
  };

  std::vector<std::shared_ptr<TableFile>> files;
  std::vector<Read> reads;
  std::vector<Copy> copies;
  std::unique_ptr<uint8_t[]> rows;

  // Throws ReadError if a read failed, and StallError if none has ended for `patience`.
  void wait(std::chrono::milliseconds patience);
  // Reads that have not been issued yet are dropped.
  void abandon() { abandoned_.store(true, std::memory_order_relaxed); }
  bool abandoned() const { return abandoned_.load(std::memory_order_relaxed); }

  // For readers. `result` is a byte count or a negated errno.
  void complete(const Read& read, const uint8_t* block, int64_t result);

  std::chrono::steady_clock::time_point started = std::chrono::steady_clock::now(), ended;

 private:
  std::atomic<size_t> completed_{0};
  std::atomic<bool> abandoned_{false};
  std::mutex mutex_;
  std::condition_variable changed_;
  bool done_ = false;
  std::string error_;
};

// The I/O threads of one disk: one that drives Linux AIO, or several that call pread.
class Reader {
 public:
  // Falls back to pread if the system refuses AIO.
  Reader(bool want_aio, unsigned depth);
  ~Reader();

  bool uses_aio() const { return context_ != 0; }
  void submit(std::shared_ptr<ReadJob> job, size_t first_read, size_t end_read);

 private:
  struct Span {
    std::shared_ptr<ReadJob> job;
    size_t next, end;
  };
  struct Task;

  bool take(Task& task);
  void run_aio();
  void run_pread();

  const unsigned depth_;
  const pid_t owner_;
  unsigned long context_ = 0;
  std::mutex mutex_;
  std::condition_variable work_;
  std::deque<Span> queue_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace coldrow
