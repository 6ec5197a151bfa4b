// Runs a CUDA kernel on the CPU: one block at a time, with a fibre for each thread.
//
// A thread runs until it has to wait for others, and a warp until it reaches a barrier. So warps
// are as far apart as CUDA allows, and a missing barrier gives a wrong result. Every other block
// takes its threads in reverse, so that neither order can be relied on.
#include <setjmp.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

#include "cuda.h"

constexpr unsigned WARP_SIZE = 32, MOST_THREADS = 1024, MOST_REGIONS = 16;

struct Region {
  const char* start;
  unsigned long bytes;
  bool holds(const char* address, unsigned long size) const {
    return address >= start && address + size <= start + bytes;
  }
};

enum class State { READY, AT_SHUFFLE, AT_BARRIER, DONE };

struct Fibre {
  jmp_buf resume;  // swapcontext would make a system call at every switch.
  bool has_started;
  State state;
  double offered, received;  // In a shuffle.
  int lane_mask;
  alignas(64) char stack[1 << 15];
};

static Fibre fibres[MOST_THREADS];
static jmp_buf scheduler;
static Place place;
static void (*kernel)(void**);
static void** arguments;
static Region regions[MOST_REGIONS];  // The launch's arrays, and then the block's shared ones.
static unsigned region_count;
static char fault[200];

static Fibre& this_fibre() { return fibres[place.thread.x]; }

static void report(const char* what) {
  snprintf(fault, sizeof fault, "%s, in thread %u of block %u", what, place.thread.x, place.block.x);
}

// What a thread calls.

Place current_place() { return place; }

static void wait_in(State state) {
  this_fibre().state = state;
  if (!_setjmp(this_fibre().resume)) _longjmp(scheduler, 1);
}

[[noreturn]] static void abandon_launch(const char* what) {
  report(what);
  _longjmp(scheduler, 1);
}

void __syncthreads() { wait_in(State::AT_BARRIER); }

double exchange_in_warp(unsigned mask, double value, int lane_mask) {
  if (mask != ~0u) abandon_launch("a shuffle within part of a warp, which is not emulated");
  this_fibre().offered = value;
  this_fibre().lane_mask = lane_mask;
  wait_in(State::AT_SHUFFLE);
  return this_fibre().received;
}

void declare_shared(void* array, unsigned long bytes) {
  for (unsigned i = 0; i < region_count; i++)
    if (regions[i].start == array) return;  // Another thread of this block came first.
  if (region_count == MOST_REGIONS) abandon_launch("more arrays than are emulated");
  regions[region_count++] = {static_cast<char*>(array), bytes};
  memset(array, 0xff, bytes);  // NaN, so that a value that was never written shows.
}

static void check_access(const char* address, unsigned long size, const char* if_outside) {
  if (Region{this_fibre().stack, sizeof(Fibre::stack)}.holds(address, size)) return;
  const unsigned long alignment = size & -size;  // The largest power of two that divides it.
  for (unsigned i = 0; i < region_count; i++) {
    if (!regions[i].holds(address, size)) continue;
    if (reinterpret_cast<unsigned long>(address) % alignment) abandon_launch("a misaligned address");
    return;
  }
  abandon_launch(if_outside);
}

// With -fsanitize=kernel-address, g++ calls these before each load and store of a kernel.
#define CHECK(kind, size, what) \
  void __asan_##kind##size##_noabort(char* address) { check_access(address, size, what); }
#define CHECK_EVERY_SIZE(kind, what)                                                             \
  CHECK(kind, 1, what) CHECK(kind, 2, what) CHECK(kind, 4, what) CHECK(kind, 8, what)            \
  CHECK(kind, 16, what)                                                                          \
  void __asan_##kind##N_noabort(char* address, unsigned long size) { check_access(address, size, what); }
extern "C" {
CHECK_EVERY_SIZE(load, "a read outside the kernel's arrays")
CHECK_EVERY_SIZE(store, "a write outside the kernel's arrays")
}

// The scheduler.

static void life_of_a_fibre() {
  for (;;) {
    kernel(arguments);
    wait_in(State::DONE);
  }
}

static void run_thread(unsigned thread) {
  place.thread.x = thread;
  if (_setjmp(scheduler)) return;
  Fibre& fibre = this_fibre();
  if (fibre.has_started) _longjmp(fibre.resume, 1);
  fibre.has_started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fibre.stack;
  context.uc_stack.ss_size = sizeof fibre.stack;
  makecontext(&context, life_of_a_fibre, 0);
  setcontext(&context);
}

static unsigned in_turn(unsigned turn, unsigned count) {
  return place.block.x % 2 ? count - 1 - turn : turn;
}

// Until each of its threads is done or at a barrier.
static void run_warp(unsigned warp) {
  const unsigned first = warp * WARP_SIZE, size = min(WARP_SIZE, place.threads.x - first);
  Fibre* lanes = fibres + first;
  for (;;) {
    unsigned shuffling = 0;
    for (unsigned turn = 0; turn < size; turn++) {
      const unsigned lane = in_turn(turn, size);
      if (lanes[lane].state == State::READY) run_thread(first + lane);
      if (*fault) return;
      if (lanes[lane].state == State::AT_SHUFFLE) shuffling++;
    }
    if (shuffling == 0) return;
    if (shuffling < WARP_SIZE) return report("a shuffle that not all of the warp reaches");
    for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
      lanes[lane].received = lanes[(lane ^ lanes[lane].lane_mask) % WARP_SIZE].offered;
      lanes[lane].state = State::READY;
    }
  }
}

// Whether any thread was waiting. As on a GPU, those that are done do not hold the others up.
static bool open_barrier() {
  bool any_waited = false;
  for (Fibre* fibre = fibres; fibre < fibres + place.threads.x; fibre++) {
    if (fibre->state != State::AT_BARRIER) continue;
    fibre->state = State::READY;
    any_waited = true;
  }
  return any_waited;
}

static void run_block() {
  const unsigned warps = (place.threads.x + WARP_SIZE - 1) / WARP_SIZE;
  for (unsigned thread = 0; thread < place.threads.x; thread++) fibres[thread].state = State::READY;
  do {
    for (unsigned turn = 0; turn < warps && !*fault; turn++) run_warp(in_turn(turn, warps));
  } while (!*fault && open_barrier());
}

// Gives the first fault, or an empty text.
extern "C" const char* launch(void (*entry)(void**), unsigned blocks, unsigned threads,
                              void** given, const Region* arrays, unsigned array_count) {
  if (blocks == 0 || threads == 0 || threads > MOST_THREADS) return "an invalid grid";
  kernel = entry;
  arguments = given;
  memcpy(regions, arrays, array_count * sizeof(Region));
  place.threads.x = threads;
  *fault = 0;
  for (place.block.x = 0; place.block.x < blocks && !*fault; place.block.x++) {
    region_count = array_count;
    run_block();
  }
  if (*fault)  // Some were left in the middle of the kernel.
    for (Fibre& fibre : fibres) fibre.has_started = false;
  return fault;
}
