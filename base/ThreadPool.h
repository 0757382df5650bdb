#ifndef MEMOPT_BASE_THREADPOOL_H
#define MEMOPT_BASE_THREADPOOL_H

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace memopt::cpu {

/// One thread per core that this process may use. Kernels cut their work by its
/// shape alone, so results do not depend on the number of threads.
class ThreadPool {
public:
  ThreadPool();
  ThreadPool(const ThreadPool &) = delete;
  ThreadPool &operator=(const ThreadPool &) = delete;
  ~ThreadPool();

  size_t size() const { return workers.size() + 1; }

  /// Calls `task` for each index below `count`, and waits for all.
  void forEach(int64_t count, const std::function<void(int64_t)> &task);

private:
  void serve();
  void drain();

  std::mutex mutex;
  std::condition_variable started;
  std::condition_variable finished;
  const std::function<void(int64_t)> *current = nullptr;
  int64_t total = 0;
  std::atomic<int64_t> next = 0;
  uint64_t round = 0;
  size_t busy = 0;
  bool stopping = false;
  std::exception_ptr failure;
  std::vector<std::thread> workers;
};

} // namespace memopt::cpu

#endif
