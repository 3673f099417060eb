// A preloaded library that gives Soft-RoCE the traits of NICs, logs calls, and checks their arguments
// against rdma-core's manual. docs/contributing.md lists its settings and its log's lines.
//
// It gets between a program and the device in two ways. What libibverbs and librdmacm export, it exports
// too, and calls the real function afterwards. What verbs.h has inline goes through a table in the
// device's context, whose entries it replaces as the device is opened.
//
// It must see every object being made, so the program has to link the libraries, and not dlopen them.
#pragma once

#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#define EXPORTED __attribute__((visibility("default")))
#define PRINTF_LIKE __attribute__((format(printf, 1, 2)))

// settings.c

// The value of a number that the environment does not give.
#define UNSET (-1)

// Whether an optional part of the interface is there.
enum feature { ABSENT, WORKS, FAILS };

// Each field comes from the variable of its name, in capitals and after QUIRK_.
struct settings {
  const char *log, *numa_dir;
  bool dangling, no_alloc_mw, no_relaxed;
  long inline_reported, max_bind, max_inline, max_windows, vectors, vendor, vendor_err;
  enum feature mlx5, thread_domains;
};

extern struct settings quirk;

// report.c

// Aborts for a reason that is not the program's use of verbs, such as a bad setting.
PRINTF_LIKE _Noreturn void give_up(const char *format, ...);
// Aborts because the program has broken a rule.
PRINTF_LIKE _Noreturn void violation(const char *format, ...);
#define REQUIRE(condition, ...) ((condition) ? (void)0 : violation(__VA_ARGS__))

// Appends a line to the log, if there is one. It leaves errno alone.
PRINTF_LIKE void log_line(const char *format, ...);
// "ok" for an object that was made, and otherwise the name of errno, such as "EINVAL".
const char *result_of(const void *made);

// objects.c

enum kind { DOMAIN, PARENT_DOMAIN, THREAD_DOMAIN, REGION, WINDOW, COMPLETION_QUEUE, QUEUE_PAIR };

// A completion that the shim has taken from the device, and that the program has yet to poll.
struct held_completion {
  struct held_completion *next;
  struct ibv_wc completion;
  bool has_lost_its_queue_pair;
};

// The most that an object depends on: a queue pair has a domain and two completion queues.
#define MAX_DEPENDENCIES 3

// What the shim knows of one live object of the program's.
struct object {
  struct object *next;
  enum kind kind;
  void *handle;
  struct object *dependencies[MAX_DEPENDENCIES];
  unsigned dependants;
  union {
    struct { struct ibv_pd *inner; struct object *thread_domain; } parent_domain;
    struct { atomic_bool is_posting; } thread_domain;
    struct { unsigned access; } region;
    struct { pthread_mutex_t lock; struct held_completion *held; } queue;
    struct { uint32_t max_inline_bytes; struct object *thread_domain; } queue_pair;
  };
};

// Returns zeroed memory, or aborts.
void *allocate(size_t bytes);
// Starts the record of a new object.
struct object *track(enum kind kind, void *handle);
// Records that `dependency`, which may be null, must outlast `object`.
void depend_on(struct object *object, struct object *dependency);
// The record of a live object, or null.
struct object *find(enum kind kind, const void *handle);
// The record of an object that was passed to `call`. It is a violation if the object is not live.
struct object *find_live(enum kind kind, const void *handle, const char *call);
// Ends the record of an object that `call` destroys. It is a violation if anything still depends on it.
void untrack(struct object *object, const char *call);

// device.c

// The provider's own entries of the context's table. A guest has only one provider.
extern struct ibv_context_ops provider;

// The function that an exported one of the shim hides, with its type.
#define REAL(function) ((__typeof__(&function))find_real(#function))
void *find_real(const char *name);

// domains.c

// The record of a protection domain or a parent domain, which are interchangeable.
struct object *find_domain(const struct ibv_pd *domain, const char *call);
// The protection domain that the provider knows `domain` as.
struct ibv_pd *real_domain(const struct object *domain);
void offer_thread_domains(struct ibv_context *context);

// memory.c

struct ibv_mw *alloc_mw(struct ibv_pd *domain, enum ibv_mw_type type);
int dealloc_mw(struct ibv_mw *window);
void check_bind(const struct ibv_send_wr *request);

// queues.c

int poll_cq(struct ibv_cq *queue, int limit, struct ibv_wc *completions);
// Returns how many completions of a queue pair that was just destroyed are still in `queue`, and marks
// them. The caller holds the queue's lock.
unsigned mark_unpolled(struct object *queue, uint32_t queue_pair_number);

// posts.c

int post_send(struct ibv_qp *queue_pair, struct ibv_send_wr *list, struct ibv_send_wr **bad);
