#include "base/ThreadPool.h"

#include <sched.h>
#include <utility>

namespace memopt::cpu {

ThreadPool::ThreadPool() {
  cpu_set_t allowed;
  const int cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                        ? CPU_COUNT(&allowed)
                        : 1;
  for (int core = 1; core < cores; ++core)
    workers.emplace_back([this] { serve(); });
}

ThreadPool::~ThreadPool() {
  {
    const std::scoped_lock lock(mutex);
    stopping = true;
  }
  started.notify_all();
  for (std::thread &worker : workers)
    worker.join();
}

void ThreadPool::forEach(int64_t count,
                         const std::function<void(int64_t)> &task) {
  if (count == 1) {
    task(0);
    return;
  }
  std::unique_lock lock(mutex);
  current = &task;
  total = count;
  next = 0;
  busy = workers.size();
  ++round;
  lock.unlock();
  started.notify_all();
  drain();
  lock.lock();
  finished.wait(lock, [&] { return busy == 0; });
  if (failure)
    std::rethrow_exception(std::exchange(failure, nullptr));
}

void ThreadPool::serve() {
  std::unique_lock lock(mutex);
  for (uint64_t served = 0;; ++served) {
    started.wait(lock, [&] { return stopping || round != served; });
    if (stopping)
      return;
    lock.unlock();
    drain();
    lock.lock();
    if (--busy == 0)
      finished.notify_one();
  }
}

void ThreadPool::drain() {
  try {
    for (int64_t index = next++; index < total; index = next++)
      (*current)(index);
  } catch (...) {
    const std::scoped_lock lock(mutex);
    failure = std::current_exception();
  }
}

} // namespace memopt::cpu
