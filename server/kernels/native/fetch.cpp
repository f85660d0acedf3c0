#include "fetch.h"

#include <algorithm>

namespace coldrow {

void Fetch::start() {
  if (wants.empty()) return;
  // Keys follow files and rows, so sorting brings duplicates and rows of one block together.
  std::sort(wants.begin(), wants.end(), [](const Want& a, const Want& b) { return a.key < b.key; });

  size_t buffer_bytes = 0;
  for (size_t index = 0; index < wants.size(); ++index) {
    if (index == 0 || wants[index].key != wants[index - 1].key)
      buffer_bytes += wants[index].shard->row_bytes;
  }
  job_ = std::make_shared<ReadJob>();
  ReadJob& job = *job_;
  job.rows.reset(new uint8_t[buffer_bytes]);

  struct Run {  // The reads and rows of one shard.
    Shard* shard;
    size_t first_read, reads, rows;
  };
  std::vector<Run> runs;
  size_t filled = 0;
  for (Want& want : wants) {
    if (!rows_.empty() && rows_.back().key == want.key) {
      rows_.back().uses += 1;
      want.row = rows_.back().data;
      continue;
    }
    const TableFile& file = *want.shard->file;
    if (runs.empty() || runs.back().shard != want.shard) {
      runs.push_back({want.shard, job.reads.size(), 0, 0});
      job.files.push_back(want.shard->file);
    }
    Run& run = runs.back();
    const uint64_t row = want.key - want.shard->first_key, block = row / file.rows_per_block;
    if (run.reads == 0 || job.reads.back().block != block) {
      job.reads.push_back({&file, block, job.copies.size(), 0});
      run.reads += 1;
    }
    job.reads.back().copies += 1;
    job.copies.push_back({static_cast<uint32_t>(row % file.rows_per_block) * file.row_bytes, filled});
    want.row = job.rows.get() + filled;
    rows_.push_back({want.key, want.row, file.row_bytes, want.uses});
    filled += file.row_bytes;
    run.rows += 1;
  }

  size_t first_unsent = 0;
  for (size_t index = 0; index < runs.size(); ++index) {
    const Run& run = runs[index];
    run.shard->reads.fetch_add(run.reads, std::memory_order_relaxed);
    run.shard->rows_read.fetch_add(run.rows, std::memory_order_relaxed);
    if (index + 1 < runs.size() && runs[index + 1].shard->reader == run.shard->reader) continue;
    run.shard->reader->submit(job_, first_unsent, run.first_read + run.reads);
    first_unsent = run.first_read + run.reads;
  }
}

void Fetch::finish(std::chrono::milliseconds patience, bool proven) {
  if (!job_) return;
  job_->wait(patience);
  wants.front().shard->cache->insert(rows_, proven);
}

}  // namespace coldrow
