// Runs a CUDA kernel on the CPU, a block at a time, with a fiber for each thread.
//
// The schedule is adversarial: blocks and warps go in shuffled order, and a warp runs all the way to the next
// block barrier before another one moves. A missing barrier therefore gives wrong results. Shared memory
// starts as random bytes, in an allocation of its exact size.

#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

#define SCHEDULER
#include "cuda.h"

Index threadIdx, blockIdx, blockDim, gridDim;
void* harness_shared;

namespace {

enum WaitState { AT_WARP, AT_BLOCK, FINISHED };
enum Fault { NONE, DIVERGENT_WARP, DIVERGENT_BLOCK, PARTIAL_MASK, BAD_LAUNCH };
constexpr int STACK_BYTES = 1 << 17;

struct Fiber {
  void* jump_buffer[5];
  char* stack;
  bool started;
  WaitState state;
  int line, buffer_index;
};

Fiber fibers[1024];
void* scheduler_jump_buffer[5];
unsigned long long lane_values[2][1024];  // double-buffered: a lane may write again before the last has read
int votes, block_vote;
Fault fault;
void (*kernel)(const void*);
const void* params;

// The builtin jumps save no signal mask, which makes them far faster than swapcontext.
__attribute__((noipa)) void jump_to_buffer(void** jump_buffer) { __builtin_longjmp(jump_buffer, 1); }

__attribute__((noipa)) void suspend_fiber(WaitState state, int line) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state, fiber.line = line;
  if (!__builtin_setjmp(fiber.jump_buffer)) jump_to_buffer(scheduler_jump_buffer);
}

void run_fiber() {
  while (true) {
    kernel(params);
    suspend_fiber(FINISHED, 0);
  }
}

__attribute__((noipa)) void resume_fiber(unsigned thread) {
  threadIdx.x = thread;
  if (__builtin_setjmp(scheduler_jump_buffer)) return;
  Fiber& fiber = fibers[thread];
  if (fiber.started) jump_to_buffer(fiber.jump_buffer);
  fiber.started = true;
  if (!fiber.stack) fiber.stack = (char*)malloc(STACK_BYTES);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack, context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, run_fiber, 0);
  setcontext(&context);
}

std::vector<unsigned> make_permutation(unsigned count, std::minstd_rand& random) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  return order;
}

bool is_converged(const Fiber* first, unsigned count) {
  return std::all_of(first, first + count,
                     [&](const Fiber& f) { return f.state == first->state && f.line == first->line; });
}

void run_block(std::minstd_rand& random) {
  for (unsigned thread = 0; thread < blockDim.x; thread++) fibers[thread].buffer_index = 0;
  do {
    votes = 0;
    for (unsigned warp : make_permutation(blockDim.x / 32, random)) {
      const auto lanes = make_permutation(32, random);
      do {
        for (unsigned lane : lanes) resume_fiber(32 * warp + lane);
        if (!is_converged(fibers + 32 * warp, 32)) fault = DIVERGENT_WARP;
        if (fault) return;
      } while (fibers[32 * warp].state == AT_WARP);
    }
    block_vote = votes;
    if (!is_converged(fibers, blockDim.x)) fault = DIVERGENT_BLOCK;
  } while (!fault && fibers[0].state != FINISHED);
}

}  // namespace

const unsigned long long* harness_sync_warp(unsigned mask, unsigned long long value, int line) {
  if (mask != ~0u) fault = PARTIAL_MASK;
  unsigned long long* values = lane_values[fibers[threadIdx.x].buffer_index ^= 1] + threadIdx.x / 32 * 32;
  values[threadIdx.x % 32] = value;
  suspend_fiber(AT_WARP, line);
  return values;
}

int harness_sync_block(int vote, int line) {
  votes |= vote != 0;
  suspend_fiber(AT_BLOCK, line);
  return block_vote;
}

extern "C" int harness_launch(void (*entry)(const void*), const void* arguments, long blocks, long threads,
                              long shared_bytes, long seed) {
  if (blocks < 1 || blocks >> 31 || threads < 32 || threads > 1024 || threads % 32) return BAD_LAUNCH;
  if (fault) {
    for (Fiber& fiber : fibers) fiber.started = false;
  }
  kernel = entry, params = arguments, gridDim.x = blocks, blockDim.x = threads, fault = NONE;
  std::minstd_rand random(seed + 1);
  std::vector<char> random_bytes(shared_bytes);
  for (char& byte : random_bytes) byte = random() >> 8;
  harness_shared = malloc(shared_bytes);
  for (unsigned block : make_permutation(blocks, random)) {
    std::copy(random_bytes.begin(), random_bytes.end(), (char*)harness_shared);
    blockIdx.x = block;
    run_block(random);
    if (fault) break;
  }
  free(harness_shared);
  return fault;
}
