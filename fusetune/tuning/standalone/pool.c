// The threads that run a kernel's parallel loops, beside the caller's own.
//
// A worker is always offered the same part of a loop, which keeps that part's data in its core's
// cache. If it hasn't begun when the caller's own part is done, the caller runs that part too.
// One call has the pool at a time. Any other runs its loops alone, and so never waits.
#include <signal.h>

// A waiting thread spins for some hundreds of microseconds first, since on a busy machine a yield
// loses it a whole time slice.
enum { SPINS = 20000, YIELDS = 500, STACK_BYTES = 8 << 20 };

typedef struct { struct Pool* pool; int32_t task_count; } Group;  // TVMParallelGroupEnv
typedef int Task(int task, Group* group, void* closure);

typedef struct {
  _Alignas(LINE_BYTES) struct Pool* pool;
  pthread_t thread;
  atomic_uint claimed;  // the last round whose part has been begun, by any thread
  Scratch scratch;
  prefix_status status;
  prefix_error error;
} Worker;

typedef struct Pool {
  atomic_int is_borrowed;
  int worker_count;
  pid_t process;  // a forked child has none of the workers
  pthread_mutex_t lock;
  pthread_cond_t woken;
  // The loop to run, which is set before `round` goes up.
  _Alignas(LINE_BYTES) atomic_uint round;
  atomic_int sleepers, callers_cpu, is_stopping;
  Task* task;
  void* closure;
  Group group;
  _Alignas(LINE_BYTES) atomic_int unfinished;
  atomic_int has_failed, at_barrier, barriers_passed;
  Worker workers[];
} Pool;

static void wait_briefly(uint64_t attempt) { attempt < SPINS ? relax() : (void)sched_yield(); }

static void await_round_after(Pool* pool, unsigned round) {
  for (int attempt = 0; attempt < SPINS + YIELDS; wait_briefly(attempt++))
    if (pool->round != round) return;
  pthread_mutex_lock(&pool->lock);
  ++pool->sleepers;
  while (pool->round == round) pthread_cond_wait(&pool->woken, &pool->lock);
  --pool->sleepers;
  pthread_mutex_unlock(&pool->lock);
}

static void start_round(Pool* pool) {
  ++pool->round;
  if (!pool->sleepers) return;
  pthread_mutex_lock(&pool->lock);
  pthread_cond_broadcast(&pool->woken);
  pthread_mutex_unlock(&pool->lock);
}

// The system may wake a worker on the caller's processor, and leave it there for long. Pinning
// would prevent that, but would set contexts against each other. So the worker only steps aside.
static void leave_cpu(int cpu) {
  cpu_set_t allowed, others;
  if (cpu < 0 || sched_getcpu() != cpu || sched_getaffinity(0, sizeof allowed, &allowed)) return;
  others = allowed;
  CPU_CLR(cpu, &others);
  if (!sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
}

// A part has its worker's memory, whichever thread runs it, so a warm call never needs more.
static void run_if_unclaimed(Worker* worker, unsigned round) {
  unsigned last = round - 1;
  if (worker->claimed != last || !atomic_compare_exchange_strong(&worker->claimed, &last, round)) return;
  Pool* pool = worker->pool;
  Job job = {.error = &worker->error, .scratch = &worker->scratch}, *outer = current;
  current = &job;
  if (pool->task(worker - pool->workers + 1, &pool->group, pool->closure)) {
    fail(PREFIX_ERROR_KERNEL, "A kernel has failed.");
    release_blocks(&worker->scratch);
    worker->status = job.status, pool->has_failed = 1;
  }
  current = outer;
  --pool->unfinished;
}

static void* work(void* argument) {
  Worker* worker = argument;
  Pool* pool = worker->pool;
  for (unsigned round = 0;;) {
    await_round_after(pool, round);
    round = pool->round;
    if (pool->is_stopping) return NULL;
    leave_cpu(pool->callers_cpu);
    run_if_unclaimed(worker, round);
  }
}

// TVM's code divides a loop among however many tasks there are, so `wanted` is only a hint.
static int launch_in_parallel(Task* task, void* closure, int wanted) {
  Pool* pool = current->pool;
  if (!pool) return task(0, &(Group){NULL, 1}, closure);
  current->pool = NULL;  // for a loop within this one
  pool->task = task, pool->closure = closure;
  atomic_store_explicit(&pool->callers_cpu, sched_getcpu(), memory_order_relaxed);
  atomic_store_explicit(&pool->unfinished, pool->worker_count, memory_order_relaxed);
  start_round(pool);
  if (task(0, &pool->group, closure)) pool->has_failed = 1;
  for (int i = 0; i < pool->worker_count && pool->unfinished; ++i) run_if_unclaimed(pool->workers + i, pool->round);
  for (uint64_t attempt = 0; pool->unfinished; ++attempt) wait_briefly(attempt);
  current->pool = pool;
  if (!pool->has_failed) return 0;
  for (Worker* each = pool->workers; each < pool->workers + pool->worker_count; (each++)->status = PREFIX_OK)
    if (each->status) fail(each->status, "%s", each->error.message);
  pool->has_failed = pool->at_barrier = 0;
  return -1;
}

static int wait_at_barrier(int task, Group* group) {
  Pool* pool = group->pool;
  if (!pool) return 0;
  const int passed = pool->barriers_passed;
  if (++pool->at_barrier == group->task_count) {
    pool->at_barrier = 0;
    ++pool->barriers_passed;
  }
  for (uint64_t attempt = 0; pool->barriers_passed == passed && !pool->has_failed; ++attempt) wait_briefly(attempt);
  return 0;
}

void* const __TVMBackendParallelLaunch = launch_in_parallel;
void* const __TVMBackendParallelBarrier = wait_at_barrier;

// The caller stops the pool, even if this fails.
static int start_pool(Pool** made, int threads) {
  Pool* pool = *made = new_zeroed(sizeof(Pool) + (threads - 1) * sizeof(Worker));
  TRY(!pool);
  pool->process = getpid(), pool->group = (Group){pool, threads};
  pthread_mutex_init(&pool->lock, NULL);
  pthread_cond_init(&pool->woken, NULL);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  sigset_t all, callers;  // the program's signals go to its own threads
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &callers);
  int cause = 0;
  while (!cause && pool->worker_count < threads - 1) {
    Worker* worker = pool->workers + pool->worker_count;
    worker->pool = pool;
    cause = pthread_create(&worker->thread, &attributes, work, worker);
    pool->worker_count += !cause;
  }
  pthread_sigmask(SIG_SETMASK, &callers, NULL);
  pthread_attr_destroy(&attributes);
  errno = cause;
  return cause ? fail(PREFIX_ERROR_MEMORY, "Can't start %d threads: %m.", threads) : 0;
}

static Pool* borrow_pool(Pool* pool) {
  return pool && pool->process == getpid() && !atomic_exchange(&pool->is_borrowed, 1) ? pool : NULL;
}

static void free_on_host(prefix_context* context, void* data) { free(data); }

static void stop_pool(Pool* pool) {
  if (pool->process == getpid()) {
    pool->is_stopping = 1;
    start_round(pool);
    for (int i = 0; i < pool->worker_count; ++i) pthread_join(pool->workers[i].thread, NULL);
    pthread_cond_destroy(&pool->woken);
    pthread_mutex_destroy(&pool->lock);
  } else if (pool->is_borrowed) {
    return;  // the fork came within a call, which may have been changing the blocks
  }
  for (int i = 0; i < pool->worker_count; ++i) free_blocks(&pool->workers[i].scratch, free_on_host, NULL);
  free(pool);
}
