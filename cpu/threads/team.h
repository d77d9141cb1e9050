#pragma once

#include <memory>
#include <vector>

#include "cpu/threads/topology.h"

namespace moraine::cpu {

class Poller;

// The thread pool that runs CPU kernels, as a fork-join parallel for. Its *members* are the caller of run(), which is
// member 0, and workers that are long-lived oneTBB tasks. A *job* is one call of run(), and consists of numbered
// *items*. An item's body gets the number of the member that runs it, with which to find scratch memory.
//
// Waking a thread takes about as long as one small expert, so workers poll between jobs, and go back to oneTBB to sleep
// only after a quiet spell. A job is over when its items are, whoever did them: the caller can finish alone if oneTBB
// grants fewer workers than were asked for.
//
// One thread at a time calls run(): the step thread on a CPU-only machine, and the mailbox thread beside a GPU.
class Team {
 public:
  // See Topology for `cpus` and `nodes`. `threads` includes the caller.
  explicit Team(int threads, const Cpus& cpus = {}, const std::vector<Cpus>& nodes = {});
  ~Team();

  int size() const { return size_; }
  const Topology& topology() const;

  // Binds the calling thread, which is to call run() from now on, to member 0's processors.
  void lead() const;
  // The thread that leads the team beside a GPU. The first call starts it.
  Poller& poller();
  // While a step is paced by a disk, workers go to sleep soon after each job. Serving the reads takes processors too,
  // on a virtual machine above all.
  void expect_disk_waits(bool expected);

  // Calls body(item, member) once for each item in [0, items), handed out in order. `body` must not throw.
  template <class Body>
  void run(int items, const Body& body) {
    run({items, false, nullptr}, body);
  }

  // As run(), but each member is dealt consecutive items, so that it can prefetch across them. A member that has
  // finished its own steals from the others.
  template <class Body>
  void deal(int items, const Body& body) {
    run({items, true, nullptr}, body);
  }

  // Calls body(range, member) once for each range. Each member is dealt consecutive ranges of its NUMA node's rows. A
  // member that has finished its own steals from the others, on its own node first.
  template <class Body>
  void run(const RowRanges& ranges, const Body& body) {
    run({ranges.size(), true, &ranges}, [&](int item, int member) { body(ranges[item], member); });
  }

  // Calls body(row) for each of `rows` rows that take little time each.
  template <class Body>
  void for_rows(int rows, const Body& body) {
    constexpr int kRowsPerItem = 4;
    run((rows + kRowsPerItem - 1) / kRowsPerItem, [&](int item, int) {
      for (int row = item * kRowsPerItem; row < rows && row < (item + 1) * kRowsPerItem; ++row) body(row);
    });
  }

 private:
  struct State;
  struct Job {
    int items;
    bool dealt;
    const RowRanges* ranges;  // if given, each node's ranges are dealt to that node's members
  };

  template <class Body>
  void run(const Job& job, const Body& body) {
    if (job.items == 1 || size_ == 1) {
      for (int item = 0; item < job.items; ++item) body(item, 0);
    } else if (job.items > 1) {
      share(job, &body,
            [](const void* erased, int item, int member) { (*static_cast<const Body*>(erased))(item, member); });
    }
  }
  void share(const Job& job, const void* body, void (*call)(const void*, int, int));

  int size_;
  std::unique_ptr<State> state_;
  std::unique_ptr<Poller> poller_;
};

}  // namespace moraine::cpu
