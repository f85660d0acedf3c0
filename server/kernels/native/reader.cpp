#include "reader.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <system_error>

#include "checksum.h"

#ifdef __linux__
#include <linux/aio_abi.h>
#include <pthread.h>
#include <sys/syscall.h>
#endif

namespace coldrow {
namespace {

constexpr unsigned kPreadThreads = 16;
[[maybe_unused]] constexpr long kReapedAtOnce = 32;

uint32_t block_bytes_for(uint32_t row_bytes) {
  return (row_bytes + kChecksumBytes + kPageBytes - 1) / kPageBytes * kPageBytes;
}

uint64_t offset_of(const ReadJob::Read& read) { return kPageBytes + read.block * read.file->block_bytes; }

std::string fault_of(const ReadJob::Read& read, const uint8_t* block, int64_t result) {
  const TableFile& file = *read.file;
  if (result < 0) return "cannot be read (" + std::generic_category().message(-result) + ")";
  if (result != file.block_bytes) return "is cut short";
  if (!block_is_sound(block, file.block_bytes, file.salt + read.block)) return "fails its checksum";
  return {};
}

}  // namespace

TableFile::TableFile(int borrowed_fd, std::string name, uint32_t salt, uint32_t row_bytes)
    : fd(fcntl(borrowed_fd, F_DUPFD_CLOEXEC, 0)),
      name(std::move(name)),
      salt(salt),
      row_bytes(row_bytes),
      block_bytes(block_bytes_for(row_bytes)),
      rows_per_block((block_bytes - kChecksumBytes) / row_bytes) {
  if (fd < 0) throw ReadError(this->name + ": " + std::generic_category().message(errno));
}

TableFile::~TableFile() { close(fd); }

void ReadJob::complete(const Read& read, const uint8_t* block, int64_t result) {
  const std::string fault = fault_of(read, block, result);
  if (fault.empty()) {
    for (size_t index = read.first_copy; index < read.first_copy + read.copies; ++index)
      std::memcpy(rows.get() + copies[index].to, block + copies[index].from, read.file->row_bytes);
    if (completed_.fetch_add(1, std::memory_order_acq_rel) + 1 < reads.size()) return;
  }
  {
    std::lock_guard<std::mutex> lock(mutex_);
    if (done_) return;
    if (!fault.empty()) {
      error_ = read.file->name + ": the page at byte " + std::to_string(offset_of(read)) + " " + fault;
      abandon();
    }
    ended = std::chrono::steady_clock::now();
    done_ = true;
  }
  changed_.notify_all();
}

void ReadJob::wait(std::chrono::milliseconds patience) {
  std::unique_lock<std::mutex> lock(mutex_);
  for (size_t seen = 0; !changed_.wait_for(lock, patience, [&] { return done_; });) {
    const size_t now = completed_.load(std::memory_order_relaxed);
    if (now == seen) {
      abandon();
      throw StallError(files.front()->name + (files.size() > 1 ? " or a file read with it" : "") +
                       ": the disk has not answered for " + std::to_string(patience.count()) + " ms");
    }
    seen = now;
  }
  if (!error_.empty()) throw ReadError(error_);
}

// One read in progress, with a buffer that is aligned for direct I/O and reused.
struct Reader::Task {
  std::shared_ptr<ReadJob> job;
  const ReadJob::Read* read = nullptr;
  std::unique_ptr<uint8_t, decltype(&std::free)> buffer{nullptr, std::free};
  size_t buffer_bytes = 0;

  // A failed allocation leaves a null buffer, which fails the read with EFAULT.
  uint8_t* reserve() {
    if (!buffer || buffer_bytes < read->file->block_bytes) {
      buffer_bytes = read->file->block_bytes;
      buffer.reset(static_cast<uint8_t*>(std::aligned_alloc(kPageBytes, buffer_bytes)));
    }
    return buffer.get();
  }

  void read_now() {
    ssize_t result;
    do {
      result = pread(read->file->fd, reserve(), read->file->block_bytes, offset_of(*read));
    } while (result < 0 && errno == EINTR);
    complete(result < 0 ? -errno : result);
  }

