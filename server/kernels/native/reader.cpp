#include "reader.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>

namespace coldrow {
namespace {

constexpr unsigned kPreadThreads = 16;
// Reaping several at a time saves wake-ups.
constexpr size_t kReapedAtOnce = 32;
// Each queue has buffers of its own, and counts against the system's fs.aio-max-nr.
constexpr unsigned kMostLentQueues = 16;

}  // namespace

Reader::Reader(bool want_aio, unsigned depth) : depth_(depth), owner_(getpid()) {
  if (auto queue = want_aio ? AioQueue::open(depth_, true) : nullptr) {
    uses_aio_ = true;
    threads_.emplace_back(&Reader::run_aio, this, std::move(queue));
#ifdef __linux__
    pthread_setname_np(threads_.back().native_handle(), "coldrow-aio");
#endif
    return;
  }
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
  spare_queues_.clear();  // The kernel takes milliseconds over each, so this overlaps with the I/O thread's.
  for (std::thread& thread : threads_) thread.join();
}

void Reader::refuse_fork() const {
  if (getpid() != owner_) throw std::runtime_error("a loaded model cannot cross a fork: load it in the child process");
}

void Reader::submit(std::shared_ptr<ReadJob> job, size_t first_read, size_t end_read) {
  refuse_fork();
  handed_over_.fetch_add(end_read - first_read, std::memory_order_relaxed);
  {
    std::lock_guard<std::mutex> lock(mutex_);
    spans_.push_back({std::move(job), first_read, end_read});
  }
  for (size_t woken = 0; woken < std::min(end_read - first_read, threads_.size()); ++woken)
    work_.notify_one();
}

// Returns an empty queue, or null.
std::unique_ptr<AioQueue> Reader::lend_queue() {
  refuse_fork();
  std::unique_ptr<AioQueue> queue;
  {
    std::lock_guard<std::mutex> lock(mutex_);
    if (!uses_aio_ || lent_queues_ == kMostLentQueues) return nullptr;
    lent_queues_ += 1;
    if (!spare_queues_.empty()) {
      queue = std::move(spare_queues_.back());
      spare_queues_.pop_back();
    }
  }
  if (!queue) queue = AioQueue::open(depth_, false);
  if (queue && queue->in_flight()) queue->reap(0, {});  // These are of a job that was given up.
  if (queue && !queue->in_flight()) {
    queue->refused.clear();
    return queue;
  }
  take_back(std::move(queue));
  return nullptr;
}

void Reader::take_back(std::unique_ptr<AioQueue> queue) {
  std::lock_guard<std::mutex> lock(mutex_);
  lent_queues_ -= 1;
  if (queue) spare_queues_.push_back(std::move(queue));
}

// Called with the mutex held. Returns null if no read is waiting.
Reader::Span* Reader::next_span() {
  while (!spans_.empty() && (spans_.front().next == spans_.front().end || spans_.front().job->abandoned()))
    spans_.pop_front();
  return spans_.empty() ? nullptr : &spans_.front();
}

void Reader::run_pread() {
  for (ReadTask task;; task.read_now()) {
    std::unique_lock<std::mutex> lock(mutex_);
    work_.wait(lock, [&] { return stopping_ || next_span(); });
    if (stopping_) return;
    Span& span = spans_.front();
    task.job = span.job;
    task.read = &span.job->reads[span.next++];
    next_span();  // A span that is done lets go of its files.
  }
}

void Reader::run_aio(std::unique_ptr<AioQueue> queue) {
  while (true) {
    {
      std::unique_lock<std::mutex> lock(mutex_);
      if (!queue->in_flight()) {
        work_.wait(lock, [&] { return stopping_ || next_span(); });
        if (stopping_) return;
      }
      for (Span* span; (span = next_span()) && queue->in_flight() < depth_;) queue->add(span->job, span->next++);
    }
    queue->submit();
    // The timeout lets new work past a stalled read.
    if (queue->in_flight()) queue->reap(std::min(queue->in_flight(), kReapedAtOnce), std::chrono::milliseconds(5));
  }
}

OwnReads::OwnReads(std::shared_ptr<Reader> reader, std::shared_ptr<ReadJob> job)
    : reader_(std::move(reader)), job_(std::move(job)) {
  const auto may_block = [](const auto& file) { return file->may_block.load(std::memory_order_relaxed); };
  if (std::none_of(job_->files.begin(), job_->files.end(), may_block)) queue_ = reader_->lend_queue();
  queue_ ? refill() : hand_over();
}

OwnReads::~OwnReads() {
  if (queue_) reader_->take_back(std::move(queue_));
}

void OwnReads::hand_over() {
  if (next_ < job_->reads.size()) reader_->submit(job_, next_, job_->reads.size());
  next_ = job_->reads.size();
}

void OwnReads::refill() {
  const size_t share = std::max(1u, reader_->depth_ / reader_->lent_queues_.load(std::memory_order_relaxed));
  while (next_ < job_->reads.size() && queue_->in_flight() < share && !job_->abandoned()) queue_->add(job_, next_++);
  queue_->submit();
  if (queue_->refused.empty()) return;
  for (const ReadJob::Read* read : queue_->refused) {
    const size_t number = read - job_->reads.data();
    reader_->submit(job_, number, number + 1);
  }
  queue_->refused.clear();
  hand_over();
}

bool OwnReads::advance(std::chrono::milliseconds patience) {
  if (!queue_) return false;
  if (const size_t in_flight = queue_->in_flight()) {
    // With nothing more to start, one wake-up does for all. A long job's last rows are worth pooling as they come.
    const bool is_last = next_ == job_->reads.size() && next_ <= 4 * reader_->depth_;
    if (!queue_->reap(is_last ? in_flight : std::min(in_flight, kReapedAtOnce), patience)) job_->give_up_after(patience);
    refill();
  }
  if (!queue_->in_flight()) reader_->take_back(std::move(queue_));
  return queue_ != nullptr;
}

}  // namespace coldrow
