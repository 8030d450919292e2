// The threads that run a kernel's parallel loops, beside the caller's own.
//
// A thread always gets the same part of a loop, which keeps that part's data in its core's cache.
// One call has the pool at a time. Any other runs its loops alone, and so never waits.
#include <signal.h>

// A waiting thread spins for some tens of microseconds, then yields for a millisecond or so.
enum { SPINS = 1000, YIELDS = 5000, STACK_BYTES = 8 << 20 };

typedef struct { struct Pool* pool; int32_t task_count; } Group;  // TVMParallelGroupEnv
typedef int Task(int task, Group* group, void* closure);

typedef struct {
  _Alignas(LINE_BYTES) struct Pool* pool;
  pthread_t thread;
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
  // The loop to run, which is set before `round` goes up. With no task, the workers end.
  _Alignas(LINE_BYTES) atomic_uint round;
  atomic_int sleepers;
  Task* task;
  void* closure;
  Group group;
  _Alignas(LINE_BYTES) atomic_int unfinished;
  atomic_int has_failed, at_barrier, barriers_passed;
  Worker workers[];
} Pool;

static void wait_briefly(uint64_t attempt) { attempt < SPINS ? relax() : (void)sched_yield(); }

static void await_round(Pool* pool, unsigned round) {
  for (int attempt = 0; attempt < SPINS + YIELDS; wait_briefly(attempt++))
    if (pool->round == round) return;
  pthread_mutex_lock(&pool->lock);
  ++pool->sleepers;
  while (pool->round != round) pthread_cond_wait(&pool->woken, &pool->lock);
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

static void* work(void* argument) {
  Worker* worker = argument;
  Pool* pool = worker->pool;
  for (unsigned round = 1; await_round(pool, round), pool->task; ++round) {
    Job job = {.error = &worker->error, .scratch = &worker->scratch};
    current = &job;
    if (pool->task(worker - pool->workers + 1, &pool->group, pool->closure)) {
      fail(PREFIX_ERROR_KERNEL, "A kernel has failed.");
      release_blocks(&worker->scratch);
      worker->status = job.status, pool->has_failed = 1;
    }
    current = NULL;
    --pool->unfinished;
  }
  return NULL;
}

// TVM's code divides a loop among however many tasks there are, so `wanted` is only a hint.
static int launch_in_parallel(Task* task, void* closure, int wanted) {
  Pool* pool = current->pool;
  if (!pool) return task(0, &(Group){NULL, 1}, closure);
  current->pool = NULL;  // for a loop within this one
  pool->task = task, pool->closure = closure;
  atomic_store_explicit(&pool->unfinished, pool->worker_count, memory_order_relaxed);
  start_round(pool);
  if (task(0, &pool->group, closure)) pool->has_failed = 1;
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
    pool->task = NULL;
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
