// Runs a launch on one CPU thread, a cluster at a time, with a fiber for each CUDA thread.
//
// Each warp runs as far ahead as it can, in a seeded order. That is the schedule under which a
// missing barrier does the most harm; taking turns would hide it.
#include <sys/mman.h>

#include <algorithm>
#include <random>
#include <vector>

#include "cuda.h"

Dim threadIdx, blockIdx, blockDim, gridDim;

// Saves the callee-saved registers and the stack pointer, and resumes another stack. ucontext
// does the same with a system call, 10 to 30 times slower.
extern "C" void switch_stack(void** save, void* resume);
asm(R"(
.text
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace {
constexpr size_t STACK_BYTES = 64 << 10, SHARED_BYTES = 48 << 10;
constexpr size_t MOST_BLOCKS = 8, MOST_THREADS = 1024;

enum State { READY, AT_WARP, AT_BLOCK, AT_CLUSTER, AT_COUNTER, EXITED };

struct Fiber {
  void* stack;
  State state;
  unsigned long long value;
  unsigned arrivals;
};

struct Block {
  Fiber fibers[MOST_THREADS];
  unsigned long long exchanged[MOST_THREADS];
  int votes;
  alignas(16) char shared[SHARED_BYTES];
};

struct Variable {
  const void* key;
  size_t offset;
};

Block blocks[MOST_BLOCKS], *block;
Fiber* fiber;
void* scheduler_stack;
void (*kernel)(const void*);
const void* arguments;
const char* failure;
std::vector<Variable> variables;
size_t shared_used, launch_bytes;
std::mt19937 order;

void yield(State state) {
  fiber->state = state;
  switch_stack(&fiber->stack, scheduler_stack);
}

void fail(const char* message) {
  failure = message;
  yield(EXITED);
}

void enter() {
  kernel(arguments);
  yield(EXITED);
}

void reset(unsigned rank) {
  static char* arena = (char*)mmap(nullptr, MOST_BLOCKS * MOST_THREADS * STACK_BYTES,
      PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  memset(blocks[rank].shared, order() % 2 ? 0xff : 0x7b, SHARED_BYTES);
  for (unsigned t = 0; t < blockDim.x; ++t) {
    // The stacks' tops are staggered, since they would otherwise all share one cache set.
    void** top = (void**)(arena + (rank * MOST_THREADS + t + 1) * STACK_BYTES - t % 64 * 64);
    top[-2] = (void*)enter;
    blocks[rank].fibers[t] = {top - 8, READY, 0, 0};
  }
}

// Runs a warp until it exits or must wait for another warp. Returns whether it made progress.
bool run_warp(unsigned first) {
  Fiber* lanes = block->fibers + first;
  for (bool moved = false;;) {
    const unsigned flip = order() % 32;
    for (unsigned i = 0; i < 32 && !failure; ++i) {
      fiber = lanes + (i ^ flip);
      if (fiber->state != READY) continue;
      threadIdx.x = first + (i ^ flip);
      switch_stack(&scheduler_stack, fiber->stack);
      moved = true;
    }
    if (!std::all_of(lanes, lanes + 32, [](Fiber& f) { return f.state == AT_WARP; })) return moved;
    for (unsigned i = 0; i < 32; ++i) {
      block->exchanged[first + i] = lanes[i].value;
      lanes[i].state = READY;
    }
  }
}

void release_block_barrier(Block& b) {
  Fiber *begin = b.fibers, *end = begin + blockDim.x;
  if (!std::all_of(begin, end, [](Fiber& f) { return f.state == AT_BLOCK; })) return;
  b.votes = 0;
  for (Fiber* f = begin; f != end; ++f) b.votes += f->value, f->state = READY;
}

// Wakes the threads that may now pass the cluster's barrier or an mbarrier. Returns whether any
// thread has not yet exited.
bool release_cluster_barrier(unsigned cluster) {
  unsigned least = ~0u;
  bool alive = false;
  for (unsigned r = 0; r < cluster; ++r)
    for (unsigned t = 0; t < blockDim.x; ++t) {
      least = min(least, blocks[r].fibers[t].arrivals);
      alive |= blocks[r].fibers[t].state != EXITED;
    }
  for (unsigned r = 0; r < cluster; ++r)
    for (Fiber* f = blocks[r].fibers; f != blocks[r].fibers + blockDim.x; ++f)
      if ((f->state == AT_CLUSTER && f->arrivals <= least) ||
          (f->state == AT_COUNTER && *(const unsigned long long*)f->value == 0))
        f->state = READY;
  return alive;
}

void run_cluster(unsigned first_block, unsigned cluster) {
  std::vector<unsigned> warps;
  for (unsigned r = 0; r < cluster; ++r) {
    reset(r);
    for (unsigned t = 0; t < blockDim.x; t += 32) warps.push_back(r * MOST_THREADS + t);
  }
  do {
    std::shuffle(warps.begin(), warps.end(), order);
    bool moved = false;
    for (unsigned warp : warps) {
      block = blocks + warp / MOST_THREADS;
      blockIdx.x = first_block + warp / MOST_THREADS;
      moved |= run_warp(warp % MOST_THREADS);
    }
    if (!moved) failure = "deadlock: not every thread reached the same barrier or warp operation";
    for (unsigned r = 0; r < cluster; ++r) release_block_barrier(blocks[r]);
  } while (!failure && release_cluster_barrier(cluster));
}
}  // namespace

namespace emulator {
const unsigned long long* exchange(unsigned mask, unsigned long long value) {
  if (mask != ~0u) fail("a warp operation must name all 32 lanes");
  fiber->value = value;
  yield(AT_WARP);
  return block->exchanged + threadIdx.x / 32 * 32;
}

int barrier(bool vote) {
  fiber->value = vote;
  yield(AT_BLOCK);
  return block->votes;
}

void cluster_arrive() { ++fiber->arrivals; }
void cluster_wait() { yield(AT_CLUSTER); }

void wait_for_zero(const unsigned long long* counter) {
  fiber->value = (unsigned long long)counter;
  yield(AT_COUNTER);
}

char* dynamic_shared() { return block->shared + SHARED_BYTES - launch_bytes; }

void* shared(const void* key, size_t bytes) {
  for (const Variable& variable : variables)
    if (variable.key == key) return block->shared + variable.offset;
  variables.push_back({key, shared_used});
  shared_used += (bytes + 15) / 16 * 16;
  if (shared_used + launch_bytes > SHARED_BYTES) fail("more than 48 KiB of shared memory");
  return block->shared + variables.back().offset;
}

void* in_block(unsigned rank, void* local) {
  return blocks[rank].shared + ((char*)local - block->shared);
}
}  // namespace emulator

// Runs a kernel over a grid. Returns null, or a message that says what went wrong.
extern "C" const char* launch(void (*entry)(const void*), const void* args, unsigned grid,
                              unsigned threads, unsigned cluster, unsigned shared_bytes,
                              unsigned seed) {
  if (threads % 32 || threads - 1 >= MOST_THREADS || cluster > MOST_BLOCKS || grid % cluster)
    return "invalid launch shape";
  kernel = entry, arguments = args, failure = nullptr;
  gridDim.x = grid, blockDim.x = threads;
  variables.clear(), shared_used = 0, launch_bytes = shared_bytes;
  order.seed(seed);
  const bool backwards = order() % 2;
  for (unsigned first = 0; first < grid && !failure; first += cluster)
    run_cluster(backwards ? grid - cluster - first : first, cluster);
  return failure;
}
