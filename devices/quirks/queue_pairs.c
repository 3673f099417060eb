// The creation and the destruction of queue pairs.

#include <errno.h>
#include <rdma/rdma_cma.h>

#include "quirks.h"

// Held over each creation and destruction. A number then cannot be given out again before the completions
// of its last owner are marked, and only one thread at a time takes the locks of two queues.
static pthread_mutex_t lifecycle = PTHREAD_MUTEX_INITIALIZER;
// Whether this thread is inside the real rdma_create_qp. That destroys the new queue pair itself if it
// cannot initialise it, as when the peer has already left.
static _Thread_local bool is_creating;

// Creates the queue pair, with the limits on inline data that the settings give.
static int create(struct rdma_cm_id *id, struct ibv_pd *domain, struct ibv_qp_init_attr *attributes) {
  uint32_t asked = attributes->cap.max_inline_data;
  if (quirk.max_inline != UNSET && asked > quirk.max_inline) {
    errno = EINVAL;
    return -1;
  }
  struct ibv_qp_init_attr real = *attributes;
  // The device must really take all that is reported.
  if (quirk.inline_reported > asked) real.cap.max_inline_data = quirk.inline_reported;
  pthread_mutex_lock(&lifecycle);
  is_creating = true;
  int result = REAL(rdma_create_qp)(id, domain, &real);
  is_creating = false;
  pthread_mutex_unlock(&lifecycle);
  if (result) return result;

  *attributes = real;
  if (quirk.max_inline != UNSET) attributes->cap.max_inline_data = asked;
  if (quirk.inline_reported != UNSET) attributes->cap.max_inline_data = quirk.inline_reported;
  return 0;
}

EXPORTED int rdma_create_qp(struct rdma_cm_id *id, struct ibv_pd *domain, struct ibv_qp_init_attr *attributes) {
  const char *call = "rdma_create_qp";
  REQUIRE(id->verbs, "%s: the id is not bound to a device", call);
  REQUIRE(!id->qp, "%s: the id already has a queue pair", call);
  struct object *owner = find_domain(domain ? domain : id->pd, call);
  REQUIRE(real_domain(owner)->context == id->verbs, "%s: the domain is another device's", call);
  // librdmacm makes any queue that is not given.
  if (attributes->send_cq) find_live(COMPLETION_QUEUE, attributes->send_cq, call);
  if (attributes->recv_cq) find_live(COMPLETION_QUEUE, attributes->recv_cq, call);

  bool has_parent = owner->kind == PARENT_DOMAIN;
  uint32_t asked = attributes->cap.max_inline_data;
  int result = create(id, real_domain(owner), attributes);
  log_line("create_qp inline=%u parent_domain=%d result=%s", asked, has_parent, result_of(result ? NULL : id->qp));
  if (result) return result;

  struct object *record = track(QUEUE_PAIR, id->qp);
  record->queue_pair.max_inline_bytes = attributes->cap.max_inline_data;
  record->queue_pair.thread_domain = has_parent ? owner->parent_domain.thread_domain : NULL;
  depend_on(record, owner);
  depend_on(record, find(COMPLETION_QUEUE, id->qp->send_cq));
  depend_on(record, find(COMPLETION_QUEUE, id->qp->recv_cq));
  return 0;
}

// rdma_destroy_qp comes through here too.
EXPORTED int ibv_destroy_qp(struct ibv_qp *queue_pair) {
  if (is_creating) return REAL(ibv_destroy_qp)(queue_pair);
  struct object *record = find_live(QUEUE_PAIR, queue_pair, "ibv_destroy_qp");
  struct object *queues[] = {find(COMPLETION_QUEUE, queue_pair->send_cq), find(COMPLETION_QUEUE, queue_pair->recv_cq)};
  int queue_count = queues[0] == queues[1] ? 1 : 2;
  uint32_t number = queue_pair->qp_num;
  unsigned unpolled = 0;

  // Polls wait meanwhile, so that a spinning thread cannot take away what the caller has left behind.
  pthread_mutex_lock(&lifecycle);
  for (int i = 0; i < queue_count; i++) pthread_mutex_lock(&queues[i]->queue.lock);
  int error = REAL(ibv_destroy_qp)(queue_pair);
  for (int i = 0; i < queue_count; i++) {
    if (!error) unpolled += mark_unpolled(queues[i], number);
    pthread_mutex_unlock(&queues[i]->queue.lock);
  }
  untrack(record, "ibv_destroy_qp");
  pthread_mutex_unlock(&lifecycle);
  log_line("destroy_qp unpolled=%u", unpolled);
  return error;
}