  void complete(int64_t result) {
    job->complete(*read, buffer.get(), result);
    job.reset();
  }
};

Reader::Reader([[maybe_unused]] bool want_aio, unsigned depth) : depth_(depth), owner_(getpid()) {
#ifdef __linux__
  if (want_aio && syscall(SYS_io_setup, depth_, &context_) == 0) {
    threads_.emplace_back(&Reader::run_aio, this);
    pthread_setname_np(threads_.back().native_handle(), "coldrow-aio");
    return;
  }
#endif
  for (unsigned count = 0; count < kPreadThreads; ++count) threads_.emplace_back(&Reader::run_pread, this);
}

Reader::~Reader() {
  if (getpid() != owner_) {  // A forked child has none of the threads, and must not wait for them.
    new std::vector<std::thread>(std::move(threads_));
    new (&work_) std::condition_variable;
    return;
  }
  {
    std::lock_guard<std::mutex> lock(mutex_);
    stopping_ = true;
  }
  work_.notify_all();
  for (std::thread& thread : threads_) thread.join();
#ifdef __linux__
  if (context_) syscall(SYS_io_destroy, context_);
#endif
}

void Reader::submit(std::shared_ptr<ReadJob> job, size_t first_read, size_t end_read) {
  if (getpid() != owner_)
    throw std::runtime_error("a loaded model cannot cross a fork: load it in the child process");
  {
    std::lock_guard<std::mutex> lock(mutex_);
    queue_.push_back({std::move(job), first_read, end_read});
  }
  for (size_t woken = 0; woken < std::min(end_read - first_read, threads_.size()); ++woken)
    work_.notify_one();
}

// Called with the mutex held.
bool Reader::take(Task& task) {
  while (!queue_.empty() && queue_.front().job->abandoned()) queue_.pop_front();
  if (queue_.empty()) return false;
  Span& span = queue_.front();
  task.job = span.job;
  task.read = &span.job->reads[span.next];
  if (++span.next == span.end) queue_.pop_front();
  return true;
}

void Reader::run_pread() {
  for (Task task;; task.read_now()) {
    std::unique_lock<std::mutex> lock(mutex_);
    work_.wait(lock, [&] { return stopping_ || take(task); });
    if (!task.job) return;
  }
}

#ifdef __linux__
void Reader::run_aio() {
  std::vector<Task> tasks(depth_);
  std::vector<iocb> controls(depth_);
  std::vector<iocb*> fresh;
  std::vector<io_event> events(depth_);
  std::vector<size_t> idle(depth_);
  for (size_t index = 0; index < depth_; ++index) idle[index] = index;

  while (true) {
    fresh.clear();
    {
      std::unique_lock<std::mutex> lock(mutex_);
      if (idle.size() == depth_) {
        work_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
        if (stopping_) return;
      }
      for (; !idle.empty() && take(tasks[idle.back()]); idle.pop_back())
        fresh.push_back(&controls[idle.back()]);
    }

    for (iocb* control : fresh) {
      const size_t index = control - controls.data();
      Task& task = tasks[index];
      *control = {};
      control->aio_data = index;
      control->aio_lio_opcode = IOCB_CMD_PREAD;
      control->aio_fildes = task.read->file->fd;
      control->aio_buf = reinterpret_cast<uintptr_t>(task.reserve());
      control->aio_nbytes = task.read->file->block_bytes;
      control->aio_offset = offset_of(*task.read);
    }
    for (size_t sent = 0; sent < fresh.size();) {
      const long accepted = syscall(SYS_io_submit, context_, fresh.size() - sent, &fresh[sent]);
      if (accepted > 0) {
        sent += accepted;
      } else {  // The kernel refused this one. A plain read either works or tells why not.
        const size_t index = fresh[sent++]->aio_data;
        tasks[index].read_now();
        idle.push_back(index);
      }
    }

    const long in_flight = depth_ - idle.size();
    if (in_flight == 0) continue;
    // Reaping several at a time saves wake-ups. The timeout lets new work past a stalled read.
    timespec timeout{0, 5'000'000};
    const long reaped = syscall(SYS_io_getevents, context_, std::min(in_flight, kReapedAtOnce), in_flight,
                                events.data(), &timeout);
    for (long index = 0; index < reaped; ++index) {
      tasks[events[index].data].complete(events[index].res);
      idle.push_back(events[index].data);
    }
  }
}
#endif

}  // namespace coldrow
